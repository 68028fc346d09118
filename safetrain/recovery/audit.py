"""Finds the failures that stay finite. An audit warns or mends; it never skips a batch."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from ..diagnosis.blame import Finding
from ..diagnosis.causes import listed
from ..diagnosis.incident import Incident
from ..diagnosis.log import Note, find
from ..health.reading import Reading
from ..health.silence import layer_norms, silent_layers
from ..precision.autocasting import NAMES
from ..precision.loss_scaler import LossScaler
from ..precision.promotion import EVERYTHING, Arithmetic, Promotion
from .audit_plan import FIRST_AUDITS, AuditMemory, AuditWatch
from .decision import Plan, Policy
from .missing_gradients import explain_silence
from .precision_losses import PrecisionAudit, shared_suspects
from .replays import Replays, describe_promotion
from .scaling import ScaleSearch

_FOLLOW_UP_AFTER = 8  # By then the gradients behind a zero-initialised layer have grown.
_SMALLEST_NORMAL = 2.0**-14
_FADING = _SMALLEST_NORMAL / 16  # A gradient whose largest element is this small has 6 bits left at most.
_LOST_BELOW = 0.25  # Rounding alone leaves a layer's norm far closer to fp32's.
_NEGLIGIBLE = 1e-6  # A gradient that flushes this far below the rest moves nothing under SGD, and is below Adam's eps.
_HIGHEST_SCALE = 2.0**56  # Scaled gradients must still be small enough to square in fp32.


@dataclass
class Remedy:
    """How the step is to be redone, and from now on."""

    arithmetic: Arithmetic
    scale: float
    notes: Sequence[Note]
    """What to say once that has worked."""


class Audit:
    """One audit of a healthy pass. It owns the `notes` about what it only reports."""

    def __init__(self, replays: Replays, plan: Plan, policy: Policy, memory: AuditMemory) -> None:
        self._replays, self._plan, self._policy, self._memory = replays, plan, policy, memory
        self._inventory, self._ranks = replays.inventory, replays.ranks
        self.notes: list[Note] = []

    def examine(self, arithmetic: Arithmetic, reading: Reading) -> Remedy | None:
        step, memory, plan, watch = self._replays.step, self._memory, self._plan, self._plan.watch
        assert watch is not None
        suspects = shared_suspects(step, watch.rounding) if watch.rounding else []
        if watch.reach is not None:
            self.notes += memory.left_out.examine(step, watch.reach, plan.updates)
        remedy = self._ranges(arithmetic, reading, watch) or Remedy(arithmetic, reading.scale, [])
        every, may_mend = self._policy.audit_every or 1, self._policy.may_mend
        losses = PrecisionAudit(step, remedy.scale, memory.retries, plan.updates, every, may_mend)
        mended = losses.examine(remedy.arithmetic, suspects)
        self.notes += losses.reported
        notes = [*remedy.notes, *losses.mended]
        return Remedy(mended, remedy.scale, notes) if notes else None

    def _ranges(self, arithmetic: Arithmetic, reading: Reading, watch: AuditWatch) -> Remedy | None:
        """Look for an overflow that was swallowed, and then for gradients that are lost."""
        if (ranges := watch.ranges) is None:
            return None
        replays, memory, updates = self._replays, self._memory, self._plan.updates
        peaks = ranges.gradient_peaks()
        seen = (ranges.saw_infinity(), min(peaks, default=1.0), max(peaks, default=0.0), ranges.ran)
        infinities, lows, highs, ran = zip(*self._ranks.gather(seen), strict=True)
        finding = replays.swallowed_overflow(arithmetic, reading.scale) if any(infinities) else None
        if finding and (remedy := self._promote(arithmetic, reading, finding, replays.any_overflow_in)):
            return remedy
        silent = self._silent_though_they_ran(reading, set().union(*ran))
        if not silent and min(lows) >= _FADING:
            memory.fading = [] if watch.judges_gradients else memory.fading
            return None
        half = replays.step.trial(arithmetic, reading.scale) if self._ranks.size > 1 else reading
        if not half.healthy:  # Out of memory, say. The audit is given up.
            return None
        wide = replays.trial(arithmetic.promoting(EVERYTHING)) if arithmetic.half_dtypes else half
        reference = layer_norms(wide if wide.healthy else half, self._inventory)
        if dead := [layer for layer in silent if reference[layer] == 0]:
            self.notes += explain_silence(replays.step, arithmetic, reading, dead, memory.silence)
        lost = _lost_layers(layer_norms(half, self._inventory), reference)
        throughout = max(highs) < _SMALLEST_NORMAL
        # Gradients behind a zero-initialised layer are tiny for a few steps, so a part must be lost twice.
        confirmed = [layer for layer in lost if throughout or layer in silent or layer in memory.fading]
        if lost and not confirmed and (memory.follow_up is None or updates > memory.follow_up):
            memory.follow_up = updates + _FOLLOW_UP_AFTER
        memory.fading = lost if updates not in FIRST_AUDITS or updates == FIRST_AUDITS[-1] else []
        return self._underflow(arithmetic, half, reference, confirmed) if confirmed else None

    def _promote(self, arithmetic: Arithmetic, reading: Reading, finding: Finding, remaining: Any) -> Remedy | None:
        worth_trying = self._policy.may_mend and find(self._plan.known, finding.incident, "reported") is None
        cured = self._replays.cure(arithmetic, finding, remaining) if worth_trying else None
        if cured is None:
            self.notes.append(Note(finding.incident))
            return None
        note = Note(finding.incident, "promoted", describe_promotion(arithmetic, cured), counted=False)
        return Remedy(cured, reading.scale, [note])

    def _silent_though_they_ran(self, reading: Reading, ran: set[str]) -> list[str]:
        inventory, suspects = self._inventory, self._memory.silence.suspects()
        if not suspects:
            return []
        self._memory.silence.examined.update(suspects)
        # A zero gradient shows that a weight was used, even if its module was never called.
        used = ran | {
            inventory.names[at] if inventory.layers[at] is None else inventory.layers[at] for at in reading.measured
        }
        silent = silent_layers(reading, inventory)
        return [layer for layer in suspects if layer in used and layer in silent]

    def _underflow(
        self, arithmetic: Arithmetic, half: Reading, reference: dict[str, float], lost: list[str]
    ) -> Remedy | None:
        replays = self._replays
        norms, exact = layer_norms(half, self._inventory), sum(reference[layer] for layer in lost)
        kept = sum(norms[layer] for layer in lost) / exact
        incident = Incident(
            kind="gradient_underflow",
            phase="backward",
            module=lost[-1] or None,
            detail=f"In {NAMES[arithmetic.half_dtypes[0]]}, at loss scale {half.scale:g}, the gradients of "
            f"{listed([repr(layer or '<model>') for layer in lost])} flush to zero: {kept:.0%} is left of their "
            f"norm in fp32, {exact:.3g}.",
            fix="compute the loss in units that bring it near 1, or avoid the saturating op that shrinks the gradient.",
        )
        paths = [layer for layer in lost if layer in self._inventory.paths]
        parts = paths[-1].split(".") if paths else []
        parents = [".".join(parts[:length]) for length in reversed(range(len(parts)))]
        wider = [tuple(map(Promotion, [*paths, parent])) for parent in parents if parent in self._inventory.paths]
        finding = Finding(incident, [tuple(map(Promotion, paths)), *wider, (EVERYTHING,)])

        def still_lost(reading: Reading) -> bool:
            return not reading.healthy or bool(
                set(lost) & set(_lost_layers(layer_norms(reading, self._inventory), reference))
            )

        if self._policy.may_mend and arithmetic.uses_fp16 and not replays.scaler.scale.fixed:
            lifted = LossScaler(dataclasses.replace(replays.scaler.scale, maximum=_HIGHEST_SCALE))
            raised = ScaleSearch(functools.partial(replays.step.trial, arithmetic), lifted, self._ranks).best(
                half.scale
            )
            if raised.scale > half.scale and not still_lost(raised):
                outcome = f"The loss scale was raised to {raised.scale:g}, and the batch was redone."
                return Remedy(arithmetic, raised.scale, [Note(incident, "raised_scale", outcome)])
        return self._promote(
            arithmetic, half, finding, lambda attempt: finding if still_lost(replays.trial(attempt)) else None
        )


def _lost_layers(norms: dict[str, float], reference: dict[str, float]) -> list[str]:
    negligible = _NEGLIGIBLE * sum(reference.values())
    return [
        layer
        for layer, norm in norms.items()
        if negligible < reference[layer] and norm < _LOST_BELOW * reference[layer]
    ]
