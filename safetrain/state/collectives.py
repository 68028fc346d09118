"""Recognises the ops that talk to other ranks, and runs a hook before each."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

from .. import torch_private
from ..errors import ConfigurationError
from .observer import uncompiled

_NAMESPACES = {"c10d", "_c10d_functional", "_c10d_functional_autograd", "c10d_functional"}

CollectiveHook = Callable[[Any, tuple[Any, ...]], None]
"""Gets the op and its arguments. If it raises, the collective does not start."""


class LoneCollective(ConfigurationError):
    """A collective that the other ranks would not join, or would join with tensors of other shapes."""


def is_collective(op: Any) -> bool:
    return op.namespace in _NAMESPACES


@contextlib.contextmanager
def before_collectives(hook: CollectiveHook, *, including_fsdp: bool = False) -> Iterator[None]:
    """Call `hook` before each collective inside. FSDP's own all-gathers and reductions count only if asked for."""
    with uncompiled(), _HookMode(hook, including_fsdp):
        yield


class _HookMode(torch_private.DispatchMode):
    needs_autograd_nodes = False

    def __init__(self, hook: CollectiveHook, sees_sharding: bool) -> None:
        super().__init__()
        self._hook = hook
        self.sees_sharding = sees_sharding

    def on_op(self, op: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if is_collective(op):
            self._hook(op, args)
        return op(*args, **kwargs)
