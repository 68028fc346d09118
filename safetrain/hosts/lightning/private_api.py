"""Every private name of Lightning and torchmetrics that safetrain uses, and the check that they are still there."""

from __future__ import annotations

import contextlib
import functools
import importlib
import sys
from collections.abc import Callable, Mapping
from typing import Any

from ...state.functions import replacing
from ...wrapping import wrap
from ..refusals import require_members, require_versions

ROTATE_CHECKPOINTS = "_save_topk_checkpoint"

# Each part of a Trainer, by the attributes that lead to it, and its members with the arguments that they start with.
SEAMS = {
    "": "_logger_connector fit_loop",
    "_logger_connector": "update_train_step_metrics log_metrics(metrics)",
    "fit_loop": "_skip_backward _should_accumulate epoch_loop",
    "fit_loop.epoch_loop": "_results automatic_optimization manual_optimization update_lr_schedulers(interval)",
    "fit_loop.epoch_loop._results": "batch batch_size",
    "fit_loop.epoch_loop.automatic_optimization": "run(optimizer, batch_idx, kwargs)",
    "fit_loop.epoch_loop.manual_optimization": "run(kwargs)",
    "strategy": """
        setup(trainer) teardown on_exception(exception) training_step backward(closure_loss, optimizer)
        on_train_end on_validation_start on_validation_end on_test_end on_predict_end
        save_checkpoint(checkpoint, filepath) remove_checkpoint(filepath)""",
    "precision_plugin": """
        backward(tensor, model, optimizer) optimizer_step(optimizer, model, closure)
        _after_closure(model, optimizer) clip_gradients(optimizer) on_load_checkpoint(checkpoint)
        train_step_context val_step_context test_step_context predict_step_context""",
}
_NAMES_OF_MODULES = {"tuner.lr_finder": "_LRCallback", "core.optimizer": "do_nothing_closure"}


def require_seams(trainer: Any) -> None:
    package, *_ = require_versions(trainer)
    for path, members in SEAMS.items():
        require_members(package, functools.reduce(getattr, filter(None, path.split(".")), trainer), members)
    root = "lightning.pytorch" if package == "lightning" else package
    for module, name in _NAMES_OF_MODULES.items():
        require_members(package, importlib.import_module(f"{root}.{module}"), name)


def require_seams_of_fit(trainer: Any) -> None:
    """Those of the parts that a Trainer has only once it was given a model."""
    package, *_ = require_versions(trainer)
    require_members(package, trainer.lightning_module, "_current_fx_name device_mesh")
    for callback in callbacks_of(trainer, "ModelCheckpoint"):
        require_members(package, callback, "_save_topk_checkpoint(trainer, monitor_candidates)")
    for callback in callbacks_of(trainer, "WeightAveraging"):
        require_members(package, callback, "_latest_update_step")


def is_a(value: Any, class_name: str) -> bool:
    """Whether `value` is of that class of either package."""
    return any(base.__name__ == class_name for base in type(value).__mro__)


def callbacks_of(trainer: Any, class_name: str) -> list[Any]:
    return [callback for callback in trainer.callbacks if is_a(callback, class_name)]


def wrap_end_of_batch(trainer: Any, handler: Callable[..., Any]) -> Callable[[], Any]:
    """The call that follows every `on_train_batch_end`, and gives the loggers their row."""
    return wrap(trainer._logger_connector, "update_train_step_metrics", handler)


def ends_a_window(trainer: Any) -> bool:
    return not trainer.fit_loop._should_accumulate()


def trains_for_real(trainer: Any) -> bool:
    """Not while `lr_find` diverges on purpose, nor while SWA only refreshes BatchNorm's statistics."""
    callbacks = trainer.callbacks
    return not (refreshes_statistics(trainer) or (callbacks and type(callbacks[0]).__name__ == "_LRCallback"))


def refreshes_statistics(trainer: Any) -> bool:
    return bool(trainer.fit_loop._skip_backward)


def run_hooks_and_clip(plugin: Any, module: Any, optimizer: Any) -> None:
    """`on_before_optimizer_step`, then `configure_gradient_clipping`."""
    plugin._after_closure(module, optimizer)


def has_gradient_hooks(trainer: Any) -> bool:
    """Whether the module or a callback has code of its own that runs between the check and the optimizer's step."""
    owners = [trainer.lightning_module, *trainer.callbacks]
    names = ("on_before_optimizer_step", "configure_gradient_clipping")
    hooks = [getattr(owner, name) for owner in owners for name in names if hasattr(owner, name)]
    return any(not getattr(hook, "__module__", "").startswith(("lightning.", "pytorch_lightning.")) for hook in hooks)


def hold_back_averaging(trainer: Any) -> None:
    """Tell `WeightAveraging` that it has seen this step already."""
    for callback in callbacks_of(trainer, "WeightAveraging"):
        callback._latest_update_step = trainer.global_step


def inside_training_step(trainer: Any, batch: Any) -> contextlib.AbstractContextManager[None]:
    """`self.log` takes the calls inside for those of `training_step` with `batch`, whose size weights its means."""
    results = logged_values(trainer)
    results.batch = batch
    results.batch_size = None
    return replacing(trainer.lightning_module, "_current_fx_name", "training_step")


def log_row(trainer: Any, metrics: Mapping[str, Any]) -> None:
    trainer._logger_connector.log_metrics(metrics)


def logged_values(trainer: Any) -> Any:
    """A dict with an entry for each name given to `self.log` in training. An entry is never written in place."""
    return trainer.fit_loop.epoch_loop._results


def hook_of(entry: Any) -> str:
    return str(entry.meta.fx)


def swap_step_value(entry: Any, value: Any) -> Any:
    """Set what the entry reports for the present step, or None for nothing, and return what it was."""
    old = entry._forward_cache
    entry._forward_cache = value
    return old


def is_torchmetric(module: Any) -> bool:
    return isinstance(module, sys.modules["torchmetrics"].Metric)  # Lightning has imported it.


def is_no_closure(closure: Any) -> bool:
    """Whether this is what Lightning passes on when `optimizer.step()` is given none."""
    return getattr(closure, "__name__", None) == "do_nothing_closure"
