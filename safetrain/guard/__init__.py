"""The ways in for a loop of your own: `Guard`, `explain` and `reproduce`."""

from ..session.result import StepResult
from .explaining import explain, reproduce
from .guard import Guard

__all__ = ["Guard", "StepResult", "explain", "reproduce"]
