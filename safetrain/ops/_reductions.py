"""Reductions that keep their dimensions, accept empty input and stay inside the dtype's range."""

from __future__ import annotations

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from ._slope import with_slope

Dim = int | Sequence[int] | None
Dims = tuple[int, ...]


def resolve_dims(x: Tensor, dim: Dim) -> Dims:
    """The dimensions that `dim` names. None and an empty sequence name them all, as in torch."""
    if isinstance(dim, int):
        return (dim,)
    return tuple(dim) if dim else tuple(range(x.ndim))


def count(x: Tensor, dims: Dims) -> int:
    """How many elements each reduction over `dims` covers."""
    return math.prod([x.size(d) for d in dims]) if x.ndim else 1


def drop(x: Tensor, dims: Dims, keepdim: bool) -> Tensor:
    """Remove the reduced dimensions, unless they are to be kept."""
    return x if keepdim else x.squeeze(dims)


def extremes(x: Tensor, dims: Dims) -> tuple[Tensor, Tensor]:
    """The lowest and highest values, detached; 0 where there are none."""
    x = x.detach()
    if x.numel() == 0:
        zeros = x.sum(dims, keepdim=True)
        return zeros, zeros
    # On a CPU these two are vectorised and `aminmax(dim=...)` is not.
    return x.amin(dims, keepdim=True), x.amax(dims, keepdim=True)


def peak(x: Tensor, dims: Dims) -> Tensor:
    """The largest magnitude, detached."""
    low, high = extremes(x, dims)
    return torch.maximum(-low, high)


def offset_and_spread(x: Tensor, dims: Dims) -> tuple[Tensor, Tensor]:
    """The point of the values' range that is nearest 0, and their largest distance from it.

    Subtracting that point cannot overflow, is exact for nearly flat values, and leaves flat ones exactly 0.
    """
    low, high = extremes(x, dims)
    offset = low.clamp(min=0) + high.clamp(max=0)
    return offset, torch.maximum(high - offset, offset - low)


def nonzero(x: Tensor) -> Tensor:
    """`x` with 1 for 0, to divide by."""
    return torch.where(x == 0, 1.0, x)


def binary_scale(size: Tensor) -> Tensor:
    """A power of two near `size`, so that dividing by it rounds nothing."""
    limit = 1022 if size.dtype == torch.float64 else 126
    return nonzero(size).log2().floor().clamp(-limit, limit).exp2()


def divided_sum(x: Tensor, dims: Dims, divisor: Tensor | int) -> Tensor:
    """`x.sum(dims) / divisor`, also where the sum alone would overflow. A divisor of 0 gives 0."""
    if not isinstance(divisor, Tensor):
        divisor = x.new_full((), divisor)
    scale = binary_scale(peak(x, dims))
    fixed = nonzero(divisor.detach())
    value = (x.detach() / scale).sum(dims, keepdim=True) / fixed * scale
    # The last factor is 1 or 0, and carries the gradient of a divisor that has one.
    return with_slope(value, x, fixed.reciprocal()) * (fixed / nonzero(divisor) * (divisor != 0))
