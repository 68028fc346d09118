"""From a step's first reading to a decision: apply, redo, skip or halt."""

from __future__ import annotations

import math
from dataclasses import dataclass, field, replace

import torch

from ..diagnosis.blame import Finding
from ..diagnosis.incident import Incident, site_of
from ..diagnosis.log import UNTOUCHED, Note
from ..diagnosis.watch import Watch
from ..health.divergence import Alarm, DivergenceWatch
from ..health.reading import Reading
from ..health.step import BatchSpoiled, Step
from ..precision.loss_scaler import LossScaler
from ..precision.promotion import EVERYTHING, Arithmetic
from ..state.random_state import RandomState
from . import spikes
from .audit import Audit
from .audit_plan import AuditMemory
from .decision import Decision, Failure, Plan, Policy
from .dropping import DROPPED, drop_failing
from .repairs import Repair, awaits_replacement, make_repair
from .replays import Replays, Spoilage, describe_promotion
from .scaling import ScaleSearch

SKIPPED = f"The batch was skipped. {UNTOUCHED}"


@dataclass
class Monitors:
    """What is remembered of earlier readings, to judge the next."""

    audits: AuditMemory = field(default_factory=AuditMemory)
    divergence: DivergenceWatch = field(default_factory=DivergenceWatch)
    bad_inputs: dict[str, Spoilage] = field(default_factory=dict)
    """What each batch entry held when it failed a step."""


def decide(step: Step, first: Reading, plan: Plan, policy: Policy, scaler: LossScaler, monitors: Monitors) -> Decision:
    """Replay `step` as needed. Only its gradients and the monitors' memory change, and nothing is logged."""
    return _Decider(step, plan, policy, scaler, monitors).decide(first)


class _Decider:
    """Owns one decision while it is being made: the arithmetic so far, and the notes."""

    def __init__(self, step: Step, plan: Plan, policy: Policy, scaler: LossScaler, monitors: Monitors) -> None:
        self._step, self._plan, self._policy, self._scaler, self._monitors = step, plan, policy, scaler, monitors
        self._arithmetic, self._untried = plan.arithmetic, plan.untried_random_state
        self._notes: list[Note] = []
        self._alarm: Alarm | None = None

    def decide(self, first: Reading) -> Decision:
        try:
            reading = self._fit_to_apply(first)
        except BatchSpoiled:
            if first.error is not None:  # Without a replay, nothing shows that it is no bug.
                raise first.error from None
            reading = self._skip(spoiled_batch())
        if self._step.dropped:
            self._notes = _with_drops_settled(self._notes, applied=reading is not None)
        if reading is None:
            return Decision(False, first, self._arithmetic, self._notes, self._alarm, self._untried)
        if self._step.dropped:
            # A list with gaps would no longer line up with the micro-batches, and a rank may have had none left.
            reading.outputs = ()
            reading.metrics = dict.fromkeys(first.metrics, math.nan) | reading.metrics
        return Decision(True, reading, self._arithmetic, self._notes, self._alarm, dropped=self._step.dropped)

    def _fit_to_apply(self, first: Reading) -> Reading | None:
        """The reading whose gradients are to be applied, or None with the reason among the notes."""
        reading: Reading | None
        plan = self._plan
        if first.healthy and first.measured and plan.watch is None and plan.scale_watch is None:
            return self._unless_a_spike(first)
        if not first.healthy and (known := self._known_fault(first)) is not None:
            reading = self._with_new_random_numbers(known) or self._leave_out(known, self._lowest_scale)
        else:
            reading = self._at_a_good_scale(first)
        if reading and isinstance(reading.error, torch.OutOfMemoryError):
            reading = self._without_promotions(reading.error)
        if reading and not reading.healthy:
            reading = self._recovered(reading)
        if reading and not reading.measured:
            return self._skip(_disconnected_loss())
        if reading and self._plan.watch is not None:
            reading = self._audited(reading)
        return reading and self._unless_a_spike(reading)

    @property
    def _skipped(self) -> list[Incident]:
        return [incident for incident in self._plan.known if incident.action in ("skipped", "dropped")]

    @property
    def _lowest_scale(self) -> float:
        return self._scaler.floor if self._arithmetic.uses_fp16 else 1.0

    def _known_fault(self, failed: Reading) -> Incident | None:
        # An error is always traced in full: a known fault in the same batch says nothing about it.
        if failed.raised or not self._skipped:
            return None
        replays, bad_inputs = Replays(self._step, self._scaler), self._monitors.bad_inputs
        may_mend = self._policy.may_mend
        known = [each for each in self._skipped if not (may_mend and awaits_replacement(each, replays))]
        return replays.recurrence(known, bad_inputs, self._arithmetic, may_mend=may_mend)

    def _at_a_good_scale(self, first: Reading) -> Reading:
        if self._plan.scale_watch is not None:
            return self._search(self._plan.watch).best_after(first, self._plan.scale_watch)
        return (
            first if first.healthy or not self._arithmetic.uses_fp16 else self._search(self._plan.watch).lowered(first)
        )

    def _search(self, watch: Watch | None) -> ScaleSearch:
        def attempt(scale: float, measuring: Watch | None) -> Reading:
            return self._step.run(self._arithmetic, scale, watch, measuring)

        return ScaleSearch(attempt, self._scaler, self._step.ranks)

    def _redo(self, watch: Watch | None = None, scale: float | None = None) -> Reading:
        if not self._arithmetic.uses_fp16:
            return self._step.run(self._arithmetic, 1.0, watch)
        if scale is None and not self._scaler.found:
            return self._search(watch).best(self._scaler.scale.value)
        return self._search(watch).at(scale or self._scaler.scale.value)

    def _without_promotions(self, error: Exception) -> Reading:
        """A mend must not cost the run. If the step does not fit without it either, that error goes to the user."""
        old = self._arithmetic
        self._arithmetic = Arithmetic(old.dtype, old.device, old.paths)
        reading = self._redo()
        names = ", ".join(repr(promotion.name) for promotion in old.promotions)
        detail = f"With {names} in fp32, the step ran out of memory."
        fix = "use smaller micro-batches, or follow the fix of the incident that promoted them."
        outcome = "The promotions were taken back, and the batch was redone."
        self._notes.append(Note(Incident(kind="unexplained", detail=detail, fix=fix), outcome=outcome))
        return reading

    def _recovered(self, failed: Reading) -> Reading | None:
        replays, may_mend, before = Replays(self._step, self._scaler), self._policy.may_mend, self._arithmetic
        finding = self._why_raised(replays, failed.error, failed.scale) if failed.error is not None else None
        if finding is not None and site_of(finding.incident) in map(site_of, self._skipped):
            if redrawn := self._with_new_random_numbers(finding.incident):
                return redrawn
            # The same line can fail for want of precision this time.
            if not (may_mend and replays.fp32_would_cure(before)):
                return self._leave_out(finding.incident, failed.scale)
        finding = finding or replays.why_failed(before, failed.scale)
        incident = finding.incident
        if incident.kind == "bad_parameter":
            outcome = "Training halted, since no step can be trusted with it. Go back to a checkpoint."
            self._notes.append(Failure(incident, "halted", outcome, arithmetic=before, scale=failed.scale))
            return None
        if incident.kind == "bad_input" and incident.tensor is not None:
            held = self._step.ranks.gather(max(replays.spoilage().get(incident.tensor, [(False, False)])))
            self._monitors.bad_inputs[incident.tensor] = held[incident.rank or 0]
        if may_mend and (cured := replays.cure(before, finding, replays.failure_in)) is not None:
            self._arithmetic = cured
            if (reading := self._redo(self._plan.watch)).healthy:
                outcome = describe_promotion(before, cured)
                self._notes.append(Failure(incident, "promoted", outcome, False, before, failed.scale))
                return reading
            self._arithmetic = before
        if may_mend and finding.is_guess and failed.error is not None:
            raise failed.error
        repair = make_repair(replays, before, failed, finding) if may_mend else None
        if repair is None:
            return self._leave_out(incident, failed.scale)
        return self._with_repair(repair, failed.scale)

    def _with_repair(self, repair: Repair, scale: float) -> Reading | None:
        """Keep a repair if the step is applied in the end, and its own fault is gone."""
        note = Failure(repair.incident, repair.action, repair.outcome, False, self._arithmetic, scale)
        earlier = len(self._notes)
        reading = self._redone()
        remaining = [site_of(each.incident) for each in self._notes[earlier:] if each.action == "dropped"]
        if reading is not None and site_of(repair.incident) not in remaining:
            self._notes.insert(earlier, note)
            return reading
        repair.undo()
        return reading and self._redone()

    def _redone(self) -> Reading | None:
        """The step once more, now that one fault is out of the way. Another may show."""
        reading = self._redo(self._plan.watch)
        return reading if reading.healthy else self._recovered(reading)

    def _leave_out(self, incident: Incident, scale: float) -> Reading | None:
        """Leave out the least that must go: the micro-batches that fail, or else the step."""
        if not (self._policy.may_mend and drop_failing(self._step, self._arithmetic, self._lowest_scale)):
            return self._skip(incident, scale)
        dropped = Failure(incident, "dropped", DROPPED, arithmetic=self._arithmetic, scale=scale)
        earlier = len(self._notes)
        reading = self._redone()
        self._notes.insert(earlier, dropped)
        return reading if reading and reading.measured else None

    def _why_raised(self, replays: Replays, error: Exception, scale: float) -> Finding:
        """The fault behind an error, if bad values or precision caused it. A bug is raised."""
        finding = replays.why_failed(self._arithmetic, scale)
        if not finding.raised:
            raise error
        if not finding.is_guess or (in_fp32 := replays.failure_in(self._arithmetic.promoting(EVERYTHING))) is None:
            return finding
        if in_fp32.place == finding.place or (in_fp32.is_guess and not self._policy.may_mend):
            self._step.raise_again(self._arithmetic, scale, error)
        # fp32 takes the error away, and may show that the batch has a fault of its own.
        return in_fp32 if in_fp32.incident.phase and not in_fp32.is_guess else finding

    def _with_new_random_numbers(self, incident: Incident) -> Reading | None:
        # A skip puts the random state back, so an unlucky draw would return with every batch, for ever.
        step, device = self._step, self._step.inventory.device
        if not (self._plan.repeats_random_numbers and incident.op and self._policy.may_mend):
            return None
        original, advanced = step.random_state, self._untried or RandomState.capture(device)
        if not step.ranks.any(not advanced.equals(original)):
            return None
        step.random_state = advanced
        try:
            reading = self._redo()
        finally:
            step.random_state = original
        if not reading.healthy:
            self._untried = RandomState.capture(device)
            return None
        self._notes.append(Note(incident, "redrawn", "The same random numbers failed twice, so new ones were drawn."))
        return reading

    def _audited(self, reading: Reading) -> Reading | None:
        replays, before = Replays(self._step, self._scaler), self._arithmetic
        audit = Audit(replays, self._plan, self._policy, self._monitors.audits)
        remedy = audit.examine(before, reading)
        self._notes += audit.notes
        if remedy is not None:
            self._arithmetic = remedy.arithmetic
            if (mended := self._redo(scale=remedy.scale)).healthy:
                self._notes += remedy.notes
                return mended
            self._arithmetic = before  # The batch was fit to apply as it was.
            self._notes += [Note(note.incident) for note in remedy.notes]
        if self._step.current is not reading and not (reading := self._redo(scale=reading.scale)).healthy:
            if reading.error is not None:
                raise reading.error
            return self._skip(replays.why_failed(before, reading.scale).incident, reading.scale)
        return reading

    def _unless_a_spike(self, reading: Reading) -> Reading | None:
        plan, policy = self._plan, self._policy
        alarm = self._alarm = spikes.alarm_for(reading, self._monitors.divergence, plan.max_grad_norm)
        if alarm is None:
            return reading
        if alarm.is_trend and policy.audit_every is not None:
            self._notes.append(spikes.trend_note(alarm))
        if alarm.spike is None:
            return reading
        skipped = spikes.is_skipped(alarm.spike, policy)
        note = spikes.spike_note(alarm.spike, reading, self._step.inventory, skipped=skipped)
        ran_in = self._arithmetic
        if ran_in.promotions != plan.arithmetic.promotions and {note.action for note in self._notes} == {"promoted"}:
            # It was the spike that half precision could not hold. Its gradients are there, and need no further pass.
            self._notes = [each for each in self._notes if each.action != "promoted"]
            self._arithmetic = plan.arithmetic
        self._notes.append(Failure(note.incident, note.action, note.outcome, arithmetic=ran_in) if skipped else note)
        return None if skipped else reading

    def _skip(self, incident: Incident, scale: float = 1.0) -> Reading | None:
        self._notes.append(Failure(incident, "skipped", SKIPPED, arithmetic=self._arithmetic, scale=scale))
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
    fix = "write x = x / 255 and not x /= 255. From now on the Guard keeps a copy of each batch."
    return Incident(kind="not_reproduced", phase="input", detail=detail, fix=fix)


def _disconnected_loss() -> Incident:
    detail = "The loss depends on none of the optimizer's parameters."
    fix = "look for detach(), no_grad() or torch.tensor(loss), and check that the optimizer is this model's."
    return Incident(kind="no_gradient", phase="backward", detail=detail, fix=fix)
