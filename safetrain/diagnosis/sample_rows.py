"""Follows a batch's samples through a traced pass, to tell whether row 3 of an activation is still sample 3.

A first dimension as long as the batch proves nothing: the model may have sorted, mixed or transposed its input.
"""

from __future__ import annotations

import weakref
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from typing import Any

from torch import Tensor

from .. import torch_private
from ..state import nests
from ..state.tensors import is_dense
from . import op_table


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
        self._layouts: weakref.WeakKeyDictionary[Any, list[_RowLayout]] = weakref.WeakKeyDictionary()
        """For each storage that depends on the batch. An empty list means that the samples are mixed."""
        self._count: int | None = None
        """The number of samples, if the latest op kept them in their rows."""
        self._batches = batches

    def start(self) -> None:
        for batch in self._batches:
            count = nests.sample_count(batch)
            for tensor in _with_storage(batch):
                layouts = self._layouts.setdefault(tensor.untyped_storage(), [])
                if count and tensor.shape[:1] == (count,):
                    layouts.append(_layout_of(tensor, count))

    def follow(self, op: Any, args: tuple[Any, ...], kwargs: dict[str, Any], result: Any, *, backward: bool) -> None:
        """Note what an op has done to the rows."""
        self._count = None
        name = op_table.name_of(op)
        if op.is_view or name == "unsafe_view" or op_table.ignores_values(name):
            return
        inputs = _with_storage((args, kwargs))
        from_batch = [tensor for tensor in inputs if tensor.untyped_storage() in self._layouts]
        outputs = _with_storage(result)
        if not from_batch or not outputs:
            return
        counts = {self._count_in(tensor) for tensor in from_batch}
        if len(counts) == 1 and _keeps_rows(op, name, args, kwargs, from_batch, outputs[0]):
            self._count = counts.pop()
        # A gradient has the rows of its forward tensor, so only the forward tensors need following.
        if backward and len(from_batch) < len(inputs):
            return
        for output in outputs:
            self._note(output, is_in_order=output is outputs[0])

    def samples_in(self, marked: Tensor) -> list[int] | None:
        """The samples that have marked elements in a result of the latest op. None if unknown, or if it is all."""
        if self._count is None or marked.dim() == 0 or len(marked) % self._count:
            return None
        samples: list[int] = marked.reshape(self._count, -1).any(1).nonzero().flatten().tolist()
        return samples if 0 < len(samples) < self._count else None

    def _count_in(self, tensor: Tensor) -> int | None:
        return next((each.count for each in self._layouts[tensor.untyped_storage()] if each.fits(tensor)), None)

    def _note(self, output: Tensor, *, is_in_order: bool) -> None:
        storage = output.untyped_storage()
        if storage.nbytes() <= output.element_size():  # One number, such as the loss, is the same for all rows.
            return
        if self._count is None or not is_in_order:
            self._layouts[storage] = []
        else:
            self._layouts.setdefault(storage, [_layout_of(output, self._count)])


def _with_storage(nest: Any) -> list[Tensor]:
    return [tensor for tensor in nests.tensors_in(nest) if is_dense(tensor)]


def _layout_of(tensor: Tensor, count: int) -> _RowLayout:
    return _RowLayout(count, int(tensor.storage_offset()), tensor.stride(0) * len(tensor) // count)


def _keeps_rows(
    op: Any,
    name: str,
    args: tuple[Any, ...],
    kwargs: dict[str, Any],
    from_batch: Sequence[Tensor],
    output: Tensor,
) -> bool:
    if output.dim() == 0 or any(tensor.shape[:1] != output.shape[:1] for tensor in from_batch):
        return False
    if op_table.is_elementwise(op):
        # Broadcasting adds dimensions in front.
        return all(tensor.dim() == output.dim() for tensor in from_batch)
    if name == "matmul" and output.dim() > 2:  # One product for each row.
        return True
    if name in op_table.MIXED_ARGUMENT:
        mixed = [arg for arg in args if isinstance(arg, Tensor)][op_table.MIXED_ARGUMENT[name]]
        return not any(tensor is mixed for tensor in from_batch)
    dims = torch_private.argument(op, args, kwargs, ("dim", "dims"))
    if dims is not None:
        ndim = from_batch[0].dim() + (name == "stack")
        is_lookup = name.startswith("index_") and any(tensor is not args[0] for tensor in from_batch)
        return dims != [] and not is_lookup and not {0, -ndim} & set(nests.as_list(dims))
    return op_table.works_row_by_row(name)
