"""Manual optimization: each `optimizer.step(closure)` is one guarded step, since a closure can be run again.

Until a module passes its first closure, and once it steps without one, it is watched as a plain loop.
"""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import torch
from torch import Tensor

from ...errors import ConfigurationError
from ...replay.passes import Pass
from ...wrapping import wrap
from . import private_api
from .protected_fit import ProtectedFit
from .updates import OptimizerStep, Updates

_USE_A_CLOSURE = (
    "That works only if protect was given no precision, loss_scale or save_incidents. Put "
    "the forward pass, the loss and self.manual_backward(loss) in a function, and call "
    "optimizer.step(closure=that_function)."
)


class ManualUpdates(Updates):
    """Guards the closures of the running `training_step`, and puts off the clipping that they ask for."""

    def __init__(self, trainer: Any, fit: ProtectedFit, undo: contextlib.ExitStack) -> None:
        super().__init__(trainer, fit, undo)
        self._batch: Any = None
        self._loss: Any = None
        self._rest_of_batch = contextlib.ExitStack()
        self._while_guarding = contextlib.ExitStack()
        self._has_begun = False
        self._is_known_to_be_plain = False
        plugin = trainer.precision_plugin
        fallback = fit.fallback
        for owner, name, around in (
            (trainer.fit_loop.epoch_loop.manual_optimization, "run", fallback.outer(self._run_batch)),
            (plugin, "train_step_context", self._train_step_context),
            (plugin, "backward", fallback.inner(self._backward)),
            (plugin, "clip_gradients", self._clip_later),
            # Not `inner`: a training_step may not be fit to begin again, as after toggle_optimizer.
            (plugin, "optimizer_step", fallback.outer(self._optimizer_step)),
        ):
            undo.callback(wrap(owner, name, around))
        undo.callback(self._while_guarding.close)

    def _run_batch(self, stock: Callable[..., Any], kwargs: Mapping[str, Any]) -> Any:
        if not private_api.trains_for_real(self.trainer):
            return stock(kwargs)
        self._batch = kwargs.get("batch")
        before = self.trainer.global_step
        if not self._has_begun:
            self._has_begun = True
            has_closures = self.fit.plain is None and self.fit.session.status().names
            if not (has_closures or self.fit.needs_closures):
                self.fit.watch_as_a_plain_loop()
        plain = self.fit.plain
        self.skipped = []
        try:
            with (
                contextlib.nullcontext() if plain is None else plain.batch(),
                self._while_guarding,
                self._rest_of_batch,
            ):
                if plain is None:
                    self._while_guarding.enter_context(self.guarding())
                outputs = stock(kwargs)
        finally:
            self._batch = None
            self._loss = None
        if self.skipped and len(self.skipped) == self.trainer.global_step - before:
            private_api.hold_back_averaging(self.trainer)
        return outputs

    @contextlib.contextmanager
    def _train_step_context(self, stock: Callable[..., Any]) -> Iterator[None]:
        # A promoted loss function is one closure, not the whole of training_step.
        is_plain = self.fit.plain is not None
        with stock(), contextlib.nullcontext() if is_plain else self.fit.session.autocast(with_loss_function=False):
            yield

    def _optimizer_step(self, stock: Callable[..., Any], optimizer: Any, model: Any, closure: Any, **kw: Any) -> Any:
        if self.fit.plain is not None:
            # A closure that only runs the backward of an earlier call cannot be run twice.
            self._is_known_to_be_plain |= private_api.is_no_closure(closure) or self.fit.plain.has_seen_a_forward
            if not self._is_known_to_be_plain:
                self.fit.use_closures()
                self._while_guarding.enter_context(self.guarding())
        if self.is_guarding and private_api.is_no_closure(closure):
            self.cannot_guard(f"optimizer.step() was called with no closure. {_USE_A_CLOSURE}")
        if not self.is_guarding:
            return stock(optimizer, model, closure, **kw)
        update = OptimizerStep(self.trainer, self.fit, optimizer)
        run = functools.partial(self._run_closure, update, closure)
        first = update.step.record(self._batch, run)
        with update.step:
            with update.step.catching(first):
                run(first, self._batch)
            if self.decide(update):
                with self.without_autocast():
                    return self.apply(update, self._loss, kw)
        for config in self.trainer.lr_scheduler_configs:
            if config.interval == "step" and config.scheduler.optimizer is optimizer:
                self._rest_of_batch.callback(wrap(config.scheduler, "step", lambda *_, **__: None))
        return self.no_loss()

    def _run_closure(self, update: OptimizerStep, closure: Callable[[], Any], pass_: Pass, batch: Any) -> None:
        if pass_ is not update.step.first:
            update.logged.rewind_passes()
        self.pass_ = pass_
        self.clippings = []
        try:
            with torch.enable_grad(), pass_.forward():
                self._loss = closure()
        finally:
            self.pass_ = None

    def _backward(self, stock: Callable[..., Any], tensor: Tensor, *args: Any, **kwargs: Any) -> None:
        self._is_known_to_be_plain |= self.fit.plain is not None
        if self.is_guarding and self.pass_ is None:
            self.cannot_guard(f"manual_backward was called outside a closure. {_USE_A_CLOSURE}")
        if self.pass_ is None or not tensor.requires_grad:
            stock(tensor, *args, **kwargs)
            return
        with self.without_autocast():
            self.pass_.backward(tensor, lambda scaled: stock(scaled, *args, **kwargs))

    def cannot_guard(self, why: str) -> None:
        if self.fit.needs_closures:
            raise ConfigurationError(why)
        self._while_guarding.close()
        self._is_known_to_be_plain = True
        with self.fit.fallback.checks():
            self.fit.watch_as_a_plain_loop()

    def _clip_later(self, stock: Callable[..., None], *args: Any, **kwargs: Any) -> None:
        # Inside a closure the gradients still carry the loss scale, and clipping would hide an Inf from the check.
        if self.pass_ is None:
            stock(*args, **kwargs)
        else:
            self.clippings.append(functools.partial(stock, *args, **kwargs))
