"""Tells a run that is running away from one that is merely noisy, by its loss, gradient norm and learning rate.

The numbers alone cannot tell bad weights from new data. So any sign opens an episode, which only keeps earlier states
from being dropped and lets a loop replay batches under them. Few episodes go on to count as a divergence.
"""

from __future__ import annotations

import math
from collections import deque
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any

from .episode import FOLLOWED, LEAP, LR_BURST, PATIENCE, DivergenceEpisode
from .history import (
    LASTING,
    LATELY,
    NOISE_MARGIN,
    OPENING,
    SAME_LEVEL,
    SMALLEST_OPENING,
    SOME_HISTORY,
    WINDOW,
    LossHistory,
)
from .spikes import Spike, SpikeMemory

OVERFLOWS = ("forward_overflow", "gradient_overflow")
"""The kinds of incident that weights which have grown too large lead to."""
_FAULTS_OF_THE_BATCH = ("bad_input", "not_reproduced")

_VERSION = 1  # Of the stored episode. Raise it whenever a field of DivergenceEpisode comes, goes or changes meaning.

_WARM_UP_BURST = 50  # A warm-up multiplies the rate in its first steps.
_MARGIN = 2  # Steps. The update that did the harm came before the step that showed it.

# The first batch against the next two. One update can lower a loss a lot, so it gets more room than a later spike.
_FIRST_LOSS = 1e4
_FIRST_GRADIENT = 300
_FIRST_GRADIENT_ALONE = 1e6  # Zero-initialised layers change the gradient's size by less in their first updates.
_LONGEST_UPDATE = 10  # No sound first update moves the weights further than this.

# Times the loss of an untrained model. A GAN's losses start near 0, and may soon be in the hundreds.
_HIGH = 3
_FAR = 100
_NONSTATIONARY_FAR = 1e3
_BLOWN_UP = 1e3
_NONSTATIONARY_BLOWN_UP = 1e6
_FAR_GONE = 1e5  # So high up, slow growth is no drift either.
_BEYOND_ANY_TASK = 1e10

_GROWTH = 3  # A loss that has jumped to a new objective's level does not go on to grow this much.
_RUNAWAY_GRADIENT = 5  # Weights that grow give larger gradients. An added constant does not.
_GRADIENT_SHOCK = 20  # Times the largest recent norm: large enough to knock the weights out of their minimum.


@dataclass(frozen=True)
class Alarm:
    """Harm that earlier updates have done."""

    detail: str
    is_first_batch: bool = False


@dataclass
class DivergenceMonitor:
    """Follows one optimizer's steps. It is shown only what all ranks share, so all come to the same conclusions."""

    history: LossHistory = field(default_factory=LossHistory)
    spikes: SpikeMemory = field(default_factory=SpikeMemory)
    episode: DivergenceEpisode | None = None
    undone_until: int = 0
    """What came before this step was undone by a rollback, and cannot be the cause of a later episode."""

    @property
    def has_little_history(self) -> bool:
        return self.history.seen < SOME_HISTORY

    @property
    def diverged_at(self) -> int | None:
        """The step from which the weights are wrecked, if they are."""
        return self.episode.since if self.episode is not None and self.episode.has_diverged else None

    def spike_in(
        self, loss: float, norm: float, *, nonstationary: bool = False, max_grad_norm: float | None = None
    ) -> Spike | None:
        """Judge a finite step before it is applied. `nonstationary` is for a loss with no level, such as a GAN's."""
        return self.spikes.examine(loss, norm, self.history, nonstationary=nonstationary, max_grad_norm=max_grad_norm)

    def observe(
        self,
        step: int,
        loss: float,
        norm: float = 0.0,
        lr: float = 0.0,
        *,
        nonstationary: bool = False,
        spike: Spike | None = None,
        skipped_for: str | None = None,
    ) -> Alarm | None:
        """Take in one step, with what `spike_in` made of it. `skipped_for` is the kind of incident that cost it."""
        history = self.history
        has_failed = not math.isfinite(loss) or (skipped_for is not None and spike is None)
        if has_failed and not self._may_be_the_weights(skipped_for):
            return None
        is_ordinary = not has_failed and spike is None
        alarm = None
        if is_ordinary:
            history.signed |= loss < 0
            if len(history.losses) == 2 and not nonstationary:
                alarm = self._spoiled_start(step, loss, norm)
            if history.seen < OPENING:
                history.widen_opening(loss, norm)
        # Most steps are too near to the earlier ones to give any sign.
        is_familiar = abs(loss) <= _HIGH * history.opening_loss and norm <= max(self.spikes.peak_norms)
        is_familiar = is_familiar and lr <= LR_BURST * history.highest_lr
        if history.seen and not (is_ordinary and is_familiar and self.episode is None):
            seen = _Observation(step, math.inf if has_failed else loss, norm, lr, nonstationary, spike, skipped_for)
            alarm = self._follow(seen) or alarm
        if is_ordinary:
            history.add(loss, norm)
            self.spikes.accept(loss, norm)
        history.lr = lr
        episode = self.episode
        if episode is None or not (episode.had_lr_burst and episode.watch_left):  # Or a burst would pass for normal.
            history.highest_lr = max(history.highest_lr, lr)
        return alarm

    def _may_be_the_weights(self, failure: str | None) -> bool:
        if failure in OVERFLOWS:
            return True
        episode = self.episode
        if episode is None or episode.has_settled or failure in _FAULTS_OF_THE_BATCH:
            return False
        return episode.had_lr_burst or not episode.is_back

    def _spoiled_start(self, step: int, loss: float, norm: float) -> Alarm | None:
        """The first batch has nothing to be compared with until two more have been seen."""
        history = self.history
        first, second = history.losses
        first_norm, second_norm = history.norms
        usual = max(second, loss)
        usual_norm = max(second_norm, norm)
        if not (0 < usual < SAME_LEVEL * min(second, loss) and first_norm > _FIRST_GRADIENT * usual_norm):
            return None
        # To explain the fall, one update would have had to move the weights by first / first_norm.
        unexplained = first / first_norm >= max(_LONGEST_UPDATE, history.highest_lr * first_norm)
        in_gradient = first < SAME_LEVEL * usual and first_norm > _FIRST_GRADIENT_ALONE * usual_norm > 0
        if not (in_gradient or (first > _FIRST_LOSS * usual and unexplained)):
            return None
        history.losses.popleft()
        history.norms.popleft()
        history.first_loss = second
        history.opening_loss = usual
        history.opening_norm = usual_norm
        self.spikes.restart(history)
        if history.seen > 2:  # A rollback has undone that update already.
            return None
        detail = f"The first batch had a loss of {first:.4g} and a gradient norm of {first_norm:.4g}"
        detail += f", against at most {usual:.4g} and {usual_norm:.4g} for the next two."
        self.episode = replace(self._new_episode(step - 2, step - 2), is_first_batch=True, detail=detail)
        return Alarm(detail, is_first_batch=True)

    def _follow(self, seen: _Observation) -> Alarm | None:
        """Open an episode at a sign, count the step in it, and close it once the loss is back."""
        is_high = abs(seen.loss) > _HIGH * (self.history.opening_loss or SMALLEST_OPENING)
        is_burst = self._is_a_burst(seen.lr) and not self._is_a_burst(self.history.lr)
        is_shock = self._is_a_shock(seen)
        if self.episode is None and not (is_high or is_burst or is_shock or seen.spike):
            return None
        is_jump = is_burst or is_shock or seen.spike is not None or self._is_a_jump(seen)
        episode = self.episode
        if episode is None or self._begins_another(episode, seen, is_burst=is_burst, is_jump=is_jump):
            is_in_this_update = is_burst or (seen.spike is not None and not seen.spike.in_loss)
            episode = self._new_episode(seen.step, seen.step if is_in_this_update else seen.step - _MARGIN)
            if seen.nonstationary or (self.history.signed and not is_burst):
                episode.level = math.inf
        if is_jump and not episode.had_jump:
            episode.had_jump = True
            if math.isinf(episode.level):  # Such a loss may have drifted far since the episode began.
                episode.size = self.history.size()
        if is_burst or (is_shock and not episode.watch_left):
            self._watch_for_a_setback(episode, seen, is_burst=is_burst)
        if seen.spike is not None:
            episode.detail = seen.spike.detail
        episode.follow(seen.loss, seen.lr, applied=seen.skipped_for is None, is_high=is_high)
        self.episode = None if episode.is_over else episode
        detail = self._runaway(episode, seen) or _setback(episode)
        if detail is None or episode.has_diverged or episode.is_cleared:
            return None
        self.episode = episode
        episode.has_diverged = True
        episode.had_jump = True
        episode.calm = 0
        episode.detail = detail
        return Alarm(detail)

    def _is_a_burst(self, lr: float) -> bool:
        factor = _WARM_UP_BURST if self.has_little_history else LR_BURST
        return self.history.seen > 1 and lr > factor * self.history.highest_lr > 0

    def _is_a_shock(self, seen: _Observation) -> bool:
        history = self.history
        if not math.inf > seen.norm > max(self.spikes.peak_norms) or math.isinf(seen.loss):
            return False
        has_a_level = history.seen >= LATELY and not (seen.nonstationary or history.signed)
        return has_a_level and seen.norm > _GRADIENT_SHOCK * max(history.norms) > 0

    def _is_a_jump(self, seen: _Observation) -> bool:
        if math.isinf(seen.loss):
            return seen.skipped_for in OVERFLOWS
        return not (seen.nonstationary or self.history.signed) and seen.loss > SAME_LEVEL * self.history.size()

    @staticmethod
    def _begins_another(episode: DivergenceEpisode, seen: _Observation, *, is_burst: bool, is_jump: bool) -> bool:
        """Whether this step is news, and is better measured against the latest losses."""
        if episode.has_diverged:  # A wreck keeps giving signs, and the first matters most.
            return False
        if episode.is_suspect:
            return is_burst and not episode.had_lr_burst
        return is_burst or math.inf > abs(seen.loss) > LEAP * episode.peak or (is_jump and episode.has_settled)

    def _new_episode(self, since: int, sound_until: int) -> DivergenceEpisode:
        history = self.history
        return DivergenceEpisode(
            since=since,
            sound_until=max(sound_until, self.undone_until),
            usual=history.usual(),
            level=history.setback_level(),
            size=history.size(),
            calm_lr=history.highest_lr,
        )

    def _watch_for_a_setback(self, episode: DivergenceEpisode, seen: _Observation, *, is_burst: bool) -> None:
        episode.watch_left = FOLLOWED
        episode.had_lr_burst |= is_burst
        episode.setback_level = math.inf if seen.nonstationary else self.history.setback_level()
        if not is_burst:  # A loss that was high before this gradient was applied is not its doing.
            episode.setback_level = max(episode.setback_level, (1 + NOISE_MARGIN) * seen.loss)

    def _runaway(self, episode: DivergenceEpisode, seen: _Observation) -> str | None:
        """A loss far above an untrained model's that exploded, or still grows. One that jumped and stayed is not."""
        history = self.history
        if math.isinf(seen.loss):
            episode.steps_blown_up += episode.steps_blown_up > 0
            if episode.is_lasting and abs(episode.last_finite_loss) > SAME_LEVEL * episode.size:
                return f"The loss grew from {episode.usual:.4g} to {episode.peak:.4g}, and now the steps fail."
            return None
        nonstationary = seen.nonstationary or history.signed
        # This comes first, or the leaps that an early explosion is spared would make one wild batch a runaway.
        keeps_growing = self._keeps_growing(episode, abs(seen.loss), seen.norm, nonstationary=nonstationary)
        has_exploded = self._has_exploded(episode, seen.loss, nonstationary=nonstationary)
        if not (has_exploded or keeps_growing):
            return None
        detail = f"The loss has grown from {history.opening_loss:.4g} to {seen.loss:.4g}"
        return f"{detail}, and the gradient norm from {history.opening_norm:.4g} to {seen.norm:.4g}."

    def _has_exploded(self, episode: DivergenceEpisode, loss: float, *, nonstationary: bool) -> bool:
        """It got very high at once, or in quick leaps. A new objective raises a loss once, and a curriculum slowly."""
        height = loss / max(self.history.opening_loss, SMALLEST_OPENING)
        if height <= (_NONSTATIONARY_BLOWN_UP if nonstationary else _BLOWN_UP):
            episode.steps_blown_up = 0
            return False
        episode.steps_blown_up += 1
        if self.history.seen < OPENING or height > _BEYOND_ANY_TASK:
            episode.leaps = LASTING
        return episode.steps_blown_up >= LASTING and episode.leaps >= LASTING

    def _keeps_growing(self, episode: DivergenceEpisode, loss: float, norm: float, *, nonstationary: bool) -> bool:
        history = self.history
        if not loss > (_NONSTATIONARY_FAR if nonstationary else _FAR) * history.opening_loss > 0:
            episode.steps_far = 0
            episode.first_far_loss = 0.0
            return False
        episode.steps_far += 1
        if episode.steps_far <= LASTING:
            episode.first_far_loss = max(episode.first_far_loss, loss)
        if norm <= _RUNAWAY_GRADIENT * history.opening_norm or (nonstationary and history.seen < LATELY):
            return False
        sizes = [abs(each) for each in history.losses]
        # A loss that drifts steadily, as a generator's does, at most doubles in half a window.
        is_far_gone = loss > _FAR_GONE * history.opening_loss and not nonstationary
        pace = 1 + NOISE_MARGIN if is_far_gone else LEAP
        is_fast = loss >= pace * max(sizes[: max(1, len(sizes) // 2)])
        has_leapt_again = episode.leaps >= LASTING and episode.steps_since_leap == 0
        return is_fast and (has_leapt_again or min(loss, *sizes[1 - LASTING :]) >= _GROWTH * episode.first_far_loss)

    def take_over_from(self, undone: DivergenceMonitor, step: int) -> None:
        """A rollback after `step` has put this earlier memory in the place of `undone`."""
        self.undone_until = step + 1
        if self.episode is not None and not self.episode.has_settled:
            self.episode = None
        if self.history.seen or not undone.history.seen:
            return
        # With no history at all, a burst that goes on would pass for normal.
        later = undone.history
        self.history = replace(
            later,
            losses=deque([later.first_loss], WINDOW),
            norms=deque([later.opening_norm], WINDOW),
            seen=max(later.seen, 3),  # The first update is undone, and raises no alarm any more.
            lr=later.highest_lr,
        )
        self.spikes.restart(self.history)

    def state_dict(self) -> dict[str, Any]:
        episode = None if self.episode is None else dict(vars(self.episode))
        rules = {"version": _VERSION, "episode": episode, "undone_until": self.undone_until}
        return self.history.state_dict() | {"spikes": self.spikes.state_dict()} | rules

    @classmethod
    def from_state_dict(cls, state: Mapping[str, Any]) -> DivergenceMonitor:
        """The measurements are always taken over. What another version of the rules made of them is not."""
        monitor = cls(LossHistory.from_state_dict(state))
        if "spikes" in state:
            monitor.spikes = SpikeMemory.from_state_dict(state["spikes"])
        else:
            monitor.spikes.restart(monitor.history)
        if state.get("version") == _VERSION:
            monitor.undone_until = state["undone_until"]
            monitor.episode = state["episode"] and DivergenceEpisode(**state["episode"])
        return monitor


@dataclass(slots=True)
class _Observation:
    """The arguments of `observe`. The loss is Inf if the step failed."""

    step: int
    loss: float
    norm: float
    lr: float
    nonstationary: bool
    spike: Spike | None
    skipped_for: str | None


def _setback(episode: DivergenceEpisode) -> str | None:
    """A model can be wrecked with no large loss, as when a classifier falls back to guessing."""
    if episode.steps_set_back < PATIENCE and not (episode.had_lr_burst and episode.is_lasting):
        return None
    now = f"the loss is {episode.loss:.4g}" if math.isfinite(episode.loss) else "the steps fail"
    return f"After a jump of the learning rate or the gradient norm, {now}. It was near {episode.usual:.4g} before."
