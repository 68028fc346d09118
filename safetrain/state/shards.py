"""Tensors of which each rank holds a part: torch's DTensors. Plain tensors pass through all of this."""

from __future__ import annotations

from typing import Any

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
            size, mesh = tensor.size(placement.dim), model.device_mesh
            each = -(-size // mesh.size(at))
            start = min(size, each * mesh.get_local_rank(at))
            tensor = tensor.narrow(placement.dim, start, min(each, size - start))
    return tensor
