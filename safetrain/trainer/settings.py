"""The settings of a run's loop."""

from __future__ import annotations

import math
from collections.abc import Mapping
from dataclasses import KW_ONLY, dataclass
from typing import Any, ClassVar

from ..errors import ConfigurationError, require_positive, unknown_choice
from .logs.progress import printable


@dataclass(frozen=True)
class Rollback:
    """How a Trainer recovers from divergence. `rollback=True` takes the defaults.

    Args:
        every: Steps between the copies of the state that are held in host memory. The last three are kept.
        tries: How often to go back before halting.
        lr_factor: Multiplies the learning rate at each rollback.
    """

    _: KW_ONLY
    every: int = 50
    tries: int = 5
    lr_factor: float = 1.0

    def __post_init__(self) -> None:
        require_positive(every=self.every, tries=self.tries, lr_factor=self.lr_factor)


@dataclass(frozen=True, kw_only=True)
class RunSettings:
    """The Trainer's arguments that the loop needs. The Trainer documents each."""

    BOOKKEEPING: ClassVar = ("max_steps", "max_epochs", "validate_every", "checkpoint_every", "keep_checkpoints")
    """The counts that say how long a run is and what it keeps, and not how it trains."""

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
    save_frozen: bool
    max_grad_norm: dict[str, float | None]
    ema_decay: dict[str, float | None]
    best_is_implied: bool = False
    """Whether `best` is the metric of an `EarlyStopping`, and no argument. Plateau schedulers do not follow that."""

    def __post_init__(self) -> None:
        require_positive(**{name: getattr(self, name) for name in self.BOOKKEEPING})
        require_direction("best", self.best)

    def stored(self) -> dict[str, Any]:
        """What checkpoints keep, to tell what a resume changes, and what trackers are told."""
        as_given = {name: getattr(self, name) for name in (*self.BOOKKEEPING, "accumulate", "best")}
        return as_given | {
            "rollback": self.rollback is not None,
            "seed": self.seed,
            "save_frozen": self.save_frozen,
            "max_grad_norm": _plain_numbers(self.max_grad_norm),
            "ema_decay": _plain_numbers(self.ema_decay),
        }

    def is_over(self, step: int, epoch: int) -> bool:
        return bool((self.max_steps and step >= self.max_steps) or (self.max_epochs and epoch >= self.max_epochs))

    def steps_for(self, batches: int) -> int:
        return math.ceil(batches / self.accumulate)

    def watched(self, metrics: Mapping[str, float]) -> float:
        """The metric that `best` names, or else the validation loss."""
        return _value_of("min:loss" if self.best is None or self.best_is_implied else self.best, metrics)

    def score(self, metrics: Mapping[str, float]) -> float | None:
        """Lower is better. None without `best`."""
        return None if self.best is None else score_of(self.best, metrics)


def require_direction(setting: str, metric: str | None) -> None:
    """Refuse a metric's name that lacks "min:" or "max:"."""
    if metric is not None and not metric.startswith(("min:", "max:")):
        raise ConfigurationError(f"{setting} is {metric!r}. Say which way is better: 'min:{metric}' or 'max:...'.")


def score_of(metric: str, metrics: Mapping[str, float]) -> float:
    """The value of a metric such as "max:accuracy", with the sign that makes lower better."""
    return _value_of(metric, metrics) * (1 if metric.startswith("min") else -1)


def _value_of(metric: str, metrics: Mapping[str, float]) -> float:
    if metric[4:] not in metrics:
        raise unknown_choice("validation metric", metric[4:], map(printable, metrics))
    return metrics[metric[4:]]


def _plain_numbers(by_name: Mapping[str, float | None]) -> Any:
    numbers = {name: None if value is None else float(value) for name, value in by_name.items()}
    return numbers if len(numbers) > 1 else next(iter(numbers.values()))
