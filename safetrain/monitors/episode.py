"""A stretch of steps in which one optimizer's loss is not as it was."""

from __future__ import annotations

import math
from dataclasses import dataclass

from .history import LASTING

PATIENCE = 5  # Steps in a row, for a loss that is only somewhat high. Noise does not stay up for so long.
LEAP = 4  # A loss of this many times the episode's peak is a new peak.
FOLLOWED = 100  # Steps. Harm that shows later has another cause, and a loss that has not grown by then has settled.
LR_BURST = 4  # Times the highest learning rate so far.
_WILD = 20  # Times the earlier losses. No batch is that much harder than the others.
_LEAP_STEPS = 10  # Leaps that are further apart are those of a curriculum.
_CALM = 10  # Ordinary steps that end an episode.
_BAD_STEP_COST = 2  # In ordinary steps, so that a rare hard task does not keep an episode open.


@dataclass(kw_only=True)
class DivergenceEpisode:
    """From the first sign that the weights may be harmed until the loss is back. Most are only new or hard data."""

    since: int
    sound_until: int
    """The last step before which the state can be trusted."""

    # What things were like before.
    usual: float
    level: float
    """The loss of a model that has lost half of what it had learnt. Inf where a higher loss need not be worse."""
    size: float
    """The largest magnitude of the loss."""
    calm_lr: float

    # The signs so far.
    had_jump: bool = False
    """Whether the loss, the gradient or the rate jumped. A loss that only creeps up may be meant to."""
    had_lr_burst: bool = False
    is_first_batch: bool = False
    """Whether the run's very first update was a spike."""
    detail: str | None = None
    """The words of the latest spike or alarm."""
    setback_level: float = math.inf
    """After a jump of the rate or the gradient, a loss that stays above this has been set back by it."""
    watch_left: int = 0
    """For how many more steps that holds."""

    # What the loss has done since.
    steps: int = 0
    skipped: int = 0
    loss: float = 0.0
    """The latest, or Inf if that step failed."""
    last_finite_loss: float = 0.0
    lr: float = 0.0
    peak: float = 0.0
    leaps: int = 0
    steps_since_leap: int = 0
    steps_bad: int = 0
    """This and the next three count steps in a row."""
    steps_set_back: int = 0
    steps_far: int = 0
    steps_blown_up: int = 0
    first_far_loss: float = 0.0
    calm: int = 0
    is_back: bool = False
    """Whether the latest loss was an ordinary one."""

    # The verdicts.
    has_diverged: bool = False
    """Whether the numbers speak against the weights, and no replay for them."""
    cleared_at: int | None = None
    """Its `steps` when replays last showed that the weights are not at fault."""

    def is_wild(self, loss: float) -> bool:
        return not math.isfinite(loss) or (self.had_jump and abs(loss) > _WILD * self.size > 0)

    def is_bad(self, loss: float) -> bool:
        return self.is_wild(loss) or (self.had_jump and loss > self.level)

    @property
    def is_lasting(self) -> bool:
        """Whether the loss has been bad for longer than chance explains."""
        return self.steps_bad >= (LASTING if self.is_wild(self.loss) else PATIENCE)

    @property
    def is_cleared(self) -> bool:
        return self.cleared_at is not None

    @property
    def has_settled(self) -> bool:
        """Whether the loss seems to stay where it is now."""
        return self.steps_since_leap > FOLLOWED and not self.watch_left

    @property
    def is_suspect(self) -> bool:
        """Whether it is still open what the episode comes to."""
        return not (self.is_cleared or self.has_settled)

    @property
    def may_have_harmed(self) -> bool:
        """Whether a state from before it is worth keeping."""
        return self.is_suspect or (self.had_jump and not self.is_cleared)

    @property
    def is_blown_up(self) -> bool:
        """Whether the latest losses are beyond all doubt those of a wreck."""
        return self.has_diverged and self.steps_blown_up >= LASTING

    @property
    def lr_is_bursting(self) -> bool:
        return self.had_lr_burst and self.lr > LR_BURST * self.calm_lr

    @property
    def is_over(self) -> bool:
        return self.calm >= _CALM and not self.watch_left

    def follow(self, loss: float, lr: float, *, applied: bool, is_high: bool) -> None:
        """Count one step. `is_high` says whether its loss is well above that of an untrained model."""
        self.steps += 1
        self.skipped += not applied
        self.loss = loss
        if math.isfinite(loss):
            self.last_finite_loss = loss
        self.lr = lr
        self.steps_since_leap += 1
        if self.steps_since_leap > _LEAP_STEPS:
            self.leaps = 0
        if math.inf > abs(loss) > LEAP * self.peak:
            self.peak = abs(loss)
            self.leaps += is_high
            self.steps_since_leap = 0
        self.steps_bad = self.steps_bad + 1 if self.is_bad(loss) else 0
        self.steps_set_back = self.steps_set_back + 1 if self.watch_left and loss > self.setback_level else 0
        self.watch_left = max(self.watch_left - 1, 0)
        self.is_back = not self.steps_bad and (self.had_jump or not is_high)
        self.calm = min(self.calm + 1, _CALM) if self.is_back else max(self.calm - _BAD_STEP_COST, 0)
        if self.calm >= _CALM:
            self.has_diverged = False

    def clear(self) -> None:
        """Replays have shown that earlier weights do no better."""
        self.cleared_at = self.steps
        self.has_diverged = False
