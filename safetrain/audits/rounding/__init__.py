"""Finds finite results that half precision made wrong.

A `RoundingObserver` on an ordinary pass names suspects. `investigate` replays the pass to confirm and cure them.
"""

from .confirming import RoundingVerdict, RunTrial, investigate
from .functions import results_of
from .screen import RoundingObserver
from .suspect import Suspect, merged
from .trials import Trial, TrialResults

__all__ = [
    "RoundingObserver",
    "RoundingVerdict",
    "RunTrial",
    "Suspect",
    "Trial",
    "TrialResults",
    "investigate",
    "merged",
    "results_of",
]
