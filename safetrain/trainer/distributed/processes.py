"""The processes and device of a run, through accelerate."""

from __future__ import annotations

import contextlib
import logging
import os
from collections.abc import Callable, Iterable, Iterator
from typing import Any, TypeVar

import torch
from accelerate import PartialState

from ...errors import ConfigurationError
from ...parallel.ranks import ALONE, all_ranks, host_ranks
from ...parallel.shutdown import SHUTDOWN
from ..logs.progress import announce

logger = logging.getLogger("safetrain")

T = TypeVar("T")

_SIGNS_OF_A_LAUNCHER = ("LOCAL_RANK", "WORLD_SIZE", "PMI_SIZE", "OMPI_COMM_WORLD_SIZE", "MV2_COMM_WORLD_SIZE")


class Processes:
    """Finds this process's rank and device, and makes the loop's exchanges with the other ranks."""

    def __init__(self, device: torch.device | str | None = None) -> None:
        for plugin in ("DEEPSPEED", "MEGATRON_LM"):
            if is_set(f"ACCELERATE_USE_{plugin}"):
                raise ConfigurationError(
                    f"The launcher asks for {plugin}, which safetrain does not support. Use DDP or FSDP2."
                )
        no_accelerator = is_set("ACCELERATE_USE_CPU") or not torch.accelerator.is_available()
        default = torch.device("cpu" if no_accelerator else torch.accelerator.current_accelerator() or "cpu")
        wanted = torch.device(os.environ.get("ACCELERATE_TORCH_DEVICE", default) if device is None else device)
        self.size = 1
        self.rank = 0
        # accelerate's state is one per process and keeps its first device, so a run that is alone leaves it unset.
        if any(variable in os.environ for variable in _SIGNS_OF_A_LAUNCHER):
            SHUTDOWN.started_the_group |= torch.distributed.is_available() and not torch.distributed.is_initialized()
            # Without cpu=True, each process on a machine with no GPU would think itself the only one.
            state = PartialState(cpu=wanted.type == "cpu")
            self.size = state.num_processes
            self.rank = state.process_index
            if wanted.type != "cpu" and wanted.index is None:
                wanted = torch.device(wanted.type, state.local_process_index % torch.accelerator.device_count())
        launched = int(os.environ.get("WORLD_SIZE", self.size))
        if self.size != launched:
            raise ConfigurationError(
                f"WORLD_SIZE is {launched}, but accelerate sees {self.size} process(es), so each would train alone. "
                "Start the run with torchrun, and create no Accelerator before the Trainer."
            )
        self.device: torch.device = torch.empty(0, device=wanted).device
        self.is_main = self.rank == 0
        self.on_host = ALONE if self.size == 1 else host_ranks()

    def warn(self, message: str) -> None:
        """For what every rank finds. Rank 0 says it."""
        if self.is_main:
            logger.warning("%s", message)

    def announce(self, message: str, *, always: bool = True) -> None:
        """The same for news that is no warning."""
        if self.is_main:
            announce(message, always=always)

    def gather(self, value: T) -> list[T]:
        return self.on_host.gather(value)

    def highest(self, number: int) -> int:
        """The largest of the ranks' numbers, without touching the device."""
        return self.on_host.highest(number)

    def on_main(self, function: Callable[[], T]) -> T:
        """Run `function` on rank 0 alone. Every rank gets its result, or its complaint."""
        if self.size == 1:
            return function()
        result = None
        complaint = None
        if self.is_main:
            try:
                result = function()
            except ConfigurationError as error:
                complaint = error
        shared: tuple[Any, Exception | None] = self.gather((result, complaint))[0]
        if shared[1] is not None:
            raise shared[1]
        return shared[0]  # type: ignore[no-any-return]

    @contextlib.contextmanager
    def alone(self) -> Iterator[None]:
        """Rank 0 acts as if it were the only one, since the others have died or are stuck."""
        before = self.size, self.on_host
        self.size = 1
        self.on_host = ALONE
        try:
            yield
        finally:
            self.size, self.on_host = before

    def broadcast_(self, tensors: Iterable[torch.Tensor]) -> None:
        if self.size > 1:
            all_ranks(self.device).broadcast_(tensors)


def is_set(variable: str) -> bool:
    """Whether a launcher has switched this environment variable on."""
    return os.environ.get(variable, "").lower() in ("1", "true", "yes")


def precision_with_launcher(precision: str) -> str:
    launched = os.environ.get("ACCELERATE_MIXED_PRECISION", "no").lower()
    if launched in ("no", "", precision):  # "no" is the launcher's default, and so no request.
        return precision
    if precision == "auto":
        return launched
    raise ConfigurationError(
        f"precision is {precision!r}, but accelerate launch asks for {launched!r}. "
        "Make them agree, or launch with --mixed_precision no."
    )


def accumulation_with_launcher(accumulate: int | None) -> int:
    launched = os.environ.get("ACCELERATE_GRADIENT_ACCUMULATION_STEPS", "1")
    steps = int(launched) if launched.isdigit() else 1
    if accumulate is not None and steps not in (1, accumulate):
        raise ConfigurationError(
            f"accumulate is {accumulate}, but accelerate launch asks for {steps} accumulation steps. Make them agree."
        )
    return accumulate or steps
