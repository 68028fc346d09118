"""Layers that a cast alone does not widen: torchao's float8 layers, and bitsandbytes' 4-bit layers."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from types import MethodType
from typing import Any

import torch
from torch import nn

from ..state.functions import replacing
from ..state.tensors import HALF, is_packed
from .half_only import widening_suspended


def is_float8(module: nn.Module) -> bool:
    """By name, since torchao may be missing. A weight that FSDP gathers in float8 has no other form."""
    kind = type(module)
    if kind.__name__ != "Float8Linear" or not kind.__module__.startswith("torchao."):
        return False
    return not getattr(module.config, "enable_fsdp_float8_all_gather", False)


def float8_layers(paths: dict[str, nn.Module]) -> list[str]:
    return [path for path, module in paths.items() if is_float8(module)]


def without_float8(layer: nn.Module) -> Callable[..., Any]:
    return MethodType(nn.Linear.forward, layer)


def keep_trainable(modules: Iterable[nn.Module]) -> None:
    """On some CPUs a 4-bit layer repacks its weight in eval mode, which rounds its scales and cuts off gradients."""
    for module in modules:
        if vars(module).get("support_avx512bf16_for_cpu"):
            vars(module)["support_avx512bf16_for_cpu"] = False


def packs_into_half(module: nn.Module) -> bool:
    """Whether its weights hold 4-bit codes, although their dtype says half precision."""
    return any(is_packed(weight) and weight.dtype in HALF for weight in module.parameters(recurse=False))


def unpacking_into_fp32(layer: nn.Module, forward: Any, *args: Any, **kwargs: Any) -> Any:
    """Widening would garble codes that are stored as half-precision numbers, so the layer is asked for fp32."""
    with widening_suspended(), replacing(layer, "compute_dtype", torch.float32):
        return forward(*args, **kwargs)
