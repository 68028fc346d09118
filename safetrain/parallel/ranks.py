"""Every collective that safetrain makes. With a single process each is a no-op."""

from __future__ import annotations

import contextlib
import functools
import time
from collections.abc import Iterable
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor

from .shutdown import SHUTDOWN

T = TypeVar("T")

_CPU = torch.device("cpu")
_SECONDS_BETWEEN_LOOKS = 0.01


class Ranks:
    """The processes of one group, which talk through `device`. All of them make each call, in the same order."""

    def __init__(self, group: dist.ProcessGroup | None = None, device: torch.device = _CPU) -> None:
        self.group = group
        self._device = device
        self.size = 1 if group is None else dist.get_world_size(group)
        self.rank = 0 if group is None else dist.get_rank(group)
        SHUTDOWN.has_other_ranks |= self.size > 1

    def gather(self, value: T) -> list[T]:
        """Every rank's value. It must be picklable."""
        if self.size == 1:
            return [value]
        values: list[Any] = [None] * self.size
        # NCCL sends objects from the current device, which is the first GPU unless the user has set it.
        with torch.cuda.device(self._device) if self._device.type == "cuda" else contextlib.nullcontext():
            dist.all_gather_object(values, value, group=self.group)
        return values

    def any(self, flag: bool) -> bool:
        return any(self.gather(flag))

    def first(self, value: T | None) -> tuple[int | None, T | None]:
        """The lowest rank that has a value (None if this is the only rank), and that value."""
        for rank, each in enumerate(self.gather(value)):
            if each is not None:
                return (rank if self.size > 1 else None), each
        return None, None

    def all_arrive_within(self, seconds: float, occasion: str) -> bool:
        """Whether every rank calls this in time, for the same occasion. It is no collective, so some may never."""
        if self.group is None:
            return True
        store = self.group.get_group_store()
        deadline = time.monotonic() + seconds
        arrivals = f"safetrain/arrivals/{occasion}"
        arrived = store.add(arrivals, 1)
        complete = arrived + -arrived % self.size
        while store.add(arrivals, 0) < complete:
            if time.monotonic() > deadline:
                store.add(arrivals, -1)
                return False
            time.sleep(_SECONDS_BETWEEN_LOOKS)
        return True

    def highest(self, number: int) -> int:
        """The largest of the ranks' numbers. It is far cheaper than `gather`."""
        if self.size == 1:
            return number
        shared = torch.tensor(int(number), device=self._device)
        dist.all_reduce(shared, dist.ReduceOp.MAX, group=self.group)
        return int(shared)

    def gather_on_device(self, vector: Tensor) -> Tensor:
        """Every rank's vector, end to end, without a read from the device."""
        if self.size == 1:
            return vector
        joined = vector.new_empty(self.size * len(vector))
        dist.all_gather(list(joined.chunk(self.size)), vector, group=self.group)
        return joined

    def sum_on_device_(self, vector: Tensor) -> Tensor:
        """Add up the ranks' vectors in place, without a read from the device."""
        if self.size > 1:
            dist.all_reduce(vector, group=self.group)
        return vector

    def broadcast_(self, tensors: Iterable[Tensor], *, source: int = 0) -> None:
        for tensor in tensors if self.size > 1 else ():
            dist.broadcast(tensor.data, group=self.group, group_src=source)


ALONE = Ranks()


def all_ranks(device: torch.device) -> Ranks:
    """Every process of the job, for tensors on `device`."""
    return Ranks(dist.group.WORLD, device) if dist.is_available() and dist.is_initialized() else ALONE


def host_ranks() -> Ranks:
    """Every process of the job, talking on the host, so that no call waits for a GPU."""
    return ALONE if all_ranks(_CPU).size == 1 else Ranks(_host_group(dist.group.WORLD))


@functools.cache
def _host_group(world: dist.ProcessGroup) -> Any:
    return world if dist.get_backend(world) == "gloo" else dist.new_group(backend="gloo")
