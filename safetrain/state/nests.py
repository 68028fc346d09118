"""Tensors inside any nest of lists, tuples, mappings and dataclasses."""

from __future__ import annotations

import copy
import dataclasses
import marshal
import numbers
from collections.abc import Callable, Iterator, Mapping, MutableMapping
from typing import Any

import numpy as np
import torch
from torch import Tensor

_WORTH_PACKING = 16  # Shorter containers are walked about as quickly.
_ATOMS = (int, float, bool, str, type(None), torch.dtype)
_PLAIN = (Tensor, numbers.Number, str, type(None), np.ndarray, torch.dtype, torch.device, list, tuple, dict)


def children(nest: Any) -> list[tuple[Any, Any]]:
    """The keys and values of a container. Anything else has none."""
    if isinstance(nest, (list, tuple)):
        return list(enumerate(nest))
    if isinstance(nest, Mapping):
        return list(nest.items())
    if _is_dataclass(nest):
        return [(field.name, getattr(nest, field.name, None)) for field in dataclasses.fields(nest)]
    return []


def packed(nest: Any) -> bytes | None:
    """A long container of nothing but Python numbers and text, as bytes. None for anything else.

    marshal goes through such data at C speed, and gives up at the first tensor or other object.
    """
    if type(nest) not in (list, tuple, dict) or len(nest) < _WORTH_PACKING or torch.compiler.is_compiling():
        return None
    first = nest
    while type(first) in (list, tuple, dict) and first:
        first = next(iter(first.values() if type(first) is dict else first))
    if type(first) not in (int, float, bool, str, list, tuple):  # marshal would take an array for its bytes.
        return None
    try:
        return marshal.dumps(nest, 2)  # Later versions look up every item, to store it once.
    except ValueError:
        return None


def _branches(nest: Any) -> list[tuple[Any, Any]]:
    """The `children` among which a tensor may be."""
    return [] if packed(nest) else children(nest)


def named_tensors(nest: Any, name: str = "batch") -> Iterator[tuple[str, Tensor]]:
    """Each tensor with the expression that reaches it, such as `batch['images'][0]`."""
    if isinstance(nest, Tensor):
        yield name, nest
        return
    by_attribute = _is_dataclass(nest) and not isinstance(nest, Mapping)
    for key, child in _branches(nest):
        yield from named_tensors(child, f"{name}.{key}" if by_attribute else f"{name}[{key!r}]")


def tensors_in(nest: Any) -> list[Tensor]:
    if isinstance(nest, Tensor):
        return [nest]
    if type(nest) in (tuple, list) and len(nest) < _WORTH_PACKING:  # An op's arguments, walked for each observed op.
        found = []
        for child in nest:
            if isinstance(child, Tensor):
                found.append(child)
            elif type(child) not in _ATOMS:
                found += tensors_in(child)
        return found
    return [tensor for _, child in _branches(nest) for tensor in tensors_in(child)]


def map_tensors(function: Callable[[Tensor], Any], nest: Any) -> Any:
    """`nest` with `function` applied to its tensors. Containers in which nothing changes are not copied."""
    return _mapped(function, nest)[0]


def _mapped(function: Callable[[Tensor], Any], nest: Any) -> tuple[Any, bool]:
    # The flag says whether anything changed. torch.compile cannot compare containers by identity.
    if isinstance(nest, Tensor):
        result = function(nest)
        return result, result is not nest
    results = [(key, _mapped(function, child)) for key, child in _branches(nest)]
    if not any(changed for _, (_, changed) in results):
        return nest, False
    return rebuilt(nest, [(key, value) for key, (value, _) in results]), True


def map_leaves(function: Callable[[Any, str], Any], nest: Any, is_leaf: Callable[[Any], bool], path: str = "") -> Any:
    """As `map_tensors`, for whatever `is_leaf` picks. `function` gets each with its path, such as `/state/0`."""
    if is_leaf(nest):
        return function(nest, path)
    before = _branches(nest)
    after = [(key, map_leaves(function, child, is_leaf, f"{path}/{key}")) for key, child in before]
    is_unchanged = all(old is new for (_, old), (_, new) in zip(before, after, strict=True))
    return nest if is_unchanged else rebuilt(nest, after)


def rebuilt(nest: Any, after: list[tuple[Any, Any]]) -> Any:
    """A container like `nest` that holds `after`, as `children` lists them."""
    if isinstance(nest, tuple):
        values = [value for _, value in after]
        return type(nest)(*values) if hasattr(nest, "_fields") else type(nest)(values)
    if type(nest) is dict or (isinstance(nest, Mapping) and not isinstance(nest, MutableMapping)):
        return dict(after)
    twin = copy.copy(nest)
    assign(twin, after)
    return twin


def assign(container: Any, items: list[tuple[Any, Any]]) -> None:
    """Make a mutable container hold exactly `items`, as `children` lists them."""
    if isinstance(container, list):
        container[:] = [value for _, value in items]
    elif isinstance(container, MutableMapping):
        if list(container) != [key for key, _ in items]:
            container.clear()
        for key, value in items:
            container[key] = value
    elif _is_dataclass(container):
        for key, value in items:
            object.__setattr__(container, key, value)


def is_plain_data(nest: Any) -> bool:
    """False if it holds an object such as a cache of keys and values, which a second call would find already filled."""
    parts = _branches(nest)
    return all(is_plain_data(part) for _, part in parts) if parts else isinstance(nest, _PLAIN)


def sample_count(batch: Any) -> int:
    """The length of the batch's first tensor, or 1 if it has none."""
    return next((len(tensor) for _, tensor in named_tensors(batch) if tensor.dim()), 1)


def as_list(value: Any) -> list[Any]:
    """An argument that may be None, one thing or several, as a list."""
    if value is None:
        return []
    return list(value) if isinstance(value, (list, tuple)) else [value]


def _is_dataclass(value: Any) -> bool:
    return dataclasses.is_dataclass(value) and not isinstance(value, type)
