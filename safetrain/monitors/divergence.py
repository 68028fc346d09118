"""Tells a run that is finite but running away from one that is merely noisy, by its loss and gradient norm."""

from __future__ import annotations

import enum
import math
import statistics
from collections import deque
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any

from .spikes import Spike, SpikeMemory

_WINDOW = 50  # Steps. Enough to show how much batches differ, and few enough to follow a falling loss.
_LATELY = 20  # Steps that give the level which the loss has reached.
_OPENING = 5  # Steps that show the loss of an untrained model.
_SOME_HISTORY = 10  # Until then the loss of a few samples, or a warm-up's rate, says little about the next.
_NONSTATIONARY_HISTORY = 20  # A GAN's losses start near 0, and take this long to find their size.
_NONSTATIONARY_BASELINE = 3  # One value of a loss that crosses 0 is no size to compare with.
_OPENING_SPREAD = 10  # A larger loss within the opening is a blow-up, and must not pass for the normal level.
_NO_HISTORY_CAUTION = 50
_SHORT_HISTORY_CAUTION = 5  # The largest of few values is easily exceeded.

_FIRST_LOSS = 1e4
_FIRST_GRADIENT = 300  # One update can lower a loss a lot, so the first batch gets more room.
_FIRST_GRADIENT_ALONE = 1e6  # Zero-initialised layers change the gradient's size by less in their first updates.
_SAME_LEVEL = 10  # Two losses within this factor confirm each other.
_LONGEST_UPDATE = 10  # No sound first update moves the weights further than this.

_RUNAWAY = 100
_NONSTATIONARY_RUNAWAY = 1000  # Times the opening loss. An untrained model is far better than that.
_RUNAWAY_GRADIENT = 5  # Weights that grow give larger gradients. An added constant does not.
_GROWTH = 3  # A loss that has jumped to a new objective's level does not go on to grow this much.
_PACE = 4  # In half a window. A loss that drifts steadily, as a generator's does, at most doubles in that span.
_FAR_GONE = 1e5
_FAR_GONE_PACE = 1.25  # Times the opening loss. So high up, slow growth is no drift either.
_RECORD = 2  # Noise rarely doubles the largest recent loss, and hardly ever several times running.
_CONFIRMING = 3  # Steps. One high loss is a hard batch, and one jump is a new objective.

_LR_BURST = 4
_WARM_UP_BURST = 50  # Times the highest rate so far. A warm-up multiplies it in its first steps.
_GRADIENT_SHOCK = 20  # Times the largest recent norm: large enough to knock the weights out of their minimum.
_SHOCK_WATCHED = 100  # Steps. Harm that shows later has another cause.
_SETBACK_STEPS = 5  # Noise does not stay above all recent losses for so long.
_NOISE_MARGIN = 0.25  # Of the largest recent loss, which the next may well exceed a little.

# Each stored key, and the attribute that it holds. The first release wrote none from "steps_high" on.
_STORED = {
    "seen": "seen",
    "first_loss": "first_loss",
    "opening_loss": "opening_loss",
    "opening_norm": "opening_norm",
    "signed": "signed",
    "highest_lr": "highest_lr",
    "lr": "lr",
    "alarms_in_a_row": "alarms_in_a_row",
    "shock_age": "shock_age",
    "setback_level": "setback_level",
    "steps_set_back": "steps_set_back",
    "steps_high": "steps_high",
    "first_high_loss": "first_high_loss",
    "records_in_a_row": "records_in_a_row",
    "last_loss": "last_loss",
}


class Sign(enum.Enum):
    """What raised an alarm."""

    LOSS_SPIKE = enum.auto()
    GRADIENT_SPIKE = enum.auto()
    FIRST_BATCH = enum.auto()
    RUNAWAY = enum.auto()
    SETBACK = enum.auto()


@dataclass(frozen=True)
class Alarm:
    """A suspicion. The numbers alone cannot tell bad weights from new data."""

    sign: Sign
    detail: str
    age: int = 0
    """How many steps ago the harm was done, if that is known."""
    spike: Spike | None = None
    """Set if this very step is a spike, whose harm can still be prevented."""

    @property
    def sudden(self) -> bool:
        return self.spike is not None

    @property
    def is_trend(self) -> bool:
        """Whether earlier updates have done harm."""
        return self.sign not in (Sign.LOSS_SPIKE, Sign.GRADIENT_SPIKE)


@dataclass
class DivergenceMonitor:
    """Owns the recent losses and norms. Each limit is relative to the largest ones, so a loss near 0 is no baseline."""

    losses: deque[float] = field(default_factory=lambda: deque(maxlen=_WINDOW))
    norms: deque[float] = field(default_factory=lambda: deque(maxlen=_WINDOW))
    spikes: SpikeMemory = field(default_factory=SpikeMemory)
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
    steps_high: int = 0
    first_high_loss: float = 0.0
    records_in_a_row: int = 0
    last_loss: float = 0.0
    """The last step's magnitude, which is not among `losses` if it was a spike."""
    nonstationary: bool = False
    """Whether the last step's loss had no steady level."""

    @property
    def lr_is_bursting(self) -> bool:
        return self.is_a_burst(self.highest_lr)

    def is_a_burst(self, calm_lr: float) -> bool:
        """Whether the present learning rate is far above `calm_lr`."""
        return self.seen > 1 and self.lr > (_LR_BURST if self.seen >= _SOME_HISTORY else _WARM_UP_BURST) * calm_lr > 0

    @property
    def has_little_history(self) -> bool:
        return self.seen < _SOME_HISTORY

    def levels(self, *, without_last: bool = False) -> tuple[float, float]:
        """The usual loss of late, and the loss of a model that has lost half of what it had learnt."""
        recent = list(self.losses)[-_LATELY:]
        recent = (recent[:-1] if without_last else recent) or recent
        usual = statistics.median(recent)
        largest = max(recent)
        return usual, max(largest + _NOISE_MARGIN * abs(largest), (usual + self.first_loss) / 2)

    def observe(
        self, loss: float, norm: float, lr: float, *, nonstationary: bool, max_grad_norm: float | None = None
    ) -> Alarm | None:
        """Judge a step before it is applied. `nonstationary` is for a loss with no steady level, such as a GAN's."""
        self.lr = lr
        self.nonstationary = nonstationary
        alarm = None if nonstationary else self._spoiled_start(loss, norm)
        if alarm is None and self.seen >= (_NONSTATIONARY_BASELINE if nonstationary else 1):
            setback = self._setback(loss, norm)
            nonstationary |= self.signed or loss < 0
            runaway = self._runaway(abs(loss), norm, nonstationary)
            alarm = setback or runaway
            if (spike := self._spike(loss, norm, nonstationary, max_grad_norm)) is not None:
                sign = Sign.LOSS_SPIKE if spike.in_loss else Sign.GRADIENT_SPIKE
                alarm = replace(alarm or Alarm(sign, spike.detail), spike=spike)
        self.alarms_in_a_row = self.alarms_in_a_row + 1 if alarm else 0
        if alarm is None or not alarm.sudden:
            self._accept(loss, norm)
        return alarm

    def _accept(self, loss: float, norm: float) -> None:
        self.losses.append(loss)
        self.norms.append(norm)
        self.spikes.accept(loss, norm)
        self.first_loss = self.first_loss if self.seen else loss
        self.signed |= loss < 0
        if self.shock_age is None:
            self.highest_lr = max(self.highest_lr, self.lr)
        if self.seen < _OPENING and (
            self.opening_loss == 0 or abs(loss) < _OPENING_SPREAD * self.opening_loss or self.signed
        ):
            self.opening_loss = max(self.opening_loss, abs(loss))
            self.opening_norm = max(self.opening_norm, norm)
        self.seen += 1

    def _spoiled_start(self, loss: float, norm: float) -> Alarm | None:
        """The first batch has nothing to be compared with until two more have been seen."""
        if len(self.losses) != 2:
            return None
        (first, second) = self.losses
        (first_norm, second_norm) = self.norms
        usual = max(second, loss)
        usual_norm = max(second_norm, norm)
        if not (0 < usual < _SAME_LEVEL * min(second, loss) and first_norm > _FIRST_GRADIENT * usual_norm):
            return None
        # To explain the fall, one update would have had to move the weights by first / first_norm.
        unexplained = first / first_norm >= max(_LONGEST_UPDATE, self.highest_lr * first_norm)
        in_gradient = first < _SAME_LEVEL * usual and first_norm > _FIRST_GRADIENT_ALONE * usual_norm > 0
        if not (in_gradient or (first > _FIRST_LOSS * usual and unexplained)):
            return None
        self.losses.popleft()
        self.norms.popleft()
        self.spikes.restart(self.losses, self.norms)
        self.first_loss = second
        self.opening_loss = usual
        self.opening_norm = usual_norm
        if self.seen >= _CONFIRMING:  # A rollback has undone that update already.
            return None
        detail = f"The first batch had a loss of {first:.4g} and a gradient norm of {first_norm:.4g}"
        detail += f", against at most {usual:.4g} and {usual_norm:.4g} for the next two."
        return Alarm(Sign.FIRST_BATCH, detail, age=2)

    def _spike(self, loss: float, norm: float, nonstationary: bool, max_grad_norm: float | None) -> Spike | None:
        if self.seen < (_NONSTATIONARY_HISTORY if nonstationary else _OPENING):
            caution = _NO_HISTORY_CAUTION
        else:
            caution = _SHORT_HISTORY_CAUTION if self.has_little_history else 1
        return self.spikes.examine(
            loss,
            norm,
            losses=self.losses,
            norms=self.norms,
            opening_loss=self.opening_loss,
            caution=caution,
            max_grad_norm=max_grad_norm,
        )

    def _runaway(self, loss: float, norm: float, nonstationary: bool) -> Alarm | None:
        """A loss that is far above an untrained model's, and still growing. One that jumped and stayed is not."""
        is_record = loss > _RECORD * self.opening_loss and loss > _RECORD * max(map(abs, self.losses))
        is_record = is_record and loss > _RECORD * max(self.first_high_loss, self.last_loss)
        self.last_loss = loss
        self.records_in_a_row = self.records_in_a_row + 1 if is_record else 0
        if not loss > (_NONSTATIONARY_RUNAWAY if nonstationary else _RUNAWAY) * self.opening_loss > 0:
            self.steps_high = 0
            self.first_high_loss = 0.0
            return None
        self.steps_high += 1
        if self.steps_high <= _CONFIRMING:
            self.first_high_loss = max(self.first_high_loss, loss)
        if norm <= _RUNAWAY_GRADIENT * self.opening_norm or (nonstationary and self.seen < _NONSTATIONARY_HISTORY):
            return None
        pace = _FAR_GONE_PACE if loss > _FAR_GONE * self.opening_loss and not nonstationary else _PACE
        if loss < pace * max(map(abs, list(self.losses)[: max(1, len(self.losses) // 2)])):
            return None
        lowest_of_late = min(loss, *map(abs, list(self.losses)[1 - _CONFIRMING :]))
        if self.records_in_a_row < _CONFIRMING and lowest_of_late < _GROWTH * self.first_high_loss:
            return None
        self.first_high_loss = max(self.first_high_loss, lowest_of_late)  # The next alarm takes further growth.
        detail = f"The loss has grown from {self.opening_loss:.4g} to {loss:.4g}"
        return Alarm(Sign.RUNAWAY, f"{detail}, and the gradient norm from {self.opening_norm:.4g} to {norm:.4g}.")

    def _setback(self, loss: float, norm: float) -> Alarm | None:
        """A model can be wrecked with no large loss, as when a classifier falls back to guessing."""
        if self.shock_age is None:
            if self.lr_is_bursting:
                self.setback_level = math.inf if self.nonstationary else self.levels()[1]
                self.shock_age = 0
            elif not self.nonstationary and self._is_a_shock(norm):
                # A loss that was high before this gradient was applied is not its doing.
                self.setback_level = max(self.levels()[1], (1 + _NOISE_MARGIN) * loss)
                self.shock_age = 0
            return None
        self.shock_age += 1
        self.steps_set_back = self.steps_set_back + 1 if loss > self.setback_level else 0
        if self.shock_age > _SHOCK_WATCHED:
            self.shock_age = None
            self.steps_set_back = 0
        if self.steps_set_back != _SETBACK_STEPS:
            return None
        cause = f"{self.shock_age} steps after a jump of the learning rate or the gradient norm"
        return Alarm(Sign.SETBACK, f"{cause}, the loss is {loss:.4g}. It was below {self.setback_level:.4g} before.")

    def _is_a_shock(self, norm: float) -> bool:
        is_record = self.seen >= _LATELY and not self.signed and norm > max(self.spikes.peak_norms)
        return is_record and norm > _GRADIENT_SHOCK * max(self.norms) > 0

    def return_to_start(self) -> None:
        """Keep what is known of normal sizes for a model that is back at its initial weights."""
        self.losses = deque([self.first_loss], _WINDOW)
        self.norms = deque([self.opening_norm], _WINDOW)
        self.seen = max(self.seen, _CONFIRMING)  # The first update is undone, and raises no alarm any more.
        self.spikes = SpikeMemory()
        self.spikes.restart(self.losses, self.norms)
        self.alarms_in_a_row = 0
        self.shock_age = None
        self.steps_set_back = 0
        self.steps_high = 0
        self.first_high_loss = 0.0
        self.records_in_a_row = 0

    def state_dict(self) -> dict[str, Any]:
        history = {"losses": list(self.losses), "norms": list(self.norms), "spikes": self.spikes.state_dict()}
        return history | {key: getattr(self, attribute) for key, attribute in _STORED.items()}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        defaults = DivergenceMonitor()
        for key, attribute in _STORED.items():
            setattr(self, attribute, state.get(key, getattr(defaults, attribute)))
        self.losses = deque(state["losses"], _WINDOW)
        self.norms = deque(state["norms"], _WINDOW)
        if "spikes" in state:
            self.spikes = SpikeMemory.from_state_dict(state["spikes"])
        else:
            self.spikes = SpikeMemory()
            self.spikes.restart(self.losses, self.norms)
