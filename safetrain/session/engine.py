"""What lasts from one guarded step to the next."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import logging
from collections.abc import Callable, Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any, NoReturn

import torch
from torch import Tensor, nn

from ..audits.stored import between_steps
from ..diagnosis.ranges import RangeObserver
from ..errors import ConfigurationError, TrainingHalted
from ..incidents.incident import Incident
from ..incidents.log import NOTED, UNTOUCHED, IncidentLog, Note
from ..optimizer_families import adapt, weights_of
from ..parallel.strategies import refuse_unsupported
from ..precision.autocasting import DTYPES, resolve_precision
from ..precision.loss_scale import LossScaler
from ..precision.promotion import PrecisionPlan
from ..precision.quantised import keep_trainable
from ..recovery import spikes
from ..recovery.decider import Monitors
from ..recovery.decision import Decision, StepPlan
from ..replay.stats import StepStats
from ..replay.trained_models import TrainedModels
from ..settings import Settings
from ..state.modules import named_state
from ..state.nests import as_list
from ..state.shards import local, part_for
from ..state.snapshots.random_state import RandomState
from ..update.ema import Ema
from ..update.half_weights import make_room_for_update, master_fp16_weights
from ..update.movement import MovementCheck
from ..update.state_checks import StateChecks
from ..update.updater import Updater
from .counters import Counters
from .cures import Cures
from .penalty_scales import KeptPenaltyScales
from .reproducers import Reproducers

logger = logging.getLogger("safetrain")


class Engine:
    """What one optimizer's steps share: its models, precision plan, monitors, counters and log.

    It is private to this folder. `GuardedStep` takes it through one step, and loops reach it through a `Session`.
    """

    def __init__(self, model: nn.Module, optimizer: Any, settings: Settings) -> None:
        refuse_unsupported(model)
        others = [each for each in as_list(settings.also_restore) if each is not model]
        adapters = adapt(as_list(optimizer))
        self.settings = settings
        self.trained = TrainedModels(
            [model, *(each for each in others if isinstance(each, nn.Module))],
            functools.partial(weights_of, [adapter.optimizer for adapter in adapters]),
            [each for each in others if not isinstance(each, nn.Module)],
        )
        self.model_index = self.trained.model_index
        keep_trainable(self.model_index.paths.values())
        dtype = self._autocast_dtype(settings.precision or "auto")
        self.precision_plan = PrecisionPlan(dtype, self.model_index.device, self.model_index.paths)
        self.scaler = LossScaler(settings.loss_scale)
        self.monitors = Monitors()
        self.counters = Counters(settings.max_skips)
        ema = None if settings.ema_decay is None else Ema(settings.ema_decay)
        self.updater = Updater(self.model_index, adapters, as_list(settings.scheduler), settings.max_grad_norm, ema)
        self.checks = StateChecks(self.trained, self.updater, self.monitors.between_steps)
        self.movement = MovementCheck(self.updater)
        folder = None if settings.output_dir is None else Path(settings.output_dir)
        self.log = IncidentLog(folder, is_main=self.trained.ranks.rank == 0)
        self.reproducers = Reproducers(self.log, settings.save_incidents, settings.max_saved_bytes)
        self.penalty_scales = KeptPenaltyScales()
        self.untried_random_state: RandomState | None = None
        self.torn: Incident | None = None
        """Why the weights or the optimizer's state can no longer be trusted, until a state is loaded."""
        self.step_number: int | None = None
        """What incidents call the present step, if not by the engine's own count."""
        self.can_go_back: Callable[[Incident], bool] | None = None
        """Whether the loop will catch this halt and return to an earlier state. It then logs the incident itself."""
        self.after_widening_state: Callable[[], None] = lambda: None
        """Called when an optimizer's state that was loaded is beside its masters, before it is checked."""
        self._needs_inspection = True

    def _autocast_dtype(self, precision: str) -> torch.dtype:
        own = self.trained.strategy.precision
        resolved = resolve_precision("fp32" if own and precision == "auto" else precision, self.model_index.device)
        if own and resolved not in ("fp32", own):
            raise ConfigurationError(
                f"precision is {precision!r}, and the model's MixedPrecisionPolicy computes in {own}. Leave precision "
                "out, or give both the same."
            )
        return DTYPES[resolved]

    @property
    def precision(self) -> str:
        """What the steps compute in, by autocast or by a sharded model's own policy."""
        return self.trained.strategy.precision or self.precision_plan.name

    @property
    def cures(self) -> Cures:
        return Cures(self.precision_plan.promotions, self.trained.derivatives.ops, self.trained.exchanges.made)

    def plan(self, *, rewinds_random_state: bool) -> StepPlan:
        """Inspect the state if that is due, and say how the next step is to be run."""
        if self.torn is not None:
            raise TrainingHalted(self.torn)
        if between_steps.marked:
            between_steps.unmark()
        self.trained.strategy.settle()
        counters = self.counters
        audits = self.monitors.audits
        every = self.settings.audit_every
        checks = self.checks
        audited = audits.is_due(counters.updates, every)
        fresh = self._needs_inspection or self.model_index.has_changed()
        loaded = checks.state_was_loaded()
        if fresh or loaded or audited or checks.moments_were_written():
            self._inspect(fresh=fresh, loaded=loaded, audited=audited)
        precision_plan = self.precision_plan
        needs_a_scale = precision_plan.uses_fp16 and not self.scaler.found
        observer = None
        if every is not None:
            observer = audits.observer(audited, precision_plan, self.model_index, counters.updates, every)
            if fresh or (counters.updates > 1 and audits.is_due(counters.updates + 1, every)):
                self.monitors.between_steps.is_wanted = True
        return StepPlan(
            precision_plan=precision_plan,
            scale=self.scaler.scale.value if precision_plan.uses_fp16 else 1.0,
            audited=audited,
            observer=observer,
            scale_observer=RangeObserver(gradients=True) if needs_a_scale else None,
            max_grad_norm=self.updater.max_grad_norm,
            updates=counters.updates,
            known=self.log.incidents,
            repeats_random_numbers=rewinds_random_state and counters.skipped_in_a_row > 0,
            untried_random_state=self.untried_random_state,
        )

    def _inspect(self, *, fresh: bool, loaded: bool, audited: bool) -> None:
        """The checks that are too dear for every step."""
        checks = self.checks
        may_mend = self.settings.may_mend
        if fresh or (audited and self.model_index.modules_changed()):
            self._index_models()
        if fresh or loaded:
            with self.giving_up_without_memory():
                if (incident := checks.bad_weight()) is not None:
                    self.halt(incident, "Training halted before the step.")
                self.tell(checks.huge_weight())
            self.tell(master_fp16_weights(self.updater, self.trained.ranks, may_mend=may_mend))
            self.updater.track_weights()
            self.after_widening_state()
        elif audited:
            self.trained.backward.survey_again()
            with self.giving_up_without_memory():
                if (incident := checks.bad_weight()) is not None:
                    self.tell([Note(incident, outcome="Training will halt if it reaches the loss.")])
                else:
                    self.tell(checks.check_ranks_agree(may_mend=may_mend))
        with self.giving_up_without_memory():
            self.check_optimizers()
        self._needs_inspection = False

    def check_optimizers(self) -> None:
        """Repair their state if it is damaged, or else halt."""
        self.tell(self.checks.check_optimizers(may_mend=self.settings.may_mend))

    def _index_models(self) -> None:
        self.trained.refresh()
        old = self.precision_plan
        model_index = self.model_index
        self.precision_plan = PrecisionPlan(old.dtype, model_index.device, model_index.paths, old.promotions)

    def start_afresh(self) -> None:
        """Forget what is known of the weights and the optimizers' state, since others have been loaded."""
        self.trained.refresh()
        self._needs_inspection = True
        self.torn = None

    @contextlib.contextmanager
    def giving_up_without_memory(self) -> Iterator[None]:
        """Spans a check that training can do without."""
        try:
            yield
        except torch.OutOfMemoryError:
            if self.trained.ranks.size > 1:  # The others may be waiting in one of its collectives.
                raise
            logger.warning("An audit at step %d ran out of memory, and was given up. Training goes on.", self.number)

    def unhealthy(self) -> Incident | None:
        """Why the present state must not be saved, if so. Optimizer state is repaired first, or halts the run."""
        self.trained.strategy.settle()
        incident = self.torn or self.checks.bad_weight()
        if incident is None:
            self.check_optimizers()
        return incident

    @property
    def number(self) -> int:
        """The step that incidents name."""
        return self.counters.steps if self.step_number is None else self.step_number

    def tell(self, notes: Iterable[Note]) -> None:
        """Log what was done. Under the policy "raise" nothing is done but to stop."""
        for note in notes:
            if self.settings.policy == "raise" and note.action != NOTED:
                self.halt(note.incident, "Training stopped at its first incident, as policy='raise' asks.")
            if note.action == "halted":
                self.halt(note.incident, note.outcome)
            self.log.add(note, self.number)

    def observe(self, decision: Decision) -> None:
        """Show the divergence monitor what becomes of the step, and tell of harm that earlier updates have done."""
        harm = spikes.observe(self.monitors.divergence, self.number, decision)
        if harm is not None and self.settings.audit_every is not None:
            self.tell([harm])

    def take_gradients(self, *, will_be_shown: bool) -> None:
        """Begin an update. Gradients that `will_be_shown` to the user's code need room in fp32."""
        if self.updater.masters.of:
            self.updater.masters.forget_gradients()
            self.tell(make_room_for_update(self.updater, self.trained.ranks, shows_gradients=will_be_shown))

    def watch_update(self, divisor: Tensor | None) -> contextlib.AbstractContextManager[None]:
        """The context in which to step the optimizers, for `judge_update` to see whether the weights move."""
        with self.giving_up_without_memory():
            self.movement.before(divisor)
        return self.movement.watching()

    def judge_update(self) -> None:
        with self.giving_up_without_memory():
            self.tell(self.movement.after(self.trained.ranks, self.counters.updates, may_mend=self.settings.may_mend))

    def count_update(self, stats: StepStats | None, *, dropped: float) -> None:
        """`stats` are those of the pass that was applied, if it was checked."""
        self.counters.count(applied=True, dropped=dropped)
        self.checks.note_update()
        if stats is not None and stats.healthy:
            self.monitors.audits.observe(stats, self.model_index, self.precision_plan, self.counters.updates)

    def halt_if_stuck(self, reason: str | None, way_out: str = "") -> None:
        """With a `reason`, halt with the incident that keeps coming."""
        if reason is not None and self.log.latest is not None:
            outcome = f"Training halted, since {reason}. {UNTOUCHED} {way_out}".rstrip()
            self.halt(dataclasses.replace(self.log.latest, count=1), outcome)

    def halt(self, incident: Incident, outcome: str) -> NoReturn:
        if self.settings.policy != "raise" and self.can_go_back is not None and self.can_go_back(incident):
            raise TrainingHalted(incident)
        raise TrainingHalted(self.log.add(Note(incident, "halted", outcome), self.number))

    @contextlib.contextmanager
    def ema_weights(self) -> Iterator[None]:
        """The model holds its averaged weights inside, if there are any."""
        if (ema := self.updater.ema) is None:
            yield
            return
        self.trained.strategy.settle()  # Weights that are still gathered would miss the swap, either way.
        with ema.swapped_in():
            try:
                yield
            finally:
                self.trained.strategy.settle()

    @contextlib.contextmanager
    def saved_ema_weights(self, saved: Mapping[str, Any] | None) -> Iterator[None]:
        """Copy a checkpoint's averages into the weights. Inside, the live EMA rests, so that nothing swaps it in."""
        ema = self.updater.ema
        if ema is not None and saved is not None and saved["updates"]:
            index = self.model_index
            # The statistics of norm layers are averaged too, and so are weights that have been frozen since.
            tensors = {name: tensor for _, name, tensor in named_state(index.paths)}
            tensors.update(zip(index.names, index.weights, strict=True))
            for name in tensors.keys() & saved["averages"].keys():
                local(tensors[name]).data.copy_(part_for(tensors[name], saved["averages"][name]))
        self.updater.ema = None
        try:
            yield
        finally:
            self.updater.ema = ema
