"""Leaves out the micro-batches that fail, so that the rest of their step can be applied."""

from __future__ import annotations

import math

from ..precision.promotion import EVERYTHING, PrecisionPlan
from ..replay.stats import StepStats
from ..replay.step import Step

DROPPED = "The micro-batch was left out. The others were weighted again, and applied."


def drop_failing(step: Step, precision_plan: PrecisionPlan, lowest_scale: float) -> bool:
    """Drop the micro-batches that fail by themselves. False if none does, or if nothing would be left."""
    kept = step.ranks.gather(step.kept)
    if step.reweigh is None or sum(map(len, kept)) == 1:
        return False
    # One that fp32 would cure has another fault, and is mended afterwards.
    plans = [precision_plan.promoting(EVERYTHING)] if precision_plan.can_promote else []
    # Ranks whose passes hold collectives must all run the same positions.
    in_lockstep = step.ranks.any(step.trained.strategy.needs_lockstep)
    for plan in [*plans, precision_plan]:
        alone = {position: step.trial(plan, lowest_scale, only=position) for position in sorted(set().union(*kept))}
        sound = [
            [position for position in positions if _passes(alone[position], rank, in_lockstep)]
            for rank, positions in enumerate(kept)
        ]
        if not any(sound):
            # All may share a second fault, in backward, which shows once those with a bad loss are gone.
            sound = [[position for position in positions if _has_a_loss(alone[position])] for positions in kept]
        if any(sound) and sound != kept:
            return step.keep_only(sound)
    return False


def _passes(stats: StepStats, rank: int, in_lockstep: bool) -> bool:
    return stats.healthy or (not in_lockstep and rank in stats.healthy_ranks)


def _has_a_loss(stats: StepStats) -> bool:
    return not stats.raised and math.isfinite(stats.loss)
