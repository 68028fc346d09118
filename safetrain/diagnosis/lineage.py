"""How each tensor of a traced pass came about: ops, sizes and constants, with no tensor kept alive."""

from __future__ import annotations

import math
from collections import deque
from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from ..state.tensors import peak, values_of
from ..weak_table import WeakTable
from . import op_table
from .propagation import TracedOp
from .sites import Site


@dataclass(frozen=True, eq=False)
class Operand:
    """The argument with which an op can reach a pole."""

    lineage: Lineage
    lowest: float
    nearest_zero: float
    """Its smallest magnitude."""


@dataclass(eq=False, slots=True)
class Lineage:
    """One tensor's origin: the op that made it and the lineages of that op's inputs, or its name if no op did."""

    dtype: torch.dtype
    peak: float
    """The largest magnitude. It is not finite if some element is not."""
    op: str | None = None
    site: Site = field(default_factory=Site)
    parents: tuple[Lineage, ...] = field(default=(), repr=False)
    numbers: tuple[float, ...] = ()
    """The op's scalar arguments."""
    is_scalar: bool = False
    critical: Operand | None = None
    closest_pair: float | None = None
    """For a decomposition, the least gap between two values of one matrix, as a share of its largest."""
    name: str | None = None
    """The batch entry or weight, for a tensor that no op made."""
    module: str | None = None
    """The module that owns it, if it is a weight."""

    def ancestry(self, through: Callable[[Lineage], bool]) -> Iterator[Lineage]:
        """This lineage and those behind it, nearest first, going only `through` the ones that are accepted."""
        queue = deque([self])
        seen = {self}
        while queue:
            each = queue.popleft()
            yield each
            if through(each):
                queue.extend(parent for parent in each.parents if parent not in seen)
                seen.update(each.parents)

    def behind(self, ops: Collection[str]) -> Iterator[Lineage]:
        """The ancestry that is reached through `ops` alone."""
        return self.ancestry(lambda each: each.op in ops)


class Lineages:
    """Records the lineage of every storage that a pass has touched."""

    def __init__(self) -> None:
        self._of_storage: WeakTable[Lineage] = WeakTable()
        self._of_forward_op: dict[int, Lineage] = {}
        self.weights: list[Lineage] = []

    def find(self, values: Tensor) -> Lineage | None:
        return self._of_storage.get(values.untyped_storage())

    def of(self, values: Tensor) -> Lineage:
        """Its lineage, which starts here if no op that was seen made it."""
        return self.find(values) or self.start(values)

    def known(self, tensors: Sequence[Any]) -> tuple[Lineage, ...]:
        """The lineages that `tensors` have already. It reads nothing from the device."""
        found = (self.find(values) for values in map(values_of, tensors) if values is not None)
        return tuple(lineage for lineage in found if lineage is not None)

    def start(self, values: Tensor, name: str | None = None, module: str | None = None) -> Lineage:
        """Begin the lineage of a tensor that no op made. Only a weight has a `module`."""
        lineage = Lineage(values.dtype, peak(values), is_scalar=values.numel() == 1, name=name, module=module)
        if module is not None:
            self.weights.append(lineage)
        return self.assign(values, lineage)

    def assign(self, values: Tensor, lineage: Lineage) -> Lineage:
        self._of_storage[values.untyped_storage()] = lineage
        return lineage

    def record(self, call: TracedOp, outputs: Sequence[Tensor]) -> list[Lineage]:
        """Give each of an op's `outputs` its lineage."""
        op = call.name
        site = call.site
        parents = tuple([self.of(values) for values in map(values_of, call.inputs) if values is not None])
        numbers = tuple([float(arg) for arg in (*call.args, *call.kwargs.values()) if type(arg) in (int, float)])
        critical = self._critical(op, call.args) if op in op_table.CRITICAL_ARGUMENT and not site.is_derived else None
        made = []
        for values in outputs:
            lineage = Lineage(values.dtype, peak(values), op, site, parents, numbers, values.numel() == 1, critical)
            made.append(self.assign(values, lineage))
        if made and not site.backward:
            self._of_forward_op[site.number] = made[0]
            if op in op_table.SPECTRUM and len(outputs) > 1:
                made[0].closest_pair = _closest_pair(outputs[op_table.SPECTRUM[op]])
        return made

    def forward_of(self, lineage: Lineage) -> Lineage | None:
        """The forward op that one of torch's derivatives belongs to. An op that the user wrote is its own."""
        return self._of_forward_op.get(lineage.site.number) if lineage.site.is_derived else lineage

    def is_sole_call(self, site: Site) -> bool:
        """Whether its op ran nowhere else inside its module."""
        alike = (each.site for each in self._of_forward_op.values() if each.site.op == site.op)
        return all(other.is_same_call(site) for other in alike if site.module in (None, *other.modules))

    def _critical(self, op: str, args: Sequence[Any]) -> Operand | None:
        values = values_of(args[op_table.CRITICAL_ARGUMENT[op]])
        if values is None or (op == "pow" and isinstance(args[1], (int, float)) and _is_whole_power(args[1])):
            return None
        known = values.nan_to_num(math.inf)
        return Operand(self.of(values), float(known.amin()), float(known.abs_().amin()))


def _is_whole_power(exponent: float) -> bool:
    return exponent >= 0 and float(exponent).is_integer()


def _closest_pair(spectrum: Tensor) -> float | None:
    if spectrum.dim() == 0 or spectrum.shape[-1] < 2:
        return None
    return float((spectrum.diff().abs() / spectrum.abs().amax(-1, keepdim=True)).nan_to_num(0.0).amin())
