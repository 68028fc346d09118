"""A step's line of the log, in which the Trainer's own names and the user's never overwrite each other."""

from __future__ import annotations

import logging
import numbers
import re
from collections.abc import Collection, Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ...errors import ConfigurationError
from ...guard import StepResult

logger = logging.getLogger("safetrain")

_OF_A_STEP = ("step", "epoch", "skipped", "seconds", "samples_per_second")
_OF_AN_UPDATE = re.compile(r"loss|grad_norm|scale|(group_\d+/)?lr")


class Rows:
    """Builds the log's lines. It settles names that collide, and holds `Trainer.log`'s values until they join one."""

    def __init__(self, prefixes: Collection[str], *, is_main: bool) -> None:
        self._prefixes = prefixes
        self._is_main = is_main
        self._validated: set[str] = set()
        self._waiting: dict[str, Any] = {}
        self._renamed: set[str] = set()

    def add_update(self, row: dict[str, Any], prefix: str, result: StepResult, rates: Mapping[str, float]) -> None:
        """What an update measured is None if it was skipped."""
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

    def take_edits(self, row: Mapping[str, Any], edited: Mapping[str, Any]) -> None:
        """Log what callbacks wrote into their copy of the line."""
        edits = {name: value for name, value in edited.items() if name not in row or value is not row[name]}
        self.log({name: value for name, value in edits.items() if hasattr(value, "item")})
        self._waiting |= {str(name): value for name, value in edits.items() if not hasattr(value, "item")}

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
        if self._waiting and self._is_main:
            logger.warning(
                "The log was closed before %s could join a step's line.", ", ".join(map(repr, self._waiting))
            )

    def _users(self, name: str) -> str:
        """The name under which a user's value is logged."""
        if not (
            name in _OF_A_STEP
            or name in self._validated
            or any(name.startswith(each) and _OF_AN_UPDATE.fullmatch(name, len(each)) for each in self._prefixes)
        ):
            return name
        front, slash, last = name.rpartition("/")
        renamed = f"{front}{slash}user_{last}"
        if name not in self._renamed and self._is_main:
            logger.warning("The log has a %r of its own, so yours is logged as %r.", name, renamed)
        self._renamed.add(name)
        return renamed
