"""Runs chosen parts of a step inside a context, without changing the user's modules for longer than a pass."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator, Mapping
from typing import Any

from torch import nn

from ..state.functions import replacing
from .promotion import LOSS_FUNCTION

Context = Callable[[Any], contextlib.AbstractContextManager[Any]]


class PartContexts:
    """Puts the loss function, or a module's `forward`, inside `context(setting)`."""

    def __init__(self, context: Context) -> None:
        self._context = context
        self._idle: dict[str, _ForwardInContext] = {}

    @contextlib.contextmanager
    def installed(self, paths: dict[str, nn.Module], settings: Mapping[str, Any]) -> Iterator[None]:
        """`settings` go by path. It spans forward and backward, since activation checkpointing runs forward again."""
        with contextlib.ExitStack() as stack:
            for path, setting in settings.items():
                if path == LOSS_FUNCTION:
                    stack.enter_context(self._context(setting))
                elif path in paths:
                    # The same object in every step, or a compiled model would compile anew. Nested spans get others.
                    stand_in = self._idle.pop(path, None) or _ForwardInContext(self._context)
                    stack.callback(self._idle.__setitem__, path, stand_in)
                    stand_in.forward = paths[path].forward
                    stand_in.setting = setting
                    stack.enter_context(replacing(paths[path], "forward", stand_in))
            yield


class _ForwardInContext:
    forward: Callable[..., Any]
    setting: Any

    def __init__(self, context: Context) -> None:
        self._context = context

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        with self._context(self.setting):
            return self.forward(*args, **kwargs)
