"""What a Trainer hands to each of its runs."""

from __future__ import annotations

from dataclasses import dataclass

from .distributed.processes import Processes
from .guarded_models import GuardedModels
from .resume.declared_settings import DeclaredSettings
from .resume.weight_store import WeightStore
from .settings import RunSettings
from .unit import TrainingUnit


@dataclass(frozen=True)
class Parts:
    """The objects that outlast a call of `fit`."""

    unit: TrainingUnit
    guarded: GuardedModels
    processes: Processes
    settings: RunSettings
    weights: WeightStore
    declared: DeclaredSettings
