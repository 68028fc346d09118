"""The optimizer and scheduler settings that a program asks for, so that a resume can tell what the user changed.

A checkpoint's own values will not do for that: schedulers, callbacks and rollbacks have changed them since.
"""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import numpy as np
from torch import Tensor

from .guarded_models import GuardedModels

Settings = dict[str, Any]
Change = tuple[str, Any, Any]
"""A key, with its old and its new value."""
GroupChange = tuple[int, str, Any, Any]
"""The same, after the index of a parameter group."""


class DeclaredSettings:
    """Remembers the settings from before the Trainer's first step, and the groups as its last run left them."""

    def __init__(self, guarded: GuardedModels) -> None:
        self._guarded = guarded
        self.groups: list[list[Settings]] = []
        """For each optimizer, each parameter group's settings."""
        self.schedulers: list[Settings] = []
        self._left: list[list[Settings]] | None = None

    def note_start(self) -> None:
        """Take the settings down, unless an earlier run of this Trainer has moved them on."""
        if self._left is None:
            self.groups = self.present_groups()
            self.schedulers = [_scheduler_settings(each) for each in self._guarded.all_schedulers()]

    def note_end(self) -> None:
        """Remember the groups as a run leaves them."""
        self._left = self.present_groups()

    def edits_since_last_run(self) -> dict[int, list[GroupChange]]:
        """What was set by hand between two calls of `fit`, by the optimizer's index."""
        return dict(enumerate(map(group_differences, self._left or [], self.present_groups())))

    def present_groups(self) -> list[list[Settings]]:
        """The groups' settings as they are now."""
        return [[group_settings(group) for group in each.param_groups] for each in self._guarded.all_optimizers()]

    def state_dict(self) -> dict[str, Any]:
        return {"groups": self.groups, "schedulers": self.schedulers}

    def matches(self, stored: Mapping[str, Any]) -> bool:
        """Whether the program that wrote `stored` asked for the same."""
        in_groups = map(group_differences, stored["groups"], self.groups)
        return not any(in_groups) and not any(map(differences, stored["schedulers"], self.schedulers))


def differences(old: Mapping[str, Any], new: Mapping[str, Any]) -> list[Change]:
    """Keys that only one side has come from another version of a library, not from the user."""
    return [(key, old[key], new[key]) for key in old if key in new and old[key] != new[key] and old[key] == old[key]]


def group_differences(old: list[Settings], new: list[Settings]) -> list[GroupChange]:
    """`differences` of one optimizer's groups."""
    return [(group, *change) for group, changes in enumerate(map(differences, old, new)) for change in changes]


def group_settings(group: Mapping[str, Any]) -> Settings:
    """A parameter group's numbers, flags and names."""
    return _flat({key: value for key, value in group.items() if key not in ("params", "param_names")}, depth=1)


def _scheduler_settings(scheduler: Any) -> Settings:
    return _flat(scheduler.state_dict()) | {"kind": type(scheduler).__name__}


_NOT_PLAIN = object()


def _plain(value: Any) -> Any:
    if isinstance(value, (Tensor, np.ndarray, np.generic)):
        return value.tolist()
    if isinstance(value, Mapping) and all(isinstance(key, int) for key in value):  # Milestones.
        return _plain(sorted(value.items(), key=lambda item: item[0]))
    if isinstance(value, (list, tuple)):
        items = list(map(_plain, value))
        return _NOT_PLAIN if any(item is _NOT_PLAIN for item in items) else items
    return value if value is None or type(value) in (bool, int, float, str) else _NOT_PLAIN


def _flat(state: Any, prefix: str = "", depth: int = 6) -> Settings:
    """The plain values in nested dicts and lists, by dotted path."""
    settings: Settings = {}
    for key, value in state.items() if isinstance(state, Mapping) else enumerate(state):
        plain = _plain(value)
        if plain is not _NOT_PLAIN:
            settings[f"{prefix}{key}"] = plain
        elif depth > 1 and isinstance(value, (Mapping, list)):
            settings |= _flat(value, f"{prefix}{key}.", depth - 1)
    return settings
