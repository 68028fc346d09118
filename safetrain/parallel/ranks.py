"""Agreement between the processes that train one model. With a single process every call is a no-op."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator, Sequence
from typing import Any, TypeVar

import torch.distributed as dist
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from ..errors import ConfigurationError
from ..state.modules import wrappers

T = TypeVar("T")

_SHARDING_CLASSES = {"FullyShardedDataParallel", "FSDPModule", "DeepSpeedEngine", "DTensor"}


class Ranks:
    """The process group of a DDP model. Sharded models will need their norms summed here, and nothing else."""

    def __init__(self, ddp: DistributedDataParallel | None = None) -> None:
        self.ddp = ddp
        self._group = None if ddp is None else ddp.process_group
        self.size = 1 if ddp is None else dist.get_world_size(self._group)
        self.rank = 0 if ddp is None else dist.get_rank(self._group)

    def gather(self, value: T) -> list[T]:
        return [value] if self.size == 1 else gather_objects(value, self._group)

    def any(self, flag: bool) -> bool:
        return any(self.gather(flag))

    def first(self, value: T | None) -> tuple[int | None, T | None]:
        """The lowest rank that has a value (None if this is the only rank), and that value."""
        for rank, each in enumerate(self.gather(value)):
            if each is not None:
                return (rank if self.size > 1 else None), each
        return None, None

    def gather_on_device(self, vector: Tensor) -> Tensor:
        """Every rank's vector, end to end, without a read from the device."""
        if self.size == 1:
            return vector
        joined = vector.new_empty(self.size * len(vector))
        dist.all_gather(list(joined.chunk(self.size)), vector, group=self._group)
        return joined

    def broadcast_(self, tensors: Sequence[Tensor], *, source: int) -> None:
        for tensor in tensors:
            dist.broadcast(tensor, group=self._group, group_src=source)


ALONE = Ranks()


def gather_objects(value: T, group: dist.ProcessGroup | None) -> list[T]:
    values: list[Any] = [None] * dist.get_world_size(group)
    dist.all_gather_object(values, value, group=group)
    return values


def ddp_of(model: nn.Module) -> DistributedDataParallel | None:
    return next((each for each in wrappers(model) if isinstance(each, DistributedDataParallel)), None)


@contextlib.contextmanager
def not_averaging(ddps: Sequence[DistributedDataParallel]) -> Iterator[None]:
    with contextlib.ExitStack() as stack:
        for ddp in ddps:
            stack.enter_context(ddp.no_sync())
        yield


def refuse_unsupported(model: nn.Module) -> None:
    classes = {base.__name__ for part in (*model.modules(), *model.parameters()) for base in type(part).__mro__}
    if sharding := classes & _SHARDING_CLASSES:
        raise ConfigurationError(
            f"This model is sharded ({min(sharding)}), which safetrain does not support yet. "
            "Use DistributedDataParallel instead of FSDP or DeepSpeed."
        )
    if (ddp := ddp_of(model)) is not None and ddp.static_graph:
        raise ConfigurationError(
            "DDP with static_graph=True cannot replay a step, and lets ranks drift apart under a gradient penalty. "
            "Use static_graph=False."
        )
