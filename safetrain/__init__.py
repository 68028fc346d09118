"""Mixed-precision training in which a step is all or nothing and every failure is explained.

Only the names in `__all__` are stable. Message text and heuristic thresholds are not.
"""

from __future__ import annotations

import importlib
from typing import TYPE_CHECKING, Any

from .errors import CheckpointError, ConfigurationError, TrainingHalted

if TYPE_CHECKING:
    from . import ops, optim, report
    from .compare import compare_precisions
    from .guard import Guard, StepResult
    from .guard.explaining import explain, reproduce
    from .hosts import Protection, protect
    from .incidents.incident import Incident
    from .precision import LossScale, autocast
    from .trainer import Callback, EarlyStopping, Rollback, Trainer

__all__ = [
    "Callback",
    "CheckpointError",
    "ConfigurationError",
    "EarlyStopping",
    "Guard",
    "Incident",
    "LossScale",
    "Protection",
    "Rollback",
    "StepResult",
    "Trainer",
    "TrainingHalted",
    "autocast",
    "compare_precisions",
    "explain",
    "ops",
    "optim",
    "protect",
    "report",
    "reproduce",
]

# Loaded on first use, so that `safetrain.ops` needs only torch and a report needs not even that.
_HOMES = {
    "Callback": "trainer",
    "EarlyStopping": "trainer",
    "Guard": "guard",
    "Incident": "incidents.incident",
    "LossScale": "precision",
    "Protection": "hosts",
    "Rollback": "trainer",
    "StepResult": "guard",
    "Trainer": "trainer",
    "autocast": "precision",
    "compare_precisions": "compare",
    "explain": "guard",
    "protect": "hosts",
    "reproduce": "guard",
}

if not TYPE_CHECKING:  # Type checkers should still flag a misspelt name.

    def __getattr__(name: str) -> Any:
        if name in _HOMES:
            return getattr(importlib.import_module(f".{_HOMES[name]}", __name__), name)
        if name in __all__:
            return importlib.import_module(f".{name}", __name__)
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")

    def __dir__() -> list[str]:
        return sorted({*globals(), *__all__})
