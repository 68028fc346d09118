"""One call of `fit`: the loop, and what happens between its steps."""

from __future__ import annotations

import contextlib
import logging
import math
import signal
import time
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from torch.optim.lr_scheduler import ReduceLROnPlateau

from ..errors import CheckpointError, ConfigurationError, TrainingHalted
from ..guard import StepResult
from ..state import nests
from ..state.random_state import random_state_kept, seed_all
from .feed import Feed
from .journal import Journal
from .rollback import Rescue
from .saving import Saver
from .sharding import OnDevice, share_of
from .signals import StopSignals

if TYPE_CHECKING:
    from .trainer import Trainer

logger = logging.getLogger("safetrain")

_STOP_REQUEST = 1  # Below every signal number that we handle, so that a signal wins.


@dataclass(frozen=True)
class MicroBatches:
    """The batches of one accumulated step. It is no sequence, so that it cannot be mistaken for one batch."""

    parts: Sequence[Any]


class Run:
    def __init__(self, trainer: Trainer, train_loader: Iterable[Any], val_loader: Any, *, evaluates: bool, shard: bool):
        self._trainer, self._evaluates = trainer, evaluates
        self._schedule, self._processes, self._ensemble = trainer._schedule, trainer._processes, trainer._ensemble
        self._steppers = self._ensemble.steppers
        if not evaluates and (self._schedule.best or any(map(_is_plateau, self._ensemble.epoch_schedulers))):
            raise ConfigurationError("best= and plateau schedulers need validation metrics. Pass fit a val_loader.")
        self._feed = Feed(train_loader, self._processes, shard=shard)
        share = share_of(val_loader, self._processes, even=False) if shard and val_loader is not None else val_loader
        self._signals = StopSignals()
        self._val_loader = None
        if val_loader is not None:
            self._val_loader = OnDevice(val_loader, share, trainer.device, lambda: bool(self._signals.received))
        self._journal = Journal(trainer)
        self._saver = Saver(trainer, self._feed, self._journal)
        self._rescue = Rescue(self._ensemble, self._schedule.rollback, self._saver.last_state)
        self._row: dict[str, Any] = {}
        self.stop_requested = False

    def fit(self, resume: bool) -> dict[str, Any]:
        with self._journal.opened(resume), self._signals:
            self._start(resume)
            try:
                stopped_by = self._train()
                if stopped_by > _STOP_REQUEST:
                    self._interrupt(stopped_by)
                self._finish()
            except BaseException as error:
                self._end_on(error)
                raise
            return self._end("finished")

    def update(self, name: str, loss_fn: Callable[[Any, Any], Any], parts: list[Any], weights: Any) -> StepResult:
        stepper, prefix = self._steppers[name], f"{name}/" if self._ensemble.is_named else ""
        self._ensemble.follow_unfreezing(name)
        stepper.step_number, learning_rate = self._trainer.step, stepper.learner.learning_rate()
        result = self._trainer.guards[name].step(loss_fn, *parts, weights=weights)
        values = {"loss": result.loss, "grad_norm": result.grad_norm, **result.metrics}
        self._row.update({prefix + key: value if result.applied else None for key, value in values.items()})
        self._row[f"{prefix}scale"], self._row[f"{prefix}lr"] = result.scale, learning_rate
        self._row["skipped"] = self._row.get("skipped") or not result.applied
        self._rescue.after_update(name, self._trainer.step, result.applied)
        return result

    def _start(self, resume: bool) -> None:
        trainer, schedule = self._trainer, self._schedule
        for stepper in self._steppers.values():
            stepper.ledger.can_go_back = self._rescue.can_go_back
            stepper.ledger.on_new = lambda incident: self._tell("on_incident", incident)
        if schedule.seed is not None:
            seed_all(schedule.seed + self._processes.rank)
        # A module that the user put in eval mode inside a training model, such as a frozen BatchNorm, stays so.
        for stepper in self._steppers.values():
            if not (model := stepper.learner.paths[""]).training:
                model.train()
        if not (resume and self._saver.resume()):
            self._feed.begin(trainer.epoch)
        self._saver.require_savable()
        self._rescue.count, self._rescue.has_checkpoint = self._journal.totals.rollbacks, self._saver.has_checkpoint
        self._journal.start(schedule.total_steps(self._feed.batches_per_epoch()))
        with random_state_kept(trainer.device):  # A resumed run would otherwise draw these numbers twice.
            self._tell("on_fit_start")

    def _train(self) -> int:
        """Return the signal or request that stopped the loop, or 0."""
        trainer, schedule = self._trainer, self._schedule
        while not schedule.is_over(trainer.step, trainer.epoch):
            batches = self._next_batches()
            if batches:
                self._step(batches)
            elif batches is not None and self._feed.position == 0:
                return self._ran_dry()
            self._between_steps(stepped=bool(batches))
            if stop := self._processes.highest(self._signals.received or self.stop_requested):
                return stop
        return 0

    def _next_batches(self) -> list[Any] | None:
        """None if a stop signal has killed the loader's workers, on any rank."""
        batches = None
        try:
            batches = self._feed.take(self._schedule.accumulate)
        except RuntimeError:
            if not self._signals.received:
                raise
        if self._feed.has_workers and self._processes.highest(batches is None):
            self._feed.put_back(len(batches or ()))
            return None
        return batches

    def _ran_dry(self) -> int:
        if self._trainer.step == 0:
            raise ConfigurationError("The training loader gave no batch. Check its data, batch size and drop_last.")
        logger.warning("The loader gave no batch for epoch %d, so the run ends early.", self._trainer.epoch)
        return 0

    def _step(self, batches: list[Any]) -> None:
        trainer, schedule = self._trainer, self._schedule
        self._rescue.before_step(trainer.step)
        self._row = {"step": trainer.step, "epoch": trainer.epoch, "skipped": False}
        try:
            trainer.training_step(batches[0] if schedule.accumulate == 1 else MicroBatches(batches))
        except TrainingHalted as halt:
            self._row |= {"skipped": True} | ({} if self._ensemble.is_named else {"loss": None})
            self._count_step(batches)
            self._go_back_from(halt)
        else:
            self._count_step(batches)
        if incident := self._rescue.due(last_step=schedule.is_over(trainer.step, 0)):
            self._rescue.go_back(incident, trainer.step - 1)
        if trainer.callbacks:
            self._tell("on_step_end", self._row)
            self._row.update({key: value.item() for key, value in self._row.items() if hasattr(value, "item")})

    def _count_step(self, batches: list[Any]) -> None:
        self._trainer.step += 1
        self._journal.add(self._row, sum(map(nests.sample_count, batches)) * self._processes.size)

    def _between_steps(self, *, stepped: bool) -> None:
        step, schedule, feed = self._trainer.step, self._schedule, self._feed
        improved = stepped and _is_multiple(step, schedule.validate_every) and self._validate()
        if schedule.is_over(step, 0) and feed.position == feed.batches_per_epoch():
            feed.take(1)  # The last step completed an epoch, and only the loader can confirm it.
        # Before the checkpoint, since a loader that is saved when exhausted may resume in the next epoch.
        if feed.exhausted:
            improved |= self._end_epoch()
        if improved or (stepped and _is_multiple(step, schedule.checkpoint_every)):
            self._checkpoint_if_possible()

    def _go_back_from(self, halt: TrainingHalted) -> None:
        if halt.incident.action == "halted":
            raise halt
        self._rescue.go_back(halt.incident, self._trainer.step - 1)

    def _end_epoch(self) -> bool:
        """Return whether its validation was the best so far."""
        trainer, schedulers = self._trainer, self._ensemble.epoch_schedulers
        improved = (self._schedule.validate_every is None or any(map(_is_plateau, schedulers))) and self._validate()
        for scheduler in schedulers:
            scheduler.step(*[self._schedule.watched(self._journal.totals.metrics)] if _is_plateau(scheduler) else [])
        self._tell("on_epoch_end")
        trainer.epoch += 1
        self._feed.begin(trainer.epoch)
        return improved

    def _validate(self) -> bool:
        """Return whether this is the best validation so far."""
        trainer, totals = self._trainer, self._journal.totals
        if not self._evaluates or totals.validated_at == trainer.step:
            return False
        started = time.perf_counter()
        self._processes.broadcast_(trainer.model.buffers())
        with random_state_kept(trainer.device), trainer.inference():
            metrics = {name: float(value) for name, value in trainer.evaluate(self._val_loader).items()}
        if self._processes.highest(self._val_loader is not None and self._val_loader.was_cut_short):
            return False
        metrics = self._processes.gather(metrics)[0]  # Decisions that follow from them must be the same everywhere.
        self._journal.add_validation(metrics, time.perf_counter() - started)
        self._tell("on_validation_end", metrics)
        score = self._schedule.score(metrics)
        if score is None or not math.isfinite(score) or (totals.best_score is not None and score >= totals.best_score):
            return False
        self._saver.new_best = score, trainer.step
        return True

    def _make_healthy(self) -> None:
        """Nothing unhealthy is saved: go back to an earlier state, or halt."""
        try:
            if (incident := self._ensemble.unhealthy()) is not None:
                self._rescue.go_back(incident, self._trainer.step - 1)
        except TrainingHalted as halt:
            self._go_back_from(halt)

    def _checkpoint(self) -> None:
        if self._trainer.output_dir is not None:
            self._make_healthy()
        self._journal.totals.rollbacks = self._rescue.count
        self._saver.save()
        self._rescue.has_checkpoint = self._saver.has_checkpoint

    def _checkpoint_if_possible(self) -> None:
        if (
            self._rescue.in_trouble and self._saver.new_best is None
        ):  # It would push out a checkpoint from before the trouble.
            return
        try:
            self._checkpoint()
        except CheckpointError as error:
            if self._processes.is_main:
                logger.warning("%s Training goes on.", error)

    def _finish(self) -> None:
        if incident := self._rescue.due(last_step=True):
            self._rescue.go_back(incident, self._trainer.step - 1)
        rollbacks = self._rescue.count
        self._make_healthy()
        if self._rescue.count > rollbacks:
            self._journal.totals.validated_at = None
        improved = self._validate()
        if self._processes.highest(self._val_loader is not None and self._val_loader.was_cut_short):
            self._interrupt(self._processes.highest(self._signals.received))
        if improved or not self._saver.is_current():
            self._checkpoint()
        self._saver.export_model()

    def _interrupt(self, number: int) -> None:
        if not self._saver.is_current():
            self._checkpoint()
        trainer, name = self._trainer, signal.Signals(number).name
        how = f"To go on, run again with resume=True and output_dir={trainer.output_dir}"
        reason = f"Stopped by {name} after {trainer.step} steps. {how if trainer.output_dir else 'Nothing was saved.'}"
        if trainer.is_main:
            logger.warning("%s", reason)
        self._end("interrupted", reason)
        self._processes.highest(0)  # A launcher kills the other ranks as soon as one exits.
        raise SystemExit(128 + number)

    def _end_on(self, error: BaseException) -> None:
        if self._journal.has_ended:
            return
        if not isinstance(error, TrainingHalted):
            self._end("interrupted" if isinstance(error, KeyboardInterrupt) else "failed", repr(error))
            return
        # A run that halts on skipped batches still has good weights, and they should not be lost.
        if error.incident.kind not in ("bad_parameter", "optimizer_state", "divergence") and self._trainer.step:
            with contextlib.suppress(TrainingHalted):
                self._checkpoint_if_possible()
        self._end("halted", error.incident.outcome)
        self._processes.highest(0)

    def _end(self, status: str, reason: str | None = None) -> dict[str, Any]:
        self._journal.totals.rollbacks = self._rescue.count
        for stepper in self._steppers.values():
            stepper.ledger.can_go_back = stepper.ledger.on_new = stepper.step_number = None
        summary = self._journal.end(status, reason)
        self._tell("on_fit_end", summary)
        return summary

    def _tell(self, event: str, *args: Any) -> None:
        for callback in self._trainer.callbacks:
            getattr(callback, event)(self._trainer, *args)


def _is_multiple(step: int, every: int | None) -> bool:
    return every is not None and step % every == 0


def _is_plateau(scheduler: Any) -> bool:
    return isinstance(scheduler, ReduceLROnPlateau)
