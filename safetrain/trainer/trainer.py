"""The Trainer: what users subclass and call. It joins a unit (unit.py) to the loop that drives it (loop.py)."""

from __future__ import annotations

import dataclasses
import os
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

import torch
from torch import nn
from torch.optim import Optimizer

from ..checkpoint import checkpoints
from ..errors import ConfigurationError, missing_folder, require_positive, unknown_choice
from ..guard import StepResult
from ..parallel.shutdown import SHUTDOWN
from ..settings import Settings
from ..state.nests import as_list
from .callbacks import Callback
from .distributed.placement import input_device
from .distributed.processes import Processes, accumulation_with_launcher, precision_with_launcher
from .early_stopping import stoppers_in
from .logs.trackers import check_trackers
from .loop import TrainingLoop
from .models.declared_settings import DeclaredSettings
from .models.guarded_models import GuardedModels, RecordedUpdate, is_plateau
from .models.weight_store import WeightStore
from .run import TrainerRun
from .settings import Rollback, RunSettings
from .unit import MicroBatches, TrainingUnit

_SET_BY_THE_TRAINER = ("precision", "scheduler", "max_grad_norm", "ema_decay", "output_dir")


class Trainer(TrainingUnit):
    """Trains with a Guard for each optimizer. Override `compute_loss`, or `training_step` for full control.

    Args:
        model: A module, or a dict of them by name. It is moved to the device, unless it is split over several
            or sharded by `fully_shard`.
        optimizer: An optimizer, a list that shares one loss, or a dict of those by the models' names.
        precision: "fp32", "bf16", "fp16" or "auto".
        output_dir: The run folder. Without it nothing is written.
        max_steps: Stop after this many steps.
        max_epochs: Stop after this many epochs. With neither limit, one epoch is run.
        accumulate: How many of the loader's batches make one step.
        scheduler: Advances once per applied update. This and the next two may be dicts by name.
        max_grad_norm: Clip the unscaled gradients to this norm.
        ema_decay: Keep a moving average of the weights, for validation and for model.safetensors.
        epoch_scheduler: One or a list, advanced after each epoch. A plateau scheduler gets the metric of `best`.
        validate_every: Steps between validations. By default they follow each epoch. One always ends the run.
        checkpoint_every: Steps between checkpoints. By default one is written every half hour. One is always
            written at the end and on a stop signal.
        keep_checkpoints: How many of the newest to keep, besides the best.
        save_frozen: False leaves unchanged frozen weights out of checkpoints and of model.safetensors.
        best: Keep and export the weights with the best validation metric, as in "max:accuracy" or "min:loss". By
            default the metric of an `EarlyStopping`, if there is one.
        rollback: True or a `Rollback`: go back to an earlier state after a divergence.
        seed: Seeds torch, Python and NumPy when `fit` starts, differently on each rank.
        callbacks: `Callback` objects.
        trackers: Names of accelerate's trackers, such as "tensorboard", or tracker objects.
        progress: Show a progress bar, or plain lines where there is no terminal.
        compile: Train through `torch.compile`.
        channels_last: Store convolution weights channels-last, which the activations then follow.
        fsdp: Shard the models over the processes with `fully_shard`, by their repeated layers.
        device: By default this process's GPU if there is one.
        guard_options: Further arguments for each `Guard`, and DDP's `find_unused_parameters` (True).
    """

    def __init__(
        self,
        model: nn.Module | Mapping[str, nn.Module],
        optimizer: Optimizer | Sequence[Optimizer] | Mapping[str, Optimizer | Sequence[Optimizer]],
        *,
        precision: str = "auto",
        output_dir: str | os.PathLike[str] | None = None,
        max_steps: int | None = None,
        max_epochs: int | None = None,
        accumulate: int | None = None,
        scheduler: Any = None,
        max_grad_norm: float | Mapping[str, float] | None = None,
        ema_decay: float | Mapping[str, float] | None = None,
        epoch_scheduler: Any = None,
        validate_every: int | None = None,
        checkpoint_every: int | None = None,
        keep_checkpoints: int = 3,
        save_frozen: bool = True,
        best: str | None = None,
        rollback: bool | Rollback = False,
        seed: int | None = None,
        callbacks: Sequence[Callback] = (),
        trackers: str | Sequence[Any] = (),
        progress: bool = True,
        compile: bool = False,
        channels_last: bool = False,
        fsdp: bool = False,
        device: torch.device | str | None = None,
        guard_options: Mapping[str, Any] | None = None,
    ) -> None:
        require_positive(accumulate=accumulate)
        output_dir = None if output_dir is None else Path(output_dir).expanduser()
        check_trackers(as_list(trackers), output_dir)
        if checkpoint_every and output_dir is None:
            raise ConfigurationError("checkpoint_every needs somewhere to write. Set output_dir too.")
        processes = Processes(input_device(model) if device is None else device)
        guarded = GuardedModels(model, optimizer, processes, channels_last=channels_last, shard=fsdp)
        if rollback and not isinstance(rollback, Rollback):
            rollback = Rollback()
        settings = RunSettings(
            max_steps=max_steps,
            max_epochs=1 if max_steps is None and max_epochs is None else max_epochs,
            accumulate=accumulation_with_launcher(accumulate),
            validate_every=validate_every,
            checkpoint_every=checkpoint_every,
            keep_checkpoints=keep_checkpoints,
            best=best,
            rollback=rollback or None,
            seed=seed,
            trackers=as_list(trackers),
            progress=progress,
            save_frozen=bool(save_frozen),
            max_grad_norm=guarded.by_name("max_grad_norm", max_grad_norm),
            ema_decay=guarded.by_name("ema_decay", ema_decay),
        )
        guarded.epoch_schedulers = as_list(epoch_scheduler)
        shared = _checked_guard_options(guard_options or {})
        find_unused_parameters = shared.pop("find_unused_parameters", True)
        guarded.start_session(
            Settings(precision=precision_with_launcher(precision), output_dir=output_dir, **shared),
            find_unused_parameters=find_unused_parameters,
        )
        for name, schedulers in guarded.schedulers_by_name(scheduler).items():
            guarded.add_guard(
                name,
                compile=compile,
                schedulers=schedulers,
                max_grad_norm=settings.max_grad_norm[name],
                ema_decay=settings.ema_decay[name],
            )
        super().__init__(guarded, WeightStore(guarded, save_frozen=save_frozen), output_dir, callbacks)
        self._settings = settings
        self._declared = DeclaredSettings(guarded)
        self._loop: TrainingLoop | None = None

    def fit(
        self,
        train_loader: Iterable[Any],
        val_loader: Any = None,
        *,
        resume: bool | str | os.PathLike[str] = False,
        shard: bool = True,
        init_from: str | os.PathLike[str] | None = None,
        fast_forward: bool = True,
    ) -> dict[str, Any]:
        """Train, and return what summary.json holds.

        Args:
            train_loader: Any iterable of batches.
            val_loader: What `evaluate` gets.
            resume: True continues from the newest whole checkpoint in `output_dir`, or starts afresh if there is none.
                The path of a checkpoint or a run folder continues from there, into `output_dir`.
            shard: Give each rank its share of the loaders. Pass False if they do that themselves.
            init_from: Start from the weights of a run folder, a checkpoint or a file, unless a checkpoint is resumed.
            fast_forward: On a resume, read a loader that has no state dict up to where it was. Pass False for an
                endless stream whose every batch is new.
        """
        evaluates = val_loader is not None or type(self).evaluate is not Trainer.evaluate
        settings = self._settings
        stoppers = stoppers_in(self.callbacks)
        if settings.best is None and stoppers:
            settings = dataclasses.replace(settings, best=stoppers[0].metric or "min:loss", best_is_implied=True)
        if not evaluates and (settings.best or any(map(is_plateau, self._guarded.epoch_schedulers))):
            raise ConfigurationError(
                "best=, EarlyStopping and plateau schedulers need validation metrics. Pass fit a val_loader."
            )
        for stopper in stoppers:
            stopper.default_metric = settings.best or "min:loss"
        run = TrainerRun(
            unit=self,
            guarded=self._guarded,
            weights=self._weight_store,
            declared=self._declared,
            settings=settings,
            train_loader=train_loader,
            val_loader=val_loader,
            evaluates=evaluates,
            shard=shard,
            resume=_checked_resume(resume, self.output_dir),
            init_from=None if init_from is None else _as_path(init_from, "init_from"),
            fast_forward=fast_forward,
        )
        self._loop = TrainingLoop(run)
        try:
            with SHUTDOWN.work():
                return self._loop.fit()
        finally:
            self._loop = None

    def log(self, name: str | Mapping[str, Any], value: Any = None) -> None:
        """Add a number, or a dict of them, to this step's line of the log. A tensor is read after the step.

        Call it from `training_step` or a callback. Outside `fit` it does nothing.
        """
        if self._loop is not None:
            self._loop.log.rows.log(name if isinstance(name, Mapping) else {name: value})

    def stop(self) -> None:
        """Finish the run after this step, on all ranks."""
        if self._loop is not None:
            self._loop.stop_requested = True


def first_updates(trainer: Trainer, batch: Any) -> list[tuple[list[nn.Module], Any, Any, list[Any]]]:
    """Take a training step. Give each update's models (the updated one first), loss function, batch and optimizers."""
    guarded = trainer._guarded
    made: list[RecordedUpdate] = []

    def record(update: RecordedUpdate) -> StepResult:
        made.append(update)
        return guarded.plain_update(update)

    with guarded.updating_with(record):
        trainer.training_step(batch if trainer._settings.accumulate == 1 else MicroBatches([batch]))
    if not made:
        raise ConfigurationError("The first training_step made no update, so there is nothing to benchmark.")
    return [
        (guarded.step_models[each.name], each.loss_fn, each.batches[0], guarded.optimizers[each.name]) for each in made
    ]


def _checked_resume(resume: Any, output_dir: Path | None) -> bool | Path:
    if not (resume and isinstance(resume, (str, os.PathLike))):
        if resume and output_dir is None:
            raise ConfigurationError("resume=True needs the run's folder. Set output_dir.")
        return bool(resume)
    path = _as_path(resume, "resume")
    if output_dir is not None and path.resolve() == output_dir.resolve():
        return True
    if not path.exists():
        raise missing_folder("resume", path)
    if output_dir is not None and path.resolve() == (output_dir / checkpoints.FOLDER).resolve():
        return True
    return path


def _as_path(value: Any, setting: str) -> Path:
    if not isinstance(value, (str, os.PathLike)):
        raise ConfigurationError(f"{setting} is {value!r}. Set it to the path of a run folder or a checkpoint.")
    return Path(value).expanduser()


def _checked_guard_options(options: Mapping[str, Any]) -> dict[str, Any]:
    known = [each.name for each in dataclasses.fields(Settings) if each.name not in _SET_BY_THE_TRAINER]
    for name in options:
        if name not in (*known, "find_unused_parameters"):
            raise unknown_choice("guard option", name, known)
    return dict(options)
