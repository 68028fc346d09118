"""Every private name of Lightning and torchmetrics that safetrain uses, and the check that they are still there."""

from __future__ import annotations

import contextlib
import functools
import importlib
import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

from ...wrapping import wrap
from ..refusals import require_seam, require_version

Members = Mapping[str, Sequence[str] | None]

# Each part of a Trainer, by the attributes that lead to it, and its members with the arguments that they start with.
SEAMS: dict[str, Members] = {
    "": {"_logger_connector": None, "fit_loop": None},
    "_logger_connector": {"update_train_step_metrics": [], "log_metrics": ["metrics"]},
    "fit_loop": {"_skip_backward": None, "_should_accumulate": [], "epoch_loop": None},
    "fit_loop.epoch_loop": {
        "_results": None,
        "automatic_optimization": None,
        "manual_optimization": None,
        "update_lr_schedulers": ["interval"],
    },
    "fit_loop.epoch_loop._results": {"batch": None, "batch_size": None},
    "fit_loop.epoch_loop.automatic_optimization": {"run": ["optimizer", "batch_idx", "kwargs"]},
    "fit_loop.epoch_loop.manual_optimization": {"run": ["kwargs"]},
    "strategy": {
        "setup": ["trainer"],
        "teardown": [],
        "on_exception": ["exception"],
        "on_validation_start": [],
        "on_train_end": [],
        **{f"on_{stage}_end": [] for stage in ("validation", "test", "predict")},
        "training_step": [],
        "backward": ["closure_loss", "optimizer"],
        "save_checkpoint": ["checkpoint", "filepath"],
        "remove_checkpoint": ["filepath"],
    },
    "precision_plugin": {
        "_after_closure": ["model", "optimizer"],
        "backward": ["tensor", "model", "optimizer"],
        "optimizer_step": ["optimizer", "model", "closure"],
        "clip_gradients": ["optimizer"],
        "on_load_checkpoint": ["checkpoint"],
        **{f"{stage}_step_context": [] for stage in ("train", "val", "test", "predict")},
    },
}
_NAMES_OF_MODULES = {"tuner.lr_finder": "_LRCallback", "core.optimizer": "do_nothing_closure"}


def require_seams(trainer: Any) -> None:
    package = _package_of(trainer)
    require_version(package, sys.modules[package].__version__)
    for path, members in SEAMS.items():
        _require(trainer, functools.reduce(getattr, filter(None, path.split(".")), trainer), members)
    root = "lightning.pytorch" if package == "lightning" else package
    for module, name in _NAMES_OF_MODULES.items():
        _require(trainer, importlib.import_module(f"{root}.{module}"), {name: None})


def require_seams_of_fit(trainer: Any) -> None:
    """Those of the parts that a Trainer has only once it was given a model."""
    _require(trainer, trainer.lightning_module, {"_current_fx_name": None, "device_mesh": None})
    for callback in model_checkpoints(trainer):
        _require(trainer, callback, {"_save_topk_checkpoint": ["trainer", "monitor_candidates"]})
    for callback in _weight_averagers(trainer):
        _require(trainer, callback, {"_latest_update_step": None})


def _require(trainer: Any, owner: Any, members: Members) -> None:
    package = _package_of(trainer)
    require_seam(package, sys.modules[package].__version__, owner, members)


def _package_of(trainer: Any) -> str:
    packages = (base.__module__.partition(".")[0] for base in type(trainer).__mro__)
    return next(name for name in packages if name in ("lightning", "pytorch_lightning"))


def is_a(value: Any, class_name: str) -> bool:
    """Whether `value` is of that class of either package."""
    return any(base.__name__ == class_name for base in type(value).__mro__)


def model_checkpoints(trainer: Any) -> list[Any]:
    return [callback for callback in trainer.callbacks if is_a(callback, "ModelCheckpoint")]


def _weight_averagers(trainer: Any) -> list[Any]:
    return [callback for callback in trainer.callbacks if is_a(callback, "WeightAveraging")]


def wrap_end_of_batch(trainer: Any, handler: Callable[..., Any]) -> Callable[[], Any]:
    """The call that follows every `on_train_batch_end`, and gives the loggers their row."""
    return wrap(trainer._logger_connector, "update_train_step_metrics", handler)


def wrap_rotation(model_checkpoint: Any, handler: Callable[..., Any]) -> Callable[[], Any]:
    return wrap(model_checkpoint, "_save_topk_checkpoint", handler)


def ends_a_window(trainer: Any) -> bool:
    return not trainer.fit_loop._should_accumulate()


def trains_for_real(trainer: Any) -> bool:
    """Not while `lr_find` diverges on purpose, nor while SWA only refreshes BatchNorm's statistics."""
    callbacks = trainer.callbacks
    return not (trainer.fit_loop._skip_backward or (callbacks and type(callbacks[0]).__name__ == "_LRCallback"))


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
    for callback in _weight_averagers(trainer):
        callback._latest_update_step = trainer.global_step


@contextlib.contextmanager
def inside_training_step(trainer: Any, batch: Any) -> Iterator[None]:
    """`self.log` takes the calls inside for those of `training_step` with `batch`, whose size weights its means."""
    module = trainer.lightning_module
    results = logged_values(trainer)
    outer = module._current_fx_name
    module._current_fx_name = "training_step"
    results.batch = batch
    results.batch_size = None
    try:
        yield
    finally:
        module._current_fx_name = outer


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
