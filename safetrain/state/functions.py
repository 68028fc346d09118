"""Finds custom autograd functions, and stands in for a function during a pass."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from .. import torch_private
from .graph import graph_nodes

_ABSENT = object()


def autograd_functions() -> list[Any]:
    """Every subclass of `torch.autograd.Function` from outside torch and safetrain."""
    kinds = torch.autograd.Function.__subclasses__()
    for kind in kinds:
        kinds.extend(kind.__subclasses__())
    return [kind for kind in kinds if is_foreign(kind)]


def is_foreign(kind: type) -> bool:
    return kind.__module__.partition(".")[0] not in ("torch", "safetrain")


def full_name(kind: type) -> str:
    return f"{kind.__module__}.{kind.__qualname__}"


def custom_nodes(loss: Tensor) -> list[tuple[Any, type]]:
    """The autograd nodes behind `loss` that such functions made, each with its function."""
    nodes = ((node, torch_private.function_of(node)) for node in graph_nodes(loss))
    return [(node, kind) for node, kind in nodes if kind is not None and is_foreign(kind)]


@contextlib.contextmanager
def replacing(holder: Any, name: str, value: Any) -> Iterator[None]:
    """Inside, `value` has that name in a class, an object or a global namespace."""
    own = (holder if isinstance(holder, dict) else vars(holder)).get(name, _ABSENT)
    _assign(holder, name, staticmethod(value) if isinstance(own, staticmethod) else value)
    try:
        yield
    finally:
        _assign(holder, name, own)


def _assign(holder: Any, name: str, value: Any) -> None:
    if isinstance(holder, type):
        if value is _ABSENT:
            delattr(holder, name)
        else:
            setattr(holder, name, value)
        return
    namespace = holder if isinstance(holder, dict) else vars(holder)
    if value is _ABSENT:
        del namespace[name]
    else:
        namespace[name] = value
