"""How one op passes the labels of its non-finite inputs on to its output, and which elements it spoiled itself."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from .. import torch_private
from ..incidents import advice
from ..state import nests
from ..state.tensors import broadcasts_to
from . import op_table
from .origins import BY_SUSPICION, Cause, Labels, Origin, Origins, Sources, likeliest, main_label
from .sites import Site

_CHEAP_TO_COPY = 2**14  # Elements. Up to here an op's launch costs more than its work.


class TracedOp:
    """One op with its arguments."""

    def __init__(self, op: Any, args: tuple[Any, ...], kwargs: dict[str, Any], site: Site) -> None:
        self.op = op
        self.args = args
        self.kwargs = kwargs
        self.site = site
        self.name = op_table.name_of(op)
        self.tensors = nests.tensors_in((*args, *kwargs.values()))
        """All that it is given."""
        written = torch_private.written_arguments(op, args, kwargs)
        if self.name == "batch_norm":  # It updates its running statistics without declaring it.
            written += args[3:5]
        self.written = nests.tensors_in(written) if written else []
        """The tensors that it changes in place."""
        uses_all = not (kwargs or self.name in op_table.OVERWRITES or op_table.ignores_values(self.name))
        self.inputs = self.tensors if uses_all else self._inputs()
        """The tensors whose values it uses."""
        self.results: list[Tensor] = []

    def _inputs(self) -> list[Tensor]:
        if op_table.ignores_values(self.name):
            return []
        ignores_first = self.name in op_table.OVERWRITES or self.kwargs.get("beta") == 0
        named = [value for key, value in self.kwargs.items() if key != "out"]
        return nests.tensors_in((*self.args[ignores_first:], *named))

    def keep_inputs(self, keep: Callable[[Tensor], Tensor]) -> None:
        """Put copies in `args` and `inputs`, for those that it is about to change."""
        changed = set(map(id, self.written)) & set(map(id, self.inputs))
        self.args = nests.map_tensors(lambda tensor: keep(tensor) if id(tensor) in changed else tensor, self.args)
        self.inputs = self._inputs()

    def is_elementwise(self, output: Tensor) -> bool:
        return op_table.is_elementwise(self.op) and _broadcast(self.inputs, output)

    def labels_of(self, output: Tensor, sources: Sources, origins: Origins, newborn: Callable[[Tensor], int]) -> Labels:
        """The labels of a non-finite `output`. `newborn` labels the elements that no source explains."""
        elementwise = self.is_elementwise(output)
        sources = [source for source in sources if self._counts(source, origins, elementwise)]
        sources += self._constants(origins)
        if elementwise and (label := _sole_cause(output, sources)):
            return label
        if elementwise:
            labels = _inherited(output, self._selected(sources))
            born = _non_finite(output).logical_and_(labels == 0)
            return _simplified(labels.masked_fill_(born, newborn(born)) if bool(born.any()) else labels)
        has_several_labels = len(sources) > 1 or any(isinstance(each, Tensor) for _, each in sources)
        if self.name in op_table.REARRANGEMENTS and has_several_labels:
            as_labels = functools.partial(_as_labels, origins)
            return _simplified(self.op(*nests.map_tensors(as_labels, self.args), **self.kwargs))
        has_nan = bool(output.isnan().any())
        label = likeliest(sources, nan_counts=has_nan)
        if label > 0 or (label < 0 and not has_nan):
            return label
        return newborn(output.isnan() if label else _non_finite(output))

    def _counts(self, source: tuple[Tensor, Labels], origins: Origins, elementwise: bool) -> bool:
        """Note that this op uses a source, and say whether it can be the cause of the op's output."""
        label = main_label(*source)
        if not label:
            return True
        origin = origins[label]
        origin.site = origin.site or self.site
        if not self.site.backward:
            origin.is_used = True
            origin.is_masked = origin.is_masked or self._masks(source[0])
        # What a kernel kept for its own backward, such as attention's padded logsumexp, is no fault.
        return elementwise or origin.is_used or not origin.is_side_output

    def _masks(self, values: Tensor) -> bool:
        """Whether this op multiplies by ones and zeros, with a zero for each non-finite value."""
        if self.name != "mul":
            return False
        others = [tensor for tensor in self.inputs if tensor is not values and tensor.device == values.device]
        if len(others) != 1 or not _broadcast(others, values):
            return False
        kept = others[0] != 0
        is_a_mask = bool((others[0] == kept).all()) and bool(kept.any())
        return is_a_mask and not bool(_non_finite(values).logical_and_(kept).any())

    def _constants(self, origins: Origins) -> Sources:
        found: Sources = []
        for number in self.args:
            if isinstance(number, float) and not math.isfinite(number):
                cause = Cause("invalid_operation", f"It brings in the constant {number}.", advice.FINITE_CONSTANT)
                origin = Origin(cause, self.site.phase, self.site, is_specific=True)
                found.append((torch.tensor(number), origins.label(origin, self.site, constant=math.isinf(number))))
        return found

    def _selected(self, sources: Sources) -> Sources:
        """The sources without the elements that a selecting op leaves out."""
        args = self.args
        if self.name == "where":
            return [(v.where(args[0] if v is args[1] else ~args[0], 0.0), labels) for v, labels in sources]
        if self.name == "masked_fill":
            chosen = [(v.to(args[1].device), ~args[1] if v is args[0] else args[1], labels) for v, labels in sources]
            return [(values.where(mask, 0.0), labels) for values, mask, labels in chosen]
        return sources


def _as_labels(origins: Origins, tensor: Tensor) -> Tensor:
    if not tensor.is_floating_point():
        return tensor
    labels = origins.labels_of(tensor)
    return _non_finite(tensor).to(torch.int16) * (0 if labels is None else labels)


def _broadcast(tensors: list[Tensor], output: Tensor) -> bool:
    return all(
        not each.is_complex() and each.layout == torch.strided and broadcasts_to(each, output) for each in tensors
    )


def _simplified(labels: Tensor) -> Labels:
    """One label in place of a tensor of them, if that says the same."""
    low = int(labels.min())
    high = int(labels.max())
    only = high or low
    return only if bool(((labels == only) | (labels == 0)).all()) else labels


def _sole_cause(output: Tensor, sources: Sources) -> int:
    """The one fault that explains all of an elementwise op's output, or 0. It needs far less memory than labels."""
    labels = {labels if isinstance(labels, int) else 0 for _, labels in sources}
    if len(labels) != 1 or min(labels) <= 0:
        return 0
    unexplained = _non_finite(output)
    for values, _ in sources:
        unexplained.masked_fill_(_non_finite(values).to(output.device), False)
    return 0 if bool(unexplained.any()) else min(labels)


def _non_finite(values: Tensor) -> Tensor:
    """Like `~isfinite`, which would allocate a copy of the values."""
    if values.numel() <= _CHEAP_TO_COPY:
        return (values - values).bool()
    return values.isnan().logical_or_(values.isposinf()).logical_or_(values.isneginf())


def _inherited(output: Tensor, sources: Sources) -> Tensor:
    """The labels of an elementwise op's output. Non-finite elements left at 0 were born in the op."""
    result = torch.zeros(output.shape, dtype=torch.int16, device=output.device)
    for test in BY_SUSPICION:
        for values, labels in sources:
            offered = test(values).to(output.device) & (result <= 0)
            if isinstance(labels, int):
                result.masked_fill_(offered, labels)
            else:
                result = torch.where(offered, labels.to(output.device), result)
    # A mask's infinity is innocent. The op that turns it into NaN is not.
    return result.masked_fill_(~_non_finite(output) | (output.isnan() & (result < 0)), 0)
