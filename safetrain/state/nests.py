"""Tensors inside any nest of lists, tuples, mappings and dataclasses."""

from __future__ import annotations

import copy
import dataclasses
from collections.abc import Callable, Iterator, Mapping, MutableMapping
from typing import Any

from torch import Tensor


def children(nest: Any) -> list[tuple[Any, Any]]:
    """The keys and values of a container. Anything else has none."""
    if isinstance(nest, (list, tuple)):
        return list(enumerate(nest))
    if isinstance(nest, Mapping):
        return list(nest.items())
    if _is_dataclass(nest):
        return [(field.name, getattr(nest, field.name, None)) for field in dataclasses.fields(nest)]
    return []


def named_tensors(nest: Any, name: str = "batch") -> Iterator[tuple[str, Tensor]]:
    """Each tensor with the expression that reaches it, such as `batch['images'][0]`."""
    if isinstance(nest, Tensor):
        yield name, nest
        return
    by_attribute = _is_dataclass(nest) and not isinstance(nest, Mapping)
    for key, child in children(nest):
        yield from named_tensors(child, f"{name}.{key}" if by_attribute else f"{name}[{key!r}]")


def tensors_in(nest: Any) -> list[Tensor]:
    if isinstance(nest, Tensor):
        return [nest]
    return [tensor for _, child in children(nest) for tensor in tensors_in(child)]


def map_tensors(function: Callable[[Tensor], Any], nest: Any) -> Any:
    """`nest` with `function` applied to its tensors. Containers in which nothing changes are not copied."""
    return _mapped(function, nest)[0]


def _mapped(function: Callable[[Tensor], Any], nest: Any) -> tuple[Any, bool]:
    # The flag says whether anything changed. torch.compile cannot compare containers by identity.
    if isinstance(nest, Tensor):
        result = function(nest)
        return result, result is not nest
    results = [(key, _mapped(function, child)) for key, child in children(nest)]
    if not any(changed for _, (_, changed) in results):
        return nest, False
    return _rebuilt(nest, [(key, value) for key, (value, _) in results]), True


def _rebuilt(nest: Any, after: list[tuple[Any, Any]]) -> Any:
    if isinstance(nest, tuple):
        values = [value for _, value in after]
        return type(nest)(*values) if hasattr(nest, "_fields") else type(nest)(values)
    if type(nest) is dict or (isinstance(nest, Mapping) and not isinstance(nest, MutableMapping)):
        return dict(after)
    rebuilt = copy.copy(nest)
    assign(rebuilt, after)
    return rebuilt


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


def sample_count(batch: Any) -> int:
    """The length of the batch's first tensor, or 1 if it has none."""
    return next((len(tensor) for tensor in tensors_in(batch) if tensor.dim()), 1)


def _is_dataclass(value: Any) -> bool:
    return dataclasses.is_dataclass(value) and not isinstance(value, type)
