"""Lengths, directions and distances, with no overflow or underflow in their powers."""

from __future__ import annotations

import math

import torch
from torch import Tensor

from ._dtypes import narrow, require_floating, widen
from ._reductions import Dim, Dims, drop, nonzero, peak, resolve_dims
from ._slope import with_slope


def norm(
    input: Tensor,
    p: float | str | None = "fro",
    dim: Dim = None,
    keepdim: bool = False,
    *,
    dtype: torch.dtype | None = None,
) -> Tensor:
    """The vector norms of `torch.norm`, in fp32 or wider unless `dtype` is given. Derivatives are 0 at 0.

    >>> norm(torch.tensor([3e30, 4e30]))
    tensor(5.0000e+30)
    """
    if isinstance(p, str) and p != "fro":
        raise ValueError(f"norm takes a number or 'fro' as p, got {p!r}. For matrix norms use torch.linalg.")
    x = input if dtype is None else input.to(torch.promote_types(input.dtype, dtype))
    require_floating("norm", x)
    dims = resolve_dims(x, dim)
    length = drop(_length(widen(x), 2 if p is None or isinstance(p, str) else p, dims), dims, keepdim)
    return length if dtype is None else length.to(dtype)


def normalize(input: Tensor, p: float = 2.0, dim: Dim = 1, eps: float = 1e-12) -> Tensor:
    """`F.normalize`. A zero vector stays 0, with derivatives 0 where torch has 1 / eps.

    >>> normalize(torch.tensor([[0.0, 0.0], [3e30, 4e30]]))
    tensor([[0.0000, 0.0000],
            [0.6000, 0.8000]])
    """
    require_floating("normalize", input)
    if not p > 0:
        raise ValueError(f"normalize needs a positive p, got {p}. Use p=2 for unit length.")
    return narrow(_direction(widen(input), p, resolve_dims(input, dim), eps), input.dtype)


def cosine_similarity(x1: Tensor, x2: Tensor, dim: int = 1, eps: float = 1e-8) -> Tensor:
    """`F.cosine_similarity`. It is 0, with derivatives 0, if either vector is 0.

    >>> cosine_similarity(torch.tensor([[1e30, 0.0]]), torch.tensor([[1e30, 1e30]]))
    tensor([0.7071])
    """
    first, second = torch.broadcast_tensors(widen(x1), widen(x2))
    products = _direction(first, 2, (dim,), eps) * _direction(second, 2, (dim,), eps)
    return narrow(products.sum(dim), torch.promote_types(x1.dtype, x2.dtype))


def pairwise_distance(x1: Tensor, x2: Tensor, p: float = 2.0, eps: float = 1e-6, keepdim: bool = False) -> Tensor:
    """`F.pairwise_distance` in fp32 or wider. With `eps=0`, equal points have distance 0 and derivatives 0.

    >>> pairwise_distance(torch.tensor([[6e4]]).half(), torch.tensor([[-6e4]]).half())
    tensor([120000.])
    """
    return norm(widen(x1) - widen(x2) + eps, p, -1, keepdim)


def _direction(x: Tensor, p: float, dims: Dims, eps: float) -> Tensor:
    if eps < 0:
        raise ValueError(f"eps must not be negative, got {eps}. Leave it out for torch's default.")
    size = peak(x, dims)
    scale = nonzero(size.clamp(min=eps))
    scaled = x / scale
    # Not `eps / scale`, which torch computes through a reciprocal that can overflow.
    floor = torch.full_like(scale, eps) / scale
    length = _length(scaled, p, dims)
    return scaled / nonzero(torch.where(length < floor, floor, length)) * (size != 0)


def _length(x: Tensor, p: float, dims: Dims) -> Tensor:
    if p == 0:  # A count, which would otherwise swallow a NaN.
        return torch.where(x.isnan(), x, x != 0).sum(dims, keepdim=True)
    if p == 1 or abs(p) == math.inf or x.numel() == 0:  # No powers, so torch's is safe.
        length: Tensor = torch.linalg.vector_norm(x, p, dims, keepdim=True)
        return length
    # The element that dominates the sum becomes 1, so that no power of it leaves the range.
    size = peak(x, dims) if p > 0 else x.detach().abs().amin(dims, keepdim=True)
    size = size.clamp(max=torch.finfo(x.dtype).max)
    scaled = x / nonzero(size)
    length, slope = _euclidean(scaled, dims) if p == 2 else _minkowski(scaled, p, dims)
    return with_slope(length * size, x, slope * (size != 0))


def _euclidean(x: Tensor, dims: Dims) -> tuple[Tensor, Tensor]:
    length = nonzero(x.square().sum(dims, keepdim=True)).sqrt()
    return length, x / length


def _minkowski(x: Tensor, p: float, dims: Dims) -> tuple[Tensor, Tensor]:
    magnitude = nonzero(x).abs()
    length = nonzero((magnitude.pow(p) * (x != 0)).sum(dims, keepdim=True)).pow(1 / p)
    return length, (magnitude / length).pow(p - 1) * x.detach().sign()
