"""Leaves out the micro-batches that fail, so that the rest of their step can be applied."""

from __future__ import annotations

from ..precision.promotion import EVERYTHING, PrecisionPlan
from ..replay.step import Step

DROPPED = "The micro-batch was left out. The others were weighted again, and applied."


def drop_failing(step: Step, precision_plan: PrecisionPlan, lowest_scale: float) -> bool:
    """Drop the micro-batches that fail by themselves. False if none does, or if nothing would be left."""
    kept = step.ranks.gather(step.kept)
    if step.reweigh is None or sum(map(len, kept)) == 1:
        return False
    # One that fp32 would cure has another fault, and is mended afterwards.
    attempts = (
        [precision_plan.promoting(EVERYTHING), precision_plan] if precision_plan.can_promote else [precision_plan]
    )
    for attempt in attempts:
        sound = _sound_micro_batches(step, kept, attempt, lowest_scale)
        if any(sound) and sound != kept:
            return step.keep_only(sound)
    return False


def _sound_micro_batches(
    step: Step, kept: list[list[int]], precision_plan: PrecisionPlan, scale: float
) -> list[list[int]]:
    """Each rank's positions of those that pass alone."""
    # Ranks whose passes hold collectives must all run the same positions.
    in_lockstep = step.ranks.any(step.trained.strategy.needs_lockstep)
    sound: list[list[int]] = [[] for _ in kept]
    for position in sorted(set().union(*kept)):
        stats = step.trial(precision_plan, scale, only=position)
        for rank, positions in enumerate(kept):
            is_sound = stats.healthy or (not in_lockstep and rank in stats.healthy_ranks)
            if is_sound and position in positions:
                sound[rank].append(position)
    return sound
