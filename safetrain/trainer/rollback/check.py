"""Whether the weights got worse or the data changed, found by replaying updates under earlier weights."""

from __future__ import annotations

import contextlib
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import torch
from torch import Tensor

from ...session import DivergenceEpisode
from ...state import nests, shards
from ..models.guarded_models import GuardedModels, RecordedUpdate
from ..models.model_state import on_host
from ..unit import TrainingUnit
from .kept_states import KeptState, optimized_weights

_EXPLAINED = 0.75  # The share of the excess loss that going back must remove. The rest may be a hard batch.
_CLEARLY = 0.25  # Of the loss. Two sets of sound weights differ by less on one batch.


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
        episode: DivergenceEpisode,
        latest: RecordedUpdate,
        first: SavedBatch | None,
        calm: SavedBatch | None,
    ) -> bool:
        """Whether the weights of `state` are better than the present ones, whatever the data.

        Args:
            state: The state to go back to.
            episode: What the loss was like before, and what it has done since.
            latest: The update of this step. If the earlier weights fail on it too, they are no help.
            first: The update that began the episode. If the earlier weights fail on it too, its data is the cause.
            calm: An update from before the episode. If the present weights do as well on it, they are sound.
        """
        others = [None if saved is None else saved.recalled() for saved in (first, calm)]
        present = [self._loss(update) for update in (*others, latest)]
        with self._weights_of(state):
            earlier = [*map(self._loss, others), self._loss(latest, is_last=True)]
        on_first, on_calm, on_latest = map(_compared, present, earlier)
        if on_latest is None:  # A loss function that cannot run twice leaves only the numbers.
            return episode.has_diverged
        if episode.had_lr_burst:
            return _undoes_the_burst(episode, *on_latest)
        return (
            _explains(episode, *on_latest)
            and (on_first is None or _explains(episode, *on_first))
            and (on_calm is None or _has_suffered(episode, *on_calm))
        )

    def _loss(self, update: RecordedUpdate | None, *, is_last: bool = False) -> float | None:
        """The update's loss under the present weights: Inf if the step fails, and None if it raises."""
        if update is None:
            return None
        session = self._guarded.session
        present = self._unit.step
        self._unit.step = update.step  # A loss function may well depend on the step.
        try:
            return session.trial_loss(update.loss_fn, update.batches, update.weights, update.name, is_last=is_last)
        finally:
            self._unit.step = present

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
    if then is None:
        return None
    return _Losses(math.inf if now is None else now, then)


def _copy(pairs: Sequence[tuple[Tensor, Tensor]]) -> None:
    for weight, value in pairs:
        shards.local(weight.data).copy_(shards.part_for(weight, value))


def _explains(episode: DivergenceEpisode, now: float, then: float) -> bool:
    """Whether a loss is bad, and the earlier weights take most of that away."""
    if not math.isfinite(then) or not episode.is_bad(now):
        return False
    if episode.is_wild(now):
        return abs(then) <= (1 - _EXPLAINED) * abs(now)
    return now - then >= _EXPLAINED * (now - episode.usual)


def _undoes_the_burst(episode: DivergenceEpisode, now: float, then: float) -> bool:
    """The cause is known. Weights that were blown up and are left guessing are worse even than untrained ones."""
    margin = _CLEARLY if episode.is_wild(episode.peak) else -_CLEARLY
    return episode.is_bad(now) and not episode.is_wild(then) and (math.isinf(now) or then <= now + margin * abs(now))


def _has_suffered(episode: DivergenceEpisode, now: float, then: float) -> bool:
    """Whether the loss has risen by half of a setback. The batch may be of a task with larger losses."""
    if not math.isfinite(then):  # It failed before the episode, and so shows nothing.
        return True
    return _explains(episode, now, then) or now - then > (episode.level - episode.usual) / 2
