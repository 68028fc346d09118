"""One step as a function: forward and backward that can be run again, from the same state and random numbers."""

from __future__ import annotations

import contextlib
import functools
import logging
import math
import traceback
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from ..diagnosis.blame import may_be_numerical
from ..diagnosis.watch import Watch, needs_the_compiler, uncompiled
from ..errors import ConfigurationError
from ..guard.learner import Learner
from ..parallel.ranks import ALONE, Ranks, not_averaging
from ..precision.promotion import Arithmetic
from ..state.losses import split_loss
from ..state.modules import LossCall
from ..state.random_state import RandomState
from ..state.snapshot import BatchSnapshot
from .backward import Backward
from .reading import Reading, combined, read

logger = logging.getLogger("safetrain")

LossFunction = Callable[[Any, Any], Any]
Weights = Sequence[float | Tensor] | Tensor


class BatchSpoiled(Exception):
    """A pass is needed again, but the loss function changed a batch of which there is no copy."""


class Passes:
    def __init__(
        self,
        learner: Learner,
        backward: Backward,
        loss_fn: LossFunction,
        batches: Sequence[Any],
        weights: Weights | None,
        *,
        copy_batches: bool,
    ) -> None:
        self.learner, self.batches = learner, batches
        self._backward, self._loss_fn = backward, loss_fn
        self._shares = _shares(weights, len(batches), learner)
        self.random_state = RandomState.capture(learner.device)
        self._batch_snapshot = BatchSnapshot(batches, copy=copy_batches)
        learner.buffers.capture()
        self._dirty = self._had_trials = False
        self.error: Exception | None = None
        """What `run` raised, if a bad value may have caused it."""
        self.trial_error: Exception | None = None
        self.state_flags: Sequence[Tensor] = ()
        self.first: Reading | None = None
        self.current: Reading | None = None
        """The reading of the gradients that the weights hold now, if they are fit to apply."""

    @property
    def batch_changed(self) -> bool:
        return self._batch_snapshot.changed

    def run(self, arithmetic: Arithmetic, scale: float, *watches: Watch | None) -> Reading:
        """A pass whose gradients can be applied."""
        self._prepare()
        watching = list(filter(None, watches)) if self.learner.can_be_watched else []
        try:
            loss, metrics = self._forward_and_backward(arithmetic, scale, watching, averaged=True)
        except Exception as error:
            unwatchable = bool(watching) and needs_the_compiler(error)
            numerical = may_be_numerical(error, promoted=bool(arithmetic.promotions))
            # With several ranks the others are waiting inside this pass, and cannot be called back.
            if self.learner.ranks.size > 1 or not (unwatchable or numerical):
                raise
            traceback.clear_frames(error.__traceback__)  # They hold the whole graph.
            if unwatchable:
                logger.warning(
                    "The step cannot run eagerly (%s), so audits will not see inside it.", type(error).__name__
                )
                self.learner.can_be_watched = False
                return self.run(arithmetic, scale)
            self.error, failed = self.error or error, Reading(scale, math.nan, math.nan, buffers_finite=True)
            self.first = self.first or failed
            return failed
        reading = self.read(scale, loss, metrics, self.learner.ranks)
        if not reading.buffers_finite and self.learner.ranks.any(self.learner.excuse_masks()):
            reading = self.read(scale, loss, metrics, self.learner.ranks)
        self.current, self.first = reading, self.first or reading
        return reading

    def trial(self, arithmetic: Arithmetic, scale: float, watch: Watch | None = None) -> Reading:
        """A pass to learn from. Each rank keeps its own gradients, and an error only makes the reading unhealthy."""
        self._prepare()
        self.trial_error, self._had_trials = None, True
        try:
            with uncompiled():
                loss, metrics = self._forward_and_backward(arithmetic, scale, [watch] if watch else [], averaged=False)
            reading = self.read(scale, loss, metrics, ALONE)
            reading.scaled_norms_on_device = ()
        except Exception as error:
            logger.debug("A trial pass failed.", exc_info=True)
            self.trial_error = error.with_traceback(None)
            reading = Reading(scale, math.nan, math.nan, buffers_finite=True)
        return combined(self.learner.ranks.gather(reading))

    def read(self, scale: float, loss: Tensor, metrics: dict[str, Any], ranks: Ranks) -> Reading:
        learner = self.learner
        return read(
            scale=scale,
            loss=loss,
            gradients=learner.gradients(),
            buffers=learner.checked_buffers(),
            state_flags=self.state_flags,
            metrics=metrics,
            ranks=ranks,
            device=learner.device,
        )

    def rewind(self) -> None:
        """Put back all that a pass changes."""
        self.learner.clear_gradients()
        self.current = None
        if self._dirty:
            self.learner.buffers.restore()
            self.random_state.restore(self.learner.device)
            self._batch_snapshot.restore()
            self._dirty = False

    def commit(self) -> None:
        """The update is made, so there is no going back."""
        self._dirty = False

    def abandon(self, arithmetic: Arithmetic) -> None:
        # Until its next averaged pass, DDP remembers which weights the trials used, and expects their gradients.
        if self._had_trials and self.learner.ranks.ddp is not None and self.learner.ranks.ddp.find_unused_parameters:
            with contextlib.suppress(BatchSpoiled):
                self.run(arithmetic, 1.0)
        self.rewind()

    def _prepare(self) -> None:
        if self.first is not None and self.learner.ranks.any(self._batch_snapshot.spoiled):
            raise BatchSpoiled
        self.rewind()
        self._dirty = True

    def _forward_and_backward(
        self, arithmetic: Arithmetic, scale: float, watches: list[Watch], *, averaged: bool
    ) -> tuple[Tensor, dict[str, Any]]:
        learner = self.learner
        total: Any = None
        metrics: dict[str, Any] = {}
        with torch.enable_grad(), arithmetic.installed(), contextlib.ExitStack() as watching:
            for watch in watches:
                watching.enter_context(watch.running())
            for index, batch in enumerate(self.batches):
                with self._averaging(averaged and index == len(self.batches) - 1):
                    with arithmetic.forward():
                        loss, others = self._call(batch)
                    loss = self._share_of(loss if loss.element_size() >= 4 else loss.float(), index)
                    for watch in watches:
                        watch.before_backward(loss)
                    if loss.requires_grad:
                        source = getattr(self._loss_fn, "__code__", type(self._loss_fn))
                        scaled = loss if scale == 1 else loss * scale
                        self._backward(scaled, learner.differentiated, learner.models[1:], source)
                total = loss.detach() if total is None else total + loss.detach()
                for name, value in others.items():
                    share = self._share_of(value, index)
                    metrics[name] = metrics[name] + share if name in metrics else share
        learner.masters.take_gradients()
        return total, metrics

    def _averaging(self, averaged: bool) -> contextlib.AbstractContextManager[None]:
        ddp = self.learner.ranks.ddp
        silent = self.learner.other_ddps + ([] if averaged or ddp is None else [ddp])
        return not_averaging(silent) if silent else contextlib.nullcontext()

    def _call(self, batch: Any) -> tuple[Tensor, dict[str, Any]]:
        ddp = self.learner.ranks.ddp
        if ddp is None or not isinstance(ddp.module, LossCall):
            return _evaluate(self._loss_fn, batch, self.learner.model)
        result: tuple[Tensor, dict[str, Any]] = ddp(functools.partial(_evaluate, self._loss_fn, batch))
        return result

    def _share_of(self, value: Any, index: int) -> Any:
        if self._shares is None:
            return value if len(self.batches) == 1 else value / len(self.batches)
        share = self._shares[index]
        # A micro-batch with no targets has the weight 0 and the loss 0/0.
        return torch.where(share == 0, 0.0, value * share)


def _evaluate(loss_fn: LossFunction, batch: Any, model: nn.Module) -> tuple[Tensor, dict[str, Any]]:
    return split_loss(loss_fn(model, batch))


def _shares(weights: Weights | None, count: int, learner: Learner) -> Tensor | None:
    """Each micro-batch's part in the weighted mean over all ranks, or None for a plain mean."""
    if not count:
        raise ConfigurationError("There is no batch. Call step(loss_fn, batch), with None if the loss needs none.")
    if weights is None:
        return None
    if len(weights) != count:
        raise ConfigurationError(f"There are {len(weights)} weights for {count} micro-batches. Give one for each.")
    numbers = [weight for weight in weights if not isinstance(weight, Tensor)]
    if not all(0 <= number < math.inf for number in numbers):
        raise ConfigurationError(f"The weights are {numbers}. Use finite numbers that are not negative.")
    if learner.ranks.size == 1 and len(numbers) == count and min(numbers) == max(numbers) > 0:
        return None
    shares = torch.stack([_on_device(weight, learner.device) for weight in weights])
    # DDP divides by the number of ranks, hence the mean.
    return shares / learner.ranks.gather_on_device(shares.sum()[None]).mean()


def _on_device(weight: float | Tensor, device: torch.device) -> Tensor:
    if isinstance(weight, Tensor):
        return weight.detach().reshape(()).to(device, torch.float32)
    return torch.full((), float(weight), device=device)
