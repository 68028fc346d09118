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
from ...state.functions import replacing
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


class Updates:
    """Takes the precision plugin's place in the optimizer's step, and keeps a skip out of the logs.

    Its hooks, and those of a subclass, last until `undo` is closed.
    """

    def __init__(self, trainer: Any, fit: ProtectedFit, undo: contextlib.ExitStack) -> None:
        self.trainer = trainer
        self.fit = fit
        self.pass_: Pass | None = None
        self.is_guarding = False
        self.skipped: list[OptimizerStep] = []
        """The updates of this batch that were not applied."""
        self.clippings: list[Callable[[], None]] = []
        """What the user's own code has asked for in a pass, and has to wait for the check."""
        self._has_own_hooks = private_api.has_gradient_hooks(trainer)
        undo.callback(private_api.wrap_end_of_batch(trainer, fit.fallback.outer(self.end_of_batch)))
        for optimizer in trainer.optimizers:
            undo.enter_context(optimizer.register_step_pre_hook(self._refuse_unchecked_step))

    @contextlib.contextmanager
    def guarding(self) -> Iterator[None]:
        """Spans a batch. The core scales the loss, so Lightning's GradScaler rests."""
        self.skipped = []
        plugin = self.trainer.precision_plugin
        resting = replacing(plugin, "scaler", None) if hasattr(plugin, "scaler") else contextlib.nullcontext()
        with replacing(self, "is_guarding", True), resting:
            yield

    def decide(self, update: OptimizerStep) -> bool:
        """Whether to apply the update. The user's own hooks may spoil the gradients, so they run before the check."""
        if update.is_empty:  # A module that returns None at a NaN loss has spoiled its buffers by then.
            update.step.put_back_bad_buffers()
        hooks = functools.partial(self._run_hooks_and_clip, update) if self._has_own_hooks else None
        if update.is_empty or update.step.decide(hooks=hooks).applies:
            return True
        update.logged.mark_skipped()
        self.skipped.append(update)
        count = self.fit.session.status().skipped
        self.trainer.progress_bar_metrics[SKIPPED_KEY] = count
        self.trainer.callback_metrics[SKIPPED_KEY] = torch.tensor(float(count))
        return False

    def _run_hooks_and_clip(self, update: OptimizerStep) -> None:
        trainer = self.trainer
        with self.without_autocast():
            for clip in self.clippings:
                clip()
            private_api.run_hooks_and_clip(trainer.precision_plugin, trainer.lightning_module, update.optimizer)

    def apply(self, update: OptimizerStep, loss: Any, options: dict[str, Any]) -> Any:
        """Lightning's hooks, its clipping and the optimizer's step, on gradients that were found fit."""
        optimizer = update.optimizer
        losses = [loss]
        results: list[Any] = []

        def closure() -> Any:
            if not losses:
                raise ConfigurationError(
                    f"{type(optimizer).__name__} calls its closure more than once in a step, so the step cannot be "
                    "checked beforehand. Use an optimizer such as AdamW or SGD."
                )
            return losses.pop()

        def step() -> None:
            with replacing(self, "is_guarding", False):
                results.append(optimizer.step(closure=closure, **options))

        if update.is_empty:
            self._run_hooks_and_clip(update)
            step()
        else:
            if not self._has_own_hooks:
                update.step.unscale()
                self._run_hooks_and_clip(update)
            update.step.update(step)
        return results[0]

    def cannot_guard(self, why: str) -> None:
        """If it returns, Lightning's own code is to go on with the batch."""
        raise ConfigurationError(why)

    def _refuse_unchecked_step(self, optimizer: Any, *_: Any) -> None:
        if self.is_guarding:
            self.cannot_guard(
                f"{type(optimizer).__name__}.step was called past Lightning, so its gradients were not checked. Call "
                "step(closure=...) on the optimizer that self.optimizers() returns or that optimizer_step is given."
            )

    def end_of_batch(self, stock: Callable[[], None]) -> None:
        """Give the loggers the count of skips in place of a skipped update's values, whether a row is due or not."""
        is_automatic = self.trainer.lightning_module.automatic_optimization
        with contextlib.ExitStack() as stack:
            for update in self.skipped:
                stack.enter_context(update.logged.left_out(with_end_of_batch=is_automatic))
            stock()
        if self.skipped:
            private_api.log_row(self.trainer, {SKIPPED_KEY: torch.tensor(float(self.fit.session.status().skipped))})

    def without_autocast(self) -> torch.autocast:
        return torch.autocast(self.trainer.strategy.root_device.type, enabled=False)

    def no_loss(self) -> Tensor:
        return torch.full((), math.nan, device=self.trainer.strategy.root_device)
