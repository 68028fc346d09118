"""torchao's float8 linear layers, and the same layer in its weight's own dtype."""

from __future__ import annotations

from collections.abc import Callable
from types import MethodType
from typing import Any

from torch import nn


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
