"""Finds finite results that half precision made wrong.

A `RoundingWatch` on an ordinary pass names suspects. `investigate` replays the pass to confirm and cure them.
"""

from .functions import results_of
from .inquiry import Replay, Verdict, investigate
from .screen import RoundingWatch
from .suspect import Suspect, merged
from .trials import Outcome, Trial

__all__ = ["Outcome", "Replay", "RoundingWatch", "Suspect", "Trial", "Verdict", "investigate", "merged", "results_of"]
