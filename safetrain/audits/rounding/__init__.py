"""Finds finite results that half precision made wrong: measure, locate, word.

An `Fp32Comparison` measures a pass against one in fp32, and judges the harm. A `CulpritSearch` then bisects for the
lines at fault, whatever they do.
"""

from .comparing import Fp32Comparison, PrecisionLoss
from .functions import results_of
from .measuring import Noise, TrialResults, sketch
from .values import ValueTrace

__all__ = [
    "Fp32Comparison",
    "Noise",
    "PrecisionLoss",
    "TrialResults",
    "ValueTrace",
    "results_of",
    "sketch",
]
