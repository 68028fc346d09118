"""How many extra passes the audits of a healthy run may make. Counting passes keeps ranks and resumed runs alike."""

from __future__ import annotations

from dataclasses import dataclass

START = 20
"""The updates that share the first passes."""
COMPARISON = 2
"""The passes of a comparison: one in fp32, and one that makes the step's gradients again.

With the watch on the step's own pass they take as long as about five steps, so by default each 500 updates earn them.
"""
RESERVE = 6
"""The passes that a routine comparison leaves for one that a change calls for."""
_AT_THE_START = 6
_WHILE_YOUNG = 12  # A young model changes too fast to wait until passes have been earned.


@dataclass
class PassBudget:
    """The passes of an audit that finds a fault are not counted, and a measured harm is always followed up."""

    spent: int = 0

    def left(self, updates: int, every: int) -> int:
        granted = _AT_THE_START if updates < START else _AT_THE_START + _WHILE_YOUNG
        return granted + COMPARISON * (updates // every) - self.spent
