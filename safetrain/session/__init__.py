"""All that the owner of a training loop sees of the core: a `Session`, and what its methods take and return."""

from ..monitors.divergence import OVERFLOWS
from ..monitors.episode import DivergenceEpisode
from ..recovery.decision import Decision
from .endings import REACHED_THE_END, Ending
from .evaluation.validation import Validation
from .hosted_step import HostedStep, HostOptions
from .recorded.accumulation import Accumulation, Gradients
from .recorded.loaded_state import LoadedState
from .recorded.models import RecordedModels
from .recorded.optimizer import RecordedOptimizer
from .result import StepResult
from .run_folder import METRICS_FILE, Export, RunFolder, earlier_export
from .session import SOLE_NAME, Session
from .status import Status

__all__ = [
    "METRICS_FILE",
    "OVERFLOWS",
    "REACHED_THE_END",
    "SOLE_NAME",
    "Accumulation",
    "Decision",
    "DivergenceEpisode",
    "Ending",
    "Export",
    "Gradients",
    "HostOptions",
    "HostedStep",
    "LoadedState",
    "RecordedModels",
    "RecordedOptimizer",
    "RunFolder",
    "Session",
    "Status",
    "StepResult",
    "Validation",
    "earlier_export",
]
