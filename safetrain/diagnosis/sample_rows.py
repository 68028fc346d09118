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
            for tensor in _with_storage(batch):
                layouts = self._layouts.setdefault(tensor.untyped_storage(), [])
                if count and tensor.shape[:1] == (count,):
                    layouts.append(_layout_of(tensor, count))

    def follow(self, op: Any, args: tuple[Any, ...], kwargs: dict[str, Any], result: Any, *, backward: bool) -> None:
        """Note what an op has done to the rows."""
        # A gradient has the rows of its forward tensor, so only the forward tensors need following.
        from_batch = self._from_batch(op, args, kwargs, all_or_none=backward)
        outputs = _with_storage(result) if from_batch else []
        for output in outputs:
            self._note(
                output, self._count_after(op, args, kwargs, from_batch, output) if output is outputs[0] else None
            )

    def samples_in(
        self, op: Any, args: tuple[Any, ...], kwargs: dict[str, Any], result: Any, marked: Tensor
    ) -> list[int] | None:
        """The samples with marked elements in an op's result, before `follow`. None if unknown, or if it is all."""
        outputs = _with_storage(result)
        count = self._count_after(op, args, kwargs, self._from_batch(op, args, kwargs), outputs[0]) if outputs else None
        if count is None or marked.dim() == 0 or len(marked) % count:
            return None
        samples: list[int] = marked.reshape(count, -1).any(1).nonzero().flatten().tolist()
        return samples if 0 < len(samples) < count else None

    def _from_batch(
        self, op: Any, args: tuple[Any, ...], kwargs: dict[str, Any], *, all_or_none: bool = False
    ) -> list[Tensor]:
        name = op_table.name_of(op)
        if op.is_view or name == "unsafe_view" or op_table.ignores_values(name):
            return []
        found = []
        for tensor in filter(is_dense, nests.tensors_in((*args, *kwargs.values()))):
            if tensor.untyped_storage() in self._layouts:
                found.append(tensor)
            elif all_or_none:
                return []
        return found

    def _count_after(
        self, op: Any, args: tuple[Any, ...], kwargs: dict[str, Any], from_batch: list[Tensor], output: Tensor
    ) -> int | None:
        """How many samples an op's first result has, if they are still in order."""
        counts = set(map(self._count_in, from_batch))
        if len(counts) != 1 or None in counts:
            return None
        return counts.pop() if _keeps_rows(op, args, kwargs, from_batch, output) else None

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


def _with_storage(nest: Any) -> list[Tensor]:
    return [tensor for tensor in nests.tensors_in(nest) if is_dense(tensor)]


def _layout_of(tensor: Tensor, count: int) -> _RowLayout:
    return _RowLayout(count, int(tensor.storage_offset()), tensor.stride(0) * len(tensor) // count)


def _keeps_rows(
    op: Any, args: tuple[Any, ...], kwargs: dict[str, Any], from_batch: Sequence[Tensor], output: Tensor
) -> bool:
    name = op_table.name_of(op)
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
