"""The local tests: from a sample of one op's operands, whether rounding may have spoiled it, in words.

They are cheap and lean to suspicion. Nothing is reported until a replay has confirmed it.
"""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np
import torch

from ...incidents import advice
from ...precision.autocasting import NAMES
from . import samples
from .samples import Values, ratio, rms, rounding_error, spacing, typical

_SPOILED = 0.05
"""An error of this share of a result is twenty times that of an ordinary rounding to bf16."""
_BLURRED = 0.1
"""For rounding beside a spread or an increment, where only a part of the error reaches the result."""
_SIZEABLE_ANGLE = 0.02
"""In radians. bf16 reaches it at an angle of 16, and fp16 at 128."""
_MASKED = 9000
"""A row of scores that is further from 0 is masked throughout, with -10,000 or less."""
_LARGEST_COUNT = 2.0**24
"""Above it every fp32 number is whole, and is a mask's value rather than a count."""


@dataclass(frozen=True)
class RoundingClue:
    detail: str
    fix: str


def _apart(near: float, half: torch.dtype) -> str:
    return f"near {_number(near)}, {NAMES[half]}'s values are {_number(float(spacing(near, half)))} apart"


def _number(value: float) -> str:
    return f"{value:,.0f}" if 1000 <= abs(value) < 1e15 else f"{value:.3g}"


def _finite(*arrays: Values) -> list[Values]:
    """The arrays at one length, without the places where any holds a mask's value."""
    spread = np.broadcast_arrays(*arrays)
    keep = np.all([np.isfinite(each) for each in spread], axis=0)
    return [each[keep] for each in spread]


def in_a_cast(exact: Values, size: int, half: torch.dtype) -> RoundingClue | None:
    """Whole numbers that change, or measurements that no longer differ. There are `size` in all."""
    (exact,) = _finite(exact)
    after = samples.rounded(exact, half)
    changed = exact[after != exact]
    if len(np.unique(np.abs(changed))) < 2:  # A constant, or a mask.
        return None
    where = _apart(typical(changed), half)
    if samples.are_whole(exact) and np.abs(exact).max() < _LARGEST_COUNT:
        count = str(len(changed)) if size == len(exact) else f"{len(changed) / len(exact):.0%}"
        return RoundingClue(f"{count} of these {size:,} whole numbers change: {where}.", advice.KEEP_THE_NUMBERS)
    if ratio(rms(after - exact), float(exact.std())) > _BLURRED:
        return RoundingClue(
            f"These values differ by about {_number(exact.std())}, and {where}.", advice.KEEP_THE_NUMBERS
        )
    return None


def in_stored_numbers(stored: Values, half: torch.dtype) -> RoundingClue | None:
    """Whole numbers beyond those that `half` can tell apart."""
    (stored,) = _finite(stored)
    large = stored[(np.abs(stored) > samples.largest_whole(half)) & (np.abs(stored) < _LARGEST_COUNT)]
    if len(np.unique(large)) < 2 or not samples.are_whole(stored) or samples.are_round(stored, half):
        return None
    return RoundingClue(f"It holds whole numbers, and {_apart(typical(large), half)}.", advice.KEEP_THE_NUMBERS)


def in_a_difference(
    terms: list[tuple[Values, bool]], half: torch.dtype, *, magnified: bool, is_residual: bool
) -> RoundingClue | None:
    """A sum of two signed `terms`, each with whether it was rounded, that is no larger than their rounding."""
    left, right = _finite(*(values for values, _ in terms))
    if not left.size:
        return None
    error = np.hypot(
        *(rounding_error(each, half) * inexact for each, (_, inexact) in zip((left, right), terms, strict=True))
    )
    result = np.abs(left + right)
    if is_residual and not magnified:
        # A prediction that is as near to its target as half precision can be is a success.
        spread = max(left.std(), right.std()) if min(len(values) for values, _ in terms) > 1 else np.inf
        spoiled = rms(error) > _SPOILED * max(spread, rms(result))
    elif magnified:
        spoiled = rms(error / np.maximum(np.maximum(result, error), np.finfo(float).tiny)) > _SPOILED
    else:
        spoiled = rms(error) > _SPOILED * rms(result)
    if not spoiled:
        return None
    worst = error > _SPOILED * result
    worst = worst if worst.any() else error > 0
    size = max(typical(left[worst]), typical(right[worst]))
    share = "" if worst.mean() > 0.9 else f"In {worst.mean():.0%} of the elements, "
    what = f"{share}{'two' if share else 'Two'} terms cancel to about {_number(typical(result[worst]))}"
    return RoundingClue(f"{what}, but {_apart(size, half)}.", advice.WIDEN_THE_TERMS)


def near_one(values: Values, pole: float, half: torch.dtype, op: str | None, *, magnified: bool) -> RoundingClue | None:
    """An op that depends on how far its input is from `pole`."""
    terms = [(values, True), (np.array([-pole]), False)]
    if in_a_difference(terms, half, magnified=magnified, is_residual=False) is None:
        return None
    return RoundingClue(
        f"{op} depends on how far its input is from {pole:g}, but {_apart(0.999 * pole, half)}.",
        advice.WIDEN_THE_INPUT,
    )


def in_scores(tops: Values, half: torch.dtype) -> RoundingClue | None:
    """The highest score of each row of a softmax. Scores that differ by 1 have weights that differ by e."""
    tops = tops[np.abs(tops) < _MASKED]
    if rms(spacing(tops, half)) / np.sqrt(12) <= _BLURRED:
        return None
    largest = float(np.abs(tops).max())
    return RoundingClue(
        f"A softmax must tell apart scores that reach {_number(largest)}, but {_apart(largest, half)}.",
        advice.WIDEN_THE_SCORES,
    )


def in_a_spread(mean: Values, deviation: Values, half: torch.dtype) -> RoundingClue | None:
    """A norm layer or variance whose input differs from its mean by little more than its rounding."""
    mean, deviation = _finite(mean, deviation)
    error = np.where(mean == 0, 0.0, spacing(mean, half) / np.sqrt(12))
    blur = error / np.maximum(np.maximum(deviation, error), np.finfo(float).tiny)
    if rms(blur) <= _BLURRED:
        return None
    worst = blur > _BLURRED
    detail = (
        f"The input of a variance differs from its mean by about {_number(typical(deviation[worst]))}, but "
        f"{_apart(typical(mean[worst]), half)}."
    )
    return RoundingClue(detail, advice.SUBTRACT_THE_OFFSET)


def in_an_angle(angles: Values, half: torch.dtype) -> RoundingClue | None:
    (angles,) = _finite(angles)
    # Angles that are whole by accident of rounding are not exact, so `rounding_error` will not do.
    if rms(spacing(angles, half)) / np.sqrt(12) <= _SIZEABLE_ANGLE:
        return None
    largest = float(np.abs(angles).max())
    return RoundingClue(
        f"Angles reach {_number(largest)} radians, and {_apart(largest, half)}.",
        advice.WIDEN_THE_ANGLES,
    )


def in_a_position(positions: Values, unit: float, half: torch.dtype) -> RoundingClue | None:
    """Positions that are to be told apart by `unit`, as indices are by 1 and a sampling grid by a pixel."""
    (positions,) = _finite(positions)
    if rms(rounding_error(positions, half)) <= _BLURRED * abs(unit):
        return None
    where = _apart(float(np.abs(positions).max()), half)
    return RoundingClue(
        f"These positions are used in steps of {_number(abs(unit))}, but {where}.",
        advice.WIDEN_THE_POSITIONS,
    )
