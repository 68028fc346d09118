"""The loop of one call of `fit`. Its methods are in the order in which a run meets them."""

from __future__ import annotations

import contextlib
import functools
import logging
import math
import signal
import time
from typing import Any, NoReturn

import torch

from ..checkpoint.disk_space import DiskFull
from ..errors import CheckpointError, ConfigurationError, TrainingHalted
from ..guard import StepResult
from ..incidents.wording import listed
from ..state.snapshots.random_state import random_state_kept
from . import validation
from .data.samples import samples_of_update
from .logs.learning_rates import LearningRates
from .logs.progress import printable
from .models.guarded_models import RecordedUpdate, is_plateau
from .resume.checkpointer import Checkpointer
from .resume.export import export
from .resume.rescue import Rescue
from .resume.start import start
from .rollback.controller import RollbackController
from .run import TrainerRun
from .run_log import RunLog
from .unit import MicroBatches

logger = logging.getLogger("safetrain")

# What a rank wants before a step. The highest wins, and every signal number that we handle is above these.
_GO_ON = -1
_CHECKPOINT = 0
_STOP_REQUEST = 1
_CHECKPOINT_SECONDS = 1800.0  # Without `checkpoint_every`. It is the most that a kill can cost.


class TrainingLoop:
    """Takes one run through its steps, validations and checkpoints to its ending. It calls the unit for the work."""

    def __init__(self, run: TrainerRun) -> None:
        self._run = run
        self.log = RunLog(run)
        self._checkpointer = Checkpointer(run, self.log)
        self._rollbacks = RollbackController(run, self._checkpointer)
        self._rescue = Rescue(run, self._checkpointer)
        self._checkpointed_at = time.monotonic()
        self._row: dict[str, Any] = {}
        self.stop_requested = False

    def fit(self) -> dict[str, Any]:
        """Train to the end, and return the summary."""
        run = self._run
        with (
            self.log.opened(),
            run.signals,
            contextlib.closing(run.feed),
            run.guarded.session.subscribe(self.log.add_incident, self._rollbacks.can_go_back, run.retention.postscript),
            run.guarded.updating_with(self._update),
        ):
            self._start()
            try:
                self._train()
                about_the_export = self._finish()
            except BaseException as error:
                self._end_on(error)
                raise
            return self._conclude(about_the_export)

    def _start(self) -> None:
        run = self._run
        start(run, self._checkpointer)
        self._checkpointer.require_savable()
        self.log.start()
        with random_state_kept(run.unit.device):  # A resumed run would otherwise draw these numbers twice.
            run.tell("on_fit_start")
            self.log.tell_trackers()
            validation.require_watched_metrics(run)

    # Training

    def _train(self) -> None:
        run = self._run
        step = run.unit.step
        is_unvalidated = run.evaluates and step > 0 and run.totals.validated_at != step
        if is_unvalidated and _is_multiple(step, run.settings.validate_every):
            self._between_steps(stepped=True)  # The run that this one resumes ended in that validation, or before it.
        while (wish := run.processes.highest(self._wish())) < _STOP_REQUEST:
            if run.settings.is_over(run.unit.step, run.unit.epoch):
                return
            if wish == _CHECKPOINT:
                self._checkpoint_if_possible()
            batches = run.feed.take(run.settings.accumulate)
            if batches:
                self._step(batches)
            elif run.feed.exhausted and run.feed.position == 0:
                if run.unit.step == 0:
                    raise ConfigurationError(
                        "The training loader gave no batch. Check its data, batch size and drop_last."
                    )
                logger.warning("The loader gave no batch for epoch %d, so the run ends early.", run.unit.epoch)
                return
            self._between_steps(stepped=bool(batches))
        if wish > _STOP_REQUEST:
            self._interrupt(wish)

    def _wish(self) -> int:
        run = self._run
        if run.signals.received or self.stop_requested:
            return run.signals.received or _STOP_REQUEST
        if run.store is None or run.settings.checkpoint_every or self._checkpointer.is_current():
            return _GO_ON
        return _CHECKPOINT if time.monotonic() - self._checkpointed_at > _CHECKPOINT_SECONDS else _GO_ON

    def _step(self, batches: list[Any]) -> None:
        run = self._run
        unit = run.unit
        self._rollbacks.before_step()
        self._row = {"step": unit.step, "epoch": unit.epoch, "skipped": False}
        updates = run.status.steps
        try:
            unit.training_step(batches[0] if run.settings.accumulate == 1 else MicroBatches(batches))
        except TrainingHalted as halt:
            self._row["skipped"] = True
            if not run.guarded.is_named:
                self._row["loss"] = None
            self._count_step()
            self._rollbacks.recover_from(halt)
        except BaseException:
            if run.status.steps > updates:  # A resume must not make them a second time.
                self._count_step()
            raise
        else:
            self._count_step()
        self._rollbacks.review(last_step=run.settings.is_over(unit.step, 0))
        self.log.end_step(self._row)

    def _update(self, update: RecordedUpdate) -> StepResult:
        """`training_step` comes here through `Trainer.update`. Incidents are numbered by the run's steps."""
        guarded = self._run.guarded
        name = update.name
        guarded.follow_unfreezing(name)
        self._rollbacks.before_update(update)
        rates = LearningRates(guarded.optimizers[name])
        find_samples = functools.partial(samples_of_update, update.batches, guarded.processes)
        result = guarded.session.step(
            update.loss_fn, update.batches, update.weights, name, number=update.step, find_samples=find_samples
        )
        self.log.rows.add_update(self._row, name, result, rates.logged())
        self._rollbacks.after_update(update, result)
        return result

    def _count_step(self) -> None:
        samples = self._run.feed.note_used()
        self._run.unit.step += 1
        self.log.add_step(self._row, samples * self._run.processes.size)

    def _between_steps(self, *, stepped: bool) -> None:
        run = self._run
        step = run.unit.step
        feed = run.feed
        if stepped and _is_multiple(step, run.settings.validate_every):
            self._validate()
        if run.settings.is_over(step, 0) and run.processes.highest(feed.position == feed.batches_per_epoch()):
            feed.take(1)  # The last step completed an epoch, and only the loader can confirm it.
            feed.note_used()
        # Before the checkpoint, since a loader that is saved when exhausted may resume in the next epoch.
        if feed.exhausted:
            self._end_epoch()
        self.log.rows.settle(run.totals.last_row)
        if self._checkpointer.is_owed or (stepped and _is_multiple(step, run.settings.checkpoint_every)):
            self._checkpoint_if_possible()

    def _end_epoch(self) -> None:
        run = self._run
        schedulers = run.guarded.epoch_schedulers
        if run.settings.validate_every is None or any(map(is_plateau, schedulers)):
            self._validate()
        for scheduler in schedulers:
            if is_plateau(scheduler):
                scheduler.step(run.settings.watched(run.totals.metrics))
            else:
                scheduler.step()
        try:
            run.tell("on_epoch_end")
        finally:  # The schedulers have moved on, and a resume must not move them again.
            run.unit.epoch += 1
            run.feed.begin(run.unit.epoch)

    def _validate(self) -> None:
        run = self._run
        if not run.evaluates or run.totals.validated_at == run.unit.step:
            return
        started = time.perf_counter()
        metrics = validation.validate(run)
        if metrics is not None:
            self.log.add_validation(metrics, time.perf_counter() - started)
            run.tell("on_validation_end", metrics)
            self._checkpointer.note_score(run.settings.score(metrics))

    def _checkpoint_if_possible(self) -> None:
        try:
            self._checkpoint()
        except CheckpointError as error:
            self._run.processes.warn(f"{error} Training goes on.")

    def _checkpoint(self) -> None:
        if self._run.store is not None:
            self._rollbacks.make_healthy()
        try:
            self._checkpointer.save()
        finally:
            self._checkpointed_at = time.monotonic()

    # The end of a run that has taken all its steps

    def _finish(self) -> str:
        """Validate, save and export. Return what the run's reason should say about the export."""
        run = self._run
        self._rollbacks.review(last_step=True)
        self._rollbacks.make_healthy()
        self._validate()
        self.log.rows.settle(run.totals.last_row)
        if validation.was_cut_short(run):
            self._interrupt(run.processes.highest(run.signals.received))
        failure = None
        if not self._checkpointer.is_current():
            try:
                self._checkpoint()
            except DiskFull as error:  # The model is smaller than a checkpoint, and may still fit.
                failure = error
        about_the_export = export(run)
        if failure is not None:
            raise DiskFull(f"{failure} {about_the_export or 'The model itself has been exported.'}") from failure
        return about_the_export

    def _conclude(self, about_the_export: str) -> dict[str, Any]:
        """What is wrong with the result is the last thing that the run says."""
        run = self._run
        remarks = [about_the_export]
        if run.status.diverged_at is not None:
            remarks.append(run.retention.way_back())
        broken = [printable(name) for name, value in run.totals.metrics.items() if not math.isfinite(value)]
        if broken:
            remarks.append(f"The last validation's {listed(broken)} is not finite.")
        ending = run.status.ending(remarks)
        summary = self.log.end(ending.status, ending.reason)
        if ending.last_line is not None:
            run.processes.warn(ending.last_line)
        return summary

    # The end of a run that stops early

    def _interrupt(self, signal_number: int) -> NoReturn:
        run = self._run
        if not self._checkpointer.is_current():
            self._checkpoint()
        if run.store is None:
            how = "Nothing was saved."
        elif run.status.diverged_at is not None:
            how = run.retention.how_to_go_on()
        else:
            how = f"To go on, run again with resume=True and output_dir={run.unit.output_dir}"
        reason = f"Stopped by {signal.Signals(signal_number).name} after {run.unit.step} steps. {how}"
        run.processes.warn(reason)
        self.log.end("interrupted", reason)
        run.processes.highest(0)  # A launcher kills the other ranks as soon as one exits.
        raise SystemExit(128 + signal_number)

    def _end_on(self, error: BaseException) -> None:
        run = self._run
        failure = _device_failure(error)
        if failure is not None:  # Every call to the device fails now, so nothing is replayed or saved.
            if not self.log.has_ended:
                with contextlib.suppress(torch.AcceleratorError):  # A callback may well touch the device.
                    self.log.end("failed", repr(failure))
            raise failure from failure.__cause__
        if self.log.has_ended:
            return
        halt = error.incident if isinstance(error, TrainingHalted) else None
        is_interrupt = isinstance(error, KeyboardInterrupt)
        if not (is_interrupt and run.signals.received):  # A second Ctrl-C does not wait for a checkpoint.
            self._rescue.save(halt)
        if halt is None:
            self.log.end("interrupted" if is_interrupt else "failed", repr(error))
        else:
            self.log.end("halted", halt.outcome)
            run.processes.highest(0)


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
