"""Why an op turned finite numbers into Inf or NaN, in words, and what fixes it."""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from .. import torch_private
from ..precision.autocasting import NAMES
from ..state import nests
from .sites import Site, familiar_name
from .taint import peak, values_of

TOO_LARGE_TO_SQUARE = math.sqrt(torch.finfo(torch.float32).max)

# An infinity from these is the exact answer at a pole. From any other op it is a number that did not fit.
_WITH_POLES = {"log", "log2", "log10", "log1p", "logit", "atanh", "erfinv", "lgamma", "digamma", "xlogy", "xlog1py"}
_WITH_POLES_AT_ZERO = {"div", "reciprocal", "rsqrt", "pow", "addcdiv", "floor_divide"}
_INFINITE_BY_DEFINITION = {"ctc_loss", "linalg_slogdet", "linalg_inv_ex", "linalg_solve_ex"}

_FIXES = {
    "sqrt": "use safetrain.ops.sqrt, or safetrain.ops.std and safetrain.ops.norm where the root is part of one.",
    "rsqrt": "add an eps under the root, or use safetrain.ops.rms_norm.",
    "pow": "keep the base above 0 with clamp(min=eps). For a square root use safetrain.ops.sqrt.",
    "log": "use safetrain.ops.log. For probabilities start from the logits, with logsigmoid or log_softmax.",
    "div": "keep the denominator away from 0, or use safetrain.ops.divide.",
    "acos": "use safetrain.ops.acos, or keep the input strictly between -1 and 1.",
    "std": "use safetrain.ops.std.",
    "var": "use safetrain.ops.var.",
    "mean": "skip empty selections, or use safetrain.ops.masked_mean.",
    "nll_loss": "drop samples that have no target, or use safetrain.ops.cross_entropy.",
    "softmax": "leave each row one unmasked entry, or use safetrain.ops.masked_softmax.",
    "mul": "select with torch.where instead of multiplying an infinity by 0, or mask with a finite number.",
    "ctc_loss": "drop samples whose target is too long for their input, or pass zero_infinity=True.",
    "atan2": "keep the two inputs from being 0 together.",
}
_SAME_FIX = {"log2": "log", "log10": "log", "log1p": "log", "reciprocal": "div", "asin": "acos"}
_SAME_FIX |= {"log_softmax": "softmax", "nll_loss2d": "nll_loss", "nanmean": "mean", "std_mean": "std"}


@dataclass(frozen=True)
class Cause:
    kind: str
    detail: str
    fix: str


@dataclass(frozen=True)
class Birth:
    """An op at the moment when it produced non-finite values."""

    op: Any
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    output: Tensor
    born: Tensor
    """Marks the output's elements that are newly non-finite."""
    elementwise: bool
    site: Site
    batch_size: int | None

    @property
    def name(self) -> str:
        return familiar_name(torch_private.op_name(self.op))


def cause_of(birth: Birth) -> Cause:
    overflow, values = _examine_elements(birth) if birth.elementwise else _examine_whole(birth)
    op = birth.site.op or birth.name
    count, rows = int(birth.born.sum()), describe_rows(birth.born, birth.batch_size)

    def some(noun: str) -> str:
        if birth.born.numel() == 1:
            return f"Its {noun} is"
        return f"{count} of its {birth.born.numel()} {noun}s {'is' if count == 1 else 'are'}"

    if overflow:
        dtype = birth.output.dtype
        limit = f"beyond {NAMES.get(dtype, dtype)}'s limit of {torch.finfo(dtype).max:.5g}"
        if birth.site.backward:
            fix = "scale the loss or the targets down, or look for a derivative that is nearly singular."
            return Cause("gradient_overflow", f"{some('gradient')} {limit}{rows}. {values}", fix)
        fix = "bring the values into range: normalise the input, or use a form that avoids the large intermediate."
        return Cause("forward_overflow", f"{some('value')} {limit}{rows}. {values}", fix)
    fix = _FIXES.get(_SAME_FIX.get(op, op), f"keep the inputs of {op} inside the range where it is defined.")
    if birth.site.backward:
        at_zero = op in ("sqrt", "pow", "log", "rsqrt") and birth.elementwise and 0 in _first_operands(birth)[1]
        if at_zero:
            detail = f"{some('input')} exactly 0{rows}, where {op} has no finite derivative."
        else:
            detail = f"{some('input')} where {op} has no finite derivative{rows}. {values}"
        return Cause("singular_gradient", detail, fix)
    if op == "sqrt":
        fix = "keep the input from going below 0, or use safetrain.ops.signed_sqrt where it may."
    return Cause("invalid_operation", f"{some('result')} not finite{rows}. {values}", fix)


def describe_rows(marked: Tensor, batch_size: int | None) -> str:
    """Such as " (samples 4 and 17)", if the first dimension looks like the batch."""
    if marked.dim() == 0 or len(marked) != batch_size:
        return ""
    rows = marked.reshape(len(marked), -1).any(1).nonzero().flatten().tolist()
    if len(rows) == batch_size > 2:
        return " (every sample)"
    return f" (sample{'s' * (len(rows) > 1)} {listed([str(row) for row in rows])})"


def listed(names: list[str], most: int = 6) -> str:
    if len(names) > most:
        return f"{', '.join(names[:most])} and {len(names) - most} more"
    return names[0] if len(names) == 1 else f"{', '.join(names[:-1])} and {names[-1]}"


def describe_non_finite(values: Tensor) -> str:
    counts = {"NaN": int(values.isnan().sum()), "Inf": int(values.isinf().sum())}
    return " and ".join(f"{count} {name}" for name, count in counts.items() if count) + f" in {values.numel()} values"


def _first_operands(birth: Birth) -> tuple[list[Any], list[float]]:
    """The op's arguments at the first element that it spoiled, and the real numbers among them."""
    position = torch.unravel_index(birth.born.flatten().to(torch.uint8).argmax(), birth.born.shape)
    index = tuple(int(coordinate) for coordinate in position)
    args = [arg.expand(birth.born.shape)[index].cpu() if isinstance(arg, Tensor) else arg for arg in birth.args]
    if birth.name == "copy":
        args = args[1:2]
    numeric = [arg for arg in args if isinstance(arg, (Tensor, int, float)) and not isinstance(arg, bool)]
    return args, [float(arg) for arg in numeric]


def _examine_elements(birth: Birth) -> tuple[bool, str]:
    args, numbers = _first_operands(birth)
    if birth.name in ("cast", "copy"):
        return True, f"The largest is {peak(birth.args[birth.name == 'copy'].nan_to_num(0.0, 0.0, 0.0)):.6g}."
    exact = _in_float64(birth, args)
    call = f"{birth.name}({', '.join(f'{number:.6g}' for number in numbers)})"
    at_pole = birth.name in _WITH_POLES or (birth.name in _WITH_POLES_AT_ZERO and 0 in numbers)
    if birth.name in _WITH_POLES and math.isfinite(exact):
        return False, f"It computed {call}, whose argument rounds to a pole."
    return not (at_pole or math.isnan(exact)), f"It computed {call} = {exact:.6g}."


def _in_float64(birth: Birth, args: list[Any]) -> float:
    wide = [arg.double() if isinstance(arg, Tensor) and arg.is_floating_point() else arg for arg in args]
    kwargs = {key: value for key, value in birth.kwargs.items() if not isinstance(value, Tensor)}
    try:
        return float(birth.op(*wide, **kwargs))
    except (RuntimeError, TypeError):
        return math.nan if bool(birth.output[birth.born].isnan().any()) else math.inf


def _examine_whole(birth: Birth) -> tuple[bool, str]:
    tensors = nests.tensors_in(birth.args)
    inputs = [values for tensor in tensors if (values := values_of(tensor)) is not None]
    if any(isinstance(arg, float) and math.isnan(arg) for arg in birth.args):
        return False, "It writes the constant NaN."
    if tensors and tensors[0].numel() == 0:
        return False, f"Its input is empty, with shape {tuple(tensors[0].shape)}, so it computes 0/0."
    if birth.name.startswith("nll_loss") and bool((tensors[1] == birth.args[4]).all()):
        return False, f"Every target is the ignored value {birth.args[4]}, so the mean is 0/0."
    if "softmax" in birth.name and inputs and bool(inputs[0].isneginf().any()):
        return False, "A row of its input is fully masked: every entry is -inf."
    largest = max((peak(values.nan_to_num(0.0, 0.0, 0.0)) for values in inputs), default=0.0)
    words = f"Its inputs have shapes {', '.join(str(tuple(t.shape)) for t in inputs)} and reach {largest:.6g}."
    if "batch_norm" in birth.name and isinstance(birth.args[4], Tensor) and bool((birth.args[4] < 0).any()):
        return False, "Its running_var holds negative values, of which it takes the root."
    if birth.name in _INFINITE_BY_DEFINITION:
        return False, words
    # Inf - Inf inside a product or a norm comes out as NaN, but only from large inputs.
    can_overflow = largest * largest * max((values.numel() for values in inputs), default=0) > _largest(birth.output)
    is_product = birth.name in ("linear", "matmul", "convolution", "baddbmm") or "attention" in birth.name
    internal = can_overflow and (is_product or largest > 1e15)
    return bool((birth.output.isinf() & birth.born).any()) or internal, words


def _largest(tensor: Tensor) -> float:
    return float(torch.finfo(tensor.dtype).max)
