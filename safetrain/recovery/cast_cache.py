"""Turns autocast's cache off for a run in which it serves the casts of weights that have changed."""

from __future__ import annotations

from ..audits.cast_cache import StaleCasts
from ..incidents import advice
from ..incidents.incident import Incident
from ..incidents.log import Note
from ..precision.exchanges import CAST_CACHE, Exchange
from ..precision.promotion import PrecisionPlan
from ..replay.stats import StepStats
from ..replay.step import Step


def without_stale_casts(
    step: Step, precision_plan: PrecisionPlan, stats: StepStats, observer: StaleCasts, *, may_mend: bool
) -> Note | None:
    """The cache is at fault if the loss differs without it. It stays on otherwise, since it saves memory."""
    exchanges = step.trained.exchanges
    exchange = Exchange(CAST_CACHE)
    if exchange in exchanges.made:
        return None
    incident = step.ranks.first(_incident(step, observer))[1]
    if incident is None:
        return None
    cached = step.trial(precision_plan, stats.scale) if step.ranks.size > 1 else stats
    with exchanges.trying([exchange]):
        fresh = step.trial(precision_plan, stats.scale)
    if not fresh.forward_healthy or fresh.loss == cached.loss:
        return None
    incident.detail = f"{incident.detail} The loss is {cached.loss:.6g} with the cache, and {fresh.loss:.6g} without."
    if not may_mend:
        return Note(incident)
    exchanges.made |= {exchange}
    return Note(incident, "replaced", "From now on the steps run without autocast's cache. The batch was redone.")


def _incident(step: Step, observer: StaleCasts) -> Incident | None:
    if observer.found is None:
        return None
    weight, site = observer.found
    index = step.model_index
    name = next((name for name, each in zip(index.names, index.weights, strict=True) if each is weight), None)
    subject = "A weight" if name is None else repr(name)
    return Incident(
        kind="faulty_kernel",
        phase="forward",
        op="autocast's cache",
        file=site.file,
        line=site.line,
        tensor=name,
        detail=f"{subject} changes inside autocast, which goes on using its cast of the old values.",
        fix=advice.CLEAR_THE_CAST_CACHE,
    )
