"""Gives an op the derivative 0 at the points where torch's is not finite. No forward value changes.

That is what `safetrain.ops` does at the edge of a domain. Beyond the edge the op's result is not finite, so under a
finite loss it was masked away, and 0 is exact.
"""

from __future__ import annotations

import contextlib
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from ..state import nests
from .parts import PartContexts


@dataclass(frozen=True)
class _Singularity:
    """Where one op has no finite derivative, besides wherever its result is not finite."""

    functions: tuple[str, ...]
    """The names of torch's functions and methods that run the op, without underscores around them."""
    edge: Callable[..., Any] = lambda *_: False
    """Marks the elements, given the operands."""
    reduces: bool = False


def _at_zero(x: Tensor, *_: Any) -> Tensor:
    return x == 0


def _at_one(x: Tensor, *_: Any) -> Tensor:
    return x.abs() == 1


def _at_the_origin(x: Tensor, y: Tensor, *_: Any) -> Tensor:
    return (x == 0) & (y == 0)


# By the name that an incident gives the op.
_SINGULARITIES = {
    "sqrt": _Singularity(("sqrt",), _at_zero),
    "pow": _Singularity(("pow", "ipow", "float_power"), lambda x, power, *_: (x == 0) & (power % 1 != 0)),
    "acos": _Singularity(("acos", "arccos"), _at_one),
    "asin": _Singularity(("asin", "arcsin"), _at_one),
    "acosh": _Singularity(("acosh", "arccosh"), _at_one),
    "hypot": _Singularity(("hypot",), _at_the_origin),
    "atan2": _Singularity(("atan2", "arctan2"), _at_the_origin),
    "xlogy": _Singularity(("xlogy", "special_xlogy"), _at_zero),
    "special_entr": _Singularity(("special_entr",), _at_zero),
    "linalg_vector_norm": _Singularity(("norm", "linalg_norm", "linalg_vector_norm"), reduces=True),
    "div": _Singularity(("div", "divide", "true_divide", "truediv", "idiv", "itruediv")),
    "reciprocal": _Singularity(("reciprocal", "rdiv", "rtruediv")),
    "atanh": _Singularity(("atanh", "arctanh")),
    **{name: _Singularity((name,)) for name in ("rsqrt", "log", "log2", "log10", "log1p", "logit", "exp")},
}
_OPS = {function: op for op, singularity in _SINGULARITIES.items() for function in singularity.functions}


def has_sound_derivative(op: str | None) -> bool:
    return op in _SINGULARITIES


class SoundDerivatives:
    """The ops of a model whose derivatives are replaced, each inside one module or the loss function."""

    def __init__(self) -> None:
        self.ops: dict[str, frozenset[str]] = {}
        """By module path."""
        self._parts = PartContexts(_ReplacingDerivatives)

    def installed(self, paths: dict[str, nn.Module]) -> contextlib.AbstractContextManager[None]:
        """Spans forward and backward."""
        return self._parts.installed(paths, {path: tuple(sorted(ops)) for path, ops in self.ops.items()})


@torch.compiler.assume_constant_result  # type: ignore[untyped-decorator]
def _op_of(function: Any) -> tuple[str, bool]:
    """The op that a function runs, or "", and whether it writes in place."""
    name = getattr(function, "__name__", "")
    is_in_place = name.startswith("__i") if name.endswith("__") else name.endswith("_")
    return _OPS.get(name.strip("_"), ""), is_in_place


class _ReplacingDerivatives(TorchFunctionMode):
    def __init__(self, ops: tuple[str, ...]) -> None:
        super().__init__()
        self._ops = ops

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        op, is_in_place = _op_of(func)
        if op not in self._ops or kwargs.get("out") is not None or not torch.is_grad_enabled():
            return func(*args, **kwargs)
        if not any(_is_differentiated(tensor) for tensor in nests.tensors_in((args, kwargs))):
            return func(*args, **kwargs)
        if not is_in_place:
            return _with_sound_derivative(_SINGULARITIES[op], func, args, kwargs)

        def on_a_copy(target: Tensor, *others: Any, **options: Any) -> Any:
            return func(target.clone(), *others, **options)

        return args[0].copy_(_with_sound_derivative(_SINGULARITIES[op], on_a_copy, args, kwargs))


def _is_differentiated(tensor: Tensor) -> bool:
    return tensor.requires_grad and tensor.is_floating_point()


def _with_sound_derivative(singularity: _Singularity, function: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    """The op's own backward runs, between two gates. They save no tensor, so a checkpoint recomputes as before."""
    plain_args, plain_kwargs = nests.map_tensors(Tensor.detach, (args, kwargs))
    value = function(*plain_args, **plain_kwargs)
    if singularity.reduces:
        singular = value == 0
    else:
        singular = ~value.isfinite() | singularity.edge(*plain_args, *plain_kwargs.values())

    def gated(operand: Tensor) -> Any:
        if not _is_differentiated(operand):
            return operand
        if singularity.reduces:
            return _gate_operand(operand, operand == 0)
        # Expanded first, or one singular element would spoil the sum over all that share this operand.
        return _gate_operand(operand.expand_as(value), singular)

    gated_args, gated_kwargs = nests.map_tensors(gated, (args, kwargs))
    return _gate_result(function(*gated_args, **gated_kwargs), value, singular)


class _OperandGate(torch.autograd.Function):
    """Removes the NaN and Inf that backward makes at the singular points. Any other overflow still shows."""

    @staticmethod
    def forward(ctx: Any, operand: Tensor, singular: Tensor) -> Tensor:
        ctx.singular = singular
        return operand.view_as(operand)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None]:
        return gradient.masked_fill(ctx.singular & ~gradient.isfinite(), 0), None


class _ResultGate(torch.autograd.Function):
    """Gives the op's unchanged value. Its mask also keeps a gradient penalty's second backward finite."""

    @staticmethod
    def forward(ctx: Any, result: Tensor, value: Tensor, singular: Tensor) -> Tensor:
        ctx.singular = singular
        return value.clone()

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None, None]:
        return gradient.masked_fill(ctx.singular, 0), None, None


_gate_operand: Callable[..., Tensor] = _OperandGate.apply
_gate_result: Callable[..., Tensor] = _ResultGate.apply
