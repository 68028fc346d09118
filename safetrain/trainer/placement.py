"""Puts models and their optimizers' state on the device."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor, nn


def place(model: nn.Module, optimizers: list[Any], device: torch.device, *, channels_last: bool) -> None:
    """Move the model, the optimized tensors outside it and the optimizers' state."""
    model.to(device)
    for weight in weights_outside(model, optimizers):
        weight.data = weight.data.to(device)
    if channels_last:
        for tensor in (*model.parameters(), *model.buffers()):
            if tensor.dim() == 4:
                tensor.data = tensor.data.to(memory_format=torch.channels_last)
    for optimizer in optimizers:
        follow_weights(optimizer)


def weights_outside(model: nn.Module, optimizers: list[Any]) -> list[Tensor]:
    """Optimized tensors that belong to no module, such as a learned temperature."""
    inside = set(model.parameters())
    groups = (group for optimizer in optimizers for group in getattr(optimizer, "param_groups", ()))
    return [weight for group in groups for weight in group["params"] if weight not in inside]


def is_plain(value: Any) -> bool:
    return isinstance(value, Tensor) and value.layout == torch.strided


def follow_weights(optimizer: Any) -> None:
    """Give the state its weights' device and memory layout. Fused kernels assume that they match."""
    for weight, state in getattr(optimizer, "state", {}).items():
        for key, value in state.items() if isinstance(weight, Tensor) else ():
            is_per_element = is_plain(value) and value.dim() and value.shape == weight.shape
            if is_per_element and (value.device, value.stride()) != (weight.device, weight.stride()):
                state[key] = torch.empty_like(weight, dtype=value.dtype).copy_(value)
