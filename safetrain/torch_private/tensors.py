"""The internals of tensors, and the foreach kernels."""

from __future__ import annotations

import contextlib
from collections.abc import Iterable
from operator import attrgetter
from typing import Any

import torch
from torch import Tensor

from .probes import Feature

TENSOR_INTERNALS = Feature("Undoing a failed step", "torch:Tensor._version torch:Tensor._is_view torch:Tensor._values")
FOREACH = Feature(
    "Handling all tensors in one kernel",
    "torch:_foreach_norm torch:_foreach_copy_ torch:_foreach_mul_ torch:_foreach_lerp_",
    loss="Steps are as safe, but slower.",
)
_VERSION = attrgetter("_version")
_DTYPE = attrgetter("dtype")


def versions(tensors: Iterable[Tensor]) -> list[int]:
    """Counters that grow with each in-place write. Writes through `.data` and by BatchNorm are not counted."""
    return list(map(_VERSION, tensors))


def version(tensor: Tensor) -> int:
    """As `versions`, for one tensor of any kind."""
    return 0 if tensor.is_inference() else tensor._version


def without_subclass_functions() -> contextlib.AbstractContextManager[Any]:
    """Inside, no subclass's `__torch_function__` is called."""
    return torch._C.DisableTorchFunctionSubclass()


def is_view(tensor: Tensor) -> bool:
    return tensor._is_view()


def sparse_values(tensor: Tensor) -> Tensor:
    """A sparse tensor's stored values, coalesced or not, as a view."""
    return tensor._values() if tensor.is_sparse else tensor.values()


def local_shard(tensor: Tensor) -> Tensor:
    """This rank's part of a DTensor, in the same memory and without `to_local`'s autograd node. Else the tensor."""
    return tensor if type(tensor) is Tensor else getattr(tensor, "_local_tensor", tensor)


def foreach_norm(tensors: list[Tensor], order: float = 2.0, dtype: torch.dtype | None = None) -> list[Tensor]:
    if not FOREACH.works:
        return [torch.linalg.vector_norm(tensor, order, dtype=dtype) for tensor in tensors]
    return list(torch._foreach_norm(tensors, order, dtype=dtype))


def foreach_copy_(targets: list[Tensor], sources: list[Tensor]) -> None:
    """One call for each pair of dtypes: older CUDA kernels take every tensor of a list for the dtype of its first."""
    if not FOREACH.works:
        for target, source in zip(targets, sources, strict=True):
            target.copy_(source)
        return
    if len(set(map(_DTYPE, targets))) == 1 == len(set(map(_DTYPE, sources))):
        torch._foreach_copy_(targets, sources)
        return
    groups: dict[tuple[torch.dtype, torch.dtype], tuple[list[Tensor], list[Tensor]]] = {}
    for target, source in zip(targets, sources, strict=True):
        group = groups.setdefault((target.dtype, source.dtype), ([], []))
        group[0].append(target)
        group[1].append(source)
    for group in groups.values():
        torch._foreach_copy_(*group)


def foreach_mul_(tensors: list[Tensor], factor: Tensor | float) -> None:
    if FOREACH.works:
        torch._foreach_mul_(tensors, factor)
        return
    for tensor in tensors:
        tensor.mul_(factor)


def foreach_lerp_(tensors: list[Tensor], ends: list[Tensor], weight: float) -> None:
    if FOREACH.works:
        torch._foreach_lerp_(tensors, ends, weight)
        return
    for tensor, end in zip(tensors, ends, strict=True):
        tensor.lerp_(end, weight)
