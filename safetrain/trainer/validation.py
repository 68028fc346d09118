"""A run's validation, and the check before the first step that it gives the metrics which the run watches."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Iterator, Mapping, Sized
from typing import Any

from torch import nn

from ..errors import unknown_choice
from ..state.losses import scalars_in
from ..state.snapshots.copies import BufferSnapshot
from ..state.snapshots.random_state import random_state_kept
from .distributed.lockstep import results_in_lockstep
from .early_stopping import stoppers_in
from .logs.progress import printable
from .run import TrainerRun
from .unit import TrainingUnit


def validate(run: TrainerRun) -> Mapping[str, float] | None:
    """Rank 0's metrics, so that what follows from them is the same everywhere. None if a signal cut it short."""
    unit = run.unit
    if not run.guarded.sharded_units:  # DDP does the same in each step, and FSDP does not.
        run.processes.broadcast_(unit.model.buffers())
    if run.val_batches is not None:
        run.val_batches.compare_lengths()
    with random_state_kept(unit.device), unit.inference():
        metrics = run.guarded.validation.mended_as_a_whole(lambda: unit.evaluate(run.val_batches))
    return None if was_cut_short(run) else run.processes.gather(metrics)[0]


def was_cut_short(run: TrainerRun) -> bool:
    """Whether a stop signal has killed the validation loader's workers, on any rank."""
    return run.val_batches is not None and bool(run.processes.highest(run.val_batches.was_cut_short))


def require_watched_metrics(run: TrainerRun) -> None:
    """Refuse a misspelt metric in `best` or `EarlyStopping`. It runs `validation_step`, usually on one batch.

    An `evaluate` of the user's may do anything, a stream can be read only once, and a lazy module would be built with
    other random numbers. Then the first validation has to tell.
    """
    unit = run.unit
    loader = run.val_loader
    watched = [run.settings.best, *(each.metric for each in stoppers_in(unit.callbacks))]
    wanted = {metric[4:] for metric in watched if metric} - run.totals.metrics.keys()
    if _is_the_default(unit.validation_step, TrainingUnit.validation_step):
        wanted.discard("loss")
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
            batches = itertools.takewhile(lambda _: not wanted <= names.keys(), run.val_batches or ())
            for _, values in results_in_lockstep(step, batches, run.processes):
                names |= dict.fromkeys(scalars_in(values))
    finally:
        buffers.restore()
    known = [name for each in run.processes.gather(list(names)) for name in each]
    missing = wanted - set(known)
    if known and missing:
        raise unknown_choice("validation metric", min(missing), map(printable, dict.fromkeys(known)))


def _is_the_default(method: Any, default: Any) -> bool:
    return getattr(method, "__func__", None) is default
