"""Automatic optimization: Lightning runs each batch, and a window of accumulated batches is one guarded step."""

from __future__ import annotations

import contextlib
import functools
import logging
from collections.abc import Callable, Iterator, Mapping
from typing import Any

from torch import Tensor

from ...parallel.strategies import ddp_of
from ...replay.calls import is_sound
from ...replay.passes import Pass
from ...state.snapshots.copies import BufferSnapshot
from ...wrapping import wrap
from ..fallback import Hook
from . import private_api
from .protected_fit import ProtectedFit
from .tallies import MetricCopies, MetricFeeds
from .updates import OptimizerStep, Updates

logger = logging.getLogger("safetrain")


class AutomaticUpdates(Updates):
    """Follows the open window of gradient accumulation."""

    def __init__(self, trainer: Any, fit: ProtectedFit, undo: contextlib.ExitStack) -> None:
        super().__init__(trainer, fit, undo)
        self._metrics = list(filter(private_api.is_torchmetric, trainer.lightning_module.modules()))
        self._feeds = MetricFeeds([])
        self._metrics_after_skip = MetricCopies([])
        self._window: OptimizerStep | None = None
        self._replayed_outputs: dict[str, Any] = {}
        loop = trainer.fit_loop.epoch_loop
        fallback = fit.fallback
        settling = fallback.outer(self._after_settling)
        hooks: list[tuple[Any, str, Hook]] = [
            (loop.automatic_optimization, "run", fallback.outer(self._run_batch)),
            (trainer.precision_plugin, "train_step_context", self._train_step_context),
            (trainer.strategy, "training_step", fallback.inner(self._training_step)),
            (trainer.precision_plugin, "backward", fallback.inner(self._backward)),
            (trainer.precision_plugin, "optimizer_step", fallback.inner(self._optimizer_step)),
            (loop, "update_lr_schedulers", self._update_schedulers),
            (trainer.strategy, "on_validation_start", settling),
            (trainer.strategy, "save_checkpoint", settling),
            (trainer.strategy, "on_train_end", settling),
        ]
        for owner, name, around in hooks:
            undo.callback(wrap(owner, name, around))
        for callback in private_api.callbacks_of(trainer, "ModelCheckpoint"):
            undo.callback(wrap(callback, private_api.ROTATE_CHECKPOINTS, settling))

    def _run_batch(self, stock: Callable[..., Any], optimizer: Any, batch_idx: int, kwargs: Mapping[str, Any]) -> Any:
        """`stock` calls back into `_training_step`, `_backward` and, at a window's end, `_optimizer_step`."""
        trainer = self.trainer
        parts = trainer.accumulate_grad_batches
        if batch_idx % parts == 0:  # Here Lightning throws away the gradients of a window that was cut short.
            self._drop_window()
        if not private_api.trains_for_real(trainer):
            self.skipped = []
            with self._keeping_statistics_finite():
                return stock(optimizer, batch_idx, kwargs)
        if self._window is None:
            self._window = OptimizerStep(trainer, self.fit, optimizer)
            self._feeds = MetricFeeds(self._metrics)
        else:
            self._feeds.note("others")
        batch, *arguments = kwargs.values()
        window = self._window
        replay = functools.partial(self._replay, window, arguments, parts)
        self.pass_ = window.step.record(batch, replay)
        try:
            with self.guarding(), window.step:
                outputs = stock(optimizer, batch_idx, kwargs)
        except BaseException:
            self._window = None
            raise
        finally:
            self.pass_ = None
        if self._window is not None:
            self._feeds.note("pass")
            if private_api.ends_a_window(trainer):  # The module's optimizer_step chose not to step.
                self._drop_window()
        elif self.skipped:
            private_api.hold_back_averaging(trainer)
            return outputs | {"loss": self.no_loss()}
        elif not window.kept_the_last_batch:
            return outputs | {"loss": self.no_loss()}
        elif window.step.was_replayed:
            outputs = self._replayed_outputs
            self._replayed_outputs = {}
        return outputs

    @contextlib.contextmanager
    def _keeping_statistics_finite(self) -> Iterator[None]:
        """SWA's last epoch meets the same bad batches as the others, and its statistics are the final model's."""
        if not private_api.refreshes_statistics(self.trainer):
            yield
            return
        buffers = BufferSnapshot(each for each in self.trainer.model.modules() if hasattr(each, "running_mean"))
        buffers.capture()
        yield
        if not is_sound(buffers.dense()):
            buffers.restore()
            logger.warning("A batch made BatchNorm's statistics NaN or Inf while SWA refreshed them. It was left out.")

    @contextlib.contextmanager
    def _train_step_context(self, stock: Callable[..., Any]) -> Iterator[None]:
        with stock(), self.fit.session.autocast() if self.pass_ is None else self.pass_.forward():
            yield

    def _training_step(self, stock: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        if self._window is None or self.pass_ is None:
            return stock(*args, **kwargs)
        with self._window.step.catching(self.pass_):
            return stock(*args, **kwargs)
        return self.no_loss()

    def _backward(self, stock: Callable[..., Any], tensor: Tensor, *args: Any, **kwargs: Any) -> None:
        window = self._window
        pass_ = self.pass_
        # Without a graph, a loss is Lightning's to complain about.
        if window is None or pass_ is None or not (tensor.requires_grad or pass_.error):
            stock(tensor, *args, **kwargs)
            return
        with window.step.catching(pass_):
            pass_.backward(tensor, lambda scaled: stock(scaled, *args, **kwargs))

    def _replay(self, window: OptimizerStep, arguments: list[Any], parts: int, pass_: Pass, batch: Any) -> None:
        """`training_step` and backward with its hooks, which may change the gradients."""
        strategy = self.trainer.strategy
        if pass_ is not self.pass_:
            window.logged.rewind_passes()
        self.pass_ = pass_
        with private_api.inside_training_step(self.trainer, batch):
            with _without_idle_ddp(strategy):
                output = strategy.training_step(batch, *arguments)
            outputs = _as_dict(output)
            if outputs:
                outputs["loss"] = strategy.backward(outputs["loss"] / parts, window.optimizer)
        self._replayed_outputs = outputs

    def _optimizer_step(self, stock: Callable[..., Any], optimizer: Any, model: Any, closure: Any, **kw: Any) -> Any:
        if (window := self._window) is None:
            return stock(optimizer, model, closure, **kw)
        loss = closure()
        applies = self._decide(window)
        self._window = None
        self.pass_ = None
        if not applies:
            self._replayed_outputs = {}
            return self.no_loss()
        return self.apply(window, self._replayed_outputs.get("loss") if window.step.was_replayed else loss, kw)

    def _decide(self, window: OptimizerStep) -> bool:
        self._feeds.note("pass")
        of_others = self._feeds.copy("others")
        of_batches = self._feeds.copy("end of batch")
        applies = self.decide(window)
        step = window.step
        if applies and len(step.kept) == len(step.batches):  # Otherwise they have counted a bad batch.
            of_batches.restore()
        of_others.restore()
        if applies and not step.kept:
            window.logged.mark_skipped()
        if not (applies and window.kept_the_last_batch):
            self._metrics_after_skip = MetricCopies(self._metrics)
        return applies

    def _update_schedulers(self, stock: Callable[..., None], interval: str, *args: Any, **kwargs: Any) -> None:
        if not (self.skipped and interval == "step"):
            stock(interval, *args, **kwargs)

    def end_of_batch(self, stock: Callable[[], None]) -> None:
        if self._window is not None:
            self._feeds.note("end of batch")
        else:
            self._metrics_after_skip.restore()
            self._metrics_after_skip = MetricCopies([])
        super().end_of_batch(stock)

    def _after_settling(self, stock: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        """The model is about to be evaluated or saved, maybe in the middle of a bad window.

        A checkpoint that is made already holds the model's own tensors, not copies, and so is mended too.
        """
        if self._window is not None:
            self._window.step.put_back_bad_buffers()
        return stock(*args, **kwargs)

    def _drop_window(self) -> None:
        if self._window is not None:
            self._window.step.put_back_bad_buffers()
        self._window = None


def _as_dict(output: Any) -> dict[str, Any]:
    """What `training_step` has returned."""
    if output is None:
        return {}
    return dict(output) if isinstance(output, Mapping) else {"loss": output}


@contextlib.contextmanager
def _without_idle_ddp(strategy: Any) -> Iterator[None]:
    """Through DDP, `training_step` looks like the model's `forward`, and its lines would be promoted as that."""
    wrapped = strategy.model
    ddp = ddp_of(strategy.model)
    if ddp is not None and not ddp.require_backward_grad_sync:
        strategy.model = strategy.lightning_module
    try:
        yield
    finally:
        strategy.model = wrapped
