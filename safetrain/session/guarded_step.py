"""The order of the stages in one step: run and check, decide, update. Every loop goes through here."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Callable, Sequence
from types import TracebackType
from typing import Any

import torch

from ..incidents.incident import Incident
from ..incidents.log import UNTOUCHED, Note
from ..incidents.wording import listed
from ..parallel.strategies import refuse_step_inside_ddp
from ..recovery.decider import SKIPPED, decide, spoiled_batch
from ..recovery.decision import Decision, Failure
from ..replay.loss_function import LossFunction, Weights, add_batches
from ..replay.passes import Pass
from ..replay.stats import LocalStats, StepStats, measure
from ..replay.step import BatchSpoiled, Run, Step, StepOptions
from ..state import nests
from ..state.devices import LOST_DEVICE, is_lost
from ..state.random_state import RandomState
from ..update.half_weights import make_room, make_room_for_update
from ..update.uninterrupted import Uninterrupted
from .engine import Engine
from .result import StepResult


def take_step(engine: Engine, loss_fn: LossFunction, batches: Sequence[Any], weights: Weights | None) -> StepResult:
    """All three stages, for a loop that hands over its loss function."""
    for adapter in engine.updater.adapters:
        adapter.require_ready()
    refuse_step_inside_ddp(engine.model_index.models[0], engine.model_index.weights)
    with GuardedStep(engine) as guarded:
        add_batches(guarded.step, loss_fn, batches, weights)
        if (decision := guarded.decide()).applies:
            guarded.update()
            engine.trained.clear_gradients()
    return StepResult(decision.applies, decision.stats)


class GuardedStep:
    """Owns one step from its first pass to its update. As a context, it puts everything back if that raises.

    A `hosted` loop runs the first pass itself, and keeps its own clipping and optimizer step:

        guarded = GuardedStep(engine, hosted=True)
        for batch in micro_batches:
            first = guarded.record(batch, run)      # run(pass_, batch) does the same again
            with guarded, guarded.step.catching(first):
                with first.forward():
                    loss = ...
                first.backward(loss)
        with guarded:
            if guarded.decide().applies:
                guarded.unscale()
                ...                                 # clip
                guarded.update(optimizer.step)
    """

    def __init__(self, engine: Engine, *, hosted: bool = False, hosts_max_grad_norm: float | None = None) -> None:
        self._engine = engine
        self._hosted = hosted
        self._number = engine.number
        self.plan = plan = engine.plan(rewinds_random_state=not hosted)
        plan.max_grad_norm = plan.max_grad_norm or hosts_max_grad_norm
        counters = engine.counters
        replay_is_likely = counters.steps == 0 or plan.observer is not None or plan.scale_observer is not None
        local_stats = LocalStats(engine.checks.flags(), engine.updater.learning_rates())
        thorough = counters.steps == 0 or plan.audited
        kept_scales = engine.penalty_scales.for_step(plan.updates, audited=plan.audited)
        options = StepOptions(counters.loss_fn_changes_batch or replay_is_likely, thorough, local_stats, kept_scales)
        options.can_make_room = bool(engine.updater.masters.of)
        self.step = Step(engine.trained, options)
        self._first: Pass | None = None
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

    def record(self, batch: Any, run: Run) -> Pass:
        """Note a micro-batch that the host is about to run, and return the pass to run it in."""
        plan = self.plan
        watched = self._engine.trained.can_be_observed
        self.step.add(batch, run, own_random_state=True)
        if self._first is None:
            observers = (plan.observer, plan.scale_observer) if watched else ()
            self._first = self.step.new_pass(plan.precision_plan, plan.scale, *observers)
        self._engine.trained.strategy.before_forward()
        return self._first

    def put_back_bad_buffers(self) -> None:
        """For a host that evaluates or saves in mid-step. If buffers were spoiled, the step still fails."""
        snapshot = self._engine.trained.snapshot
        first = self._first
        if first is not None and (buffers := snapshot.checked_buffers()):
            peaks = measure(buffers, math.inf, self._engine.model_index.device)[1]
            if not math.isfinite(total := float(torch.stack(peaks).sum())):
                snapshot.buffers.restore()
                first.losses.append(peaks[0].new_full((), total))

    def decide(
        self,
        known_cause: Callable[[StepStats], Incident | None] | None = None,
        hosts_hooks: Callable[[], None] | None = None,
    ) -> Decision:
        """Check the first pass, mend what can be mended, and log it. A skipped step is put back and counted.

        `known_cause` may find in the first reading a reason to skip that takes no replay. All ranks must agree.
        `hosts_hooks` run on the unscaled gradients, which are then checked again.
        """
        engine = self._engine
        step = self.step
        device = self._engine.model_index.device
        # A host's loader has drawn random numbers since the step began, and must not draw them again.
        hosts_random_state = RandomState.capture(device) if self._hosted else None
        decision = self._first_decision(known_cause)
        if decision.applies:
            if decision.notes:
                self._save_failures(decision)
                if any(note.action == "promoted" for note in decision.notes):
                    engine.updater.track_weights()  # The EMA follows buffers too, and some may now be in fp32.
            self._stats = step.current or step.run(decision.precision_plan, decision.stats.scale)
            if engine.before_update is not None:
                self._call_before_update(engine.before_update)
                decision = self._checked_after(decision, "before_update")
            elif hosts_hooks is not None:
                self.unscale()
                hosts_hooks()
                engine.updater.masters.take_back_gradients()
                decision = self._checked_after(decision, "on_before_optimizer_step")
        if not decision.applies:
            step.abandon(decision.precision_plan)
            self._save_failures(decision)
        if hosts_random_state is not None and (step.last_pass is not self._first or not decision.applies):
            hosts_random_state.restore(device)
        engine.counters.loss_fn_changes_batch |= step.batch_changed
        engine.alarm = decision.alarm
        engine.untried_random_state = decision.untried_random_state
        stands = step.last_pass is step.first_pass and decision.applies
        if notes := decision.notes if stands else self._admitting_what_stays(decision):
            engine.tell(notes, self._number)
        engine.precision_plan = decision.precision_plan
        self._cap = decision.cap
        if not decision.applies:
            self._count_skip()
        elif decision.stats.state_suspect:
            engine.tell(engine.checks.check_optimizers(may_mend=engine.policy.may_mend), self._number)
        return decision

    def _first_decision(self, known_cause: Callable[[StepStats], Incident | None] | None) -> Decision:
        engine = self._engine
        step = self.step
        plan = self.plan
        if engine.monitors.divergence.has_little_history:  # Only then does it count.
            step.options.local_stats.samples = nests.sample_count(step.batches)
        try:
            if self._first is None:
                first = step.run(plan.precision_plan, plan.scale, plan.observer, plan.scale_observer)
            else:
                first = step.check(self._first)
            first = self._within_memory(first)
        except BatchSpoiled:
            return Decision(
                False, StepStats(plan.scale), plan.precision_plan, [Note(spoiled_batch(), "skipped", SKIPPED)]
            )
        if known_cause is not None and (incident := known_cause(first)) is not None:
            return Decision(False, first, plan.precision_plan, [Note(incident, "skipped", SKIPPED)])
        return decide(step, first, plan, engine.policy, engine.scaler, engine.monitors)

    def _within_memory(self, stats: StepStats) -> StepStats:
        """A mend must not cost the run, so master weights give way to a pass that does not fit beside them."""
        engine = self._engine
        step = self.step
        plan = self.plan
        while step.options.can_make_room and isinstance(stats.error, torch.OutOfMemoryError):
            step.rewind()
            notes = make_room(engine.updater, step.ranks)
            engine.tell(notes, self._number)
            step.options.can_make_room = bool(notes)
            stats = step.run(plan.precision_plan, plan.scale, plan.observer, plan.scale_observer)
        return stats

    def _save_failures(self, decision: Decision) -> None:
        for note in decision.notes:
            if isinstance(note, Failure) and note.incident.saved_to is None:
                if note.incident.kind == "bad_parameter":
                    self._engine.checks.attribute(note.incident)
                self._engine.reproducers.save(note, self.step, self._number)

    def _call_before_update(self, hook: Callable[[dict[str, torch.Tensor]], None]) -> None:
        engine = self._engine
        self._unscale_for_the_optimizers()
        named = zip(engine.model_index.names, engine.updater.gradients(), strict=True)
        hook({name: gradient for name, gradient in named if gradient is not None})

    def _checked_after(self, decision: Decision, hook_name: str) -> Decision:
        """Check the gradients again, since a hook's write need leave no trace."""
        self._after_the_hook = self.step.check_gradients(self._engine.updater.gradients())
        if self._after_the_hook.healthy:
            return decision
        detail = f"The gradients were healthy until {hook_name} changed them."
        incident = Incident(
            kind="invalid_operation", phase="optimizer", op=hook_name, detail=detail, fix="check the hook."
        )
        failure = Failure(incident, "skipped", SKIPPED, precision_plan=decision.precision_plan)
        return dataclasses.replace(decision, applies=False, notes=[*decision.notes, failure])

    def _admitting_what_stays(self, decision: Decision) -> Sequence[Note]:
        """The decision's notes, and the truth about tensors that forward changed and that were not put back."""
        step = self.step
        if not (names := sorted(set().union(*step.ranks.gather(step.unrestorable)))):
            return decision.notes
        detail = f"Forward itself changes {listed([repr(name) for name in names], most=3)}, of which there was no copy."
        fix = "make that change after the step, if it was applied."
        outcome = "In this step it was made once for each pass. From now on it is put back like a buffer."
        admission = Note(Incident(kind="not_reproduced", tensor=names[0], detail=detail, fix=fix), outcome=outcome)
        partly = "The batch was skipped. All is put back but what forward wrote to the weights or large attributes."
        notes = [dataclasses.replace(n, outcome=partly) if n.action == "skipped" else n for n in decision.notes]
        return [admission, *notes]

    def _count_skip(self) -> None:
        engine = self._engine
        engine.counters.count(applied=False)
        if (reason := engine.counters.why_stuck()) is not None and (latest := engine.log.latest) is not None:
            outcome = f"Training halted, since {reason}. {UNTOUCHED}"
            engine.halt(dataclasses.replace(latest, count=1), outcome, self._number)

    def unscale(self, *, lend: bool = True) -> None:
        """Leave the true gradients in the weights' `.grad`, for a host to clip or log.

        Without `lend`, a weight's master keeps its gradient, which may be too small for fp16.
        """
        self._unscale_for_the_optimizers()
        if lend:
            self._engine.updater.masters.lend_gradients()

    def _unscale_for_the_optimizers(self) -> None:
        if not self._is_unscaled:
            self._take_gradients(will_be_shown=True)
            self._engine.updater.multiply_gradients(1 / self._stats.scale)
            self._is_unscaled = True

    def _take_gradients(self, *, will_be_shown: bool) -> None:
        engine = self._engine
        engine.updater.take_gradients()
        if engine.updater.masters.of:
            notes = make_room_for_update(engine.updater, self.step.ranks, shows_gradients=will_be_shown)
            engine.tell(notes, self._number)

    def update(self, step_optimizers: Callable[[], Any] | None = None) -> None:
        """Apply the gradients, through a host's `step_optimizers` if given. Once begun, it is finished and counted."""
        engine = self._engine
        updater = self._engine.updater
        stats = self._stats
        if step_optimizers is not None:
            self._unscale_for_the_optimizers()
        if self._is_unscaled:
            updater.masters.take_back_gradients()
        else:
            self._take_gradients(will_be_shown=False)
        measured = self._after_the_hook or stats
        if self._cap is not None and self._hosted:  # The host may have clipped them since.
            measured = self.step.check_gradients(updater.gradients())
        divisor = updater.clip(measured, scale=1.0 if self._is_unscaled else stats.scale, limit=self._cap)
        if (
            (applied := self.step.last_pass)
            and engine.precision_plan.uses_fp16
            and not self.step.options.penalty_scales
        ):
            engine.penalty_scales.keep(applied.penalties.used, self.step.ranks, audited=self.plan.audited)
        if watched := self.plan.audited or engine.movement.wants_the_next:
            with engine.giving_up_without_memory():
                engine.movement.before(divisor)
        with Uninterrupted():
            self.step.commit()
            try:
                updater.move_weights(divisor, step_optimizers)
            except BaseException as error:
                if not is_lost(engine.model_index.device):
                    self._tear(error, _torn_by(error))
                raise
            self._count_update(stats)
            updater.follow()
        if watched:
            with engine.giving_up_without_memory():
                engine.tell(engine.movement.after(self.step.ranks, may_mend=engine.policy.may_mend), self._number)

    def _count_update(self, stats: StepStats) -> None:
        engine = self._engine
        scaler = self._engine.scaler
        engine.counters.count(applied=True, dropped=self.step.dropped)
        engine.checks.note_update()
        engine.monitors.audits.observe(stats, engine.model_index, engine.precision_plan)
        if engine.precision_plan.uses_fp16:
            engine.counters.redone += scaler.found and stats.scale < scaler.scale.value
            if self._cap is None:  # At the scale that a spike needs, ordinary gradients would underflow.
                scaler.record(stats.scale)

    def _tear(self, error: BaseException, incident: Incident) -> None:
        """The error stays the user's own, with a note. Nothing is trained or saved until a state is loaded."""
        if self._engine.torn is None:
            outcome = "Training cannot go on from this state, and it is not saved."
            self._engine.torn = self._engine.log.add(Note(incident, "halted", outcome), self._number)
            vars(error).setdefault("__notes__", []).append(f"safetrain: {incident.detail}")


def _torn_by(error: BaseException) -> Incident:
    detail = (
        f"The optimizer raised {type(error).__name__} in the middle of its update, so the state is torn: some weights "
        "may have moved and others not."
    )
    fix = "remove the cause of that error, then load the model, the optimizer and the Guard from a checkpoint."
    return Incident(kind="optimizer_state", phase="optimizer", detail=detail, fix=fix)
