"""What automatic and manual optimization share: a guarded step in place of the precision plugin's."""

from __future__ import annotations

import contextlib
import functools
import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from ...errors import ConfigurationError
from ...replay.passes import Pass
from ...session import HostOptions
from ...wrapping import wrap
from . import private_api
from .protected_fit import ProtectedFit
from .tallies import LoggedValues

SKIPPED_KEY = "skipped_total"


class OptimizerStep:
    """One optimizer's step, with the values that `self.log` had before it."""

    def __init__(self, trainer: Any, fit: ProtectedFit, optimizer: Any) -> None:
        self.optimizer = optimizer
        self.logged = LoggedValues(trainer)
        limit = None if trainer.gradient_clip_algorithm == "value" else trainer.gradient_clip_val
        options = HostOptions(
            number=trainer.global_step,
            max_grad_norm=limit or None,
            nonstationary=len(trainer.optimizers) > 1,
            reweigh=self._reweigh if trainer.lightning_module.automatic_optimization else None,
        )
        self.step = fit.begin_step(optimizer, options)

    def _reweigh(self, kept: Sequence[Sequence[int]]) -> float:
        """Lightning gives every batch the same weight."""
        return len(self.step.batches) * len(kept) / sum(map(len, kept))

    @property
    def is_empty(self) -> bool:
        """Whether there was no loss to learn from, as when `training_step` returns None."""
        first = self.step.first
        return first is None or not (first.losses or first.error)

    @property
    def kept_the_last_batch(self) -> bool:
        return len(self.step.batches) - 1 in self.step.kept

    def decide(self, hooks: Callable[[], None] | None) -> bool:
        """Whether the update is to be applied."""
        decision = self.step.decide(hooks=hooks)
        if not decision.applies:
            self.logged.mark_skipped()
        return decision.applies


class Updates:
    """Takes the precision plugin's place in backward and the optimizer's step, and keeps a skip out of the logs."""

    def __init__(self, trainer: Any, fit: ProtectedFit) -> None:
        self.trainer = trainer
        self.fit = fit
        self.pass_: Pass | None = None
        self.is_guarding = False
        self.skipped: list[OptimizerStep] = []
        """The updates of this batch that were not applied."""
        self._may_step = False
        self._has_own_hooks = private_api.has_gradient_hooks(trainer)

    def install(self, undo: contextlib.ExitStack) -> None:
        plugin = self.trainer.precision_plugin
        fallback = self.fit.fallback
        # By hand, a training_step may not be fit to begin again, as after toggle_optimizer.
        around_step = fallback.inner if self.trainer.lightning_module.automatic_optimization else fallback.outer
        undo.callback(wrap(plugin, "backward", fallback.inner(self.backward)))
        undo.callback(wrap(plugin, "optimizer_step", around_step(self.optimizer_step)))
        undo.callback(wrap(plugin, "train_step_context", self.train_step_context))
        undo.callback(private_api.wrap_end_of_batch(self.trainer, fallback.outer(self.end_of_batch)))
        for optimizer in self.trainer.optimizers:
            undo.enter_context(optimizer.register_step_pre_hook(self._refuse_unchecked_step))

    def backward(self, stock: Callable[..., Any], tensor: Tensor, *args: Any, **kwargs: Any) -> None:
        raise NotImplementedError

    def optimizer_step(self, stock: Callable[..., Any], optimizer: Any, model: Any, closure: Any, **kwargs: Any) -> Any:
        raise NotImplementedError

    def train_step_context(self, stock: Callable[..., Any]) -> contextlib.AbstractContextManager[None]:
        raise NotImplementedError

    def settle(self) -> None:
        """The model is about to be evaluated or saved."""

    @contextlib.contextmanager
    def guarding(self) -> Iterator[None]:
        """Spans a batch. The core scales the loss, so Lightning's GradScaler rests."""
        table = vars(self.trainer.precision_plugin)
        scaler = table.get("scaler")
        self.is_guarding = True
        self.skipped = []
        if scaler is not None:
            table["scaler"] = None
        try:
            yield
        finally:
            self.is_guarding = False
            if scaler is not None:
                table["scaler"] = scaler

    def decide(self, update: OptimizerStep) -> bool:
        """The user's own hooks may spoil the gradients, so they run before the last check."""
        return update.decide(functools.partial(self._run_hooks_and_clip, update) if self._has_own_hooks else None)

    def _run_hooks_and_clip(self, update: OptimizerStep) -> None:
        trainer = self.trainer
        with torch.autocast(trainer.strategy.root_device.type, enabled=False):
            self.clip()
            private_api.run_hooks_and_clip(trainer.precision_plugin, trainer.lightning_module, update.optimizer)

    def apply(self, update: OptimizerStep, loss: Any, options: dict[str, Any]) -> Any:
        """Lightning's hooks, its clipping and the optimizer's step, on gradients that were found fit."""
        optimizer = update.optimizer
        calls: list[None] = []
        results: list[Any] = []

        def closure() -> Any:
            calls.append(None)
            if len(calls) > 1:
                raise ConfigurationError(
                    f"{type(optimizer).__name__} calls its closure more than once in a step, so the step cannot be "
                    "checked beforehand. Use an optimizer such as AdamW or SGD."
                )
            return loss

        def step() -> None:
            results.append(optimizer.step(closure=closure, **options))

        if update.is_empty:
            self._run_hooks_and_clip(update)
        elif not self._has_own_hooks:
            update.step.unscale()
            self._run_hooks_and_clip(update)
        self._may_step = True
        try:
            if update.is_empty:
                step()
            else:
                update.step.update(step)
        finally:
            self._may_step = False
        return results[0]

    def clip(self) -> None:
        """Clip as the user's own code has asked to."""

    def cannot_guard(self, why: str) -> None:
        """If it returns, Lightning's own code is to go on with the batch."""
        raise ConfigurationError(why)

    def _refuse_unchecked_step(self, optimizer: Any, *_: Any) -> None:
        if self.is_guarding and not self._may_step:
            self.cannot_guard(
                f"{type(optimizer).__name__}.step was called past Lightning, so its gradients were not checked. Call "
                "step(closure=...) on the optimizer that self.optimizers() returns or that optimizer_step is given."
            )

    def end_of_batch(self, stock: Callable[[], None]) -> None:
        """Give the loggers the count of skips in place of a skipped update's values, whether a row is due or not."""
        if not self.skipped:
            return stock()
        trainer = self.trainer
        count = self.fit.session.status().skipped
        with contextlib.ExitStack() as stack:
            for update in self.skipped:
                stack.enter_context(
                    update.logged.left_out(with_end_of_batch=trainer.lightning_module.automatic_optimization)
                )
            stock()
        return private_api.log_row(trainer, {SKIPPED_KEY: torch.tensor(float(count))})

    def note_skip(self, update: OptimizerStep) -> None:
        self.skipped.append(update)
        count = self.fit.session.status().skipped
        self.trainer.progress_bar_metrics[SKIPPED_KEY] = count
        self.trainer.callback_metrics[SKIPPED_KEY] = torch.tensor(float(count))

    def no_loss(self) -> Tensor:
        return torch.full((), math.nan, device=self.trainer.strategy.root_device)
