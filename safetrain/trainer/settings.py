"""The settings of a run's loop."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from ..errors import ConfigurationError, require_positive, unknown_choice
from .rollback import Rollback


@dataclass(frozen=True, kw_only=True)
class RunSettings:
    """The Trainer's arguments that the loop needs. The Trainer documents each."""

    max_steps: int | None
    max_epochs: int | None
    accumulate: int
    validate_every: int | None
    checkpoint_every: int | None
    keep_checkpoints: int
    best: str | None
    rollback: Rollback | None
    seed: int | None
    trackers: list[Any]
    progress: bool

    def __post_init__(self) -> None:
        counts = ("max_steps", "max_epochs", "validate_every", "checkpoint_every", "keep_checkpoints")
        require_positive(**{name: getattr(self, name) for name in counts})
        if self.best is not None and not self.best.startswith(("min:", "max:")):
            raise ConfigurationError(f"best is {self.best!r}. Say which way is better: 'min:{self.best}' or 'max:...'.")

    def is_over(self, step: int, epoch: int) -> bool:
        return bool((self.max_steps and step >= self.max_steps) or (self.max_epochs and epoch >= self.max_epochs))

    def total_steps(self, batches_per_epoch: int | None) -> int | None:
        by_epochs = self.max_epochs and batches_per_epoch and self.max_epochs * -(-batches_per_epoch // self.accumulate)
        return min(filter(None, (self.max_steps, by_epochs)), default=None)

    def watched(self, metrics: Mapping[str, float]) -> float:
        """The metric that `best` names, or else the validation loss."""
        name = (self.best or "min:loss")[4:]
        if name not in metrics:
            raise unknown_choice("validation metric", name, metrics)
        return metrics[name]

    def score(self, metrics: Mapping[str, float]) -> float | None:
        """Lower is better."""
        return None if self.best is None else self.watched(metrics) * (1 if self.best.startswith("min") else -1)
