"""bitsandbytes' 4-bit layers, whose weights hold codes whatever their dtype says."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

import torch
from torch import nn

from ..state.functions import replacing
from ..state.tensors import HALF, is_packed
from .half_only import widening_suspended


def keep_trainable(modules: Iterable[nn.Module]) -> None:
    """On some CPUs such a layer repacks its weight in eval mode, which rounds its scales and cuts off gradients."""
    for module in modules:
        if vars(module).get("support_avx512bf16_for_cpu"):
            vars(module)["support_avx512bf16_for_cpu"] = False


def packs_into_half(module: nn.Module) -> bool:
    return any(is_packed(weight) and weight.dtype in HALF for weight in module.parameters(recurse=False))


def unpacking_into_fp32(layer: nn.Module, forward: Any, *args: Any, **kwargs: Any) -> Any:
    """Widening would garble codes that are stored as half-precision numbers, so the layer is asked for fp32."""
    with widening_suspended(), replacing(layer, "compute_dtype", torch.float32):
        return forward(*args, **kwargs)
