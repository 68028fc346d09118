"""Sorting tensors by what kernels can do with them."""

from __future__ import annotations

import operator
from collections import defaultdict
from collections.abc import Sequence

import torch
from torch import Tensor, nn

from .. import torch_private

_DTYPE = operator.attrgetter("dtype")


def by_kind(tensors: Sequence[Tensor]) -> Sequence[Sequence[int]]:
    """Indices grouped by device and dtype. A foreach kernel falls back to a loop on a mixed list."""
    if len(set(map(_DTYPE, tensors))) == 1 == len(set(map(Tensor.get_device, tensors))):
        return [range(len(tensors))]
    groups: dict[tuple[torch.device, torch.dtype], list[int]] = defaultdict(list)
    for index, tensor in enumerate(tensors):
        groups[tensor.device, tensor.dtype].append(index)
    return list(groups.values())


def is_dense(tensor: Tensor | None) -> bool:
    """Whether its values lie plainly in memory, as those of a sparse, lazy or quantised tensor do not."""
    return (
        tensor is not None
        and not nn.parameter.is_lazy(tensor)
        and type(tensor).__torch_dispatch__ is Tensor.__torch_dispatch__
        and tensor.layout == torch.strided
        and not (tensor.is_meta or tensor.is_nested or tensor.is_quantized or torch_private.is_symbolic_zero(tensor))
    )
