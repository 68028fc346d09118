"""The base of everything that looks at one forward and backward pass."""

from __future__ import annotations

import contextlib
import traceback
from collections.abc import Iterator

import torch
from torch import Tensor


class Observer:
    """Observes nothing. Subclasses observe something."""

    def before_pass(self) -> None:
        """Called once for each pass that it is to observe."""

    @contextlib.contextmanager
    def running(self) -> Iterator[None]:
        """Spans the pass, or in a host's loop each forward and each backward of it."""
        yield

    def before_backward(self, loss: Tensor) -> None:
        """Called with each micro-batch's loss."""

    def on_gathered(self, path: str, name: str, shard: Tensor, whole: Tensor) -> None:
        """Called in a trial, when forward first gets `whole` in place of a sharded weight."""


@contextlib.contextmanager
def uncompiled() -> Iterator[None]:
    # Without this stance, a compiled model that meets a dispatch mode stays uncompiled for good.
    with torch.compiler.set_stance("force_eager"):
        yield


def needs_the_compiler(error: Exception) -> bool:
    """Whether an error may come from running eagerly: torch.cond cannot, and a compiled model may not fit."""
    files = [frame.f_code.co_filename for frame, _ in traceback.walk_tb(error.__traceback__)]
    return isinstance(error, torch.OutOfMemoryError) or any("_higher_order_ops" in file for file in files)
