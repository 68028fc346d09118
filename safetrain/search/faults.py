"""Finds the cause of a fault and its cure, in any replay. Each of its ranks comes to the same result."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Mapping, Sequence
from typing import Generic, TypeVar

import torch

from ..diagnosis.blame import (
    Finding,
    blame,
    blame_error,
    finding_from,
    huge_gradient,
    not_reproduced,
    swallowed_overflow,
    unexplained,
)
from ..diagnosis.ranges import LayerPeaks
from ..diagnosis.tracer import Tracer
from ..incidents import advice
from ..incidents.incident import Incident, site_of
from ..incidents.wording import listed
from ..parallel.collective_abort import FailedElsewhere
from ..precision.autocasting import NAMES
from ..precision.loss_scale import FP16_MAX, LossScale, LossScaler
from ..precision.promotion import EVERYTHING, LOSS_FUNCTION, PrecisionPlan, Promotion
from ..precision.tf32 import how_to_turn_off
from ..replay.errors import may_be_numerical
from ..replay.protocol import Replay
from ..replay.stats import StepStats
from ..state import nests
from ..state.modules import weight_dtypes
from ..state.observer import Observer
from ..state.tensors import HALF, is_finite, values_of
from .cures import Remaining, least_promotion, similar_layers
from .loss_scale import ScaleSearch

_FP32_MAX = torch.finfo(torch.float32).max
_PHASES = ("input", "forward", "backward")

AnyReplay_co = TypeVar("AnyReplay_co", bound=Replay, covariant=True)

Spoilage = tuple[bool, bool]
"""Whether a tensor holds NaN, and whether it holds Inf."""


class FaultSearch(Generic[AnyReplay_co]):
    """Questions about a fault that are answered by running it again. Without `scaler`, no loss is scaled."""

    def __init__(self, replay: AnyReplay_co, scaler: LossScaler | None = None) -> None:
        self.replay = replay
        self.scaler = scaler or LossScaler(LossScale(initial=1.0, fixed=True))
        self._paths = replay.model_index.paths
        self._ranks = replay.ranks

    def trial(self, precision_plan: PrecisionPlan) -> StepStats:
        """A pass in another precision plan, at a scale that does not overflow if there is one."""
        if not precision_plan.uses_fp16:
            return self.replay.trial(precision_plan, 1.0)
        search = ScaleSearch(functools.partial(self.replay.trial, precision_plan), self.scaler, self._ranks)
        return search.at(self.scaler.scale.value)

    def why_failed(self, precision_plan: PrecisionPlan, scale: float) -> Finding:
        """Trace a pass, and give the finding of the rank on which its fault was born."""
        tracer = Tracer(self._paths, self.replay.inputs, weights=self.replay.model_index.weights)
        stats = self.replay.trial(precision_plan, scale, tracer)
        if stats.raised and self._ranks.any(tracer.has_left_out):
            tracer = Tracer(self._paths, self.replay.inputs)
            stats = self.replay.trial(precision_plan, scale, tracer)
        return self.finding_of(tracer, stats.error, precision_plan, scale)

    def finding_of(
        self, tracer: Tracer, error: Exception | None, precision_plan: PrecisionPlan, scale: float
    ) -> Finding:
        """The same, for the pass that has just run under `tracer`, and may have ended in an `error`."""
        finding = self._own_finding(tracer, error)
        is_scaled_too_far = finding.shrinks_with_the_loss and finding.incident.phase == "backward"
        if is_scaled_too_far and self.scaler.scale.fixed and scale > 1:
            finding.incident.fix = advice.LOWER_FIXED_SCALE.format(scale=scale)
        if not self.replay.expects_own_autocast:
            _name_foreign_precision(finding, precision_plan)
        self._name_micro_batch(finding, tracer)
        findings = self._ranks.gather(finding)
        rank = min(range(len(findings)), key=lambda rank: lateness(findings[rank]))
        if self._ranks.size > 1 and findings[rank].incident.kind != "not_reproduced":
            findings[rank].incident.rank = rank
        return findings[rank]

    def _own_finding(self, tracer: Tracer, error: Exception | None) -> Finding:
        if isinstance(error, FailedElsewhere):
            return not_reproduced()
        try:
            if error is None:
                return blame(tracer, self.replay.values())
            return blame_error(tracer, error) if may_be_numerical(error) else unexplained(error)
        except Exception as failure:  # The other ranks are waiting for a finding.
            return unexplained(failure)

    def behind_error(self, finding: Finding, precision_plan: PrecisionPlan, *, will_cure: bool) -> Finding | None:
        """Given the finding for a pass that raised, the bad values or precision behind the error. None for a bug.

        With `will_cure`, a guess stands even if fp32 raises elsewhere, since the search for a cure will test it.
        """
        if not finding.raised:
            return None
        in_fp32 = self.failure_in(self._widest(precision_plan)) if finding.is_guess else None
        if in_fp32 is None:
            return finding
        if in_fp32.place == finding.place or (in_fp32.is_guess and not will_cure):
            return None
        # fp32 takes the error away, and may show that the batch has a fault of its own.
        return in_fp32 if in_fp32.incident.phase and not in_fp32.is_guess else finding

    def _name_micro_batch(self, finding: Finding, tracer: Tracer) -> None:
        """Give the position a field of its own, so that a fault is one incident wherever it falls."""
        incident = finding.incident
        kept = self.replay.micro_batch_positions
        if not kept:
            return
        if incident.kind == "bad_input" and incident.tensor is not None:
            for position, name in zip(kept, self.replay.inputs, strict=True):
                if incident.tensor.startswith(name):
                    incident.micro_batch = position
                    incident.tensor = f"batch{incident.tensor.removeprefix(name)}"
        elif finding.born_at is not None and finding.born_at.number >= 0:
            incident.micro_batch = kept[min(tracer.losses_before(finding.born_at), len(kept) - 1)]

    def swallowed_overflow(self, precision_plan: PrecisionPlan, scale: float) -> Finding | None:
        tracer = Tracer(self._paths, self.replay.inputs)
        self.replay.trial(precision_plan, scale, tracer)
        rank, finding = self._ranks.first(swallowed_overflow(tracer))
        if finding is not None:
            finding.incident.rank = rank
        return finding

    def spoilage(self) -> dict[str, set[Spoilage]]:
        """What this rank's batch entries hold in any micro-batch, for those that are not finite."""
        self.replay.rewind()
        held: dict[str, set[Spoilage]] = {}
        for given, batch in self.replay.inputs.items():
            for name, tensor in nests.named_tensors(batch, "batch" if self.replay.micro_batch_positions else given):
                values = values_of(tensor)
                if values is not None and not is_finite(tensor):
                    held.setdefault(name, set()).add((bool(values.isnan().any()), bool(values.isinf().any())))
        return held

    def recurrence(
        self,
        known: Sequence[Incident],
        bad_inputs: Mapping[str, Spoilage],
        precision_plan: PrecisionPlan,
        *,
        may_mend: bool,
    ) -> Incident | None:
        """The known fault that this failure repeats, if neither a lower loss scale nor a permitted promotion cures it.

        One pass answers all that, and only the lines of the known faults are examined in it.
        """
        suspects = {incident.tensor: at for at, incident in enumerate(known) if incident.kind == "bad_input"}
        # An entry may always hold harmless NaN for missing labels, and have failed on an Inf.
        held = self.spoilage() if suspects else {}
        bad = [name for name in held if name in suspects and (name not in bad_inputs or bad_inputs[name] in held[name])]
        _, at = self._ranks.first(suspects[bad[0]] if bad else None)
        widest = self._widest(precision_plan) if may_mend and precision_plan.can_promote else precision_plan
        repeat = None
        if at is not None:
            repeat = None if precision_plan.half_dtypes and self.at_the_floor(widest).healthy else known[at]
        elif any(incident.op for incident in known):
            stats, repeat = self._known_line(known, widest)
            if stats.raised and widest is not precision_plan:  # Some kernel needs half precision.
                repeat = self._known_line(known, precision_plan)[1]
        return None if repeat is None else dataclasses.replace(repeat, count=1, saved_to=None)

    def _known_line(
        self, known: Sequence[Incident], precision_plan: PrecisionPlan
    ) -> tuple[StepStats, Incident | None]:
        lines = {(incident.file, incident.line) for incident in known if incident.op}
        tracer = Tracer(self._paths, self.replay.inputs, only=lines)
        stats = self.at_the_floor(precision_plan, tracer)
        if stats.healthy:
            return stats, None
        findings = [*(finding_from(origin, tracer) for origin in tracer.origins.found), huge_gradient(tracer)]
        born = {site_of(finding.incident): finding for finding in reversed(findings) if finding is not None}
        repeat = next((each for each in known if site_of(each) in born), None)
        if repeat is not None:
            finding = born[site_of(repeat)]
            self._name_micro_batch(finding, tracer)
            repeat = dataclasses.replace(repeat, micro_batch=finding.incident.micro_batch, rows=finding.incident.rows)
        rank, repeat = self._ranks.first(repeat)
        return stats, None if repeat is None else dataclasses.replace(repeat, rank=rank)

    def at_the_floor(self, precision_plan: PrecisionPlan, observer: Observer | None = None) -> StepStats:
        """A step that fails at the lowest loss scale fails at all of them."""
        return self.replay.trial(precision_plan, self.scaler.floor if precision_plan.uses_fp16 else 1.0, observer)

    def _widest(self, precision_plan: PrecisionPlan) -> PrecisionPlan:
        return precision_plan.promoting(self.replay.widest)

    def fp32_would_cure(self, precision_plan: PrecisionPlan) -> bool:
        return precision_plan.can_promote and self.at_the_floor(self._widest(precision_plan)).healthy

    def cure(self, precision_plan: PrecisionPlan, finding: Finding, remaining: Remaining) -> PrecisionPlan | None:
        """The least promotion for which nothing is `remaining`, or None if not even fp32 throughout helps."""
        all_fp32 = self._widest(precision_plan)
        # An autocast in the user's own code brings half precision to a step that has none of its own.
        may_be_half = precision_plan.can_promote or finding.dtype in HALF or finding.is_guess
        if not finding.cures or not may_be_half or all_fp32.promotions == precision_plan.promotions:
            return None
        # This pass also shows which similar layers overflow, which saves a trace for each.
        similar = LayerPeaks(similar_layers(self._paths, finding))
        in_fp32 = self.at_the_floor(all_fp32, similar if similar.paths else None)
        if not in_fp32.healthy and not (in_fp32.raised and self._cannot_run(all_fp32, finding)):
            return None
        beyond = {path for path, peak in similar.of_outputs().items() if FP16_MAX < peak < _FP32_MAX}
        overflowing = set().union(*self._ranks.gather(beyond)) if similar.paths else set()
        first = (*finding.cures[0], *(Promotion(path) for path in similar.paths if path in overflowing))
        with_similar = dataclasses.replace(finding, cures=[first, *finding.cures[1:]])
        cured = least_promotion(precision_plan, with_similar, remaining, self.replay.widest)
        if cured is None and in_fp32.healthy and remaining(all_fp32) is None:
            return all_fp32
        return cured

    def _cannot_run(self, all_fp32: PrecisionPlan, finding: Finding) -> bool:
        """A model that needs half precision somewhere, for a kernel or for memory, may still be cured in part."""
        other = self.why_failed(all_fp32, 1.0)
        return other.place != finding.place and (other.is_guess or other.incident.kind == "unexplained")

    def failure_in(self, precision_plan: PrecisionPlan) -> Finding | None:
        stats = self.trial(precision_plan)
        return None if stats.healthy else self.why_failed(precision_plan, stats.scale)

    def any_overflow_in(self, precision_plan: PrecisionPlan) -> Finding | None:
        stats = self.trial(precision_plan)
        return (self.swallowed_overflow if stats.healthy else self.why_failed)(precision_plan, stats.scale)


def lateness(finding: Finding) -> tuple[bool, bool, int]:
    """A collective carries a fault to other ranks, in forward or in backward. It was born where it is earliest."""
    phase = finding.incident.phase
    order = _PHASES.index(phase) if phase in _PHASES else len(_PHASES)
    return finding.incident.kind == "not_reproduced", finding.is_relayed, order


def _name_foreign_precision(finding: Finding, precision_plan: PrecisionPlan) -> None:
    if finding.dtype in HALF and finding.dtype not in precision_plan.half_dtypes and finding.incident.op:
        incident = finding.incident
        name = NAMES[finding.dtype]
        incident.detail = (
            f"{incident.detail} The step's precision is {precision_plan.name}, so an autocast or a cast in your own "
            f"code made this {name}."
        )
        if incident.kind in ("forward_overflow", "gradient_overflow") and name == "fp16":
            incident.fix = advice.REMOVE_AUTOCAST.format(dtype=name)


def describe_promotion(before: PrecisionPlan, after: PrecisionPlan, *, batch: str = "redone") -> str:
    """What was promoted, what became of the batch, and how to write that into the model."""
    added = [promotion for promotion in after.promotions if promotion not in before.promotions]
    parts = listed([_describe(promotion) for promotion in added])
    gathered = _gathered_in_half(before, after)
    still_lost = ""
    if gathered is not None:
        still_lost = (
            f" The MixedPrecisionPolicy still gathers the weights there in {NAMES[gathered]}, so they are rounded "
            f"before use, and their gradients must still fit {NAMES[gathered]}."
        )
        sentence = advice.PERMANENT_EVERYTHING_SHARDED if EVERYTHING in added else advice.PERMANENT_PART_SHARDED
        permanent = sentence.format(dtype=gathered)
    elif EVERYTHING in added:
        permanent = advice.PERMANENT_EVERYTHING
    elif after.name == "fp32" and after.half_dtypes:
        precision = NAMES[after.half_dtypes[0]]
        permanent = advice.PERMANENT_PART_OF_HALF_MODEL.format(device=after.device.type, precision=precision)
    else:
        permanent = advice.PERMANENT_PART.format(device=after.device.type)
    verb = "run" if len(added) > 1 else "runs"
    done = f"From now on {parts} {verb} in fp32, and the batch was {batch}."
    return f"{done}{still_lost} To make that permanent, {permanent}.{how_to_turn_off(after.device)}"


def _gathered_in_half(before: PrecisionPlan, after: PrecisionPlan) -> torch.dtype | None:
    """The half dtype to which sharding casts some weight of the parts that were just promoted."""
    promoted = (part for path, part in after.paths.items() if after.is_promoted(path) and not before.is_promoted(path))
    inside = {module for part in promoted for module in part.modules()}
    paths = [path for path, module in after.paths.items() if module in inside]
    used = weight_dtypes(after.paths)
    stored = {w.dtype for module in inside for w in module.parameters(recurse=False)}
    return next((half for half in HALF if half not in stored and any(half in used[path] for path in paths)), None)


def describe_part(path: str) -> str:
    return {LOSS_FUNCTION: "the loss function", "": "the model"}.get(path, repr(path))


def _describe(promotion: Promotion) -> str:
    if promotion == EVERYTHING:
        return "the whole step"
    name = describe_part(promotion.path)
    return f"{name} (without the modules that it calls)" if promotion.spared else name
