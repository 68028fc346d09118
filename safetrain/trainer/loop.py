"""One call of `fit`: the loop, and what happens between its steps."""

from __future__ import annotations

import contextlib
import logging
import math
import signal
import time
from typing import Any, NoReturn

import torch
from torch.optim.lr_scheduler import ReduceLROnPlateau

from ..checkpoint.disk_space import DiskFull
from ..errors import CheckpointError, ConfigurationError, TrainingHalted
from ..guard import StepResult
from ..incidents.incident import Incident
from ..incidents.wording import listed
from ..session import REACHED_THE_END
from ..state import nests
from ..state.modules import unwrap
from ..state.random_state import RandomState, random_state_kept, seed_all
from .context import RunContext
from .data.position import TrainingBatches
from .data.shares import OnDevice, share_of
from .early_stopping import EarlyStopping
from .eval_mode import leave_eval_mode
from .logs.progress import announce, printable
from .metric_names import require_metrics
from .models import model_state
from .resume.checkpointer import Checkpointer
from .resume.export import Exporter
from .resume.rescue import Rescue
from .resume.start import FitRequest, Starter
from .rollback.controller import RollbackController
from .run_log import RunLog
from .signals import StopSignals
from .unit import MicroBatches

logger = logging.getLogger("safetrain")

# What a rank wants before a step. The highest wins, and every signal number that we handle is above these.
_GO_ON = -1
_CHECKPOINT = 0
_STOP_REQUEST = 1
_CHECKPOINT_SECONDS = 1800.0  # Without `checkpoint_every`. It is the most that a kill can cost.


class TrainingLoop:
    """Takes one run through its steps, validations and checkpoints to its ending. It calls the unit for the work."""

    def __init__(self, context: RunContext, request: FitRequest) -> None:
        self._context = context
        self._request = request
        self._unit = context.unit
        self._guarded = context.guarded
        self._processes = context.processes
        self._settings = context.settings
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
        loader = request.val_loader
        if loader is not None:
            share = share_of(loader, self._processes, even=False) if request.shard else loader
            self._val_loader = OnDevice(loader, share, self._unit.device, self._is_stopping)
        self._log = RunLog(context)
        self.rows = self._log.rows
        self._checkpointer = Checkpointer(context, self._feed, self._log)
        self._rollbacks = RollbackController(
            self._unit,
            self._guarded,
            self._settings.rollback,
            self._checkpointer.last_state,
            self._after_going_back,
        )
        self._rescue = Rescue(context, self._checkpointer)
        self._checkpoint_is_owed = False
        self._checkpointed_at = time.monotonic()
        self._random_state_before_taking: RandomState | None = None
        self._row: dict[str, Any] = {}
        self.stop_requested = False

    def run(self) -> dict[str, Any]:
        """Train to the end, and return the summary."""
        can_go_back = self._rollbacks.can_go_back
        postscript = self._checkpointer.retention.postscript
        watched = self._guarded.watched(self._after_update, self._on_incident, can_go_back, postscript)
        with self._log.opened(self._request.continues(self._unit.output_dir)), self._signals, watched:
            self._start()
            try:
                stopped_by = self._train()
                if stopped_by > _STOP_REQUEST:
                    self._interrupt(stopped_by)
                about_the_export = self._finish()
            except BaseException as error:
                failure = _device_failure(error)
                if failure is not None:
                    self._end_without_the_device(failure)
                self._end_on(error)
                raise
            return self._conclude(about_the_export)

    def _after_update(self, name: str, result: StepResult, rates: dict[str, float]) -> None:
        self.rows.add_update(self._row, f"{name}/" if self._guarded.is_named else "", result, rates)
        self._rollbacks.after_update(name, self._unit.step, result)

    def _on_incident(self, incident: Incident) -> None:
        self._log.add_incident(incident)
        self._tell("on_incident", incident)

    def _after_going_back(self, to_step: int) -> None:
        self._log.totals.rollbacks = self._rollbacks.count
        self._log.totals.validated_at = None
        self._checkpoint_is_owed = self._checkpointer.note_gone_back(to_step)

    def _start(self) -> None:
        unit = self._unit
        settings = self._settings
        if settings.seed is not None:
            seed_all(settings.seed + self._processes.rank)
        # A module that the user put in eval mode inside a training model, such as a frozen BatchNorm, stays so.
        for name in unit.guards:
            model = unwrap(self._guarded.step_models[name][0])
            if not model.training:
                model.train()
                if unit.is_main:
                    announce(f"The {type(model).__name__} was in eval mode, and is now in training mode.", always=True)
        leave_eval_mode(unit.model, model_state.trained_weights(self._guarded), is_main=unit.is_main)
        Starter(self._context, self._feed, self._log, self._checkpointer).start(self._request)
        self._checkpointer.require_savable()
        self._rollbacks.count = self._log.totals.rollbacks
        self._rollbacks.has_checkpoint = self._checkpointer.has_checkpoint
        self._log.start(settings.total_steps(self._feed.batches_per_epoch()))
        with random_state_kept(unit.device):  # A resumed run would otherwise draw these numbers twice.
            self._tell("on_fit_start")
            self._log.tell_trackers()
            self._look_for_typos()

    def _look_for_typos(self) -> None:
        """A metric's name that validation does not give should end the run now, and not at its first validation."""
        stoppers = [each for each in self._unit.callbacks if isinstance(each, EarlyStopping)]
        wanted = {metric[4:] for metric in (self._settings.best, *(each.metric for each in stoppers)) if metric}
        wanted -= self._log.totals.metrics.keys()
        if self._val_loader is not None and wanted:
            require_metrics(self._unit, self._processes, wanted, self._request.val_loader, self._val_loader)

    def _train(self) -> int:
        """Return the signal or request that stopped the loop, or 0."""
        unit = self._unit
        settings = self._settings
        while (wish := self._processes.highest(self._wish())) < _STOP_REQUEST:
            if settings.is_over(unit.step, unit.epoch):
                return 0
            if wish == _CHECKPOINT:
                self._checkpoint_if_possible()
            if unit.output_dir is not None:
                self._checkpointer.share_epoch_start()
                self._random_state_before_taking = RandomState.capture(unit.device)
            batches = self._feed.take(settings.accumulate, self._is_stopping)
            if batches:
                self._step(batches)
            else:
                self._note_batches_used()
                if batches is not None and self._feed.position == 0:
                    return self._ran_dry()
            self._between_steps(stepped=bool(batches))
        return wish

    def _wish(self) -> int:
        if self._signals.received or self.stop_requested:
            return self._signals.received or _STOP_REQUEST
        if self._unit.output_dir is None or self._settings.checkpoint_every or self._checkpointer.is_current():
            return _GO_ON
        return _CHECKPOINT if time.monotonic() - self._checkpointed_at > _CHECKPOINT_SECONDS else _GO_ON

    def _is_stopping(self) -> bool:
        return bool(self._signals.received)

    def _ran_dry(self) -> int:
        if self._unit.step == 0:
            raise ConfigurationError("The training loader gave no batch. Check its data, batch size and drop_last.")
        logger.warning("The loader gave no batch for epoch %d, so the run ends early.", self._unit.epoch)
        return 0

    def _step(self, batches: list[Any]) -> None:
        unit = self._unit
        settings = self._settings
        self._rollbacks.before_step(unit.step)
        self._row = {"step": unit.step, "epoch": unit.epoch, "skipped": False}
        updates = self._updates_so_far()
        try:
            unit.training_step(batches[0] if settings.accumulate == 1 else MicroBatches(batches))
        except TrainingHalted as halt:
            self._row["skipped"] = True
            if not self._guarded.is_named:
                self._row["loss"] = None
            self._count_step(batches)
            self._go_back_from(halt)
        except BaseException:
            if self._updates_so_far() > updates:  # A resume must not make them a second time.
                self._count_step(batches)
            raise
        else:
            self._count_step(batches)
        self._rollbacks.review(unit.step - 1, last_step=settings.is_over(unit.step, 0))
        self.rows.settle(self._row)
        if unit.callbacks:
            edited = dict(self._row)
            self._tell("on_step_end", edited)
            self.rows.take_edits(self._row, edited)
            self.rows.settle(self._row)

    def _updates_so_far(self) -> int:
        return self._guarded.session.status().steps

    def _note_batches_used(self) -> None:
        self._feed.note_used()
        self._random_state_before_taking = None

    def _count_step(self, batches: list[Any]) -> None:
        self._note_batches_used()
        self._unit.step += 1
        self._log.add(self._row, sum(map(nests.sample_count, batches)) * self._processes.size)

    def _between_steps(self, *, stepped: bool) -> None:
        step = self._unit.step
        settings = self._settings
        feed = self._feed
        improved = stepped and _is_multiple(step, settings.validate_every) and self._validate()
        if settings.is_over(step, 0) and self._processes.highest(feed.position == feed.batches_per_epoch()):
            feed.take(1, self._is_stopping)  # The last step completed an epoch, and only the loader can confirm it.
            feed.note_used()
        # Before the checkpoint, since a loader that is saved when exhausted may resume in the next epoch.
        if feed.exhausted:
            improved |= self._end_epoch()
        self.rows.settle(self._log.totals.last_row)
        if improved or self._checkpoint_is_owed or (stepped and _is_multiple(step, settings.checkpoint_every)):
            self._checkpoint_if_possible()

    def _go_back_from(self, halt: TrainingHalted) -> None:
        if halt.incident.action == "halted":
            raise halt
        self._rollbacks.recover_from(halt.incident, self._unit.step - 1)

    def _end_epoch(self) -> bool:
        """Return whether its validation was the best so far."""
        unit = self._unit
        schedulers = self._guarded.epoch_schedulers
        improved = (self._settings.validate_every is None or any(map(_is_plateau, schedulers))) and self._validate()
        for scheduler in schedulers:
            scheduler.step(*[self._settings.watched(self._log.totals.metrics)] if _is_plateau(scheduler) else [])
        try:
            self._tell("on_epoch_end")
        finally:  # The schedulers have moved on, and a resume must not move them again.
            unit.epoch += 1
            self._feed.begin(unit.epoch)
        return improved

    def _validate(self) -> bool:
        """Return whether this is the best validation so far."""
        unit = self._unit
        totals = self._log.totals
        if not self._request.evaluates or totals.validated_at == unit.step:
            return False
        started = time.perf_counter()
        if not self._guarded.sharded_units:  # DDP does the same in each step, and FSDP does not.
            self._processes.broadcast_(unit.model.buffers())
        if self._val_loader is not None:
            self._val_loader.compare_lengths(self._processes)
        with random_state_kept(unit.device), unit.inference():
            metrics = self._guarded.validation.mended_as_a_whole(lambda: unit.evaluate(self._val_loader))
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
            self._guarded.session.require_sound_state("Training halted, since there is no healthy state to go back to.")
        except TrainingHalted as halt:
            self._go_back_from(halt)

    def _checkpoint(self) -> None:
        if self._unit.output_dir is not None:
            self._make_healthy()
        self._checkpoint_is_owed = False
        try:
            self._checkpointer.save()
        finally:
            self._checkpointed_at = time.monotonic()
        self._rollbacks.has_checkpoint = self._checkpointer.has_checkpoint

    def _checkpoint_if_possible(self) -> None:
        try:
            self._checkpoint()
        except CheckpointError as error:
            if self._processes.is_main:
                logger.warning("%s Training goes on.", error)

    def _finish(self) -> str:
        """Return what the run's reason should say about the export."""
        self._rollbacks.review(self._unit.step - 1, last_step=True)
        self._make_healthy()
        improved = self._validate()
        self.rows.settle(self._log.totals.last_row)
        if self._processes.highest(self._val_loader is not None and self._val_loader.was_cut_short):
            self._interrupt(self._processes.highest(self._signals.received))
        failure = None
        if improved or not self._checkpointer.is_current():
            try:
                self._checkpoint()
            except DiskFull as error:  # The model is smaller than a checkpoint, and may still fit.
                failure = error
        about_the_export = Exporter(self._context, self._checkpointer, self._log).export()
        if failure is not None:
            raise DiskFull(f"{failure} {about_the_export or 'The model itself has been exported.'}") from failure
        return about_the_export

    def _conclude(self, about_the_export: str) -> dict[str, Any]:
        """End a run that has taken all its steps. What is wrong with its result is the last thing that it says."""
        status = self._guarded.session.status()
        remarks = [about_the_export]
        if status.diverged_at is not None:
            remarks.append(self._checkpointer.retention.way_back())
        broken = [printable(name) for name, value in self._log.totals.metrics.items() if not math.isfinite(value)]
        if broken:
            remarks.append(f"The last validation's {listed(broken)} is not finite.")
        ending = status.ending(remarks)
        summary = self._end(ending.status, ending.reason)
        if ending.last_line is not None and self._unit.is_main:
            logger.warning("%s", ending.last_line)
        return summary

    def _interrupt(self, number: int) -> None:
        if not self._checkpointer.is_current():
            self._checkpoint()
        unit = self._unit
        name = signal.Signals(number).name
        how = f"To go on, run again with resume=True and output_dir={unit.output_dir}"
        if self._guarded.session.status().diverged_at is not None:
            how = self._checkpointer.retention.how_to_go_on()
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
        halt = error.incident if isinstance(error, TrainingHalted) else None
        is_interrupt = isinstance(error, KeyboardInterrupt)
        is_pointless = halt is not None and self._checkpointer.retention.make_another_pointless(halt)
        if not (is_interrupt and self._signals.received) and not is_pointless:
            self._feed.give_back()
            if self._random_state_before_taking is not None:
                self._random_state_before_taking.restore(self._unit.device)
            advice = self._rescue.save(halt)
            if advice is not None and self._unit.is_main:
                logger.warning("The run ends after %d steps. %s", self._unit.step, advice)
        if halt is None:
            self._end("interrupted" if is_interrupt else "failed", repr(error))
            return
        self._end("halted", halt.outcome)
        self._processes.highest(0)

    def _end(self, status: str, reason: str | None = None) -> dict[str, Any]:
        summary = self._log.end(status, reason)
        self._tell("on_fit_end", summary)
        self._context.declared.note_end()
        if status in REACHED_THE_END:
            self.rows.warn_of_unlogged()
        return summary

    def _tell(self, event: str, *args: Any) -> None:
        for callback in self._unit.callbacks:
            getattr(callback, event)(self._unit, *args)


def _device_failure(error: BaseException | None) -> BaseException | None:
    """The first error of the device that led to `error`. Whatever cleans up after it fails in the same way."""
    first = None
    seen = set()
    while error is not None and id(error) not in seen:
        seen.add(id(error))
        first = error if isinstance(error, torch.AcceleratorError) else first
        error = error.__context__
    return first


def _is_multiple(step: int, every: int | None) -> bool:
    return every is not None and step % every == 0


def _is_plateau(scheduler: Any) -> bool:
    return isinstance(scheduler, ReduceLROnPlateau)
