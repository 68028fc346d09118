"""How many steps were taken, and how they went."""

from __future__ import annotations

import itertools
from dataclasses import dataclass, field

_NEARLY_ALL = 0.9  # A run that applies one step in ten is stuck too.


@dataclass
class Counters:
    """Counts steps, and says when so many were skipped that going on is pointless."""

    max_skips: int | None
    steps: int = 0
    skipped: int = 0
    redone: int = 0
    dropped: float = 0.0
    """The micro-batches that applied steps left out, as fractions of their step."""
    skipped_in_a_row: int = 0
    loss_fn_changes_batch: bool = False
    recent_skips: list[bool] = field(default_factory=list)

    @property
    def updates(self) -> int:
        return self.steps - self.skipped

    @property
    def share_left_out(self) -> float:
        """The share of the data that was in skipped steps or dropped micro-batches."""
        return (self.skipped + self.dropped) / max(self.steps, 1)

    def count(self, *, applied: bool, dropped: float = 0.0) -> None:
        self.steps += 1
        self.dropped += dropped
        self.skipped += not applied
        self.skipped_in_a_row = 0 if applied else self.skipped_in_a_row + 1
        self.recent_skips.append(not applied)
        del self.recent_skips[: -2 * (self.max_skips or 1)]

    def why_stuck(self) -> str | None:
        """The reason to halt, once. A run that goes on regardless gets as many tries again."""
        in_a_row = sum(1 for _ in itertools.takewhile(bool, reversed(self.recent_skips)))
        skipped = sum(self.recent_skips)
        seen = len(self.recent_skips)
        if self.max_skips is None or (in_a_row < self.max_skips and skipped < _NEARLY_ALL * 2 * self.max_skips):
            return None
        self.recent_skips.clear()
        return f"{skipped} of the last {seen} steps were skipped"
