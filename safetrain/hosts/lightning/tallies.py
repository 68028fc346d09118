"""Makes `self.log` and torchmetrics count each trained batch once, however often it ran."""

from __future__ import annotations

import contextlib
import math
from collections.abc import Iterable, Iterator
from typing import Any

import torch
from torch import Tensor

from . import private_api

_HOOKS_OF_A_PASS = ("training_step", "on_before_backward", "on_after_backward")


class LoggedValues:
    """A copy of what `self.log` had added up when it was made."""

    def __init__(self, trainer: Any) -> None:
        self._trainer = trainer
        self._entries = private_api.logged_values(trainer)
        self._before = {key: vars(entry).copy() for key, entry in self._entries.items()}
        self._marked: dict[str, Any] = {}

    def rewind_passes(self) -> None:
        """Forget what passes have logged since. What other hooks have logged is not logged again, and stays."""
        self._rewind([key for key, entry in self._entries.items() if private_api.hook_of(entry) in _HOOKS_OF_A_PASS])

    def _rewind(self, keys: Iterable[str]) -> None:
        for key in keys:
            if key in self._before:
                vars(self._entries[key]).update(self._before[key])
            else:
                del self._entries[key]

    def mark_skipped(self) -> None:
        """Take the passes out of the epoch's sums. For the rest of the batch their values read NaN."""
        changed = {
            key: entry
            for key, entry in self._entries.items()
            if private_api.hook_of(entry) in _HOOKS_OF_A_PASS and (key not in self._before or self._is_changed(key))
        }
        for key, entry in changed.items():
            if key in self._before:
                self._rewind([key])
            elif entry.is_tensor:
                entry.reset()
            entry.has_reset = False
            self._marked[key] = private_api.swap_step_value(entry, torch.tensor(math.nan))

    def _is_changed(self, key: str) -> bool:
        now = vars(self._entries[key])
        return any(now[name] is not value for name, value in self._before[key].items())

    @contextlib.contextmanager
    def left_out(self, *, with_end_of_batch: bool) -> Iterator[None]:
        """Spans the writing of a skipped batch's row. Afterwards monitors see the last trained batch's values."""
        keys = [key for key in self._marked if key in self._entries]
        if with_end_of_batch:
            keys += [key for key, entry in self._entries.items() if private_api.hook_of(entry) == "on_train_batch_end"]
        for key in keys:
            private_api.swap_step_value(self._entries[key], None)
        yield
        self._rewind(keys)
        # Reading these refreshes them. A NaN that stayed there would set EarlyStopping off.
        _ = self._trainer.callback_metrics, self._trainer.progress_bar_metrics


class MetricCopies:
    """A copy of the state of some torchmetrics."""

    def __init__(self, metrics: Iterable[Any]) -> None:
        self._copies = [(metric, vars(metric) | _copied(metric.metric_state)) for metric in metrics]

    def restore(self) -> None:
        for metric, attributes in self._copies:
            vars(metric).update(attributes)


def _copied(state: dict[str, Any]) -> dict[str, Any]:
    return {name: value.clone() if isinstance(value, Tensor) else list(value) for name, value in state.items()}


class MetricFeeds:
    """Knows who updates each torchmetric during one window of gradient accumulation.

    The core puts all of them back before a replay, and the replay updates only those of `training_step` again.
    """

    def __init__(self, metrics: list[Any]) -> None:
        self._metrics = metrics
        self._counts = [metric.update_count for metric in metrics]
        self._fed_by: dict[int, str] = {}

    def note(self, feeder: str) -> None:
        """`feeder` has run since the last call: a "pass", the "end of batch" hooks, or "others" such as validation."""
        counts = [metric.update_count for metric in self._metrics]
        for at, (old, new) in enumerate(zip(self._counts, counts, strict=True)):
            if old != new and self._fed_by.get(at) != "pass":
                self._fed_by[at] = feeder
        self._counts = counts

    def copy(self, feeder: str) -> MetricCopies:
        return MetricCopies(self._metrics[at] for at, each in self._fed_by.items() if each == feeder)
