"""The searches for the least that cures a fault."""

from __future__ import annotations

import string
from collections.abc import Callable, Sequence
from typing import TypeVar

import torch
from torch import nn

from ..diagnosis.blame import Finding
from ..precision.promotion import EVERYTHING, LOSS_FUNCTION, PrecisionPlan, Promotion

_MOST_TRIALS = 200  # Enough for a fault in each layer of a deep model, and an end to one that wanders.

T = TypeVar("T")
Remaining = Callable[[PrecisionPlan], Finding | None]
"""Runs again in a plan, and gives the fault that is left, or None if there is none."""


def smallest_set(candidates: Sequence[T], cures: Callable[[Sequence[T]], bool], *, most: int = 4) -> list[T] | None:
    """At `most` so many of the `candidates` that cure as all of them do, or None. Earlier ones are preferred.

    Each takes one bisection: the last of the shortest run of candidates that cures is needed.
    """
    needed: list[T] = []
    high = len(candidates)
    while high and len(needed) < most:
        low = 0
        while high - low > 1:
            middle = (low + high) // 2
            if cures([*needed, *candidates[:middle]]):
                high = middle
            else:
                low = middle
        high -= 1
        needed.append(candidates[high])
        if cures(needed):
            return needed
    return None


def least_promotion(
    precision_plan: PrecisionPlan, finding: Finding, remaining: Remaining, widest: Promotion = EVERYTHING
) -> PrecisionPlan | None:
    """Try the finding's cures in turn, until nothing is `remaining`. None if none of them gets there.

    If a promotion moves the fault to another place, it is kept, and the cures of that place are tried on top of it.
    """
    places = {finding.place}
    tried = {frozenset(precision_plan.promotions)}
    cures = list(finding.cures)
    while cures and len(tried) <= _MOST_TRIALS:
        parts = cures.pop(0)
        if widest != EVERYTHING and any(part.path == LOSS_FUNCTION for part in parts):
            continue
        attempt = precision_plan.promoting(*parts)
        if frozenset(attempt.promotions) in tried:
            continue
        tried.add(frozenset(attempt.promotions))
        following = remaining(attempt)
        if following is None:
            return attempt
        if following.has_culprit and following.place not in places:
            places.add(following.place)
            precision_plan = attempt
            cures = list(following.cures)
    return None


def similar_layers(paths: dict[str, nn.Module], finding: Finding) -> dict[str, nn.Module]:
    """For a layer that overflowed in fp16, those of its class and name in the other blocks. They may overflow too."""

    def sort_of(path: str) -> tuple[type, str]:
        return type(paths[path]), path.rpartition(".")[2].rstrip(string.digits)

    culprit = finding.born_at and finding.born_at.module
    overflowed = finding.incident.kind == "forward_overflow" and finding.dtype == torch.float16
    layers = {path: each for path, each in paths.items() if not list(each.children())}
    if not (overflowed and culprit and culprit in layers):
        return {}
    return {path: layer for path, layer in layers.items() if path != culprit and sort_of(path) == sort_of(culprit)}
