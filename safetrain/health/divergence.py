"""Tells a run that is finite but running away from one that is merely noisy, by its loss and gradient norm."""

from __future__ import annotations

import statistics
from collections import deque
from dataclasses import dataclass, field
from typing import Any

_WINDOW = 50
_OPENING = 5
_NEW_NORMAL_AFTER = 100


@dataclass(frozen=True)
class Alarm:
    detail: str
    sudden: bool
    """A spike, which one batch can cause. Otherwise the weights themselves have gone bad."""
    age: int = 0
    """How many steps ago the harm was done, if that is known."""


@dataclass
class DivergenceWatch:
    """Every threshold is relative to the largest values of late and of the start, so a loss near 0 is no baseline."""

    losses: deque[float] = field(default_factory=lambda: deque(maxlen=_WINDOW))
    norms: deque[float] = field(default_factory=lambda: deque(maxlen=_WINDOW))
    seen: int = 0
    first_loss: float = 0.0
    opening_loss: float = 0.0
    """The largest magnitude in the first few steps."""
    opening_norm: float = 0.0
    signed: bool = False
    highest_lr: float = 0.0
    lr: float = 0.0
    alarms_in_a_row: int = 0
    shock_age: int | None = None
    """Steps since a jump of the learning rate or the gradient norm, while its effect is watched."""
    setback_level: float = 0.0
    steps_set_back: int = 0

    @property
    def lr_is_bursting(self) -> bool:
        factor = 4 if self.seen >= 2 * _OPENING else 50  # A warm-up multiplies the rate in its first steps.
        return self.seen >= 2 and self.lr > factor * self.highest_lr > 0

    def observe(self, loss: float, norm: float, lr: float, *, restless: bool) -> Alarm | None:
        """Judge a step before it is applied. `restless` is for a loss with no steady level, such as a GAN's."""
        self.lr = lr
        alarm = None if restless else self._spoiled_start(loss, norm)
        if alarm is None and self.seen >= (3 if restless else 1):
            setback = None if restless else self._setback(loss, norm)
            restless |= self.signed or loss < 0
            alarm = self._spike(abs(loss), norm, restless) or setback or self._runaway(abs(loss), norm, restless)
        self.alarms_in_a_row = self.alarms_in_a_row + 1 if alarm else 0
        if alarm is None or not alarm.sudden or self.alarms_in_a_row > _NEW_NORMAL_AFTER:
            self._accept(loss, norm)
        return alarm

    def _accept(self, loss: float, norm: float) -> None:
        self.losses.append(loss)
        self.first_loss = self.first_loss if self.seen else loss
        self.norms.append(norm)
        self.signed |= loss < 0
        if self.shock_age is None:
            self.highest_lr = max(self.highest_lr, self.lr)
        # A run can blow up within its opening steps, and those must not pass for its normal level.
        if self.seen < _OPENING and (self.opening_loss == 0 or abs(loss) < 10 * self.opening_loss or self.signed):
            self.opening_loss, self.opening_norm = max(self.opening_loss, abs(loss)), max(self.opening_norm, norm)
        self.seen += 1

    def _spoiled_start(self, loss: float, norm: float) -> Alarm | None:
        """The first batch has nothing to be compared with until two more have been seen."""
        if len(self.losses) != 2:
            return None
        (first, second), (first_norm, second_norm) = self.losses, self.norms
        usual, usual_norm = max(second, loss), max(second_norm, norm)
        if not (first > 1e4 * usual > 0 and first_norm > 300 * usual_norm and usual < 10 * min(second, loss)):
            return None
        # To explain the fall, one update would have had to move the weights this far.
        if first / first_norm < max(10, self.highest_lr * first_norm):
            return None
        self.losses.popleft()
        self.norms.popleft()
        self.first_loss, self.opening_loss, self.opening_norm = second, usual, usual_norm
        if self.seen > 2:  # A rollback has undone that update already.
            return None
        detail = f"The first batch had a loss of {first:.4g} and a gradient norm of {first_norm:.4g}"
        return Alarm(f"{detail}, against at most {usual:.4g} and {usual_norm:.4g} for the next two.", False, age=2)

    def _spike(self, loss: float, norm: float, restless: bool) -> Alarm | None:
        usual = max(max(self.losses), -min(self.losses), self.opening_loss)
        if loss <= 20 * usual or usual == 0:
            return None
        usual_norm = max(self.norms)
        if self.seen < (20 if restless else 10):
            is_spike = loss > (1000 if restless or self.seen < _OPENING else 100) * usual and norm > 10 * usual_norm
        else:
            is_spike = norm > 5 * usual_norm or (loss > 200 * usual and not restless)
        if not is_spike:
            return None
        detail = f"The loss jumped to {loss:.4g} from at most {usual:.4g}"
        return Alarm(f"{detail}, and the gradient norm to {norm:.4g} from at most {usual_norm:.4g}.", sudden=True)

    def _runaway(self, loss: float, norm: float, restless: bool) -> Alarm | None:
        if not loss > (1000 if restless else 100) * self.opening_loss > 0 or norm <= 5 * self.opening_norm:
            return None
        if self.seen < (20 if restless else 4):
            return None
        # A loss that drifts steadily, as a generator's does, at most doubles in this span.
        growth = 1.25 if loss > 1e5 * self.opening_loss and not restless else 4
        if loss < growth * max(map(abs, list(self.losses)[: max(1, len(self.losses) // 2)])):
            return None
        detail = f"The loss has grown from {self.opening_loss:.4g} to {loss:.4g}"
        return Alarm(f"{detail}, and the gradient norm from {self.opening_norm:.4g} to {norm:.4g}.", sudden=False)

    def _setback(self, loss: float, norm: float) -> Alarm | None:
        """A model can be wrecked with no large loss, as when a classifier falls back to guessing."""
        if self.shock_age is None:
            if self.lr_is_bursting or (self.seen >= 20 and not self.signed and norm > 20 * max(self.norms) > 0):
                recent = list(self.losses)[-20:]
                half_the_progress = (statistics.median(recent) + self.first_loss) / 2
                self.shock_age, self.setback_level = 0, max(max(recent) + abs(max(recent)) / 4, half_the_progress)
            return None
        self.shock_age += 1
        self.steps_set_back = self.steps_set_back + 1 if loss > self.setback_level else 0
        if self.shock_age > _NEW_NORMAL_AFTER:
            self.shock_age, self.steps_set_back = None, 0
        if self.steps_set_back < 5:
            return None
        cause = f"{self.shock_age} steps after a jump of the learning rate or the gradient norm"
        return Alarm(f"{cause}, the loss is {loss:.4g}. It was below {self.setback_level:.4g} before.", sudden=False)

    def return_to_start(self) -> None:
        """Keep what is known of normal sizes for a model that is back at its initial weights."""
        self.losses, self.norms = deque([self.first_loss], _WINDOW), deque([self.opening_norm], _WINDOW)
        self.alarms_in_a_row, self.shock_age, self.steps_set_back = 0, None, 0

    def state_dict(self) -> dict[str, Any]:
        return vars(self) | {"losses": list(self.losses), "norms": list(self.norms)}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        self.losses, self.norms = deque(state["losses"], _WINDOW), deque(state["norms"], _WINDOW)
