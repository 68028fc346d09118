"""What one optimizer's losses, gradient norms and learning rates have been, to compare the next step with."""

from __future__ import annotations

import statistics
from collections import deque
from dataclasses import dataclass, field

from .memory import StoredFields

WINDOW = 50  # Steps. Enough to show how much batches differ, and few enough to follow a falling loss.
LATELY = 20  # Steps that give the level which the loss has reached.
OPENING = 5  # Steps that show the loss of an untrained model.
SOME_HISTORY = 10  # Steps. Until then the loss of a few samples, or a warm-up's rate, says little about the next.
LASTING = 3  # Steps in a row. One or two are hard batches.
NOISE_MARGIN = 0.25  # Of the largest recent loss, which the next may well exceed a little.
SMALLEST_OPENING = 0.1  # A loss that starts near 0, as a distance from the initial model does, is no yardstick.
SAME_LEVEL = 10  # Two losses within this factor are of the same size.


@dataclass
class LossHistory(StoredFields):
    """Measurements of the applied steps that were no spikes. No rule decides their meaning, so they have no version."""

    losses: deque[float] = field(default_factory=lambda: deque(maxlen=WINDOW))
    norms: deque[float] = field(default_factory=lambda: deque(maxlen=WINDOW))
    seen: int = 0
    first_loss: float = 0.0
    opening_loss: float = 0.0
    """The largest magnitude in the first few steps."""
    opening_norm: float = 0.0
    signed: bool = False
    """Whether the loss has been negative, so that its size says little."""
    highest_lr: float = 0.0
    lr: float = 0.0

    def add(self, loss: float, norm: float) -> None:
        self.losses.append(loss)
        self.norms.append(norm)
        if not self.seen:
            self.first_loss = loss
        self.seen += 1

    def widen_opening(self, loss: float, norm: float) -> None:
        """Take an early step for that of an untrained model, unless it is a blow-up already."""
        is_alike = abs(loss) < SAME_LEVEL * max(self.opening_loss, SMALLEST_OPENING)
        if is_alike or self.signed or self.opening_loss == 0:
            self.opening_loss = max(self.opening_loss, abs(loss))
            self.opening_norm = max(self.opening_norm, norm)

    def size(self) -> float:
        """The largest magnitude of the loss, at the start or of late."""
        return max(self.opening_loss, *map(abs, self.losses))

    def usual(self) -> float:
        return statistics.median(list(self.losses)[-LATELY:])

    def setback_level(self) -> float:
        """The loss of a model that has lost half of what it had learnt."""
        largest = max(list(self.losses)[-LATELY:])
        return max(largest + NOISE_MARGIN * abs(largest), (self.usual() + self.first_loss) / 2)
