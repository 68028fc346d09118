"""Whether the weights got worse or the data changed, found by replaying updates under earlier weights."""

from __future__ import annotations

import contextlib
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

import torch
from torch import Tensor, nn

from ...session import DivergenceEpisode
from ...state import nests, shards
from ..models.guarded_models import GuardedModels, RecordedUpdate
from ..models.model_state import KeptState, on_host, saved_outside_weights
from ..run import TrainerRun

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
        return cls(replace(update, batches=on_host(update.batches)), devices)

    def recalled(self) -> RecordedUpdate:
        devices = iter(self.devices)
        return replace(self.update, batches=nests.map_tensors(lambda t: t.to(next(devices)), self.update.batches))


def favours(
    run: TrainerRun,
    state: KeptState,
    episode: DivergenceEpisode,
    latest: RecordedUpdate,
    first: SavedBatch | None,
    calm: SavedBatch | None,
) -> bool:
    """Whether the weights of `state` are better than the present ones, whatever the data.

    It leaves everything as it found it. Every rank calls it, and comes to the same verdict.

    Args:
        run: The run whose weights are in doubt.
        state: The state to go back to.
        episode: What the loss was like before, and what it has done since.
        latest: The update of this step. If the earlier weights fail on it too, they are no help.
        first: The update that began the episode. If the earlier weights fail on it too, its data is the cause.
        calm: An update from before the episode. If the present weights do as well on it, they are sound.
    """
    others = [None if saved is None else saved.recalled() for saved in (first, calm)]
    present = [_loss(run, update) for update in (*others, latest)]
    with _weights_of(state, run.guarded):
        earlier = [*(_loss(run, update) for update in others), _loss(run, latest, is_last=True)]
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


def _loss(run: TrainerRun, update: RecordedUpdate | None, *, is_last: bool = False) -> float | None:
    """The update's loss under the present weights: Inf if the step fails, and None if it raises."""
    if update is None:
        return None
    session = run.guarded.session
    with run.as_at_step(update.step):
        return session.trial_loss(update.loss_fn, update.batches, update.weights, update.name, is_last=is_last)


@contextlib.contextmanager
def _weights_of(state: KeptState, guarded: GuardedModels) -> Iterator[None]:
    """Only what the optimizers move is swapped. A teacher or a buffer may be a part of the objective."""
    held = {id(weight) for group in guarded.all_groups() for weight in group["params"]}
    live = guarded.whole.state_dict(keep_vars=True)
    pairs = [(weight, state.weights[name]) for name, weight in live.items() if id(weight) in held]
    pairs += saved_outside_weights(guarded, state.rest)
    earlier = [(weight, saved) for weight, saved in pairs if not nn.parameter.is_lazy(saved)]
    present = [(weight, on_host(weight)) for weight, _ in earlier]
    try:
        _copy(earlier)
        yield
    finally:
        _copy(present)


def _compared(now: float | None, then: float | None) -> tuple[float, float] | None:
    """Wrecked weights can make the loss function raise. An update that raises under both shows nothing."""
    if then is None:
        return None
    return math.inf if now is None else now, then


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
