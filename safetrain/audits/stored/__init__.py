"""What share of each change to half-precision state arrives: in forward, in an optimizer, and between steps.

`StateWrites` redoes each write in fp64 on a sample of its elements. So it takes no replay, and changes no result.
"""

from .between_steps import BetweenSteps
from .judging import Stall, compensated, drift_in, stalls_in
from .writes import StateWrites

__all__ = ["BetweenSteps", "Stall", "StateWrites", "compensated", "drift_in", "stalls_in"]
