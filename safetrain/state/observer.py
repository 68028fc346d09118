"""The base of everything that looks at one forward and backward pass."""

from __future__ import annotations

import contextlib
import traceback
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import torch
from torch import Tensor, nn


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
def after_forwards(layers: Mapping[str, nn.Module], hook: Callable[[str, Any], None]) -> Iterator[None]:
    """Call `hook` with the path and the output of each layer that runs. Scripted modules take no hooks."""
    with contextlib.ExitStack() as stack:
        for path, layer in layers.items():
            if not isinstance(layer, torch.jit.ScriptModule):
                stack.enter_context(layer.register_forward_hook(lambda _, __, output, path=path: hook(path, output)))
        yield


@contextlib.contextmanager
def uncompiled() -> Iterator[None]:
    # Without this stance, a compiled model that meets a dispatch mode stays uncompiled for good.
    with torch.compiler.set_stance("force_eager"):
        yield


def needs_the_compiler(error: Exception) -> bool:
    """Whether an error may come from running eagerly: torch.cond cannot, and a compiled model may not fit."""
    files = [frame.f_code.co_filename for frame, _ in traceback.walk_tb(error.__traceback__)]
    return isinstance(error, torch.OutOfMemoryError) or any("_higher_order_ops" in file for file in files)
