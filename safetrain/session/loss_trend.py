"""Whether a run's loss has blown up and not come back."""

from __future__ import annotations

import math
from dataclasses import dataclass

from ..monitors.divergence import Alarm, DivergenceMonitor, Sign

_OPENING = 5  # Steps that show the loss of an untrained model.
_OPENING_SPREAD = 10  # A larger loss within the opening is a blow-up already.
_SMALLEST_OPENING = 0.1  # A loss that starts near 0, as a distance from the initial model does, is no yardstick.
_HIGH = 3  # Times the opening loss, which a sound model rarely exceeds by so much on the same task.
_FAR = 1000  # Times the opening loss.
_UNSTEADY_FAR = 1e6  # A GAN's losses start near 0, and may soon be in the hundreds.
_BEYOND_ANY_TASK = 1e10  # Times the opening loss. However slowly it got there, no curriculum does that.
_LEAP = 4
_LEAP_STEPS = 10
_LEAPS = 3  # A new objective raises the loss once, and a curriculum slowly.
_LASTING = 3  # Steps in a row. One or two are hard batches.
_CALM = 5  # Steps in a row with an ordinary loss, which end a divergence.
_NEWEST = 0.05  # The weight of the newest loss in the usual one.


@dataclass
class LossTrend:
    """Follows one optimizer's loss. It needs only the losses, so it serves every way in."""

    seen: int = 0
    opening: float = 0.0
    """The largest magnitude in the first few steps."""
    usual: float = 0.0
    """A moving average of the losses outside any stretch of high ones."""
    signed: bool = False
    """Whether the loss has been negative, so that its size says little."""
    since: int | None = None
    """The step at which the present stretch of high losses began."""
    level: float = math.inf
    """Above this, a loss belongs to that stretch."""
    peak: float = 0.0
    peak_step: int = 0
    leaps: int = 0
    far_in_a_row: int = 0
    calm: int = 0
    has_diverged: bool = False

    @classmethod
    def going_on_from(cls, observer: DivergenceMonitor) -> LossTrend:
        """For a host's checkpoint, which holds no trend. The engine's monitor remembers how the run began."""
        if observer.seen <= _OPENING:
            return cls()
        return cls(
            seen=observer.seen, opening=observer.opening_loss, usual=observer.levels()[0], signed=observer.signed
        )

    @property
    def diverged_at(self) -> int | None:
        """The step from which the weights are wrecked, if they are."""
        return self.since if self.has_diverged else None

    @property
    def is_far_off(self) -> bool:
        """Whether the latest losses are beyond all doubt those of a wreck."""
        return self.has_diverged and self.far_in_a_row >= _LASTING

    def observe(self, step: int, loss: float, *, is_unsteady: bool = False) -> None:
        """Take in the loss of one step, applied or not. `is_unsteady` is for one with no level, as a GAN's."""
        self.signed |= -math.inf < loss < 0
        if math.isfinite(loss):
            self._follow(step, loss, _UNSTEADY_FAR if is_unsteady or self.signed else _FAR)
        elif self.far_in_a_row:  # It has outgrown its dtype. On its own, such a loss is a bad batch.
            self.far_in_a_row += 1
            self.leaps += 1
        if self.far_in_a_row >= _LASTING and self.leaps >= _LEAPS:
            self._note_divergence()

    def _note_divergence(self) -> None:
        self.has_diverged = True
        # A wreck often settles at the loss of an untrained model, which is no recovery.
        self.level = min(self.level, max(2 * self.usual, (self.usual + self.opening) / 2))

    def heed_alarm(self, step: int, alarm: Alarm | None, monitor: DivergenceMonitor) -> None:
        """Count what the engine's monitor has just found from the gradients and the learning rate as well."""
        sign = None if alarm is None else alarm.sign
        if sign is Sign.SETBACK:
            self.level = min(self.level, monitor.setback_level)
            began = step - (monitor.shock_age or 0)
            self.since = began if self.since is None else min(self.since, began)
        if sign in (Sign.SETBACK, Sign.RUNAWAY) and self.since is not None:
            self._note_divergence()

    def forget_stretch(self) -> None:
        """The loss is back, or the weights are earlier ones again."""
        self.since = None
        self.level = math.inf
        self.peak = 0.0
        self.leaps = self.far_in_a_row = self.calm = 0
        self.has_diverged = False

    def _follow(self, step: int, loss: float, far: float) -> None:
        self.seen += 1
        is_opening = self.seen <= _OPENING
        yardstick = max(self.opening, _SMALLEST_OPENING)
        if is_opening and (not self.opening or abs(loss) < _OPENING_SPREAD * yardstick):
            self.opening = max(self.opening, abs(loss))
            yardstick = max(self.opening, _SMALLEST_OPENING)
        self.far_in_a_row = self.far_in_a_row + 1 if loss > far * yardstick else 0
        if loss <= min(self.level, _HIGH * yardstick):
            self.calm += 1
            if not self.has_diverged or self.calm >= _CALM:
                self.forget_stretch()
                self.usual += max(_NEWEST, 1 / self.seen) * (loss - self.usual)
            return
        self.calm = 0
        if self.since is None:
            self.since = step
        if step - self.peak_step > _LEAP_STEPS:
            self.leaps = 0
        if loss > _LEAP * self.peak:
            self.leaps += 1
            self.peak = loss
            self.peak_step = step
        if (is_opening and self.far_in_a_row) or loss > _BEYOND_ANY_TASK * yardstick:
            self.leaps = _LEAPS
