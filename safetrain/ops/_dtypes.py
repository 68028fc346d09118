"""The dtype that an op computes in, and the one that it returns."""

from __future__ import annotations

import torch
from torch import Tensor


def widen(x: Tensor) -> Tensor:
    """`x` in the dtype to compute in: float64 stays, and every other real dtype becomes float32."""
    if x.is_complex():
        raise TypeError(f"safetrain.ops takes real tensors, got {x.dtype}. Pass torch.view_as_real(x) instead.")
    return x if x.dtype == torch.float64 else x.float()


def narrow(result: Tensor, dtype: torch.dtype) -> Tensor:
    """`result` back in its input's `dtype`. Under autocast it stays wide, as the next op casts what it needs."""
    return result.to(dtype) if dtype.is_floating_point and not autocasting(result) else result


def autocasting(x: Tensor) -> bool:
    """Whether autocast is on for the device of `x`."""
    return not x.is_meta and torch.is_autocast_enabled(x.device.type)


def require_floating(op: str, x: Tensor) -> None:
    """Refuse integers where torch's twin does."""
    if not x.is_floating_point():
        raise TypeError(f"{op} needs a real floating-point tensor, got {x.dtype}. Convert it with .float().")
