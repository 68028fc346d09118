"""Ends a run whose validation has stopped improving."""

from __future__ import annotations

import math
from collections.abc import Iterable, Mapping
from typing import Any

from ..errors import ConfigurationError, require_positive
from .callbacks import Callback
from .logs.progress import announce
from .settings import require_direction, score_of


class EarlyStopping(Callback):
    """Stops the run after `patience` validations in a row that did not beat the best. Checkpoints keep its count.

    Args:
        patience: How many validations without an improvement end the run.
        metric: As in "max:accuracy". By default the Trainer's `best`, or else "min:loss".
        min_delta: How much better a validation must be to count as an improvement.
    """

    def __init__(self, patience: int = 3, *, metric: str | None = None, min_delta: float = 0.0) -> None:
        require_positive(patience=patience)
        require_direction("metric", metric)
        if not min_delta >= 0:
            raise ConfigurationError(f"min_delta is {min_delta!r}. Set it to 0 or more; metric gives the direction.")
        self.patience = patience
        self.metric = metric
        self.min_delta = min_delta
        self.default_metric = "min:loss"
        """What is watched without `metric`. A run sets it to its `best`."""
        self._watched: str | None = None
        self._best_score: float | None = None
        self._waited = 0

    def on_fit_start(self, trainer: Any) -> None:
        """A run that had stopped stays stopped when it is resumed, unless the patience or the metric has changed."""
        watched = self.metric or self.default_metric
        if watched != self._watched or trainer.step == 0:
            self._watched = watched
            self._best_score = None
            self._waited = 0
        self._stop_if_out_of_patience(trainer)

    def on_validation_end(self, trainer: Any, metrics: Mapping[str, float]) -> None:
        """A metric that is not finite is no improvement."""
        score = score_of(self.metric or self.default_metric, metrics)
        if math.isfinite(score) and (self._best_score is None or score < self._best_score - self.min_delta):
            self._best_score = score
            self._waited = 0
        else:
            self._waited += 1
        self._stop_if_out_of_patience(trainer)

    def _stop_if_out_of_patience(self, trainer: Any) -> None:
        if self._waited >= self.patience:
            trainer.stop()
            if trainer.is_main:
                reason = f"{self._watched} has not improved in {self._waited} validation(s)"
                announce(f"Stopping early after step {trainer.step}: {reason}.", always=True)

    def state_dict(self) -> dict[str, Any]:
        """The metric, its best score and the validations since."""
        return {"metric": self._watched, "best_score": self._best_score, "waited": self._waited}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """The patience is the program's, not the checkpoint's."""
        self._watched = state["metric"]
        self._best_score = state["best_score"]
        self._waited = state["waited"]


def stoppers_in(callbacks: Iterable[Callback]) -> list[EarlyStopping]:
    return [each for each in callbacks if isinstance(each, EarlyStopping)]


def has_stopped(stopper: EarlyStopping) -> bool:
    """Whether it is out of patience with the metric that it watches now."""
    return stopper._watched == (stopper.metric or stopper.default_metric) and stopper._waited >= stopper.patience
