"""The replays of one step that find a fault and its cure. Every rank runs them, and comes to the same result."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Callable, Sequence

import torch

from ..diagnosis.blame import (
    Finding,
    blame,
    blame_error,
    finding_from,
    may_be_numerical,
    swallowed_overflow,
    unexplained,
)
from ..diagnosis.causes import listed
from ..diagnosis.explaining import batch_names
from ..diagnosis.incident import Incident, site_of
from ..diagnosis.taint import is_finite, values_of
from ..diagnosis.tracer import Tracer
from ..health.reading import Reading
from ..health.step import Step
from ..precision.autocasting import NAMES
from ..precision.loss_scaler import LossScaler
from ..precision.promotion import EVERYTHING, LOSS_FUNCTION, Arithmetic, Promotion
from ..state import nests
from .scaling import ScaleSearch

_MOST_TRIALS = 200  # Enough for a fault in each layer of a deep model, and an end to one that wanders.
_NO_CULPRIT = ("not_reproduced", "unexplained")


class Replays:
    """Questions about one step that are answered by running it again. It owns nothing."""

    def __init__(self, step: Step, scaler: LossScaler) -> None:
        self.step, self.inventory, self.ranks, self.scaler = step, step.inventory, step.ranks, scaler
        self.inputs = batch_names(step.batches)

    def trial(self, arithmetic: Arithmetic) -> Reading:
        """The step in another arithmetic, at a scale that does not overflow if there is one."""
        if not arithmetic.uses_fp16:
            return self.step.trial(arithmetic, 1.0)
        search = ScaleSearch(functools.partial(self.step.trial, arithmetic), self.scaler, self.ranks)
        return search.at(self.scaler.scale.value)

    def why_failed(self, arithmetic: Arithmetic, scale: float) -> Finding:
        tracer = Tracer(self.inventory.paths, self.inputs)
        error = self.step.trial(arithmetic, scale, tracer).error
        named = zip(self.inventory.names, self.inventory.weights, strict=True)
        gradients = {name: weight.grad for name, weight in named if weight.grad is not None}
        try:
            if error is None:
                finding = blame(tracer, tracer.losses, gradients, self.step.subject.snapshot.checked_buffers())
            else:
                finding = blame_error(tracer, error) if may_be_numerical(error, promoted=True) else unexplained(error)
        except Exception as failure:
            finding = unexplained(failure)
        if finding.incident.kind == "gradient_overflow" and self.scaler.scale.fixed and scale > 1:
            finding.incident.fix = f"lower the loss scale, which is fixed at {scale:g}, or let it adapt."
        findings = self.ranks.gather(finding)
        # Backward can carry a fault to other ranks (SyncBatchNorm does), so the earliest phase is where it was born.
        rank = min(range(len(findings)), key=lambda rank: _lateness(findings[rank].incident))
        if self.ranks.size > 1 and findings[rank].incident.kind != "not_reproduced":
            findings[rank].incident.rank = rank
        return findings[rank]

    def swallowed_overflow(self, arithmetic: Arithmetic, scale: float) -> Finding | None:
        tracer = Tracer(self.inventory.paths, self.inputs)
        self.step.trial(arithmetic, scale, tracer)
        rank, finding = self.ranks.first(swallowed_overflow(tracer))
        if finding is not None:
            finding.incident.rank = rank
        return finding

    def recurrence(self, known: Sequence[Incident], arithmetic: Arithmetic, scale: float) -> Incident | None:
        """The known fault that this failure repeats. Only the lines of those faults are examined."""
        self.step.rewind()
        tensors = (pair for name, batch in self.inputs.items() for pair in nests.named_tensors(batch, name))
        suspects = {incident.tensor: at for at, incident in enumerate(known) if incident.kind == "bad_input"}
        bad = (
            suspects[name] for name, tensor in tensors if name in suspects and _is_like(tensor, known[suspects[name]])
        )
        _, at = self.ranks.first(next(bad, None))
        lines = {(incident.file, incident.line) for incident in known if incident.op}
        if at is None and lines:
            tracer = Tracer(self.inventory.paths, self.inputs, only=lines)
            self.step.trial(arithmetic, scale, tracer)
            born = {site_of(finding_from(origin, tracer.sites).incident) for origin in tracer.origins}
            if huge := tracer.first_huge_gradient:
                born.add(("gradient_overflow", "backward", huge.op, huge.module or None, huge.file, huge.line, None))
            _, at = self.ranks.first(next((at for at, each in enumerate(known) if site_of(each) in born), None))
        return None if at is None else dataclasses.replace(known[at], count=1, saved_to=None)

    def fp32_would_cure(self, arithmetic: Arithmetic) -> bool:
        return arithmetic.can_promote and self.trial(arithmetic.promoting(EVERYTHING)).healthy

    def cure(
        self, arithmetic: Arithmetic, finding: Finding, remaining: Callable[[Arithmetic], Finding | None]
    ) -> Arithmetic | None:
        """The least promotion for which nothing is `remaining`, or None if not even fp32 throughout helps."""
        if not finding.cures or not arithmetic.can_promote:
            return None
        in_fp32 = self.trial(all_fp32 := arithmetic.promoting(EVERYTHING))
        # A model that cannot run in fp32 at all, for want of memory say, may still be cured in part.
        fp32_works, error = in_fp32.healthy, in_fp32.error
        if not fp32_works and not self.ranks.any(error is not None and not may_be_numerical(error)):
            return None
        seen, candidates = {site_of(finding.incident)}, list(finding.cures)
        for _ in range(_MOST_TRIALS):
            if not candidates:
                break
            attempt = arithmetic.promoting(*candidates.pop(0))
            if attempt.promotions == arithmetic.promotions:
                continue
            if (following := remaining(attempt)) is None:
                return attempt
            # The fault has moved on to another place, so this promotion did its part.
            if site_of(following.incident) not in seen and following.incident.kind not in _NO_CULPRIT:
                seen.add(site_of(following.incident))
                arithmetic, candidates = attempt, list(following.cures)
        return all_fp32 if fp32_works and remaining(all_fp32) is None else None

    def failure_in(self, arithmetic: Arithmetic) -> Finding | None:
        reading = self.trial(arithmetic)
        return None if reading.healthy else self.why_failed(arithmetic, reading.scale)

    def any_overflow_in(self, arithmetic: Arithmetic) -> Finding | None:
        reading = self.trial(arithmetic)
        return (self.swallowed_overflow if reading.healthy else self.why_failed)(arithmetic, reading.scale)


def _is_like(tensor: torch.Tensor, known: Incident) -> bool:
    """An entry may always hold harmless NaN for missing labels, and have failed on an Inf."""
    values, detail = values_of(tensor), known.detail or ""
    if values is None or is_finite(values):
        return False
    return (bool(values.isnan().any()), bool(values.isinf().any())) == (" NaN " in detail, " Inf " in detail)


def _lateness(incident: Incident) -> int:
    return (
        9
        if incident.kind == "not_reproduced"
        else {"input": 0, "forward": 1, "backward": 2}.get(incident.phase or "", 3)
    )


def describe_promotion(before: Arithmetic, after: Arithmetic) -> str:
    added = [promotion for promotion in after.promotions if promotion not in before.promotions]
    parts = listed([_describe(promotion) for promotion in added])
    if EVERYTHING in added:
        permanent = "use precision='fp32'" + (" or 'bf16'" if NAMES[after.half_dtypes[0]] == "fp16" else "")
    else:
        permanent = f"run it under torch.autocast({after.device.type!r}, enabled=False), on inputs cast by .float()"
    verb = "run" if len(added) > 1 else "runs"
    return f"From now on {parts} {verb} in fp32, and the batch was redone. To make that permanent, {permanent}."


def _describe(promotion: Promotion) -> str:
    if promotion == EVERYTHING:
        return "the whole step"
    name = {LOSS_FUNCTION: "the loss function", "": "the model"}.get(promotion.path, repr(promotion.path))
    return f"{name} (without the modules that it calls)" if promotion.spared else name
