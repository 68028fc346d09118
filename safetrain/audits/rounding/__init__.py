"""Finds finite results that half precision made wrong.

`harmed` compares a step's gradients with fp32's, and a `CulpritSearch` finds the lines at fault, whatever they do.
A `RoundingObserver` names suspects of known kinds in an ordinary pass, and `investigate` confirms them. That takes
fewer passes, and finds what no comparison shows: a tensor that was stored rounded, or harm that is still small.
"""

from .confirming import RoundingVerdict, RunTrial, investigate
from .functions import results_of
from .measuring import CulpritSearch, far_off, harmed, is_harmed_as_a_whole
from .screen import RoundingObserver
from .suspect import Suspect, merged
from .trials import Trial, TrialResults

__all__ = [
    "CulpritSearch",
    "RoundingObserver",
    "RoundingVerdict",
    "RunTrial",
    "Suspect",
    "Trial",
    "TrialResults",
    "far_off",
    "harmed",
    "investigate",
    "is_harmed_as_a_whole",
    "merged",
    "results_of",
]
