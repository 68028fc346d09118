"""Parameters of which each process holds a part (DTensors, as under FSDP2). Plain ones pass through all of this."""

from __future__ import annotations

from typing import Any

from torch import Tensor


def local(x: Any) -> Tensor:
    """This process's part, in the same memory."""
    part: Tensor = x.to_local() if hasattr(x, "to_local") else x
    return part


def sharded_like(p: Any, part: Tensor) -> Tensor:
    """The tensor that is sharded as `p` is, and whose local part is `part` itself."""
    if not hasattr(p, "to_local"):
        return part
    whole: Tensor = type(p).from_local(part, p.device_mesh, p.placements, shape=p.shape, stride=p.stride())
    return whole


def on_any_rank(flags: Tensor, params: list[Any]) -> Tensor:
    """Each flag, set if it is on any process that shares the parameters, so that all of them skip or none."""
    for mesh in dict.fromkeys(p.device_mesh for p in params if hasattr(p, "to_local")):
        from torch.distributed.tensor import DTensor, Partial

        flags = DTensor.from_local(flags.float(), mesh, [Partial()] * mesh.ndim).full_tensor() > 0
    return flags
