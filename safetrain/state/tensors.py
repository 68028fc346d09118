"""What kind of tensor something is, and whether its values are finite."""

from __future__ import annotations

import math
import operator
from collections import defaultdict
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from .. import torch_private
from .shards import local

HALF = (torch.float16, torch.bfloat16)
TOO_LARGE_TO_SQUARE = math.sqrt(torch.finfo(torch.float32).max)
_MEASURABLE = (torch.float16, torch.bfloat16, torch.float32, torch.float64)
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
        and (type(tensor) is Tensor or not nn.parameter.is_lazy(tensor))
        and type(tensor).__torch_dispatch__ is Tensor.__torch_dispatch__
        and tensor.layout == torch.strided
        and not (tensor.is_meta or tensor.is_nested or tensor.is_quantized or torch_private.is_symbolic_zero(tensor))
    )


def broadcasts_to(tensor: Tensor, other: Tensor) -> bool:
    pairs = zip(reversed(tensor.shape), reversed(other.shape), strict=False)
    return tensor.dim() <= other.dim() and all(have in (1, want) for have, want in pairs)


def is_packed(tensor: Tensor | None) -> bool:
    """Whether its bits are codes, whatever its dtype says, as in bitsandbytes' 4-bit weights."""
    return getattr(tensor, "quant_state", None) is not None


def values_of(value: Any) -> Tensor | None:
    """The real numbers that `value` stores on this rank, if it is a tensor that has any."""
    if not isinstance(value, Tensor) or is_packed(value):
        return None
    tensor = torch_private.sparse_values(value) if value.is_sparse else local(value)
    if not is_dense(tensor) or tensor.numel() == 0:
        return None
    if tensor.is_complex():
        return torch.view_as_real(tensor.resolve_conj())
    return tensor if tensor.dtype in _MEASURABLE else None


def peak(values: Tensor) -> float:
    """The largest magnitude, or NaN if there is a NaN."""
    low, high = torch.aminmax(values.detach())
    return max(-low.item(), high.item())


def is_finite(value: Any) -> bool:
    """False for a tensor, array or float that holds NaN or Inf, and True for anything else."""
    if isinstance(value, (float, np.ndarray, np.floating)):
        return np.asarray(value).dtype.kind not in "fc" or bool(np.isfinite(value).all())
    values = values_of(value)
    return values is None or math.isfinite(peak(values))


def is_finite_or_masked(values: Tensor) -> bool:
    """Whether a tensor holds nothing worse than -Inf, which is how masks are written."""
    return not bool((values.isnan() | values.isposinf()).any())
