"""The all-or-nothing step, EMA, what to do about a failure, and agreement between ranks."""

from .guard import Guard
from .result import StepResult

__all__ = ["Guard", "StepResult"]
