"""Finds the failures that stay finite. An audit warns or mends; it never skips a batch."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Sequence
from dataclasses import dataclass

from ..diagnosis.blame import Finding, candidates
from ..incidents import advice
from ..incidents.incident import Incident
from ..incidents.log import Note, find
from ..incidents.wording import listed_modules
from ..monitors.silence import layer_norms, layer_of_each_weight, silent_layers
from ..precision.autocasting import NAMES
from ..precision.loss_scale import LossScaler
from ..precision.promotion import EVERYTHING, PrecisionPlan
from ..replay.protocol import Replay
from ..replay.stats import StepStats
from ..search.cures import Remaining
from ..search.faults import FaultSearch, describe_promotion
from ..search.loss_scale import ScaleSearch
from ..settings import Settings
from .missing_gradients import explain_silence
from .precision_losses import PrecisionAudit, sketch_gradients
from .schedule import FIRST_AUDITS, AuditMemory, AuditObserver

_FOLLOW_UP_AFTER = 8  # By then the gradients behind a zero-initialised layer have grown.
_SMALLEST_NORMAL = 2.0**-14
_FADING = _SMALLEST_NORMAL / 16  # A gradient whose largest element is this small has 6 bits left at most.
_LOST_BELOW = 0.25  # Rounding alone leaves a layer's norm far closer to fp32's.
_NEGLIGIBLE = 1e-6  # A gradient that flushes this far below the rest moves nothing under SGD, and is below Adam's eps.
_HIGHEST_SCALE = 2.0**56  # Scaled gradients must still be small enough to square in fp32.


@dataclass
class AuditCure:
    """How the step is to be redone, and from now on."""

    precision_plan: PrecisionPlan
    scale: float
    notes: Sequence[Note]
    """What to say once that has worked."""


class Audit:
    """One audit of a healthy pass. What it only reports is in `notes` afterwards."""

    def __init__(
        self,
        search: FaultSearch[Replay],
        policy: Settings,
        memory: AuditMemory,
        updates: int,
        known: Sequence[Incident],
    ) -> None:
        self._search = search
        self._policy = policy
        self._memory = memory
        self._updates = updates
        self._known = known
        self._model_index = search.replay.model_index
        self._ranks = search.replay.ranks
        self.notes: list[Note] = []

    def examine(self, precision_plan: PrecisionPlan, stats: StepStats, observer: AuditObserver) -> AuditCure | None:
        replay = self._search.replay
        memory = self._memory
        policy = self._policy
        own = sketch_gradients(replay, stats) if observer.precedes_an_audit or observer.values else None
        cure = self._ranges(precision_plan, stats, observer) or AuditCure(precision_plan, stats.scale, [])
        if observer.values is not None and cure.precision_plan.can_promote:
            every = policy.audit_every or 1
            losses = PrecisionAudit(replay, observer.values, memory.precision, self._updates, every, policy.may_mend)
            cure.precision_plan = losses.compare(cure.precision_plan, cure.scale, None if cure.notes else own)
            cure.notes = [*cure.notes, *losses.mended]
            self.notes += losses.reported
        if observer.precedes_an_audit:
            memory.precision.note_gradients(None if cure.notes else own)
        return cure if cure.notes else None

    def _ranges(self, precision_plan: PrecisionPlan, stats: StepStats, observer: AuditObserver) -> AuditCure | None:
        """Look for an overflow that was swallowed, and then for gradients that are lost."""
        ranges = observer.ranges
        if ranges is None:
            return None
        search = self._search
        memory = self._memory
        updates = self._updates
        peaks = ranges.gradient_peaks()
        seen = (ranges.saw_infinity(), min(peaks, default=1.0), max(peaks, default=0.0), ranges.ran)
        infinities, lows, highs, ran = zip(*self._ranks.gather(seen), strict=True)
        finding = search.swallowed_overflow(precision_plan, stats.scale) if any(infinities) else None
        remedy = None if finding is None else self._promote(precision_plan, stats, finding, search.any_overflow_in)
        if remedy is not None:
            return remedy
        silent = self._silent_though_they_ran(stats, set().union(*ran))
        if not silent and min(lows) >= _FADING:
            if observer.judges_gradients:
                memory.fading = []
            return None
        half = search.replay.trial(precision_plan, stats.scale) if self._ranks.size > 1 else stats
        if not half.healthy:  # Out of memory, say. The audit is given up.
            return None
        reference, in_fp32 = self._true_norms(precision_plan, half)
        dead = [layer for layer in silent if reference[layer] == 0]
        if dead:
            self.notes += explain_silence(search.replay, precision_plan, stats, dead, memory.silence, in_fp32=in_fp32)
        lost = _lost_layers(layer_norms(half, self._model_index), reference)
        throughout = max(highs) < _SMALLEST_NORMAL
        # Gradients behind a zero-initialised layer are tiny for a few steps, so a part must be lost twice.
        confirmed = [layer for layer in lost if throughout or layer in silent or layer in memory.fading]
        if lost and not confirmed and (memory.follow_up is None or updates > memory.follow_up):
            memory.follow_up = updates + _FOLLOW_UP_AFTER
        memory.fading = lost if updates not in FIRST_AUDITS or updates == FIRST_AUDITS[-1] else []
        return self._underflow(precision_plan, half, reference, confirmed, in_fp32=in_fp32) if confirmed else None

    def _true_norms(self, precision_plan: PrecisionPlan, half: StepStats) -> tuple[dict[str, float], bool]:
        """The layers' gradients where nothing flushes to zero, and whether they were computed in fp32."""
        wide = self._search.trial(precision_plan.promoting(EVERYTHING)) if precision_plan.half_dtypes else half
        # Memory may be short, or a kernel may refuse fp32 and stay in fp16. A far higher scale shows what flushes too.
        if precision_plan.uses_fp16 and (not wide.healthy or wide.grad_norm == 0):
            raised = self._at_the_highest_scale(precision_plan, half.scale)
            if raised.healthy and (raised.grad_norm > 0 or not wide.healthy):
                return layer_norms(raised, self._model_index), False
        return layer_norms(wide if wide.healthy else half, self._model_index), wide.healthy

    def _at_the_highest_scale(self, precision_plan: PrecisionPlan, start: float) -> StepStats:
        search = self._search
        lifted = LossScaler(dataclasses.replace(search.scaler.scale, maximum=_HIGHEST_SCALE, fixed=False))
        return ScaleSearch(functools.partial(search.replay.trial, precision_plan), lifted, self._ranks).best(start)

    def _promote(
        self, precision_plan: PrecisionPlan, stats: StepStats, finding: Finding, remaining: Remaining
    ) -> AuditCure | None:
        worth_trying = self._policy.may_mend and find(self._known, finding.incident, "reported") is None
        cured = self._search.cure(precision_plan, finding, remaining) if worth_trying else None
        if cured is None:
            self.notes.append(Note(finding.incident))
            return None
        note = Note(finding.incident, "promoted", describe_promotion(precision_plan, cured), counted=False)
        return AuditCure(cured, stats.scale, [note])

    def _silent_though_they_ran(self, stats: StepStats, ran: set[str]) -> list[str]:
        model_index = self._model_index
        suspects = self._memory.silence.suspects()
        if not suspects:
            return []
        self._memory.silence.examined.update(suspects)
        # A zero gradient shows that a weight was used, even if its module was never called.
        layers = layer_of_each_weight(model_index)
        used = ran | {layers[at] for at in stats.measured}
        silent = silent_layers(stats, model_index)
        return [layer for layer in suspects if layer in used and layer in silent]

    def _underflow(
        self,
        precision_plan: PrecisionPlan,
        half: StepStats,
        reference: dict[str, float],
        lost: list[str],
        *,
        in_fp32: bool,
    ) -> AuditCure | None:
        search = self._search
        norms = layer_norms(half, self._model_index)
        exact = sum(reference[layer] for layer in lost)
        kept = sum(norms[layer] for layer in lost) / exact
        incident = Incident(
            kind="gradient_underflow",
            phase="backward",
            module=lost[-1] or None,
            detail=f"In {NAMES[precision_plan.half_dtypes[0]]}, at loss scale {half.scale:g}, the gradients of "
            f"{listed_modules(lost)} flush to zero: {kept:.0%} is left of their "
            f"norm {'in fp32' if in_fp32 else 'at a higher scale'}, {exact:.3g}.",
            fix=advice.LOSS_NEAR_ONE,
        )
        paths = [layer for layer in lost if layer in self._model_index.paths]
        parts = paths[-1].split(".") if paths else []
        parents = [".".join(parts[:length]) for length in range(len(parts))]
        enclosing = [parent for parent in parents if parent in self._model_index.paths]
        finding = Finding(incident, candidates([paths], enclosing, {}, beside_enclosing=paths))

        def still_lost(stats: StepStats) -> bool:
            if not stats.healthy:
                return True
            return not set(lost).isdisjoint(_lost_layers(layer_norms(stats, self._model_index), reference))

        if self._policy.may_mend and precision_plan.uses_fp16 and not search.scaler.scale.fixed:
            raised = self._at_the_highest_scale(precision_plan, half.scale)
            if raised.scale > half.scale and not still_lost(raised):
                outcome = f"The loss scale was raised to {raised.scale:g}, and the batch was redone."
                return AuditCure(precision_plan, raised.scale, [Note(incident, "raised_scale", outcome)])
        return self._promote(
            precision_plan, half, finding, lambda attempt: finding if still_lost(search.trial(attempt)) else None
        )


def _lost_layers(norms: dict[str, float], reference: dict[str, float]) -> list[str]:
    negligible = _NEGLIGIBLE * sum(reference.values())
    return [
        layer
        for layer, norm in norms.items()
        if negligible < reference[layer] and norm < _LOST_BELOW * reference[layer]
    ]
