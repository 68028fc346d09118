"""What a Trainer hands to each of its runs."""

from __future__ import annotations

from dataclasses import dataclass

from .declared import DeclaredSettings
from .guarded_models import GuardedModels
from .processes import Processes
from .settings import RunSettings
from .unit import TrainingUnit
from .weight_store import WeightStore


@dataclass(frozen=True)
class Parts:
    """The objects that outlast a call of `fit`."""

    unit: TrainingUnit
    guarded: GuardedModels
    processes: Processes
    settings: RunSettings
    weights: WeightStore
    declared: DeclaredSettings
