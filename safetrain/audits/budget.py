"""How many extra passes the audits of a healthy run may make. Counting passes keeps ranks and resumed runs alike."""

from __future__ import annotations

from dataclasses import dataclass

START = 20
"""The updates that share the first passes."""
COMPARISON = 3
"""The passes of a comparison with fp32: one in each precision, and one that makes the step's gradients again."""
RESERVE = 12
"""The passes that a routine comparison leaves for suspects."""
_AT_THE_START = 6
_WHILE_YOUNG = 30  # A young model changes too fast to wait until passes have been earned.
_AUDITS_PER_PASS = 2  # One pass in 1,000 updates by default: 1% of the time, if an eager fp32 pass takes ten steps.


@dataclass
class PassBudget:
    """The passes of an audit that finds a fault are not counted, and a measured harm is always followed up."""

    spent: int = 0

    def left(self, updates: int, every: int) -> int:
        granted = _AT_THE_START if updates < START else _AT_THE_START + _WHILE_YOUNG
        return granted + updates // (_AUDITS_PER_PASS * every) - self.spent
