"""One call of `fit`: what its loop, log, checkpoints and export all work on."""

from __future__ import annotations

import contextlib
from collections.abc import Iterable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from ..checkpoint import checkpoints
from ..session import Export, RunFolder
from ..state.functions import replacing
from .data.position import TrainingBatches
from .data.shares import ValidationBatches
from .models.declared_settings import DeclaredSettings
from .models.guarded_models import GuardedModels
from .models.weight_store import WeightStore
from .retention import Retention
from .settings import RunSettings
from .signals import StopSignals
from .unit import TrainingUnit


@dataclass
class Totals:
    """What a run has added up so far. Checkpoints keep it."""

    skipped: int = 0
    rollbacks: int = 0
    seconds: float = 0.0
    metrics: dict[str, float] = field(default_factory=dict)
    validated_at: int | None = None
    best_score: float | None = None
    """Lower is better: a metric to maximise is negated."""
    best_step: int | None = None
    best_checkpoint: str | None = None
    last_row: dict[str, Any] | None = None
    """Held back until the next step, since a validation may still join it."""


@dataclass(kw_only=True, eq=False)
class TrainerRun:
    """The state of a run, from the Trainer's parts and the arguments of `fit`. Every rank has one.

    Keep it out of reference cycles. It holds the loaders, and torch waits five seconds for each worker of a loader
    that the garbage collector frees.
    """

    unit: TrainingUnit
    guarded: GuardedModels
    weights: WeightStore
    declared: DeclaredSettings
    settings: RunSettings
    train_loader: Iterable[Any]
    val_loader: Any
    evaluates: bool
    shard: bool
    resume: bool | Path
    """True for any path that means the newest checkpoint of `output_dir`."""
    init_from: Path | None
    fast_forward: bool

    def __post_init__(self) -> None:
        folder = self.unit.output_dir
        self.processes = self.guarded.processes
        self.status = self.guarded.session.status()
        self.signals = StopSignals()
        self.store = None if folder is None else checkpoints.Checkpoints(folder / checkpoints.FOLDER)
        self.retention = Retention(self.store, self.status, self.processes)
        self.feed = TrainingBatches(
            self.train_loader, self.processes, self.signals, shard=self.shard, is_saved=self.store is not None
        )
        self.val_batches = None
        if self.val_loader is not None:
            self.val_batches = ValidationBatches(self.val_loader, self.processes, self.signals, shard=self.shard)
        self.totals = Totals()
        self.start_step = 0
        self.started_from: Path | None = None
        """A checkpoint, or the weights of `init_from`."""
        self.folder: RunFolder | None = None
        """Only rank 0 has it."""
        self.export: Export | None = None

    def continues_its_folder(self) -> bool:
        """Whether the run in `output_dir` is the one to go on with, so that the folder need not be new."""
        if isinstance(self.resume, bool):
            return self.resume
        return self.store is not None and self.resume.resolve().parent == self.store.folder.resolve()

    def steps_per_epoch(self, position: int) -> int | None:
        """The run is `position` batches into its epoch. A stream's epochs are taken to be as long as they were."""
        batches = self.feed.batches_per_epoch()
        if batches:
            return self.settings.steps_for(batches)
        return (self.unit.step - self.settings.steps_for(position)) // self.unit.epoch if self.unit.epoch else None

    def total_steps(self, position: int) -> int | None:
        """The step at which the run will end, if that can be known."""
        settings = self.settings
        per_epoch = self.steps_per_epoch(position)
        ends = [settings.max_steps] if settings.max_steps else []
        if settings.max_epochs and per_epoch:
            epoch_start = self.unit.step - settings.steps_for(position)
            ends.append(epoch_start + (settings.max_epochs - self.unit.epoch) * per_epoch)
        return min(ends, default=None)

    def tell(self, event: str, *args: Any) -> None:
        """Call this method of each callback."""
        for callback in self.unit.callbacks:
            getattr(callback, event)(self.unit, *args)

    def as_at_step(self, step: int) -> contextlib.AbstractContextManager[None]:
        """For calling a loss function or a schedule's function again. Either may read `trainer.step`."""
        return replacing(self.unit, "step", step)
