"""From a step's first pass to a decision: apply, redo, skip or halt."""

from __future__ import annotations

import contextlib
import math
from dataclasses import dataclass, field, replace

import torch

from ..audits.audit import Audit
from ..audits.kernels import KernelAudit
from ..audits.precision_losses import SECOND_LOOK
from ..audits.schedule import AuditMemory, AuditObserver
from ..audits.stored import BetweenSteps, StateWrites, stalls_in
from ..diagnosis.blame import Finding
from ..incidents import advice
from ..incidents.incident import Incident, site_of
from ..incidents.log import UNTOUCHED, Note
from ..monitors.divergence import DivergenceMonitor
from ..monitors.spikes import Spike
from ..precision.loss_scale import LossScaler
from ..precision.promotion import PrecisionPlan
from ..replay.stats import StepStats
from ..replay.step import BatchSpoiled, Step
from ..search.faults import FaultSearch, Spoilage, describe_promotion
from ..search.loss_scale import ScaleSearch
from ..settings import Settings
from ..state.devices import gpus_of, left_out_of_the_peak
from ..state.observer import Observer
from ..state.snapshots.random_state import RandomState
from . import spikes
from .cast_cache import without_stale_casts
from .decision import Decision, Failure, StepPlan
from .dropping import DROPPED, drop_failing
from .kernels import KernelSearch
from .repairs import TrialRepair, awaits_replacement, make_repair
from .stalled_state import widen_stalled

SKIPPED = f"The batch was skipped. {UNTOUCHED}"


@dataclass
class Monitors:
    """What is remembered of earlier steps, to judge the next."""

    audits: AuditMemory = field(default_factory=AuditMemory)
    between_steps: BetweenSteps = field(default_factory=BetweenSteps)
    divergence: DivergenceMonitor = field(default_factory=DivergenceMonitor)
    kernels: KernelAudit = field(default_factory=KernelAudit)
    bad_inputs: dict[str, Spoilage] = field(default_factory=dict)
    """What each batch entry held when it failed a step."""


def decide(
    step: Step, first: StepStats, plan: StepPlan, policy: Settings, scaler: LossScaler, monitors: Monitors
) -> Decision:
    """Replay `step` as needed. It moves no weight and logs nothing. Repairs and exchanges that work stay in place."""
    return _Decider(step, plan, policy, scaler, monitors).decide(first)


def audit(
    step: Step, observed: StepStats, plan: StepPlan, policy: Settings, scaler: LossScaler, monitors: Monitors
) -> Decision:
    """The audit alone, for a loop that keeps its own gradients. The step is redone only to try a cure."""
    return _Decider(step, plan, policy, scaler, monitors).audit(observed)


class _Decider:
    """Makes one decision. It holds the precision plan so far, and the notes."""

    def __init__(self, step: Step, plan: StepPlan, policy: Settings, scaler: LossScaler, monitors: Monitors) -> None:
        self._step = step
        self._plan = plan
        self._policy = policy
        self._scaler = scaler
        self._monitors = monitors
        self._precision_plan = plan.precision_plan
        self._untried = plan.untried_random_state
        self._notes: list[Note] = []
        self._has_repaired = False
        self._spike: Spike | None = None

    def decide(self, first: StepStats) -> Decision:
        try:
            stats = self._fit_to_apply(first)
        except BatchSpoiled:
            if first.error is not None:  # Without a replay, nothing shows that it is no bug.
                raise first.error from None
            stats = self._skip(spoiled_batch())
        if self._step.dropped:
            self._notes = _with_drops_settled(self._notes, applied=stats is not None)
        if stats is None:
            return Decision(False, first, self._precision_plan, self._notes, self._spike, self._untried)
        if self._step.dropped:
            # A list with gaps would no longer line up with the micro-batches, and a rank may have had none left.
            stats.outputs = ()
            stats.metrics = dict.fromkeys(first.metrics, math.nan) | stats.metrics
        return Decision(True, stats, self._precision_plan, self._notes, self._spike, dropped=self._step.dropped)

    def audit(self, observed: StepStats) -> Decision:
        assert self._plan.observer is not None
        with self._step.counting_once():
            stats = self._audited(observed, self._plan.observer, needs_gradients=False)
        return Decision(stats is not None, stats or observed, self._precision_plan, self._notes)

    def _fit_to_apply(self, first: StepStats) -> StepStats | None:
        """The stats of the pass whose gradients are to be applied, or None with the reason among the notes."""
        plan = self._plan
        if first.healthy and first.measured and plan.observer is None and plan.scale_observer is None:
            return self._unless_a_spike(first)
        with self._step.counting_once() if first.healthy else contextlib.nullcontext():
            return self._after_replays(first)

    def _after_replays(self, first: StepStats) -> StepStats | None:
        stats: StepStats | None
        known = None if first.healthy else self._known_fault(first)
        if known is not None:
            stats = self._with_new_random_numbers(known) or self._leave_out(known, self._lowest_scale)
        else:
            stats = self._at_a_good_scale(first)
        if stats and isinstance(stats.error, torch.OutOfMemoryError):
            stats = self._without_promotions(stats.error)
        if stats and not stats.healthy:
            stats = self._recovered(stats)
        if stats and not stats.measured:
            return self._skip(_disconnected_loss())
        if stats and self._plan.observer is not None:
            stats = self._audited(stats, self._plan.observer)
        return stats and self._unless_a_spike(stats)

    @property
    def _skipped(self) -> list[Incident]:
        return [incident for incident in self._plan.known if incident.action in ("skipped", "dropped")]

    @property
    def _lowest_scale(self) -> float:
        return self._scaler.floor if self._precision_plan.uses_fp16 else 1.0

    def _known_fault(self, failed: StepStats) -> Incident | None:
        # An error is always traced in full: a known fault in the same batch says nothing about it.
        if failed.raised or not self._skipped:
            return None
        search = FaultSearch(self._step, self._scaler)
        bad_inputs = self._monitors.bad_inputs
        may_mend = self._policy.may_mend
        known = [each for each in self._skipped if not (may_mend and awaits_replacement(each, search))]
        return search.recurrence(known, bad_inputs, self._precision_plan, may_mend=may_mend)

    def _at_a_good_scale(self, first: StepStats) -> StepStats:
        if self._plan.scale_observer is not None:
            return self._scale_search(self._plan.observer).best_after(first, self._plan.scale_observer)
        if first.healthy or not self._precision_plan.uses_fp16:
            return first
        return self._scale_search(self._plan.observer).lowered(first)

    def _scale_search(self, observer: Observer | None) -> ScaleSearch:
        def attempt(scale: float, measuring: Observer | None) -> StepStats:
            return self._step.run(self._precision_plan, scale, observer, measuring)

        return ScaleSearch(attempt, self._scaler, self._step.ranks)

    def _redo(self, observer: Observer | None = None, scale: float | None = None) -> StepStats:
        if not self._precision_plan.uses_fp16:
            return self._step.run(self._precision_plan, 1.0, observer)
        if scale is None and not self._scaler.found:
            return self._scale_search(observer).best(self._scaler.scale.value)
        return self._scale_search(observer).at(scale or self._scaler.scale.value)

    def _without_promotions(self, error: Exception) -> StepStats:
        """A mend must not cost the run. If the step does not fit without it either, that error goes to the user."""
        old = self._precision_plan
        self._precision_plan = PrecisionPlan(old.dtype, old.device, old.paths)
        stats = self._redo()
        names = ", ".join(repr(promotion.name) for promotion in old.promotions)
        detail = f"With {names} in fp32, the step ran out of memory."
        outcome = "The promotions were taken back, and the batch was redone."
        incident = Incident(kind="unexplained", detail=detail, fix=advice.SMALLER_MICRO_BATCHES)
        self._notes.append(Note(incident, outcome=outcome))
        return stats

    def _recovered(self, failed: StepStats) -> StepStats | None:
        """Trace the fault, then try another kernel, a promotion, a repair, and leaving out. None means skip or halt."""
        search = FaultSearch(self._step, self._scaler)
        may_mend = self._policy.may_mend
        before = self._precision_plan
        finding = self._why_raised(search, failed.error, failed.scale) if failed.error is not None else None
        if finding is not None and site_of(finding.incident) in map(site_of, self._skipped):
            redrawn = self._with_new_random_numbers(finding.incident)
            if redrawn is not None:
                return redrawn
            # The same line can fail for want of precision this time.
            if not (may_mend and search.fp32_would_cure(before)):
                return self._leave_out(finding.incident, failed.scale)
        finding = finding or search.why_failed(before, failed.scale)
        verdict = KernelSearch(search, before, failed.scale, self._plan.known).examine(finding)
        if isinstance(verdict, Finding):
            finding = verdict
        elif may_mend:
            return self._with_repair(verdict, failed.scale)
        else:
            verdict.undo()
            return self._skip(verdict.incident, failed.scale)
        incident = finding.incident
        if incident.kind == "bad_parameter":
            outcome = "Training halted, since no step can be trusted with it. Go back to a checkpoint."
            self._notes.append(Failure(incident, "halted", outcome, precision_plan=before, scale=failed.scale))
            return None
        if incident.kind == "bad_input" and incident.tensor is not None:
            held = self._step.ranks.gather(max(search.spoilage().get(incident.tensor, [(False, False)])))
            self._monitors.bad_inputs[incident.tensor] = held[incident.rank or 0]
        cured = search.cure(before, finding, search.failure_in) if may_mend else None
        if cured is not None:
            self._precision_plan = cured
            stats = self._redo(self._plan.observer)
            if stats.healthy:
                outcome = describe_promotion(before, cured)
                self._notes.append(Failure(incident, "promoted", outcome, False, before, failed.scale))
                return stats
            self._precision_plan = before
        if may_mend and finding.is_guess and failed.error is not None:
            raise failed.error
        repair = make_repair(search, before, failed, finding) if may_mend else None
        if repair is None:
            return self._leave_out(incident, failed.scale)
        return self._with_repair(repair, failed.scale)

    def _with_repair(self, repair: TrialRepair, scale: float) -> StepStats | None:
        """Keep a repair if the step is applied in the end, and its own fault is gone."""
        note = Failure(repair.incident, repair.action, repair.outcome, False, self._precision_plan, scale)
        earlier = len(self._notes)
        stats = self._redone()
        remaining = [site_of(each.incident) for each in self._notes[earlier:] if each.action == "dropped"]
        if stats is not None and site_of(repair.incident) not in remaining:
            self._notes.insert(earlier, note)
            self._has_repaired = True
            return stats
        repair.undo()
        return stats and self._redone()

    def _redone(self) -> StepStats | None:
        """The step once more, now that one fault is out of the way. Another may show."""
        stats = self._redo(self._plan.observer)
        return stats if stats.healthy else self._recovered(stats)

    def _leave_out(self, incident: Incident, scale: float) -> StepStats | None:
        """Leave out the least that must go: the micro-batches that fail, or else the step."""
        if not (self._policy.may_mend and drop_failing(self._step, self._precision_plan, self._lowest_scale)):
            return self._skip(incident, scale)
        dropped = Failure(incident, "dropped", DROPPED, precision_plan=self._precision_plan, scale=scale)
        earlier = len(self._notes)
        stats = self._redone()
        self._notes.insert(earlier, dropped)
        return stats if stats and stats.measured else None

    def _why_raised(self, search: FaultSearch[Step], error: Exception, scale: float) -> Finding:
        """The fault behind an error, if bad values or precision caused it. A bug is raised."""
        finding = search.why_failed(self._precision_plan, scale)
        if not finding.raised:
            raise error
        fault = search.behind_error(finding, self._precision_plan, will_cure=self._policy.may_mend)
        if fault is None:
            # The frames of `error` were emptied, and a debugger needs them.
            self._step.run_uncaught(self._precision_plan, scale)
            raise error
        return fault

    def _with_new_random_numbers(self, incident: Incident) -> StepStats | None:
        # A skip puts the random state back, so an unlucky draw would return with every batch, for ever.
        step = self._step
        device = self._step.model_index.device
        if not (self._plan.repeats_random_numbers and incident.op and self._policy.may_mend):
            return None
        original = step.random_state
        advanced = self._untried or RandomState.capture(device)
        if not step.ranks.any(not advanced.equals(original)):
            return None
        step.random_state = advanced
        try:
            stats = self._redo()
        finally:
            step.random_state = original
        if not stats.healthy:
            self._untried = RandomState.capture(device)
            return None
        self._notes.append(Note(incident, "redrawn", "The same random numbers failed twice, so new ones were drawn."))
        return stats

    def _audited(self, stats: StepStats, observer: AuditObserver, *, needs_gradients: bool = True) -> StepStats | None:
        search = FaultSearch(self._step, self._scaler)
        before = self._precision_plan
        if observer.casts is not None:
            note = without_stale_casts(self._step, before, stats, observer.casts, may_mend=self._policy.may_mend)
            self._notes += [] if note is None else [note]
            stats = self._redo(observer, stats.scale) if note is not None and note.action == "replaced" else stats
        if observer.functions is not None:
            stats = self._with_sound_kernels(stats, observer)
        if observer.reach is not None:
            self._notes += self._monitors.audits.left_out.examine(self._step, observer.reach, self._plan.updates)
        is_unrepeatable = bool(self._step.unrestorable) or self._step.trained.snapshot.has_drawn_lazy_weights
        if observer.values is not None and self._step.ranks.any(is_unrepeatable):
            observer.values = None  # From the next step on, a pass can be repeated.
            self._monitors.audits.precision.call_for(self._plan.updates + SECOND_LOOK)
        audit = Audit(search, self._policy, self._monitors.audits, self._plan.updates, self._plan.known)
        with left_out_of_the_peak(gpus_of(self._step.model_index.weights)):
            remedy = audit.examine(before, stats, observer)
        self._notes += audit.notes
        if observer.writes is not None:
            self._widen_stalled(observer.writes, stats.scale)
        if remedy is not None:
            self._precision_plan = remedy.precision_plan
            mended = self._redo(scale=remedy.scale)
            if mended.healthy:
                self._notes += remedy.notes
                return mended
            self._precision_plan = before  # The batch was fit to apply as it was.
            self._notes += [Note(note.incident) for note in remedy.notes]
        if self._step.current is not stats and (needs_gradients or remedy is not None):
            stats = self._redo(scale=stats.scale)
        if not stats.healthy:
            if stats.error is not None:
                raise stats.error
            if needs_gradients:  # The audited pass was eager, and this one may be compiled.
                return self._recovered(stats)
            return self._skip(search.why_failed(before, stats.scale).incident, stats.scale)
        return stats

    def _widen_stalled(self, writes: StateWrites, scale: float) -> None:
        def runs() -> bool:
            return self._step.trial(self._precision_plan, scale).healthy

        between_steps = self._monitors.between_steps.stalls()
        self._notes += widen_stalled(
            self._step, stalls_in(writes), between_steps, runs if self._policy.may_mend else None
        )

    def _with_sound_kernels(self, stats: StepStats, observer: AuditObserver) -> StepStats:
        """Exchange the kernels whose results are finite and wrong, before the rest of the audit judges those."""
        step = self._step
        before = step.trained.exchanges.made
        notes = self._monitors.kernels.examine(
            step,
            self._precision_plan,
            stats.scale,
            observer.functions,
            self._plan.known,
            may_mend=self._policy.may_mend,
        )
        if step.trained.exchanges.made != before:
            mended = self._redo(observer)
            if mended.healthy:
                self._notes += notes
                return mended
            step.trained.exchanges.made = before
            stats = self._redo(observer, stats.scale)
        self._notes += [Note(note.incident) for note in notes]
        return stats

    def _unless_a_spike(self, stats: StepStats) -> StepStats | None:
        plan = self._plan
        policy = self._policy
        spike = spikes.spike_in(stats, self._monitors.divergence, plan.max_grad_norm)
        self._spike = spike
        if spike is None:
            return stats
        skipped = spikes.is_skipped(spike, policy)
        note = spikes.spike_note(spike, stats, self._step.model_index, skipped=skipped)
        ran_in = self._precision_plan
        actions = {each.action for each in self._notes}
        if ran_in.promotions != plan.precision_plan.promotions and actions == {"promoted"} and not self._has_repaired:
            # It was the spike that half precision could not hold. Its gradients are there, and need no further pass.
            self._notes = [each for each in self._notes if each.action != "promoted"]
            self._precision_plan = plan.precision_plan
        self._notes.append(
            Failure(note.incident, note.action, note.outcome, precision_plan=ran_in) if skipped else note
        )
        return None if skipped else stats

    def _skip(self, incident: Incident, scale: float = 1.0) -> StepStats | None:
        self._notes.append(Failure(incident, "skipped", SKIPPED, precision_plan=self._precision_plan, scale=scale))
        return None


def _with_drops_settled(notes: list[Note], *, applied: bool) -> list[Note]:
    """One note for each fault, which says "dropped" only if the rest was applied in the end."""
    settled: dict[object, Note] = {}
    for note in notes:
        if note.action == "dropped" and not applied:
            note = replace(note, action="skipped", outcome=SKIPPED)
        settled.setdefault((site_of(note.incident), note.action), note)
    return list(settled.values())


def spoiled_batch() -> Incident:
    detail = "The step had to be run again, but the loss function had changed the batch in place."
    return Incident(kind="not_reproduced", phase="input", detail=detail, fix=advice.LEAVE_THE_BATCH)


def _disconnected_loss() -> Incident:
    detail = "The loss depends on none of the optimizer's parameters."
    return Incident(kind="no_gradient", phase="backward", detail=detail, fix=advice.CONNECT_THE_LOSS)
