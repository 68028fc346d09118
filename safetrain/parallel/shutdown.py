"""How a process that has talked to others exits: without a crash, and without waiting for any of them."""

from __future__ import annotations

import atexit
import contextlib
import sys
import time
from collections.abc import Iterator

import torch.distributed as dist

# Many short rests and not one long one, since a container's CPU limit can freeze every thread for longer than any.
_RESTS = 20
_SECONDS_PER_REST = 0.005


class _Shutdown:
    def __init__(self) -> None:
        self.has_other_ranks = False
        self.started_the_group = False
        self._ended_well = False

    @contextlib.contextmanager
    def work(self) -> Iterator[None]:
        """Work that all ranks do together. If the last fails, the others may still be inside a collective."""
        try:
            yield
        except BaseException:
            self._ended_well = False
            raise
        self._ended_well = True

    def leave(self) -> None:
        # Closing a NCCL group waits for the other ranks, and the launcher stops those only once this one has exited.
        is_safe_to_close = self._ended_well and not hasattr(sys, "last_value")
        if self.started_the_group and is_safe_to_close and dist.is_initialized():
            dist.destroy_process_group()
        # A gloo thread frees its collective's tensors after it has reported them done, and needs the GIL for that.
        # If Python is shutting down by then, the process aborts. Closing the group does not wait for that thread.
        for _ in range(_RESTS if self.has_other_ranks else 0):
            time.sleep(_SECONDS_PER_REST)


SHUTDOWN = _Shutdown()
atexit.register(SHUTDOWN.leave)  # On import, so that it runs after the handlers of the user, who may need the group.
