"""Puts models, their optimizers' state and batches on the device."""

from __future__ import annotations

import functools
from collections.abc import Iterable, Mapping
from typing import Any

import torch
from accelerate.utils import send_to_device
from torch import Tensor, nn

from ...state import nests
from ...state.tensors import is_dense

_COUNTERS = ("step", "mu_product")  # torch's optimizers keep these on the host, unless they are fused or capturable.


def is_split(models: Iterable[nn.Module]) -> bool:
    """Whether the user has spread the models over several devices. A part left on the CPU is only not moved yet."""
    modules = [module for model in models for module in model.modules()]
    devices = {weight.device for module in modules for weight in module.parameters(recurse=False)}
    is_offloaded = any(len(set((vars(module).get("hf_device_map") or {}).values())) > 1 for module in modules)
    return is_offloaded or sum(device.type not in ("cpu", "meta") for device in devices) > 1


def input_device(model: Any) -> torch.device | None:
    """Where the batches of a split model go: to its first weight. None if it is not split."""
    given = model.values() if isinstance(model, Mapping) else [model]
    models = [each for each in given if isinstance(each, nn.Module)]
    return next(iter(_accelerators(models)), None) if is_split(models) else None


def _accelerators(models: Iterable[nn.Module]) -> list[torch.device]:
    return [w.device for model in models for w in model.parameters() if w.device.type not in ("cpu", "meta")]


def place(models: list[nn.Module], optimizers: list[Any], device: torch.device) -> None:
    """Move the models, the optimized tensors outside them and the optimizers' state. What is split stays."""
    keep_places = device.type != "cpu" and is_split(models)
    for model in models:
        if not (keep_places and _accelerators([model])):
            model.to(device)
    for weight in weights_outside(nn.ModuleList(models), optimizers):
        if weight.is_cpu or not keep_places:
            weight.data = weight.data.to(device)
    for optimizer in optimizers:
        follow_weights(optimizer)


def make_channels_last(model: nn.Module) -> None:
    """Store the four-dimensional weights and buffers channels-last."""
    for tensor in (*model.parameters(), *model.buffers()):
        if tensor.dim() == 4:
            tensor.data = tensor.data.to(memory_format=torch.channels_last)


def weights_outside(model: nn.Module, optimizers: list[Any]) -> list[Tensor]:
    """Optimized tensors that belong to no module, such as a learned temperature."""
    inside = set(model.parameters())
    groups = (group for optimizer in optimizers for group in getattr(optimizer, "param_groups", ()))
    return [weight for group in groups for weight in group["params"] if weight not in inside]


def follow_weights(optimizer: Any) -> None:
    """Give the state its weights' device and memory layout. Fused kernels assume that they match."""
    for group in getattr(optimizer, "param_groups", ()):
        counts_on_device = group.get("fused") or group.get("capturable")
        for weight in group["params"]:
            state = optimizer.state.get(weight, {})
            for key, value in state.items():
                if counts_on_device or key not in _COUNTERS:
                    state[key] = nests.map_tensors(functools.partial(_laid_out_like, weight), value)


def _laid_out_like(weight: Tensor, value: Tensor) -> Tensor:
    if is_dense(value) and value.shape == weight.shape and value.stride() != weight.stride():
        return torch.empty_like(weight, dtype=value.dtype).copy_(value)
    return value.to(weight.device)


def to_device(batch: Any, device: torch.device) -> Any:
    """The batch on the device. As in accelerate, anything with a `to` method moves itself, a `PackedSequence` too."""
    non_blocking = device.type != "cpu"  # A copy to the host that does not block could be read before it has arrived.
    return nests.map_leaves(
        lambda value, _: send_to_device(value, device, non_blocking=non_blocking),
        batch,
        lambda value: callable(getattr(value, "to", None)),
    )
