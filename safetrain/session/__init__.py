"""All that the owner of a training loop sees of the core: a `Session`, and what its methods take and return."""

from ..recovery.decision import Decision
from .endings import REACHED_THE_END, Ending
from .hosted_step import HostedStep, HostOptions
from .result import StepResult
from .session import SOLE_NAME, Session
from .status import Status
from .validation import Validation

__all__ = [
    "REACHED_THE_END",
    "SOLE_NAME",
    "Decision",
    "Ending",
    "HostOptions",
    "HostedStep",
    "Session",
    "Status",
    "StepResult",
    "Validation",
]
