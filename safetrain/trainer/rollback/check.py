"""Whether the weights got worse or the data changed, found by replaying updates under earlier weights."""

from __future__ import annotations

import contextlib
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import torch
from torch import Tensor

from ...replay.loss_function import add_batches
from ...replay.step import BatchSpoiled, Step, StepOptions
from ...state import nests, shards
from ..guarded_models import GuardedModels, RecordedUpdate
from ..unit import TrainingUnit
from .kept_states import KeptState, on_host, optimized_weights
from .trouble import Trouble

_EXPLAINED = 0.75  # The share of the excess loss that going back must remove. The rest may be a hard batch.
_CLEARLY = 0.25  # Of the loss. Two sets of sound weights differ by less on one batch.
_LEARNT = 0.5  # A batch whose loss has fallen this far is being learnt, and so is no garbage.


@dataclass(frozen=True)
class SavedBatch:
    """An update that can be replayed later. Its batches wait in host memory."""

    update: RecordedUpdate
    devices: Sequence[torch.device]

    @classmethod
    def of(cls, update: RecordedUpdate) -> SavedBatch:
        devices = [tensor.device for tensor in nests.tensors_in(update.batches)]
        return cls(replace(update, batches=nests.map_tensors(on_host, update.batches)), devices)

    def recalled(self) -> RecordedUpdate:
        devices = iter(self.devices)
        return replace(self.update, batches=nests.map_tensors(lambda t: t.to(next(devices)), self.update.batches))


class _Losses(NamedTuple):
    """One update's loss under the present weights, and under the earlier ones."""

    now: float
    then: float


class RollbackCheck:
    """Replays updates, and leaves everything as it found it. Every rank runs it, and comes to the same verdict."""

    def __init__(self, unit: TrainingUnit, guarded: GuardedModels) -> None:
        self._unit = unit
        self._guarded = guarded

    def favours(
        self,
        state: KeptState,
        trouble: Trouble,
        latest: RecordedUpdate,
        first: SavedBatch | None,
        calm: SavedBatch | None,
    ) -> bool:
        """Whether the weights of `state` are better than the present ones, whatever the data.

        Args:
            state: The state to go back to.
            trouble: What the loss was like before, and what it has done since.
            latest: The update of this step. If the earlier weights fail on it too, they are no help.
            first: The update that began the trouble. If the earlier weights fail on it too, its data is the cause.
            calm: An update from before the trouble. If the present weights do as well on it, they are sound.
        """
        updates = [latest, *(None if witness is None else witness.recalled() for witness in (first, calm))]
        present = [None if update is None else self._loss(update) for update in updates]
        with self._weights_of(state):
            earlier = [None if update is None else self._loss(update) for update in updates]
            self._loss(latest, only_to_close=True)
        on_latest, on_first, on_calm = map(_compared, present, earlier)
        if on_latest is None:  # A loss function that cannot run twice leaves only the numbers.
            return trouble.diverged
        if trouble.episode_is_over:
            is_unlearnt = on_first is not None and abs(on_first.now) > _LEARNT * abs(on_first.then)
            return is_unlearnt and on_latest.now - on_latest.then > _CLEARLY * abs(on_latest.then)
        if trouble.lr_burst:
            return _undoes_the_burst(trouble, *on_latest)
        return (
            _explains(trouble, *on_latest)
            and (on_first is None or _explains(trouble, *on_first))
            and (on_calm is None or _has_suffered(trouble, *on_calm))
        )

    def _loss(self, update: RecordedUpdate, *, only_to_close: bool = False) -> float | None:
        """The update's loss under the present weights: Inf if the step fails, and None if it raises."""
        unit = self._unit
        engine = self._guarded.engines[update.name]
        if only_to_close and not engine.trained.strategy.trials_need_closing:
            return None
        step = Step(engine.trained, StepOptions(copy_batches=True))
        # A loss function may well depend on the step.
        present = unit.step
        unit.step = update.step
        try:
            add_batches(step, update.loss_fn, update.batches, update.weights)
            stats = step.trial(engine.precision_plan, 1.0)
            if only_to_close:
                step.abandon(engine.precision_plan)
        except BatchSpoiled:
            return None
        finally:
            unit.step = present
            step.rewind()
        return None if stats.raised else stats.loss if stats.healthy else math.inf

    @contextlib.contextmanager
    def _weights_of(self, state: KeptState) -> Iterator[None]:
        """Only what the optimizers move is swapped. A teacher or a buffer may be a part of the objective."""
        pairs = optimized_weights(self._guarded, state)
        present = [on_host(weight) for weight, _ in pairs]
        try:
            _copy(pairs)
            yield
        finally:
            _copy([(weight, saved) for (weight, _), saved in zip(pairs, present, strict=True)])


def _compared(now: float | None, then: float | None) -> _Losses | None:
    """Wrecked weights can make the loss function raise. An update that raises under both shows nothing."""
    return None if then is None else _Losses(math.inf if now is None else now, then)


def _copy(pairs: Sequence[tuple[Tensor, Tensor]]) -> None:
    for weight, value in pairs:
        shards.local(weight.data).copy_(shards.part_for(weight, value))


def _explains(trouble: Trouble, now: float, then: float) -> bool:
    """Whether a loss is bad, and the earlier weights take most of that away."""
    if not math.isfinite(then) or not trouble.is_bad(now):
        return False
    if trouble.is_wild(now):
        return abs(then) <= (1 - _EXPLAINED) * abs(now)
    return now - then >= _EXPLAINED * (now - trouble.usual)


def _undoes_the_burst(trouble: Trouble, now: float, then: float) -> bool:
    """The cause is known. Weights that were blown up and are left guessing are worse even than untrained ones."""
    margin = _CLEARLY if trouble.is_wild(trouble.highest) else -_CLEARLY
    return trouble.is_bad(now) and not trouble.is_wild(then) and (math.isinf(now) or then <= now + margin * abs(now))


def _has_suffered(trouble: Trouble, now: float, then: float) -> bool:
    """Whether the loss has risen by half of a setback. The batch may be of a task with larger losses."""
    if not math.isfinite(then):  # It failed before the trouble, and so shows nothing.
        return True
    return _explains(trouble, now, then) or now - then > (trouble.level - trouble.usual) / 2
