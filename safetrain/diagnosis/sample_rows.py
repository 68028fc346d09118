"""Follows a batch's samples through a traced pass, to tell whether row 3 of an activation is still sample 3.

A first dimension as long as the batch proves nothing: the model may have sorted, mixed or transposed its input.
"""

from __future__ import annotations

from collections.abc import Collection, Sequence
from dataclasses import dataclass
from typing import Any

from torch import Tensor

from .. import torch_private
from ..state import nests
from ..state.tensors import is_dense
from ..weak_table import WeakTable
from . import op_table
from .propagation import TracedOp


@dataclass(frozen=True)
class _RowLayout:
    """Where in a storage the samples lie, one after another."""

    count: int
    start: int
    stride: int

    def fits(self, view: Tensor) -> bool:
        """Whether the view has the samples in order along its first dimension, each in one or more rows."""
        if view.dim() == 0 or len(view) % self.count:
            return False
        rows_each = len(view) // self.count
        sizes = (rows_each, *view.shape[1:])
        first = view.storage_offset() - self.start
        last = first + sum((size - 1) * stride for size, stride in zip(sizes, view.stride(), strict=True))
        return view.stride(0) * rows_each == self.stride and 0 <= first <= last < self.stride


class SampleRows:
    """Knows which tensors of a pass have one sample after another along their first dimension. It reads no values."""

    def __init__(self, batches: Collection[Any]) -> None:
        self._layouts: WeakTable[list[_RowLayout]] = WeakTable()
        """For each storage that depends on the batch. An empty list means that the samples are mixed."""
        self._batches = batches

    def start(self) -> None:
        for batch in self._batches:
            count = nests.sample_count(batch)
            for tensor in filter(is_dense, nests.tensors_in(batch)):
                layouts = self._layouts.setdefault(tensor.untyped_storage(), [])
                if count and tensor.shape[:1] == (count,):
                    layouts.append(_layout_of(tensor, count))

    def follow(self, call: TracedOp) -> None:
        """Note what an op has done to the rows."""
        # A gradient has the rows of its forward tensor, so only the forward tensors need following.
        from_batch = self._from_batch(call, all_or_none=call.site.backward)
        if from_batch:
            for at, output in enumerate(filter(is_dense, call.results)):
                self._note(output, None if at else self._count_after(call, from_batch, output))

    def samples_in(self, call: TracedOp, marked: Tensor) -> list[int] | None:
        """The samples with marked elements in an op's result, before `follow`. None if unknown, or if it is all."""
        output = next(filter(is_dense, call.results), None)
        count = None if output is None else self._count_after(call, self._from_batch(call), output)
        if count is None or marked.dim() == 0 or len(marked) % count:
            return None
        samples: list[int] = marked.reshape(count, -1).any(1).nonzero().flatten().tolist()
        return samples if 0 < len(samples) < count else None

    def _from_batch(self, call: TracedOp, *, all_or_none: bool = False) -> list[Tensor]:
        if call.op.is_view or call.name == "unsafe_view" or op_table.ignores_values(call.name):
            return []
        found = []
        for tensor in filter(is_dense, call.tensors):
            if tensor.untyped_storage() in self._layouts:
                found.append(tensor)
            elif all_or_none:
                return []
        return found

    def _count_after(self, call: TracedOp, from_batch: list[Tensor], output: Tensor) -> int | None:
        """How many samples an op's first result has, if they are still in order."""
        counts = set(map(self._count_in, from_batch))
        if len(counts) != 1 or None in counts:
            return None
        return counts.pop() if _keeps_rows(call, from_batch, output) else None

    def _count_in(self, tensor: Tensor) -> int | None:
        return next((each.count for each in self._layouts[tensor.untyped_storage()] if each.fits(tensor)), None)

    def _note(self, output: Tensor, count: int | None) -> None:
        storage = output.untyped_storage()
        if storage.nbytes() <= output.element_size():  # One number, such as the loss, is the same for all rows.
            return
        if count is None:
            self._layouts[storage] = []
        else:
            self._layouts.setdefault(storage, [_layout_of(output, count)])


def _layout_of(tensor: Tensor, count: int) -> _RowLayout:
    return _RowLayout(count, int(tensor.storage_offset()), tensor.stride(0) * len(tensor) // count)


def _keeps_rows(call: TracedOp, from_batch: Sequence[Tensor], output: Tensor) -> bool:
    name = call.name
    if output.dim() == 0 or any(tensor.shape[:1] != output.shape[:1] for tensor in from_batch):
        return False
    if op_table.is_elementwise(call.op):
        # Broadcasting adds dimensions in front.
        return all(tensor.dim() == output.dim() for tensor in from_batch)
    if name == "matmul" and output.dim() > 2:  # One product for each row.
        return True
    if name in op_table.MIXED_ARGUMENT:
        mixed = [arg for arg in call.args if isinstance(arg, Tensor)][op_table.MIXED_ARGUMENT[name]]
        return not any(tensor is mixed for tensor in from_batch)
    dims = torch_private.argument(call.op, call.args, call.kwargs, ("dim", "dims"))
    if dims is not None:
        ndim = from_batch[0].dim() + (name == "stack")
        is_lookup = name.startswith("index_") and any(tensor is not call.tensors[0] for tensor in from_batch)
        return dims != [] and not is_lookup and not {0, -ndim} & set(nests.as_list(dims))
    return op_table.works_row_by_row(name)
