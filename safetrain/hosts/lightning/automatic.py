"""Automatic optimization: Lightning runs each batch, and a window of accumulated batches is one guarded step."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Iterator, Mapping
from typing import Any

from torch import Tensor

from ...parallel.strategies import ddp_of
from ...replay.passes import Pass
from ...wrapping import wrap
from . import private_api
from .protected_fit import ProtectedFit
from .tallies import MetricCopies, MetricFeeds
from .updates import OptimizerStep, Updates


class AutomaticUpdates(Updates):
    """Follows the open window of gradient accumulation."""

    def __init__(self, trainer: Any, fit: ProtectedFit) -> None:
        super().__init__(trainer, fit)
        self._metrics = list(filter(private_api.is_torchmetric, trainer.lightning_module.modules()))
        self._feeds = MetricFeeds([])
        self._metrics_after_skip = MetricCopies([])
        self._window: OptimizerStep | None = None
        self._replayed_outputs: dict[str, Any] = {}

    def install(self, undo: contextlib.ExitStack) -> None:
        super().install(undo)
        loop = self.trainer.fit_loop.epoch_loop
        fallback = self.fit.fallback
        undo.callback(wrap(loop.automatic_optimization, "run", fallback.outer(self._run_batch)))
        undo.callback(wrap(loop, "update_lr_schedulers", self._update_schedulers))
        undo.callback(wrap(self.trainer.strategy, "training_step", fallback.inner(self._training_step)))

    def _run_batch(self, stock: Callable[..., Any], optimizer: Any, batch_idx: int, kwargs: Mapping[str, Any]) -> Any:
        """`stock` calls back into `_training_step`, `backward` and, at a window's end, `optimizer_step`."""
        trainer = self.trainer
        parts = self.trainer.accumulate_grad_batches
        if batch_idx % parts == 0:  # Here Lightning throws away the gradients of a window that was cut short.
            self.settle()
            self._window = None
        if not private_api.trains_for_real(trainer):
            self.skipped = []
            return stock(optimizer, batch_idx, kwargs)
        if self._window is None:
            self._window = OptimizerStep(trainer, self.fit, optimizer)
            self._feeds = MetricFeeds(self._metrics)
        else:
            self._feeds.note("others")
        batch, *arguments = kwargs.values()
        window = self._window
        assert window is not None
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
                self.settle()
                self._window = None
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
    def train_step_context(self, stock: Callable[..., Any]) -> Iterator[None]:
        with stock(), self.fit.session.autocast() if self.pass_ is None else self.pass_.forward():
            yield

    def _training_step(self, stock: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        window = self._window
        pass_ = self.pass_
        if window is None or pass_ is None or pass_ is not window.step.first:
            return stock(*args, **kwargs)
        with window.step.catching(pass_):
            return stock(*args, **kwargs)
        return self.no_loss()

    def backward(self, stock: Callable[..., Any], tensor: Tensor, *args: Any, **kwargs: Any) -> None:
        window = self._window
        pass_ = self.pass_
        # Without a graph, a loss is Lightning's to complain about.
        if window is None or pass_ is None or not (tensor.requires_grad or pass_.error):
            stock(tensor, *args, **kwargs)
            return
        with window.step.catching(pass_) if pass_ is window.step.first else contextlib.nullcontext():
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

    def optimizer_step(self, stock: Callable[..., Any], optimizer: Any, model: Any, closure: Any, **kwargs: Any) -> Any:
        if (window := self._window) is None:
            return stock(optimizer, model, closure, **kwargs)
        loss = closure()
        applies = window.is_empty or self._decide(window)
        self._window = None
        self.pass_ = None
        if not applies:
            self.note_skip(window)
            self._replayed_outputs = {}
            self._metrics_after_skip = MetricCopies(self._metrics)
            return self.no_loss()
        return self.apply(window, self._replayed_outputs.get("loss") if window.step.was_replayed else loss, kwargs)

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
        if not window.kept_the_last_batch:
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

    def settle(self) -> None:
        if self._window is not None:
            self._window.step.put_back_bad_buffers()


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
