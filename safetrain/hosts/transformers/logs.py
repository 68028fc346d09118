"""Keeps the Trainer's logs true. Left alone it logs a skipped step with a plausible loss and a gradient norm of 0."""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import Any

from ...session import Decision


def trackers_of(trainer: Any) -> list[Any]:
    """The callbacks, among which are those of `report_to`. Only rank 0 logs."""
    return list(trainer.callback_handler.callbacks) if trainer.is_world_process_zero() else []


@dataclass
class _Steps:
    """Some steps in a row."""

    applied: int = 0
    skipped: int = 0
    loss_sum: float = 0.0
    are_misread: bool = False
    """Whether the Trainer has added up the loss of a pass that was not applied."""

    @property
    def loss(self) -> float:
        return self.loss_sum / self.applied if self.applied else math.nan


class Logs:
    """Corrects the logs of one call of `train`. It changes nothing until a step is skipped or redone."""

    def __init__(self) -> None:
        self._since_log = _Steps()
        self._all = _Steps()
        self._last_was_skipped = False

    def add(self, decision: Decision, *, first_pass_stands: bool) -> None:
        self._last_was_skipped = not decision.applies
        for steps in (self._since_log, self._all):
            steps.applied += decision.applies
            steps.skipped += not decision.applies
            steps.loss_sum += decision.stats.loss if decision.applies else 0.0
            steps.are_misread |= not first_pass_stands

    def correct(self, logs: dict[str, Any], skipped_in_all: int) -> None:
        """In place, since the Trainer returns the last of these as its metrics."""
        if "train_loss" in logs and "train_runtime" in logs:
            steps = self._all
            name = "train_loss"
        elif "loss" in logs and "learning_rate" in logs:
            steps = self._since_log
            name = "loss"
            self._since_log = _Steps()
            if self._last_was_skipped and "grad_norm" in logs:
                logs["grad_norm"] = math.nan
            if skipped_in_all:
                logs["skipped"] = steps.skipped
        else:
            return
        if steps.are_misread:
            logs[name] = steps.loss
        if skipped_in_all:
            logs["skipped_total"] = skipped_in_all
