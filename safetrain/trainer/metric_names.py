"""Finds a misspelt metric in `best` or `EarlyStopping` before the first step."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Iterable, Iterator, Sized
from typing import Any

from torch import nn

from ..errors import unknown_choice
from ..state.losses import scalars_in
from ..state.snapshot import BufferSnapshot
from .distributed.lockstep import results_in_lockstep
from .distributed.processes import Processes
from .logs.progress import printable
from .unit import TrainingUnit


def require_metrics(
    unit: TrainingUnit, processes: Processes, wanted: set[str], loader: Any, share: Iterable[Any]
) -> None:
    """Run `validation_step` until it has given each wanted name, which is usually on one batch. All ranks call it.

    An `evaluate` of the user's may do anything, a stream can be read only once, and a lazy module would be built with
    other random numbers. Then the first validation has to tell.
    """
    if _is_the_default(unit.validation_step, TrainingUnit.validation_step):
        wanted = wanted - {"loss"}
    is_lazy = any(map(nn.parameter.is_lazy, (*unit.model.parameters(), *unit.model.buffers())))
    can_be_read_again = isinstance(loader, Sized) and not isinstance(loader, Iterator)
    if not wanted or is_lazy or not can_be_read_again or not _is_the_default(unit.evaluate, TrainingUnit.evaluate):
        return
    names: dict[str, None] = {}
    buffers = BufferSnapshot(unit.model.modules())  # Observers and metrics write to theirs in eval mode too.
    buffers.capture()
    try:
        with unit.inference():
            step = functools.partial(unit.validation_step, unit.model)
            batches = itertools.takewhile(lambda _: not wanted <= names.keys(), share)
            for _, values in results_in_lockstep(step, batches, processes):
                names |= dict.fromkeys(scalars_in(values))
    finally:
        buffers.restore()
    known = [name for each in processes.gather(list(names)) for name in each]
    missing = wanted - set(known)
    if known and missing:
        raise unknown_choice("validation metric", min(missing), map(printable, dict.fromkeys(known)))


def _is_the_default(method: Any, default: Any) -> bool:
    return getattr(method, "__func__", None) is default
