"""The order of the stages in one step: run and check, decide, update."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Sequence
from types import TracebackType
from typing import Any

import torch

from .. import own_use
from ..audits.schedule import INPUTS_EVERY, extent_of
from ..incidents import advice
from ..incidents.incident import Incident
from ..incidents.log import Note
from ..incidents.wording import listed
from ..parallel.strategies import refuse_step_inside_ddp
from ..precision.autocasting import NOTHING
from ..recovery.decider import SKIPPED, decide, spoiled_batch
from ..recovery.decision import Decision, Failure
from ..replay.loss_function import LossFunction, Weights, add_batches
from ..replay.passes import Pass
from ..replay.stats import LocalStats, StepStats
from ..replay.step import BatchSpoiled, Step, StepOptions
from ..state import nests
from ..state.devices import LOST_DEVICE, is_lost
from ..state.snapshots.outside_state import OutsideState
from ..update.half_weights import make_room
from ..update.uninterrupted import Uninterrupted
from .engine import Engine
from .result import StepResult


def take_step(engine: Engine, loss_fn: LossFunction, batches: Sequence[Any], weights: Weights | None) -> StepResult:
    """All three stages, for a loop that hands over its loss function."""
    for adapter in engine.updater.adapters:
        adapter.require_ready()
    refuse_step_inside_ddp(engine.model_index.models[0], engine.model_index.weights)
    with GuardedStep(engine) as guarded:
        if guarded.step.outside_state is not None:
            guarded.step.outside_state.add(loss_fn)
        add_batches(guarded.step, loss_fn, batches, weights)
        decision = guarded.decide()
        guarded.settle(decision)
        if decision.applies:
            guarded.update()
            engine.trained.clear_gradients()
    return StepResult(decision.applies, decision.stats)


class GuardedStep:
    """Takes an engine through one step. As a context, it puts everything back if what is inside raises.

    A `hosted` step's first pass, clipping and optimizer step are the host's: see `HostedStep`.
    """

    def __init__(self, engine: Engine, *, hosted: bool = False) -> None:
        for listener in own_use.BEFORE_A_GUARDED_STEP:
            listener()
        self._engine = engine
        self._hosted = hosted
        plan = engine.plan(rewinds_random_state=not hosted)
        self.plan = plan
        counters = engine.counters
        replay_is_likely = counters.steps == 0 or plan.observer is not None or plan.scale_observer is not None
        local_stats = LocalStats(engine.checks.flags(), engine.updater.learning_rates())
        thorough = counters.steps == 0 or plan.audited
        kept_scales = engine.penalty_scales.for_step(plan.updates, audited=plan.audited)
        options = StepOptions(counters.loss_fn_changes_batch or replay_is_likely, thorough, local_stats, kept_scales)
        options.can_make_room = bool(engine.updater.masters.of)
        self.step = Step(engine.trained, options)
        if replay_is_likely and not hosted:  # A host's loader and callbacks run inside the step, and are not replayed.
            self.step.outside_state = OutsideState(engine.model_index.modules)
        self._stats = StepStats(plan.scale)
        """That of the pass to apply, once it is known."""
        self._after_the_hook: StepStats | None = None
        self._is_unscaled = False
        self._cap: float | None = None

    def __enter__(self) -> GuardedStep:
        return self

    def __exit__(self, kind: type | None, error: BaseException | None, traceback: TracebackType | None) -> None:
        engine = self._engine
        if error is None:
            return
        if isinstance(error, RuntimeError) and is_lost(engine.model_index.device):
            self._tear(error, Incident(kind="unexplained", detail=LOST_DEVICE))
        else:
            engine.counters.loss_fn_changes_batch |= self.step.batch_changed
            self.step.rewind()

    def decide(
        self,
        first: Pass | None = None,
        known_cause: Callable[[StepStats], Incident | None] | None = None,
        hosts_hooks: Callable[[], None] | None = None,
    ) -> Decision:
        """Run the `first` pass unless a host has, check it, and mend what can be mended. A skipped step is put back."""
        engine = self._engine
        step = self.step
        decision = self._first_decision(first, known_cause)
        if decision.applies:
            if decision.notes:
                self._save_failures(decision)
                if any(note.action == "promoted" for note in decision.notes):
                    engine.updater.track_weights()  # The EMA follows buffers too, and some may now be in fp32.
            self._stats = step.current or step.run(decision.precision_plan, decision.stats.scale)
            if engine.settings.before_update is not None:
                self._call_before_update(engine.settings.before_update)
                decision = self._checked_after(decision, "before_update")
            elif hosts_hooks is not None:
                self.unscale()
                engine.updater.masters.lend_gradients()
                hosts_hooks()
                engine.updater.masters.take_back_gradients()
                decision = self._checked_after(decision, "on_before_optimizer_step")
        if not decision.applies:
            step.abandon(decision.precision_plan)
            self._save_failures(decision)
        return decision

    def settle(self, decision: Decision) -> None:
        """Log the decision, keep what it has found for later steps, and count a skip. It may halt."""
        engine = self._engine
        step = self.step
        engine.counters.loss_fn_changes_batch |= step.batch_changed
        engine.observe(decision)
        engine.untried_random_state = decision.untried_random_state
        stands = step.last_pass is step.first_pass and decision.applies
        if notes := decision.notes if stands else self._admitting_what_stays(decision):
            engine.tell(notes)
        engine.precision_plan = decision.precision_plan
        self._cap = decision.cap
        if not decision.applies:
            engine.counters.count(applied=False)
            engine.halt_if_stuck(engine.counters.why_stuck())
        elif decision.stats.state_suspect:
            engine.check_optimizers()

    def _first_decision(
        self, hosts_pass: Pass | None, known_cause: Callable[[StepStats], Incident | None] | None
    ) -> Decision:
        engine = self._engine
        step = self.step
        plan = self.plan
        if engine.monitors.divergence.has_little_history:  # Only then does it count.
            step.options.local_stats.samples = nests.sample_count(step.batches)
        if plan.updates % INPUTS_EVERY == 1 and plan.precision_plan.can_promote and engine.settings.audit_every:
            step.options.local_stats.input_extent = [extent_of(step.batches[:1], engine.model_index.device)]
        try:
            if hosts_pass is None:
                first = step.run(plan.precision_plan, plan.scale, plan.observer, plan.scale_observer)
            else:
                first = step.check(hosts_pass)
            first = self._within_memory(first)
        except BatchSpoiled:
            return Decision(
                False, StepStats(plan.scale), plan.precision_plan, [Note(spoiled_batch(), "skipped", SKIPPED)]
            )
        if known_cause is not None and (incident := known_cause(first)) is not None:
            return Decision(False, first, plan.precision_plan, [Note(incident, "skipped", SKIPPED)])
        return decide(step, first, plan, engine.settings, engine.scaler, engine.monitors)

    def _within_memory(self, stats: StepStats) -> StepStats:
        """A mend must not cost the run, so master weights give way to a pass that does not fit beside them."""
        engine = self._engine
        step = self.step
        plan = self.plan
        while step.options.can_make_room and isinstance(stats.error, torch.OutOfMemoryError):
            step.rewind()
            notes = make_room(engine.updater, step.ranks)
            engine.tell(notes)
            step.options.can_make_room = bool(notes)
            stats = step.run(plan.precision_plan, plan.scale, plan.observer, plan.scale_observer)
        return stats

    def _save_failures(self, decision: Decision) -> None:
        for note in decision.notes:
            if isinstance(note, Failure) and note.incident.saved_to is None:
                if note.incident.kind == "bad_parameter":
                    self._engine.checks.attribute(note.incident)
                self._engine.reproducers.save(note, self.step, self._engine.number)

    def _call_before_update(self, hook: Callable[[dict[str, torch.Tensor]], None]) -> None:
        engine = self._engine
        self.unscale()
        named = zip(engine.model_index.names, engine.updater.gradients(), strict=True)
        hook({name: gradient for name, gradient in named if gradient is not None})

    def _checked_after(self, decision: Decision, hook_name: str) -> Decision:
        """Check the gradients again, since a hook's write need leave no trace."""
        self._after_the_hook = self._engine.trained.read(self._engine.updater.gradients(), self.step.ranks)
        if self._after_the_hook.healthy:
            return decision
        detail = f"The gradients were healthy until {hook_name} changed them."
        incident = Incident(
            kind="invalid_operation", phase="optimizer", op=hook_name, detail=detail, fix=advice.CHECK_THE_HOOK
        )
        failure = Failure(incident, "skipped", SKIPPED, precision_plan=decision.precision_plan)
        return dataclasses.replace(decision, applies=False, notes=[*decision.notes, failure])

    def _admitting_what_stays(self, decision: Decision) -> Sequence[Note]:
        """The decision's notes, and the truth about tensors that forward changed and that were not put back."""
        step = self.step
        if not (names := sorted(set().union(*step.ranks.gather(step.unrestorable)))):
            return decision.notes
        detail = f"Forward itself changes {listed([repr(name) for name in names], most=3)}, of which there was no copy."
        outcome = "In this step it was made once for each pass. From now on it is put back like a buffer."
        incident = Incident(kind="not_reproduced", tensor=names[0], detail=detail, fix=advice.CHANGE_IT_AFTERWARDS)
        admission = Note(incident, outcome=outcome)
        partly = "The batch was skipped. All is put back but what forward wrote to the weights or large attributes."
        notes = [dataclasses.replace(n, outcome=partly) if n.action == "skipped" else n for n in decision.notes]
        return [admission, *notes]

    def unscale(self) -> None:
        """Take the loss scale out of the gradients that the optimizers will see."""
        if not self._is_unscaled:
            self._engine.take_gradients(will_be_shown=True)
            self._engine.updater.multiply_gradients(1 / self._stats.scale)
            self._is_unscaled = True

    def update(self, step_optimizers: Callable[[], Any] | None = None) -> None:
        """Apply the gradients, through a host's `step_optimizers` if given. Once begun, it is finished and counted."""
        engine = self._engine
        updater = engine.updater
        stats = self._stats
        if step_optimizers is not None:
            self.unscale()
        if self._is_unscaled:
            updater.masters.take_back_gradients()
        else:
            engine.take_gradients(will_be_shown=False)
        measured = self._after_the_hook or stats
        if self._cap is not None and self._hosted:  # The host may have clipped them since.
            measured = engine.trained.read(updater.gradients(), self.step.ranks)
        divisor = updater.clip(measured, scale=1.0 if self._is_unscaled else stats.scale, limit=self._cap)
        applied = self.step.last_pass
        if applied and engine.precision_plan.uses_fp16 and not self.step.options.penalty_scales:
            engine.penalty_scales.keep(applied.penalties.used, self.step.ranks, audited=self.plan.audited)
        watched = self.plan.audited or engine.movement.wants_the_next
        watching = engine.watch_update(divisor) if watched else NOTHING
        with Uninterrupted():
            self.step.commit()
            try:
                with watching:
                    updater.move_weights(divisor, step_optimizers)
            except BaseException as error:
                if not is_lost(engine.model_index.device):
                    self._tear(error, _torn_by(error))
                raise
            self._count_update(stats)
            updater.follow()
        if watched:
            engine.judge_update()

    def _count_update(self, stats: StepStats) -> None:
        engine = self._engine
        scaler = self._engine.scaler
        engine.count_update(stats, dropped=self.step.dropped)
        if engine.precision_plan.uses_fp16:
            engine.counters.redone += scaler.found and stats.scale < scaler.scale.value
            if self._cap is None:  # At the scale that a spike needs, ordinary gradients would underflow.
                scaler.record(stats.scale)

    def _tear(self, error: BaseException, incident: Incident) -> None:
        """The error stays the user's own, with a note. Nothing is trained or saved until a state is loaded."""
        if self._engine.torn is None:
            outcome = "Training cannot go on from this state, and it is not saved."
            self._engine.torn = self._engine.log.add(Note(incident, "halted", outcome), self._engine.number)
            vars(error).setdefault("__notes__", []).append(f"safetrain: {incident.detail}")


def _torn_by(error: BaseException) -> Incident:
    detail = (
        f"The optimizer raised {type(error).__name__} in the middle of its update, so the state is torn: some weights "
        "may have moved and others not."
    )
    return Incident(kind="optimizer_state", phase="optimizer", detail=detail, fix=advice.RELOAD_EVERYTHING)
