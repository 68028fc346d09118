"""Recognises a step whose loss or gradient is far above the usual ones, and says what size would be ordinary."""

from __future__ import annotations

import math
import statistics
from collections.abc import Sequence
from dataclasses import dataclass, field

from .history import LASTING, LATELY, OPENING, SOME_HISTORY, LossHistory
from .memory import StoredFields

_HALF_MEMORY = 500  # Peaks count for 500 to 1,000 steps, about as long as Adam's second moment holds them.
_MEMORY = 2 * _HALF_MEMORY  # What comes more rarely than this is not being learnt.

_LOSS_JUMP = 20  # Losses of ordinary batches, even small ones, differ by less.
_GRADIENT_JUMP = 10  # A smaller one adds under a tenth to Adam's second moment, and does no lasting harm.
_GRADIENT_ALONE = 20  # This one can throw SGD out of its minimum, whatever the loss was.
_CLIPPED_GRADIENT_ALONE = 100  # Clipping takes the harm out, so only a plain fault is worth a message.
_CAP = 2  # Times the largest recent norm, which the next ordinary one may well exceed a little.
_LOSS_ALONE = 1000  # A bounded gradient, as L1's is, hides labels that are plainly wrong.

_NO_HISTORY_CAUTION = 50
_SHORT_HISTORY_CAUTION = 5  # The largest of few values is easily exceeded.
_ORDINARY_SPREAD = 5  # The largest of 50 values is within this many times their median, unless their tail is heavy.
_WIDEST_ALLOWANCE = 100  # A median near 0 says that most batches are easy, not that anything goes.

_SMALLEST_ALIKE = 0.1
_LARGEST_ALIKE = 100  # An earlier spike vouches for smaller ones more than for larger ones.
# So many spikes among so few ordinary steps are no outliers: the data has changed. A damaged shard is over sooner.
_LASTING_SPIKES = 32
_LASTING_SPAN = 64


@dataclass(frozen=True)
class Spike:
    """A step far above the usual ones."""

    detail: str
    in_loss: bool
    """Otherwise only the gradient is huge."""
    recurs: bool
    """Whether one like it came before."""
    cap: float
    """The largest gradient norm that is still ordinary."""


@dataclass
class SpikeMemory(StoredFields):
    """Tells a spike by the largest values of the last thousand steps or so, and by the spikes among those steps."""

    steps: int = 0
    peak_losses: list[float] = field(default_factory=lambda: [0.0, 0.0])
    """Of the last half of the memory, and of the present one."""
    peak_norms: list[float] = field(default_factory=lambda: [0.0, 0.0])
    sightings: list[list[float]] = field(default_factory=list)
    """Each spike's step and gradient norm."""

    def accept(self, loss: float, norm: float) -> None:
        """Take a step's sizes for normal ones."""
        self.steps += 1
        if self.steps % _HALF_MEMORY == 0:
            self.peak_losses = [self.peak_losses[1], 0.0]
            self.peak_norms = [self.peak_norms[1], 0.0]
        self.peak_losses[1] = max(self.peak_losses[1], abs(loss))
        self.peak_norms[1] = max(self.peak_norms[1], norm)

    def restart(self, history: LossHistory) -> None:
        """Know of no sizes but the recent ones."""
        self.peak_losses = [0.0, max(map(abs, history.losses), default=0.0)]
        self.peak_norms = [0.0, max(history.norms, default=0.0)]

    def examine(
        self, loss: float, norm: float, history: LossHistory, *, nonstationary: bool, max_grad_norm: float | None
    ) -> Spike | None:
        """Compare a step with the earlier ones."""
        is_negative = loss < 0
        loss = abs(loss)
        peak_loss = max(*self.peak_losses, history.opening_loss)
        peak_norm = max(self.peak_norms)
        if (loss <= _LOSS_JUMP * peak_loss and norm <= _GRADIENT_ALONE * peak_norm) or peak_norm == 0:
            return None
        if history.seen < (LASTING if nonstationary else 1):  # One value of a loss that crosses 0 is no size.
            return None
        caution = _caution(history, has_no_level=nonstationary or history.signed or is_negative)
        loss_ratio = loss / max(peak_loss, _plausible(history.losses)) / caution if peak_loss else 0.0
        norm_ratio = norm / max(peak_norm, _plausible(history.norms))
        in_loss = loss_ratio > _LOSS_ALONE or (loss_ratio > _LOSS_JUMP and norm_ratio > _GRADIENT_JUMP)
        cap = _CAP * peak_norm
        is_clipped = max_grad_norm is not None and max_grad_norm <= cap
        if not in_loss and norm_ratio <= (_CLIPPED_GRADIENT_ALONE if is_clipped else _GRADIENT_ALONE) * caution:
            return None
        recurs = self._note_spike(norm)
        # A wrong label comes back in every epoch too, so a repeat is believed only if it can do little harm.
        if (recurs and norm_ratio <= _GRADIENT_ALONE) or self._spikes_are_lasting():
            return None
        gradient = f"gradient norm jumped to {norm:.4g} from at most {peak_norm:.4g}"
        in_loss = in_loss or loss > _LOSS_JUMP * peak_loss > 0
        if in_loss:
            detail = f"The loss jumped to {loss:.4g} from at most {peak_loss:.4g}, and the {gradient}."
        else:
            detail = f"The {gradient}, under an ordinary loss of size {loss:.4g}."
        return Spike(detail, in_loss, recurs, cap)

    def _note_spike(self, norm: float) -> bool:
        """Note a spike, and return whether one like it is remembered."""
        earlier = [[step, size] for step, size in self.sightings if self.steps - step <= _MEMORY]
        self.sightings = [*earlier, [self.steps, norm]][-_LASTING_SPIKES:]
        return any(_SMALLEST_ALIKE * norm <= size <= _LARGEST_ALIKE * norm for _, size in earlier)

    def _spikes_are_lasting(self) -> bool:
        is_lasting = len(self.sightings) == _LASTING_SPIKES and self.steps - self.sightings[0][0] <= _LASTING_SPAN
        if is_lasting:
            self.sightings = []
        return is_lasting


def _caution(history: LossHistory, *, has_no_level: bool) -> float:
    """The factor that widens the limits while little is known."""
    if history.seen < (LATELY if has_no_level else OPENING):
        return _NO_HISTORY_CAUTION
    return _SHORT_HISTORY_CAUTION if history.seen < SOME_HISTORY else 1


def _plausible(recent: Sequence[float]) -> float:
    """How large the next value may well be: the wider the recent ones are spread, the further above the largest."""
    sizes = [abs(value) for value in recent]
    largest = max(sizes)
    median = statistics.median(sizes)
    spread = largest / median if median else math.inf
    return largest * min(max(spread / _ORDINARY_SPREAD, 1), _WIDEST_ALLOWANCE)
