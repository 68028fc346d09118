"""What share of each change to half-precision state arrives: in forward, in an optimizer, and between steps.

`StateWrites` redoes each write in fp64 on a sample of its elements. So it takes no replay, and changes no result.
"""

from ..rounding.samples import is_plain
from .between_steps import BetweenSteps
from .judging import Stall, compensated, drift_in, stalls_in
from .writes import Named, StateWrites, Write

__all__ = ["BetweenSteps", "Named", "Stall", "StateWrites", "Write", "compensated", "drift_in", "is_plain", "stalls_in"]
