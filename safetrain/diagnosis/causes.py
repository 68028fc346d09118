"""Why an op turned finite numbers into Inf or NaN: its values in words, and the cause that they point to."""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from ..incidents import advice
from ..incidents.incident import Kind
from ..incidents.wording import listed
from ..precision.autocasting import NAMES
from ..state import nests
from ..state.tensors import peak, values_of
from . import clues, op_table
from .clues import Clue
from .lineage import Lineage, Lineages
from .origins import Cause, Origin
from .propagation import TracedOp

MEANT_AS_A_MASK = -1e9
"""A number this low, or lower, is the usual stand-in for -Inf."""
# A norm or a variance can overflow inside fp32 only from inputs beyond this.
_SQUARES_ADD_UP_TO_INF = 1e15
# An input that took the lowest number of its dtype, and perhaps a score, is within this share of that number.
_NEARLY_THE_LOWEST = 0.99


@dataclass(frozen=True)
class Birth:
    """An op at the moment when it produced non-finite values."""

    call: TracedOp
    output: Tensor
    born: Tensor
    """Marks the output's elements that are newly non-finite."""
    made: Lineage
    batch_size: int | None

    def some(self, noun: str) -> str:
        """Such as "3 of its 80 inputs are"."""
        if self.born.numel() == 1:
            return f"Its {noun} is"
        count = int(self.born.sum())
        return f"{count} of its {self.born.numel()} {noun}s {'is' if count == 1 else 'are'}"


@dataclass(frozen=True)
class _Values:
    """What an op's own arguments show."""

    overflowed: bool
    words: str
    clue: Clue | None = None


def origin_of_birth(birth: Birth, lineages: Lineages) -> Origin:
    """Say what went wrong in an op, and why."""
    if origin := from_a_huge_weight(birth.made, lineages):
        return origin
    seen = _examine_elements(birth) if birth.call.is_elementwise(birth.output) else _examine_whole(birth)
    rows = describe_rows(birth.born, birth.batch_size)
    site = birth.call.site
    dtype = birth.output.dtype
    limit = f"beyond {NAMES.get(dtype, dtype)}'s limit of {torch.finfo(dtype).max:.5g}"
    if seen.overflowed and site.backward:
        return too_large_a_gradient(birth.made, lineages, f"{birth.some('gradient')} {limit}{rows}. {seen.words}")
    forward = lineages.forward_of(birth.made)
    kind: Kind
    if seen.overflowed:
        kind = "forward_overflow"
        detail = f"{birth.some('value')} {limit}{rows}. {seen.words}"
        clue = seen.clue or _why_too_large(birth.made, lineages)
    else:
        clue = seen.clue or (clues.at_a_pole(forward) if forward else None)
        kind = "invalid_operation"
        detail = f"{birth.some('result')} not finite{rows}. {seen.words}"
    if site.backward:
        op = site.op or birth.call.name
        operand = forward and forward.critical
        kind = "singular_gradient"
        detail = f"{birth.some('input')} where {op} has no finite derivative{rows}."
        if operand and operand.lowest == 0:
            detail = f"{birth.some('input')} exactly 0{rows}, where {op} has no finite derivative."
        elif not (clue and clue.words):
            detail = f"{detail} {seen.words}"
    return _origin(kind, detail, clue, birth.made)


def _origin(kind: Kind, detail: str, clue: Clue | None, made: Lineage) -> Origin:
    clue = clue or Clue("", None, is_specific=False)
    cause = Cause(kind, f"{detail} {clue.words}".strip(), clue.fix)
    return Origin(cause, made.site.phase, made.site, dtype=made.dtype, is_specific=clue.is_specific)


def name_logdet(origin: Origin, selected: Lineage) -> None:
    """torch's logdet selects a NaN of its own for a negative determinant, which looks like the user's constant."""
    line = selected.site.file, selected.site.line
    beside = [each.op for each in selected.parents if (each.site.file, each.site.line) == line]
    if origin.site and origin.site.op == "scalar_tensor" and "linalg_slogdet" in beside:
        origin.site = replace(origin.site, op="logdet")
        origin.cause = Cause("invalid_operation", "A matrix's determinant is negative.", advice.IGNORE_THE_SIGN)


def from_a_huge_weight(made: Lineage, lineages: Lineages) -> Origin | None:
    """Blame the weight, if the op failed on values that a few absurd ones caused. fp32 would only hide those."""
    for source in clues.sources_of_size(made):
        if source.module is not None and source.peak >= clues.HUGE_WEIGHT and not clues.have_grown(lineages, source):
            cause = huge_weight(str(source.name), source.peak, clues.typical_weight(lineages, source))
            return Origin(cause, "forward", made.site, source.name, source.module, dtype=made.dtype)
    return None


def huge_weight(name: str, largest: float, typical: float) -> Cause:
    others = f", where a typical weight of this model stays below {typical:.3g}" if typical else ""
    return Cause("bad_parameter", f"{name!r} is finite but reaches {largest:.3g}{others}.", advice.INITIALISE_WEIGHT)


def too_large_a_gradient(made: Lineage, lineages: Lineages, detail: str) -> Origin:
    """Say whether one derivative, the weights or the loss as a whole made the gradient `made` so large."""
    explosion = clues.explosion(made, lineages)
    clue = explosion.clue if explosion else _grown_weights(made, lineages) or Clue("", advice.SMALLER_LOSS)
    origin = _origin("gradient_overflow", detail, clue, made)
    origin.culprit = explosion.site if explosion else None
    origin.shrinks_with_the_loss = explosion is None or explosion.shrinks_with_the_loss
    return origin


def _grown_weights(made: Lineage, lineages: Lineages) -> Clue | None:
    for source in clues.sources_of_size(made):
        if source.module is not None and clues.have_grown(lineages, source):
            return Clue(f"The weights have grown: {source.name!r} reaches {source.peak:.3g}.", advice.LOWER_THE_RATE)
    return None


def _why_too_large(made: Lineage, lineages: Lineages) -> Clue | None:
    if clue := _grown_weights(made, lineages):
        return clue
    entries = [source for source in clues.sources_of_size(made) if source.module is None]
    if entries and (clue := clues.raw_input(made, entries[0])):
        return clue
    if made.op in op_table.EXPONENTIALS:
        limit = math.floor(math.log(torch.finfo(made.dtype).max))
        return Clue("", advice.BOUND_THE_EXPONENT.format(limit=limit), is_specific=False)
    return Clue("", advice.COMPUTE_IN_FP32, is_specific=False) if made.dtype == torch.float16 else None


def describe_rows(marked: Tensor, batch_size: int | None) -> str:
    """Such as " (samples 4 and 17)", if the first dimension looks like the batch."""
    if marked.dim() == 0 or len(marked) != batch_size:
        return ""
    rows = marked.reshape(len(marked), -1).any(1).nonzero().flatten().tolist()
    if len(rows) == batch_size > 2:
        return " (every sample)"
    return f" (sample{'s' * (len(rows) > 1)} {listed([str(row) for row in rows])})"


def _first_operands(birth: Birth) -> tuple[list[Any], list[float]]:
    """The op's arguments at the first element that it spoiled, and the real numbers among them."""
    position = torch.unravel_index(birth.born.flatten().to(torch.uint8).argmax(), birth.born.shape)
    index = tuple(int(coordinate) for coordinate in position)
    args = [arg.expand(birth.born.shape)[index].cpu() if isinstance(arg, Tensor) else arg for arg in birth.call.args]
    if birth.call.name == "copy":
        args = args[1:2]
    numeric = [arg for arg in args if isinstance(arg, (Tensor, int, float)) and not isinstance(arg, bool)]
    return args, [float(arg) for arg in numeric]


def _examine_elements(birth: Birth) -> _Values:
    name = birth.call.name
    args, numbers = _first_operands(birth)
    if name in op_table.CASTS:
        largest = peak(birth.call.args[op_table.CASTS[name]].nan_to_num(0.0, 0.0, 0.0))
        return _Values(True, f"The largest is {largest:.6g}.", _overflowing_mask(birth, numbers))
    exact = _in_float64(birth, args)
    call = f"{name}({', '.join(f'{number:.6g}' for number in numbers)})"
    if name in op_table.WITH_POLES and math.isfinite(exact):
        return _Values(False, f"It computed {call}, whose argument rounds to a pole.")
    at_pole = name in op_table.WITH_POLES or (name in op_table.WITH_A_POLE_AT_ZERO and 0 in numbers)
    words = f"It computed {call} = {exact:.6g}."
    if name == "mul" and 0 in numbers and any(map(math.isinf, numbers)):
        return _Values(False, words, Clue("", advice.SELECT_THE_INFINITY))
    if at_pole or math.isnan(exact):
        return _Values(False, words)
    return _Values(True, words, _overflowing_mask(birth, numbers) or _too_large_a_constant(birth))


def _too_large_a_constant(birth: Birth) -> Clue | None:
    """A Python number is rounded to fp32 first, so the result is lost even where the exact one would fit."""
    limit = torch.finfo(torch.promote_types(birth.output.dtype, torch.float32)).max
    for arg in birth.call.args:
        if isinstance(arg, float) and limit < abs(arg) < math.inf:
            return Clue(f"The constant {arg:.6g} does not fit fp32, so it counts as Inf.", advice.SMALLER_CONSTANT)
    return None


def _overflowing_mask(birth: Birth, numbers: list[float]) -> Clue | None:
    """Whether what overflowed is a mask's constant, alone or with a score added."""
    name = birth.call.name
    dtype = birth.output.dtype
    lowest = _NEARLY_THE_LOWEST * torch.finfo(dtype).min
    if birth.call.site.backward:
        return None
    if name in ("add", "sub", "mul", "div") and bool((birth.output.isneginf() == birth.born).all()):
        uses_finfo = any(each.peak == torch.finfo(dtype).max for each in birth.made.parents)
        if uses_finfo and any(-abs(number) <= lowest for number in numbers):
            return Clue(f"A mask is at {NAMES[dtype]}'s lowest number, which leaves no room.", advice.FILL_THE_MASK)
    # A mask is a constant times a tensor of ones and zeros, or a cast of such a product.
    constants = [number for number in numbers if -math.inf < -abs(number) <= MEANT_AS_A_MASK]
    is_mask = name == "mul" and sorted(map(abs, numbers))[0] == 1
    if constants and (is_mask or (name == "cast" and clues.is_a_mask(birth.call.args[0]))):
        return Clue(f"That is a mask's constant, which {NAMES[dtype]} cannot hold.", advice.FILL_THE_MASK)
    return None


def _in_float64(birth: Birth, args: list[Any]) -> float:
    wide = [arg.double() if isinstance(arg, Tensor) and arg.is_floating_point() else arg for arg in args]
    kwargs = {key: value for key, value in birth.call.kwargs.items() if not isinstance(value, Tensor)}
    try:
        return float(birth.call.op(*wide, **kwargs))
    except (RuntimeError, TypeError):
        return math.nan if bool(birth.output[birth.born].isnan().any()) else math.inf


def _examine_whole(birth: Birth) -> _Values:
    inputs = [values for tensor in nests.tensors_in(birth.call.args) if (values := values_of(tensor)) is not None]
    if known := _known_edge(birth, inputs):
        return _Values(False, known[0], Clue("", known[1]))
    largest = max((peak(values.nan_to_num(0.0, 0.0, 0.0)) for values in inputs), default=0.0)
    words = f"Its inputs have shapes {', '.join(str(tuple(t.shape)) for t in inputs)} and reach {largest:.6g}."
    if birth.call.name in op_table.INFINITE_IF_SINGULAR:
        return _Values(False, words)
    # Inf - Inf inside a product or a norm comes out as NaN, but only from large inputs.
    worst_sum = largest * largest * max((values.numel() for values in inputs), default=0)
    is_product = op_table.is_a_product(birth.call.name)
    internal = worst_sum > torch.finfo(birth.output.dtype).max and (is_product or largest > _SQUARES_ADD_UP_TO_INF)
    return _Values(bool((birth.output.isinf() & birth.born).any()) or internal, words)


def _known_edge(birth: Birth, inputs: list[Tensor]) -> tuple[str, str | None] | None:
    """The words and the fix for an op over a whole tensor that was given one of its edge cases."""
    name = birth.call.name
    args = birth.call.args
    tensors = nests.tensors_in(args)
    if any(isinstance(arg, float) and math.isnan(arg) for arg in args):
        return "It writes the constant NaN.", advice.FINITE_CONSTANT
    if name in op_table.SPREADS and tensors[0].numel() <= birth.output.numel():
        fix = advice.SAFE_STATISTIC.format(op=name.removesuffix("_mean"))
        return f"Each is taken over fewer than two elements, from shape {tuple(tensors[0].shape)}.", fix
    if tensors and tensors[0].numel() == 0:
        return f"Its input is empty, with shape {tuple(tensors[0].shape)}, so it computes 0/0.", advice.SAFE_MEAN
    if name.startswith("nll_loss") and not birth.call.site.backward and bool((tensors[1] == args[4]).all()):
        return f"Every target is the ignored value {args[4]}, so the mean is 0/0.", advice.SAFE_CROSS_ENTROPY
    if name in op_table.SOFTMAXES and bool(inputs[0].isneginf().all(args[1]).any()):
        return "A row of its input is fully masked: every entry is -inf.", advice.UNMASK_ONE
    if name == "batch_norm" and _any(args[4], lambda variance: variance < 0):
        return "Its running_var holds negative values, of which it takes the root.", advice.INITIALISE_WEIGHT
    if name == "ctc_loss" and _any(birth.output, torch.isposinf):
        return "No alignment of a target fits its input.", advice.SHORTER_TARGETS
    return None


def _any(value: Any, test: Callable[[Tensor], Tensor]) -> bool:
    return isinstance(value, Tensor) and bool(test(value).any())
