"""Reads the cause of a fault from the lineage of its values. Each reader answers only when it is sure."""

from __future__ import annotations

import math
import statistics
from collections.abc import Iterator
from dataclasses import dataclass

import torch
from torch import Tensor

from ..incidents import advice
from ..precision.autocasting import NAMES
from ..state.tensors import HALF
from . import op_table
from .lineage import Lineage, Lineages, Operand
from .sites import Site

HUGE_WEIGHT = 1e10
"""Leftover memory, read as floats, is nearly always beyond this. No initialiser or sound training gets near it."""
# Normalised inputs, sound weights and their activations stay well below this.
LARGE = 1e3
# A derivative this large takes an ordinary gradient most of the way to fp16's limit.
_STEEP = 1e3
# The error of a sum of products, in roundings of its largest term.
_ROUNDINGS = 8
# Two values this close, as a share of the largest, are equal to within a decomposition's accuracy.
_REPEATED = 1e-5
# The least that a denominator can be if the derivative, 1 / x^2, is to leave room in the dtype.
_FLOOR_IN_FP16 = 1e-2
_FLOOR = 1e-6


@dataclass(frozen=True)
class Clue:
    """What a lineage shows, in words, and the fix for it."""

    words: str
    fix: str | None
    is_specific: bool = True
    """False if it only names the pole that was reached, and not how."""


def floor_for(dtype: torch.dtype) -> float:
    return _FLOOR_IN_FP16 if dtype == torch.float16 else _FLOOR


def at_a_pole(made: Lineage) -> Clue | None:
    """Why the forward op `made`, or its derivative, met a pole or left its domain."""
    if made.closest_pair is not None and made.closest_pair < _REPEATED:
        values = "eigenvalues" if made.op == "linalg_eigh" else "singular values"
        return Clue(f"A matrix has repeated {values}, where its vectors have no derivative.", advice.PART_THE_VALUES)
    operand = made.critical
    if operand is None:
        return None
    at_zero = operand.nearest_zero == 0
    at_one = made.op in op_table.ENDS_AT_ONE
    if at_zero and not at_one and (clue := _lost_eps(operand)):
        return clue
    if (at_zero or at_one) and (clue := _lost_margin(operand) or _saturated(made, operand)):
        return clue
    if operand.lowest <= 0 and not at_one and made.op not in op_table.DIVISIONS and (clue := _cancelled(operand)):
        return clue
    is_a_variance = any(each.op in op_table.VARIANCES for each in operand.lineage.behind(op_table.COPIES))
    if at_zero and made.op in ("sqrt", "pow") and is_a_variance:
        return Clue("It is the variance of values that are all equal.", advice.SAFE_STD)
    fix = _for_the_pole(made, operand)
    return None if fix is None else Clue("", fix, is_specific=False)


def _for_the_pole(made: Lineage, operand: Operand) -> str | None:
    if made.site.inside is not None and made.op == "log" and operand.lowest == 0:  # The user cannot replace it.
        was_rounded = any(each.dtype in HALF for each in operand.lineage.behind(op_table.COPIES))
        return advice.RUN_IN_FP32 if was_rounded else None
    if made.op == "acos" and operand.lineage.peak <= 1 + 4 * torch.finfo(made.dtype).eps:
        return advice.SAFE_ACOS
    if made.op in op_table.WITHIN_ONE:
        return advice.KEEP_INSIDE_ONE.format(op=made.op)
    if made.op in op_table.ENDS_AT_ONE:
        return None
    if made.op in op_table.DIVISIONS:
        return advice.SAFE_DIVIDE if operand.nearest_zero == 0 else None
    if operand.lowest == 0 and (made.op == "sqrt" or (made.op, made.numbers) == ("pow", (0.5,))):
        return advice.SAFE_SQRT
    if operand.lowest == 0 and made.op == "log":
        return advice.SAFE_LOG
    if operand.lowest <= 0:
        return advice.KEEP_POSITIVE.format(op=made.op, floor=floor_for(operand.lineage.dtype))
    return None


def _constants(operand: Operand, through: set[str]) -> Iterator[tuple[float, torch.dtype]]:
    """The numbers that were added to an operand or bound it, each with every dtype that it then passed through."""
    path = list(operand.lineage.behind(through))
    for each in path:
        if each.op in op_table.SHIFTS | op_table.BOUNDS:
            dtypes = [each.dtype, *(later.dtype for later in path if later.op == "cast" and each in later.parents)]
            numbers = [*each.numbers, *(parent.peak for parent in each.parents if parent.is_scalar)]
            yield from ((number, dtype) for number in numbers for dtype in dtypes)


def _rounded(number: float, dtype: torch.dtype) -> float:
    return float(torch.tensor(number, dtype=torch.float64, device="cpu").to(dtype))


def _lost_eps(operand: Operand) -> Clue | None:
    for number, dtype in _constants(operand, op_table.KEEPS_ZERO):
        if number != 0 and _rounded(number, dtype) == 0:
            words = f"The eps of {number:g} that should keep it from 0 is itself 0 in {NAMES[dtype]}."
            return Clue(words, advice.LARGER_EPS.format(dtype=NAMES[dtype]))
    return None


def _lost_margin(operand: Operand) -> Clue | None:
    for number, dtype in _constants(operand, op_table.COPIES | op_table.SHIFTS | {"neg", "pow", "mul"}):
        if abs(number) < 1 and abs(_rounded(number, dtype)) == 1:
            return Clue(f"The bound {number:.10g} rounds to {round(number)} in {NAMES[dtype]}.", advice.WIDER_MARGIN)
    return None


def _saturated(made: Lineage, operand: Operand) -> Clue | None:
    if made.op in op_table.LOGS:
        for each in operand.lineage.behind(op_table.COPIES | op_table.SHIFTS | {"neg"}):
            if each.op in op_table.PROBABILITIES:
                words = f"Its input comes from a {each.op} that rounds to exactly 0 or 1 in {NAMES[each.dtype]}."
                return Clue(words, advice.FROM_LOGITS)
    return None


def _cancelled(operand: Operand) -> Clue | None:
    """Whether it is a squared distance or a variance, expanded into large terms, that came out as 0 or just below."""
    passed = op_table.COPIES | op_table.CANCELLING | op_table.AVERAGES | {"mul", "neg"}
    nearby = list(operand.lineage.ancestry(lambda each: each.op in passed and not _is_a_square(each)))
    subtracts = any(each.op in ("sub", "rsub") or min(each.numbers, default=0) == -2 for each in nearby)
    is_expanded = sum(map(_is_a_square, nearby)) > 1 or any(each.op == "matmul" for each in nearby)
    if not (subtracts and is_expanded):
        return None
    terms = [term for each in nearby if each.op in op_table.CANCELLING for term in each.parents]
    largest = max((term.peak for term in terms), default=0.0)
    coarsest = max((each.dtype for each in nearby), key=lambda dtype: torch.finfo(dtype).eps)
    if not -operand.lowest <= _ROUNDINGS * torch.finfo(coarsest).eps * largest < math.inf:
        return None
    words = f"That is rounding error, left when terms of up to {largest:.4g} cancel in {NAMES[coarsest]}."
    return Clue(words, advice.SUBTRACT_FIRST)


def _is_a_square(made: Lineage) -> bool:
    is_times_itself = made.op == "mul" and len(made.parents) == 2 and made.parents[0] is made.parents[1]
    return is_times_itself or (made.op, made.numbers) == ("pow", (2.0,))


def sources_of_size(made: Lineage) -> list[Lineage]:
    """The weights and batch entries from which large values lead, large all the way, to `made`. Largest first."""
    reached = made.ancestry(lambda each: each is made or LARGE <= each.peak < math.inf)
    named = [each for each in reached if each.name is not None and LARGE <= each.peak < math.inf]
    return sorted(named, key=lambda each: -each.peak)


def typical_weight(lineages: Lineages, besides: Lineage) -> float:
    """The median of the other weights' largest magnitudes."""
    peaks = [each.peak for each in lineages.weights if each is not besides and math.isfinite(each.peak)]
    return statistics.median_low(peaks) if peaks else 0.0


def have_grown(lineages: Lineages, weight: Lineage) -> bool:
    """Whether the model's weights are large throughout, as after a divergence."""
    return typical_weight(lineages, weight) >= LARGE


def is_a_mask(values: Tensor) -> bool:
    """Whether a weight's huge values are one round, negative number, as in a CRF's forbidden transitions."""
    low = float(values.detach().amin())
    if low >= 0 or bool(((values.abs() >= HUGE_WEIGHT) & (values != low)).any()):
        return False
    return low == torch.finfo(values.dtype).min or low == _rounded(-(10.0 ** round(math.log10(-low))), values.dtype)


def raw_input(made: Lineage, entry: Lineage) -> Clue | None:
    """Whether an overflow would be gone if the batch's `entry` were about 1."""
    reach = max((parent.peak for parent in made.parents if math.isfinite(parent.peak)), default=0.0)
    if reach > entry.peak * LARGE and reach > entry.peak * entry.peak * 2:
        return None
    return Clue(f"{entry.name} itself reaches {entry.peak:.6g}.", advice.NORMALISE_ENTRY.format(name=entry.name))


@dataclass(frozen=True)
class Explosion:
    """An op whose derivative made a gradient too large."""

    site: Site
    clue: Clue
    shrinks_with_the_loss: bool


def explosion(made: Lineage, lineages: Lineages) -> Explosion | None:
    """The op that magnified the gradient `made` most, if a tiny input made it steep or no loss is small enough."""
    gain, steepest = max(_gains(made), key=lambda pair: pair[0], default=(0.0, made))
    forward = lineages.forward_of(steepest)
    if forward is None or gain < _STEEP:
        return None
    scalable = math.isfinite(gain)
    size = f"multiplies the gradient by {gain:.3g}" if scalable else "overflows by itself, which no smaller loss cures"
    floor = floor_for(min(made.dtype, forward.dtype, key=lambda dtype: torch.finfo(dtype).max))
    reason = _why_steep(forward, floor)
    if reason is None and scalable:
        return None
    words, fix = reason or ("Its derivative", None)
    return Explosion(steepest.site, Clue(f"{words} {size}.", fix), scalable)


def _why_steep(forward: Lineage, floor: float) -> tuple[str, str] | None:
    op = str(forward.op)
    operand = forward.critical
    if forward.closest_pair is not None:
        return "Two values of a matrix are nearly equal, so its derivative", advice.PART_THE_VALUES
    if op in op_table.NORM_LAYERS:
        return "Its input is nearly constant, so its derivative", advice.LARGER_NORM_EPS.format(op=op)
    if op in ("std", "linalg_vector_norm"):
        return "Its result is nearly 0, so its derivative", advice.SAFE_STATISTIC.format(op=op.rpartition("_")[2])
    if op == "atan2":
        return "Both its inputs are nearly 0, so its derivative", advice.AWAY_FROM_THE_ORIGIN.format(floor=floor)
    if operand is None or op in op_table.ENDS_AT_ONE or operand.nearest_zero >= floor:
        return None
    role = "denominator" if op in op_table.DIVISIONS else "input"
    fix = advice.FLOOR_THE_INPUT.format(operand=role, op=op, floor=floor)
    return f"The {role} of {op} is as small as {operand.nearest_zero:.3g}, so its derivative", fix


def _gains(made: Lineage) -> Iterator[tuple[float, Lineage]]:
    """Back along the largest gradient: by how much each autograd node multiplied it."""
    size = made.peak if math.isfinite(made.peak) else torch.finfo(made.dtype).max
    leaving: Lineage | None = made
    while leaving is not None and leaving.site.backward:
        entering = _gradient_entering(leaving)
        if entering is None and leaving is made and not math.isfinite(made.peak):
            yield math.inf, made  # No gradient took part: the derivative itself does not fit.
        elif entering is not None and entering.peak > 0:
            yield size / entering.peak, leaving
            size = entering.peak
        leaving = entering


def _gradient_entering(leaving: Lineage) -> Lineage | None:
    def in_the_node(each: Lineage) -> bool:
        return each.site.backward and each.site.number == leaving.site.number

    earlier = [each for each in leaving.ancestry(in_the_node) if each.site.backward and not in_the_node(each)]
    return max((each for each in earlier if math.isfinite(each.peak)), key=lambda each: each.peak, default=None)
