"""Tensors of which each rank holds a part: torch's DTensors. Plain tensors pass through all of this."""

from __future__ import annotations

from typing import Any, cast

import torch
from torch import Tensor

from .. import torch_private

local = torch_private.local_shard


def mesh_of(value: Any) -> Any:
    """The ranks over which `value` is spread, or None."""
    return getattr(value, "device_mesh", None) if isinstance(value, Tensor) else None


def spread_like(model: Any, part: Tensor) -> Tensor:
    """The tensor that is spread as `model` is, and of which this rank holds `part`. It shares `part`'s memory."""
    if mesh_of(model) is None:
        return part
    layout = {"shape": model.shape, "stride": model.stride()}
    spread: Tensor = type(model).from_local(part, model.device_mesh, model.placements, **layout)
    return spread


def part_for(model: Any, tensor: Tensor) -> Tensor:
    """What this rank holds of `tensor`, if that is spread as `model` is. `tensor` may be whole."""
    if mesh_of(model) is None or mesh_of(tensor) is not None:
        return local(tensor)
    for at, placement in enumerate(model.placements):
        if placement.is_shard():
            size = tensor.size(placement.dim)
            mesh = model.device_mesh
            each = -(-size // mesh.size(at))
            start = min(size, each * mesh.get_local_rank(at))
            tensor = tensor.narrow(placement.dim, start, min(each, size - start))
    return tensor


def whole(tensor: Tensor) -> Tensor:
    """All of it. If it is spread, that takes a collective."""
    gathered: Tensor = tensor if mesh_of(tensor) is None else cast(Any, tensor).full_tensor()
    return gathered


def empty_on_host(model: Tensor, dtype: torch.dtype) -> Tensor:
    """An unfilled tensor of `model`'s shape that is spread as `model` is, with this rank's part in host memory."""
    return torch.empty_like(model.detach(), dtype=dtype, device="cpu")


def fitted_to(weight: Any, value: Tensor) -> Tensor:
    """A weight's saved value or optimizer state, which may be whole, in the form that a sharded weight needs."""
    if mesh_of(weight) is None or mesh_of(value) is not None or value.shape != weight.shape:
        return value
    spread = empty_on_host(weight, value.dtype)
    local(spread).copy_(part_for(weight, value))
    return spread
