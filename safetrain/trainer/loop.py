"""One call of `fit`: the loop, and what happens between its steps."""

from __future__ import annotations

import contextlib
import functools
import logging
import math
import signal
import time
from typing import Any, NoReturn

import torch
from torch.optim.lr_scheduler import ReduceLROnPlateau

from ..errors import CheckpointError, ConfigurationError, TrainingHalted
from ..guard import StepResult
from ..state import nests
from ..state.modules import unwrap
from ..state.random_state import random_state_kept, seed_all
from . import model_state
from .checkpointer import Checkpointer
from .early_stopping import EarlyStopping
from .eval_mode import warn_of_eval_mode
from .feed import TrainingBatches
from .parts import Parts
from .rollback import RollbackController
from .run_log import RunLog
from .sharding import OnDevice, share_of
from .signals import StopSignals
from .starting import FitRequest, Starter
from .unit import MicroBatches

logger = logging.getLogger("safetrain")

_STOP_REQUEST = 1  # Below every signal number that we handle, so that a signal wins.


class TrainingLoop:
    """Owns the order of one run: steps, validations, checkpoints and its ending. It calls the unit for the work."""

    def __init__(self, parts: Parts, request: FitRequest) -> None:
        self._parts, self._request = parts, request
        self._unit, self._guarded = parts.unit, parts.guarded
        self._processes, self._settings = parts.processes, parts.settings
        stoppers = [each for each in self._unit.callbacks if isinstance(each, EarlyStopping)]
        needs_metrics = self._settings.best or stoppers or any(map(_is_plateau, self._guarded.epoch_schedulers))
        if needs_metrics and not request.evaluates:
            raise ConfigurationError(
                "best=, EarlyStopping and plateau schedulers need validation metrics. Pass fit a val_loader."
            )
        for stopper in stoppers:
            stopper.default_metric = self._settings.best or "min:loss"
        self._feed = TrainingBatches(request.train_loader, self._processes, shard=request.shard)
        self._signals = StopSignals()
        self._val_loader = None
        if (loader := request.val_loader) is not None:
            share = share_of(loader, self._processes, even=False) if request.shard else loader
            self._val_loader = OnDevice(loader, share, self._unit.device, self._is_stopping)
        self._log = RunLog(parts)
        self.rows = self._log.rows
        self._checkpointer = Checkpointer(parts, self._feed, self._log)
        self._rollbacks = RollbackController(self._guarded, self._settings.rollback, self._checkpointer.last_state)
        self._row: dict[str, Any] = {}
        self.stop_requested = False

    def run(self) -> dict[str, Any]:
        """Train to the end, and return the summary."""
        on_incident = functools.partial(self._tell, "on_incident")
        watched = self._guarded.watched(self._after_update, on_incident, self._rollbacks.can_go_back)
        with self._log.opened(self._request.continues(self._unit.output_dir)), self._signals, watched:
            self._start()
            try:
                stopped_by = self._train()
                if stopped_by > _STOP_REQUEST:
                    self._interrupt(stopped_by)
                self._finish()
            except BaseException as error:
                if (failure := _device_failure(error)) is not None:
                    self._end_without_the_device(failure)
                self._end_on(error)
                raise
            return self._end("finished")

    def _after_update(self, name: str, result: StepResult, rates: dict[str, float]) -> None:
        self.rows.add_update(self._row, f"{name}/" if self._guarded.is_named else "", result, rates)
        self._rollbacks.after_update(name, self._unit.step, result.applied)

    def _start(self) -> None:
        unit, settings = self._unit, self._settings
        if settings.seed is not None:
            seed_all(settings.seed + self._processes.rank)
        # A module that the user put in eval mode inside a training model, such as a frozen BatchNorm, stays so.
        for name in unit.guards:
            if not (model := unwrap(self._guarded.models_of(name)[0])).training:
                model.train()
        Starter(self._parts, self._feed, self._log, self._checkpointer).start(self._request)
        self._checkpointer.require_savable()
        self._rollbacks.count = self._log.totals.rollbacks
        self._rollbacks.has_checkpoint = self._checkpointer.has_checkpoint
        self._log.start(settings.total_steps(self._feed.batches_per_epoch()))
        with random_state_kept(unit.device):  # A resumed run would otherwise draw these numbers twice.
            self._tell("on_fit_start")
            self._log.tell_trackers()
        if unit.is_main:
            warn_of_eval_mode(unit.model, model_state.trained_weights(self._guarded))

    def _train(self) -> int:
        """Return the signal or request that stopped the loop, or 0."""
        unit, settings = self._unit, self._settings
        while not (stop := self._processes.highest(self._signals.received or self.stop_requested)):
            if settings.is_over(unit.step, unit.epoch):
                break
            batches = self._feed.take(settings.accumulate, self._is_stopping)
            if batches:
                self._step(batches)
            elif batches is not None and self._feed.position == 0:
                return self._ran_dry()
            self._between_steps(stepped=bool(batches))
        return stop

    def _is_stopping(self) -> bool:
        return bool(self._signals.received)

    def _ran_dry(self) -> int:
        if self._unit.step == 0:
            raise ConfigurationError("The training loader gave no batch. Check its data, batch size and drop_last.")
        logger.warning("The loader gave no batch for epoch %d, so the run ends early.", self._unit.epoch)
        return 0

    def _step(self, batches: list[Any]) -> None:
        unit, settings = self._unit, self._settings
        self._rollbacks.before_step(unit.step)
        self._row = {"step": unit.step, "epoch": unit.epoch, "skipped": False}
        try:
            unit.training_step(batches[0] if settings.accumulate == 1 else MicroBatches(batches))
        except TrainingHalted as halt:
            self._row |= {"skipped": True} | ({} if self._guarded.is_named else {"loss": None})
            self._count_step(batches)
            self._go_back_from(halt)
        else:
            self._count_step(batches)
        if incident := self._rollbacks.due(last_step=settings.is_over(unit.step, 0)):
            self._rollbacks.go_back(incident, unit.step - 1)
        self.rows.settle(self._row)
        if unit.callbacks:
            self._tell("on_step_end", edited := dict(self._row))
            self.rows.take_edits(self._row, edited)
            self.rows.settle(self._row)

    def _count_step(self, batches: list[Any]) -> None:
        self._unit.step += 1
        self._log.add(self._row, sum(map(nests.sample_count, batches)) * self._processes.size)

    def _between_steps(self, *, stepped: bool) -> None:
        step, settings, feed = self._unit.step, self._settings, self._feed
        improved = stepped and _is_multiple(step, settings.validate_every) and self._validate()
        if settings.is_over(step, 0) and self._processes.highest(feed.position == feed.batches_per_epoch()):
            feed.take(1, self._is_stopping)  # The last step completed an epoch, and only the loader can confirm it.
        # Before the checkpoint, since a loader that is saved when exhausted may resume in the next epoch.
        if feed.exhausted:
            improved |= self._end_epoch()
        self.rows.settle(self._log.totals.last_row)
        if improved or (stepped and _is_multiple(step, settings.checkpoint_every)):
            self._checkpoint_if_possible()

    def _go_back_from(self, halt: TrainingHalted) -> None:
        if halt.incident.action == "halted":
            raise halt
        self._rollbacks.go_back(halt.incident, self._unit.step - 1)

    def _end_epoch(self) -> bool:
        """Return whether its validation was the best so far."""
        unit, schedulers = self._unit, self._guarded.epoch_schedulers
        improved = (self._settings.validate_every is None or any(map(_is_plateau, schedulers))) and self._validate()
        for scheduler in schedulers:
            scheduler.step(*[self._settings.watched(self._log.totals.metrics)] if _is_plateau(scheduler) else [])
        self._tell("on_epoch_end")
        unit.epoch += 1
        self._feed.begin(unit.epoch)
        return improved

    def _validate(self) -> bool:
        """Return whether this is the best validation so far."""
        unit, totals = self._unit, self._log.totals
        if not self._request.evaluates or totals.validated_at == unit.step:
            return False
        started = time.perf_counter()
        self._processes.broadcast_(unit.model.buffers())
        if self._val_loader is not None:
            self._val_loader.compare_lengths(self._processes)
        with random_state_kept(unit.device), unit.inference():
            metrics = {name: float(value) for name, value in unit.evaluate(self._val_loader).items()}
        if self._processes.highest(self._val_loader is not None and self._val_loader.was_cut_short):
            return False
        metrics = self._processes.gather(metrics)[0]  # Decisions that follow from them must be the same everywhere.
        self._log.add_validation(metrics, time.perf_counter() - started)
        self._tell("on_validation_end", metrics)
        score = self._settings.score(metrics)
        if score is None or not math.isfinite(score) or (totals.best_score is not None and score >= totals.best_score):
            return False
        self._checkpointer.new_best = score
        return True

    def _make_healthy(self) -> None:
        """Nothing unhealthy is saved: go back to an earlier state, or halt."""
        try:
            if (incident := self._guarded.unhealthy()) is not None:
                self._rollbacks.go_back(incident, self._unit.step - 1)
        except TrainingHalted as halt:
            self._go_back_from(halt)

    def _checkpoint(self) -> None:
        rollbacks = self._rollbacks.count
        if self._unit.output_dir is not None:
            self._make_healthy()
        if self._rollbacks.count > rollbacks:
            self._checkpointer.new_best = None  # These are no longer the weights that were scored.
        self._log.totals.rollbacks = self._rollbacks.count
        self._checkpointer.save()
        self._rollbacks.has_checkpoint = self._checkpointer.has_checkpoint

    def _checkpoint_if_possible(self) -> None:
        if self._rollbacks.in_trouble and self._checkpointer.new_best is None:
            return  # It would push out a checkpoint from before the trouble.
        try:
            self._checkpoint()
        except CheckpointError as error:
            if self._processes.is_main:
                logger.warning("%s Training goes on.", error)

    def _finish(self) -> None:
        if incident := self._rollbacks.due(last_step=True):
            self._rollbacks.go_back(incident, self._unit.step - 1)
        rollbacks = self._rollbacks.count
        self._make_healthy()
        if self._rollbacks.count > rollbacks:
            self._log.totals.validated_at = None
        improved = self._validate()
        self.rows.settle(self._log.totals.last_row)
        if self._processes.highest(self._val_loader is not None and self._val_loader.was_cut_short):
            self._interrupt(self._processes.highest(self._signals.received))
        if improved or not self._checkpointer.is_current():
            self._checkpoint()
        self._checkpointer.export_model()

    def _interrupt(self, number: int) -> None:
        if not self._checkpointer.is_current():
            self._checkpoint()
        unit, name = self._unit, signal.Signals(number).name
        how = f"To go on, run again with resume=True and output_dir={unit.output_dir}"
        reason = f"Stopped by {name} after {unit.step} steps. {how if unit.output_dir else 'Nothing was saved.'}"
        if unit.is_main:
            logger.warning("%s", reason)
        self._end("interrupted", reason)
        self._processes.highest(0)  # A launcher kills the other ranks as soon as one exits.
        raise SystemExit(128 + number)

    def _end_without_the_device(self, failure: BaseException) -> NoReturn:
        """After a device-side assert every call to the device fails, so nothing is replayed or saved."""
        if not self._log.has_ended:
            with contextlib.suppress(torch.AcceleratorError):  # A callback may well touch the device.
                self._end("failed", repr(failure))
        raise failure from failure.__cause__

    def _end_on(self, error: BaseException) -> None:
        if self._log.has_ended:
            return
        if not isinstance(error, TrainingHalted):
            self._end("interrupted" if isinstance(error, KeyboardInterrupt) else "failed", repr(error))
            return
        # A run that halts on skipped batches still has good weights, and they should not be lost.
        if error.incident.kind not in ("bad_parameter", "optimizer_state", "divergence") and self._unit.step:
            with contextlib.suppress(TrainingHalted):
                self._checkpoint_if_possible()
        self._end("halted", error.incident.outcome)
        self._processes.highest(0)

    def _end(self, status: str, reason: str | None = None) -> dict[str, Any]:
        self._log.totals.rollbacks = self._rollbacks.count
        summary = self._log.end(status, reason)
        self._tell("on_fit_end", summary)
        self._parts.declared.note_end()
        if status == "finished":
            self.rows.warn_of_unlogged()
        return summary

    def _tell(self, event: str, *args: Any) -> None:
        for callback in self._unit.callbacks:
            getattr(callback, event)(self._unit, *args)


def _device_failure(error: BaseException | None) -> BaseException | None:
    """The first error of the device that led to `error`. Whatever cleans up after it fails in the same way."""
    first, seen = None, set()
    while error is not None and id(error) not in seen:
        seen.add(id(error))
        first = error if isinstance(error, torch.AcceleratorError) else first
        error = error.__context__
    return first


def _is_multiple(step: int, every: int | None) -> bool:
    return every is not None and step % every == 0


def _is_plateau(scheduler: Any) -> bool:
    return isinstance(scheduler, ReduceLROnPlateau)
