"""The points at which user code can join a run."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from ..incidents.incident import Incident


class Callback:
    """Subclass it and override what you need. Every method runs on every rank."""

    def on_fit_start(self, trainer: Any) -> None:
        """Before the first step, and after any resume."""

    def on_step_end(self, trainer: Any, row: dict[str, Any]) -> None:
        """After each step, skipped ones too. `row` is its line of metrics.jsonl; numbers added to it are logged."""

    def on_validation_end(self, trainer: Any, metrics: Mapping[str, float]) -> None:
        """After each validation. Call `trainer.stop()` here to stop early."""

    def on_epoch_end(self, trainer: Any) -> None:
        """After the last step of an epoch, and its validation."""

    def on_incident(self, trainer: Any, incident: Incident) -> None:
        """At the first occurrence of each fault."""

    def on_fit_end(self, trainer: Any, summary: Mapping[str, Any]) -> None:
        """When the run has ended in any way. `summary["status"]` says in which."""

    def state_dict(self) -> dict[str, Any]:
        """What checkpoints should keep of this callback: tensors, numbers, strings and containers of them."""
        return {}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Take back what `state_dict` returned."""
