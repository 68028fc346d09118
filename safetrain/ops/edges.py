"""Elementwise functions with a finite value and derivative at the edge of their domain."""

from __future__ import annotations

import math

import torch
from torch import Tensor

from ._dtypes import narrow, widen
from ._reductions import nonzero
from ._slope import with_slope

# How far past 1, in units of rounding, a computed cosine may land.
_COSINE_SLACK = 4


def sqrt(input: Tensor) -> Tensor:
    """`torch.sqrt`, with derivative 0 at 0. A negative input still gives NaN.

    >>> x = torch.tensor([0.0, 4.0], requires_grad=True)
    >>> torch.autograd.grad(sqrt(x).sum(), x)
    (tensor([0.0000, 0.2500]),)
    """
    x = widen(input)
    return narrow(nonzero(x).sqrt() * (x != 0), input.dtype)


def signed_sqrt(input: Tensor) -> Tensor:
    """`sign(x) * sqrt(|x|)`, with derivative 0 at 0.

    >>> signed_sqrt(torch.tensor([-4.0, 0.0, 9.0]))
    tensor([-2.,  0.,  3.])
    """
    x = widen(input)
    return narrow(nonzero(x).abs().sqrt() * x.detach().sign(), input.dtype)


def log(input: Tensor) -> Tensor:
    """`torch.log`. At 0 it is the log of the dtype's smallest positive number, with derivative 0.

    A negative input still gives NaN.

    >>> log(torch.tensor([0.0, 1.0]))
    tensor([-103.2789,    0.0000])
    """
    x = widen(input)
    info = _limits(input)
    floor = math.log(info.tiny) + math.log(info.eps)
    return narrow(torch.where(x == 0, floor, nonzero(x).log()), input.dtype)


def acos(input: Tensor) -> Tensor:
    """`torch.acos`, with derivative 0 at -1 and 1.

    An input that is past them by at most four roundings of its dtype counts as -1 or 1. Further out is NaN.

    >>> acos(torch.tensor([1.0000001, -1.0, 1.5]))
    tensor([0.0000, 3.1416,    nan])
    """
    x = widen(input)
    edge = (x.abs() >= 1) & (x.abs() <= 1 + _COSINE_SLACK * _limits(input).eps)
    inside = torch.where(edge, 0.0, x)
    # Factored, because 1 - x * x loses half its digits near the edge.
    slope = -((1 - inside) * (1 + inside)).rsqrt() * ~edge
    return narrow(with_slope(torch.where(edge, x.sign(), x).acos(), x, slope), input.dtype)


def divide(input: Tensor | float, other: Tensor | float, *, rounding_mode: str | None = None) -> Tensor:
    """`torch.divide` in fp32 or wider. A finite number over 0 gives 0, with both derivatives 0.

    >>> divide(torch.tensor([1.0, 0.0, 3.0]), torch.tensor([0.0, 0.0, 2.0]))
    tensor([0.0000, 0.0000, 1.5000])
    """
    top = _operand(input, other)
    bottom = _operand(other, input)
    # A product, not a selection, so that a NaN over 0 stays NaN.
    return torch.divide(top, nonzero(bottom), rounding_mode=rounding_mode) * (bottom != 0)


def _operand(value: Tensor | float, partner: Tensor | float) -> Tensor:
    if isinstance(value, Tensor):
        return widen(value)
    return widen(partner).new_full((), value) if isinstance(partner, Tensor) else torch.full((), float(value))


def _limits(x: Tensor) -> torch.finfo:
    return torch.finfo(x.dtype if x.is_floating_point() else torch.float32)
