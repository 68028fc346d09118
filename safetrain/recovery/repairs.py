"""Cures for faults that running a part in fp32 does not mend. Each is tried by redoing the batch with it."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass

from ..diagnosis.blame import Finding
from ..incidents.incident import Action, Incident
from ..incidents.wording import listed
from ..precision import wide_buffers
from ..precision.derivatives import has_sound_derivative
from ..precision.promotion import EVERYTHING, LOSS_FUNCTION, PrecisionPlan
from ..replay.stats import StepStats
from ..replay.step import Step
from ..search.faults import FaultSearch, describe_part

_AT_A_SINGULAR_POINT = ("singular_gradient", "invalid_operation", "forward_overflow")


@dataclass(frozen=True)
class TrialRepair:
    """A change that has been made, with what the user is told if it works."""

    incident: Incident
    action: Action
    outcome: str
    undo: Callable[[], None]


def make_repair(
    search: FaultSearch[Step], precision_plan: PrecisionPlan, failed: StepStats, finding: Finding
) -> TrialRepair | None:
    """Make the change that may cure a fault, or the one that stands behind it in fp32."""
    if finding.incident.kind not in _AT_A_SINGULAR_POINT:
        return None
    stats = failed
    if precision_plan.can_promote:
        widest = precision_plan.promoting(EVERYTHING)
        repair = _replace_derivative(search, finding) if finding.is_sole_singular_call else None
        if repair is not None:
            if search.at_the_floor(widest).healthy:  # No other fault stands behind it, so fp32 needs no trace.
                return repair
            repair.undo()
        stats = search.at_the_floor(widest)
        if stats.raised:  # Some kernel needs half precision, or one dtype.
            stats = search.trial(precision_plan)
        elif stats.forward_healthy and not stats.healthy:
            finding = search.why_failed(widest, stats.scale)
    if not stats.buffers_finite:
        return _widen_buffers(search, finding.incident)
    # The inner backward of a gradient penalty is a part of the loss.
    is_in_backward = stats.forward_healthy or finding.incident.kind == "singular_gradient"
    return _replace_derivative(search, finding) if is_in_backward else None


def awaits_replacement(incident: Incident, search: FaultSearch[Step]) -> bool:
    """Whether a known fault's op has not had its derivative replaced, as in a run that an earlier release began."""
    replaced = set().union(*search.replay.trained.derivatives.ops.values())
    return incident.kind == "singular_gradient" and has_sound_derivative(incident.op) and incident.op not in replaced


def _replace_derivative(search: FaultSearch[Step], finding: Finding) -> TrialRepair | None:
    derivatives = search.replay.trained.derivatives
    site = finding.born_at
    if site is None or site.op is None or finding.raised or not has_sound_derivative(site.op):
        return None
    path = LOSS_FUNCTION if site.module is None else site.module
    before = derivatives.ops
    if site.op in before.get(path, ()) or finding.incident.kind not in _AT_A_SINGULAR_POINT:
        return None
    derivatives.ops = before | {path: before.get(path, frozenset()) | {site.op}}

    def undo() -> None:
        derivatives.ops = before

    place = describe_part(path)
    outcome = (
        f"From now on {site.op} has the derivative 0 at such points, throughout {place}. No forward value changes. "
        "The batch was redone."
    )
    return TrialRepair(finding.incident, "replaced", outcome, undo)


def _widen_buffers(search: FaultSearch[Step], incident: Incident) -> TrialRepair | None:
    step = search.replay
    paths = step.model_index.paths
    overflowed = sorted(set().union(*step.ranks.gather(wide_buffers.overflowed_layers(paths))))
    # A forward that another library has set on the layer would be lost.
    overflowed = [path for path in overflowed if "forward" not in vars(paths[path])]
    if incident.kind != "forward_overflow" or not overflowed:
        return None

    def change(cast: Callable[..., None]) -> None:
        step.rewind()
        for path in overflowed:
            cast(paths[path])
        step.trained.snapshot.buffers.capture()

    change(wide_buffers.widen)
    outcome = (
        f"From now on the buffers of {listed([repr(path or '<model>') for path in overflowed])} are kept in fp32, and "
        "the batch was redone. Call .float() on those layers before you load this model's state dict without the Guard."
    )
    return TrialRepair(incident, "promoted", outcome, lambda: change(wide_buffers.narrow))
