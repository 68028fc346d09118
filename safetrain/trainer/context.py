"""What a Trainer hands to each of its runs."""

from __future__ import annotations

from dataclasses import dataclass

from .distributed.processes import Processes
from .models.declared_settings import DeclaredSettings
from .models.guarded_models import GuardedModels
from .models.weight_store import WeightStore
from .settings import RunSettings
from .unit import TrainingUnit


@dataclass(frozen=True)
class RunContext:
    """What the log, the checkpointer, the start and the export all work on. It outlasts a call of `fit`."""

    unit: TrainingUnit
    guarded: GuardedModels
    processes: Processes
    settings: RunSettings
    weights: WeightStore
    declared: DeclaredSettings
