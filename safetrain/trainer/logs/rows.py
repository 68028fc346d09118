"""A step's line of the log, in which the Trainer's own names and the user's never overwrite each other."""

from __future__ import annotations

import numbers
import re
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ...errors import ConfigurationError
from ...guard import StepResult

_OF_A_STEP = ("step", "epoch", "skipped", "seconds", "samples_per_second")
_OF_AN_UPDATE = re.compile(r"loss|grad_norm|scale|(group_\d+/)?lr")


class Rows:
    """Builds the log's lines. It settles names that collide, and holds `Trainer.log`'s values until they join one."""

    def __init__(self, prefixes: Mapping[str, str], warn: Callable[[str], None]) -> None:
        """`prefixes` go in front of the names that each optimizer logs."""
        self._prefixes = prefixes
        self._warn = warn
        self._validated: set[str] = set()
        self._waiting: dict[str, Any] = {}
        self._renamed: set[str] = set()

    def add_update(self, row: dict[str, Any], optimizer: str, result: StepResult, rates: Mapping[str, float]) -> None:
        """What an update measured is None if it was skipped."""
        prefix = self._prefixes[optimizer]
        measured = {f"{prefix}loss": result.loss, f"{prefix}grad_norm": result.grad_norm}
        measured |= {self._users(f"{prefix}{name}"): value for name, value in result.metrics.items()}
        row.update(measured if result.applied else dict.fromkeys(measured))
        row.update({prefix + name: value for name, value in {"scale": result.scale, **rates}.items()})
        row["skipped"] = row["skipped"] or not result.applied

    def add_validation(self, row: dict[str, Any], metrics: Mapping[str, float]) -> None:
        """Each metric's name gets "val/" in front."""
        for name, value in ((f"val/{name}", value) for name, value in metrics.items()):
            is_new = name not in self._validated
            self._validated.add(name)
            if is_new and name in row:
                row[self._users(name)] = row[name]
            row[name] = value

    def log(self, values: Mapping[str, Any]) -> None:
        """Hold values back, so that those on a device can be read together."""
        for name, value in values.items():
            value = value.item() if isinstance(value, (np.ndarray, np.generic)) and value.size == 1 else value
            if not (value.numel() == 1 if isinstance(value, Tensor) else isinstance(value, (numbers.Real, type(None)))):
                raise ConfigurationError(f"Cannot log {name!r}, which is not one number. Log its mean, for example.")
            # Copied, since the tensor may be a weight or a counter that changes before the step ends.
            self._waiting[str(name)] = value.detach().reshape(()).clone() if isinstance(value, Tensor) else value

    def take_edits(self, row: dict[str, Any], edited: Mapping[str, Any]) -> None:
        """Log what callbacks wrote into their copy of the line."""
        edits = {name: value for name, value in edited.items() if name not in row or value is not row[name]}
        self.log({name: value for name, value in edits.items() if hasattr(value, "item")})
        self._waiting |= {str(name): value for name, value in edits.items() if not hasattr(value, "item")}
        self.settle(row)

    def settle(self, row: dict[str, Any] | None) -> None:
        """Put the waiting values into `row`, with one read for each device."""
        if row is None or not self._waiting:
            return
        values = self._waiting
        self._waiting = {}
        tensors = {name: value for name, value in values.items() if isinstance(value, Tensor)}
        for device in {tensor.device for tensor in tensors.values()}:
            wide = torch.float32 if device.type == "mps" else torch.float64
            here = {name: tensor.to(wide) for name, tensor in tensors.items() if tensor.device == device}
            values.update(zip(here, torch.stack(list(here.values())).tolist(), strict=True))
        values |= {name: int(values[name]) for name, tensor in tensors.items() if not tensor.is_floating_point()}
        row.update({self._users(name): value for name, value in values.items()})

    def warn_of_unlogged(self) -> None:
        """Call it once the log is closed."""
        if self._waiting:
            self._warn(f"The log was closed before {', '.join(map(repr, self._waiting))} could join a step's line.")

    def _users(self, name: str) -> str:
        """The name under which a user's value is logged."""
        prefixes = filter(name.startswith, self._prefixes.values())
        is_an_updates = any(_OF_AN_UPDATE.fullmatch(name, len(prefix)) for prefix in prefixes)
        if not (is_an_updates or name in _OF_A_STEP or name in self._validated):
            return name
        front, slash, last = name.rpartition("/")
        renamed = f"{front}{slash}user_{last}"
        if name not in self._renamed:
            self._warn(f"The log has a {name!r} of its own, so yours is logged as {renamed!r}.")
        self._renamed.add(name)
        return renamed
