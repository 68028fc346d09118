"""Reductions over a selection that may be empty."""

from __future__ import annotations

import math

import torch
from torch import Tensor

from ._dtypes import narrow, require_floating, widen
from ._reductions import Dim, divided_sum, drop, resolve_dims


def masked_mean(input: Tensor, mask: Tensor, dim: Dim = None, keepdim: bool = False) -> Tensor:
    """The mean of the elements where `mask` is True, and 0 where there are none.

    The other elements take no part, even if they are NaN, and get gradient 0.

    >>> x = torch.tensor([[1.0, 3.0], [5.0, 7.0]])
    >>> masked_mean(x, torch.tensor([[True, True], [False, False]]), dim=1)
    tensor([2., 0.])
    """
    mask = _expanded("masked_mean", mask, input)
    dims = resolve_dims(input, dim)
    selected = torch.where(mask, widen(input), 0.0)
    mean = divided_sum(selected, dims, mask.sum(dims, keepdim=True).to(selected.dtype))
    return narrow(drop(mean, dims, keepdim), input.dtype)


def masked_softmax(input: Tensor, mask: Tensor, dim: int = -1) -> Tensor:
    """Softmax over the elements where `mask` is True. The others get 0, and so does a fully masked row.

    A score of -inf counts as masked, so an additive mask can be combined with this one.

    >>> masked_softmax(torch.zeros(2, 2), torch.tensor([[True, True], [False, False]]))
    tensor([[0.5000, 0.5000],
            [0.0000, 0.0000]])
    """
    require_floating("masked_softmax", input)
    x = widen(input)
    keep = _expanded("masked_softmax", mask, input) & (x != -math.inf)
    occupied = keep.any(dim, keepdim=True)
    filler = torch.where(occupied, -math.inf, 0.0).to(x.dtype)
    return narrow(torch.where(keep, x, filler).softmax(dim) * occupied, input.dtype)


def _expanded(op: str, mask: Tensor, x: Tensor) -> Tensor:
    if mask.dtype != torch.bool:
        raise TypeError(f"{op} needs a bool mask, True where an element counts, got {mask.dtype}. Use mask.bool().")
    return mask.expand_as(x)
