"""Finds custom autograd functions, and stands in for a function during a pass."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

import torch


def autograd_functions() -> list[Any]:
    """Every subclass of `torch.autograd.Function` from outside torch and safetrain."""
    kinds = torch.autograd.Function.__subclasses__()
    for kind in kinds:
        kinds.extend(kind.__subclasses__())
    return [kind for kind in kinds if is_foreign(kind)]


def is_foreign(kind: type) -> bool:
    return kind.__module__.partition(".")[0] not in ("torch", "safetrain")


@contextlib.contextmanager
def replacing(holder: Any, name: str, function: Callable[..., Any]) -> Iterator[None]:
    """Inside, `function` has that name in a class, an object or a global namespace."""
    own = (holder if isinstance(holder, dict) else vars(holder)).get(name)
    _assign(holder, name, staticmethod(function) if isinstance(own, staticmethod) else function)
    try:
        yield
    finally:
        _assign(holder, name, own)


def _assign(holder: Any, name: str, value: Any) -> None:
    if isinstance(holder, type):
        if value is None:
            delattr(holder, name)
        else:
            setattr(holder, name, value)
        return
    namespace = holder if isinstance(holder, dict) else vars(holder)
    if value is None:
        del namespace[name]
    else:
        namespace[name] = value
