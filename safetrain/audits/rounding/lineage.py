"""Where each value of a pass was rounded, and what is then done with it. It never touches the device."""

from __future__ import annotations

import enum
import weakref
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from ...diagnosis import op_table
from ...diagnosis.sites import Site
from ...state.modules import named_state
from ...state.tensors import HALF
from .samples import is_plain

_MOST_ROOTS = 8
_MOST_VISITS = 64
"""A fault is local, and a residual stream is a chain of elementwise ops that goes back to the first layer."""


class Made(enum.Enum):
    """How a value came about."""

    STORED = enum.auto()
    """It was in half precision before the pass."""
    CAST = enum.auto()
    """From full precision."""
    MOVED = enum.auto()
    ELEMENTWISE = enum.auto()
    MIXED = enum.auto()
    """By a product, a reduction or any other op."""


class Place(NamedTuple):
    """An op, in terms that hold for a replay in another precision too."""

    op: str
    file: str | None
    line: int | None
    module: str | None
    columns: tuple[int | None, ...]
    """They tell the ops of one line apart."""


class RoundedOperand(NamedTuple):
    place: Place
    position: int


@dataclass(eq=False)
class Value:
    """A tensor that is in half precision, or was computed from one."""

    made: Made
    site: Site
    half: torch.dtype
    rounded_here: bool
    parents: tuple[Value, ...] = ()
    name: str | None = None
    """For a stored value, the buffer or attribute that holds it."""
    uses: dict[RoundedOperand, Site] = field(default_factory=dict)
    """The ops that compute with it, or with its moved elements."""
    magnified: bool = False
    """Whether it reaches a divisor, a root or a logarithm, where its smallest elements count most."""
    _roots: tuple[Value, ...] = field(default=(), init=False)

    def __post_init__(self) -> None:
        if self.made is Made.MOVED:
            self._roots = tuple(dict.fromkeys(root for parent in self.parents for root in parent.roots))[:_MOST_ROOTS]

    @property
    def roots(self) -> tuple[Value, ...]:
        """The values whose elements it holds."""
        return self._roots or (self,)

    @property
    def holds_a_rounded_sum(self) -> bool:
        return any(root.rounded_here and root.site.op in op_table.ADDITIONS for root in self.roots)

    def ancestry(self, mixings: int = 1) -> Iterator[Value]:
        """Itself and what it was computed from, nearest first, going back as far as that many mixing ops."""
        queue = [(self, mixings)]
        seen = {self}
        for value, left in queue:
            yield value
            if value.made is Made.MIXED:
                left -= 1
            if left > 0 and len(seen) < _MOST_VISITS * mixings:
                queue += [(parent, left) for parent in value.parents if parent not in seen]
                seen.update(value.parents)


class RoundingLineage:
    """The `Value` in each storage, so that it follows views and in-place ops."""

    def __init__(self, paths: dict[str, nn.Module]) -> None:
        self._paths = paths
        self._values: weakref.WeakKeyDictionary[Any, Value] = weakref.WeakKeyDictionary()
        self._weights: weakref.WeakSet[Any] = weakref.WeakSet()
        self._names: weakref.WeakKeyDictionary[Any, str] = weakref.WeakKeyDictionary()
        for name, tensor in self.held_tensors():
            self._names[tensor.untyped_storage()] = name
            if isinstance(tensor, nn.Parameter):
                self._weights.add(tensor.untyped_storage())

    def held_tensors(self) -> Iterator[tuple[str, Tensor]]:
        """The half-precision parameters, buffers and plain attributes of the modules, as they are bound now."""
        state = [(name, tensor) for _, name, tensor in named_state(self._paths)]
        for path, module in self._paths.items():
            state += [(f"{path}.{key}".lstrip("."), each) for key, each in vars(module).items() if type(each) is Tensor]
        return ((name, tensor) for name, tensor in state if tensor.dtype in HALF and is_plain(tensor))

    def name_of(self, tensor: Tensor) -> str | None:
        return self._names.get(tensor.untyped_storage())

    def is_weight(self, tensor: Tensor) -> bool:
        """A weight is not an approximation of anything, whatever its dtype."""
        return isinstance(tensor, nn.Parameter) or tensor.untyped_storage() in self._weights

    def of(self, tensor: Any, site: Site) -> Value | None:
        """None for what half precision has not touched. `site` is the op that asks."""
        if not is_plain(tensor) or not tensor.is_floating_point():
            return None
        storage = tensor.untyped_storage()
        if storage not in self._values and tensor.dtype in HALF and not self.is_weight(tensor):
            self._values[storage] = Value(Made.STORED, site, tensor.dtype, True, name=self.name_of(tensor))
        return self._values.get(storage)

    def record(self, output: Tensor, made: Made, site: Site, parents: list[Value]) -> Value | None:
        """Note what an op put out."""
        is_half = output.dtype in HALF
        if not output.is_floating_point() or not (is_half or parents):
            return None
        half = output.dtype if is_half else parents[0].half
        value = Value(made, site, half, is_half and made is not Made.MOVED, tuple(parents))
        self._values[output.untyped_storage()] = value
        return value
