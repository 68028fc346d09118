"""Snapshot and restore: buffers and batches."""

from __future__ import annotations

import inspect
import marshal
import operator
from collections.abc import Iterable
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from ... import torch_private
from .. import nests
from ..tensors import by_kind, is_dense

_OBJECT_DEPTH = 2  # Enough for a batch class and its storage, and too little to wander into a data set.


class TensorCopies:
    """Reusable copies of some tensors' values, made with one kernel for each device and dtype."""

    def __init__(self) -> None:
        self._layout: list[Any] = []
        self._groups: list[tuple[list[Tensor], list[Tensor]]] = []

    def capture(self, tensors: list[Tensor]) -> None:
        if not (tensors or self._groups):
            return
        layout = [(id(tensor), tensor.data_ptr(), tensor.shape, tensor.dtype) for tensor in tensors]
        if layout != self._layout:
            groups = [[tensors[index] for index in group] for group in by_kind(tensors)]
            self._groups = [(group, [torch.empty_like(tensor) for tensor in group]) for group in groups]
            self._layout = layout
        for group, copies in self._groups:
            with torch.no_grad():
                torch_private.foreach_copy_(copies, group)

    def by_id(self) -> dict[int, Tensor]:
        """The captured value of each tensor, by the tensor's `id`."""
        return {id(t): copy for group, copies in self._groups for t, copy in zip(group, copies, strict=True)}

    def restore(self) -> None:
        for group, copies in self._groups:
            for tensor, copy in zip(group, copies, strict=True):
                if tensor.shape != copy.shape or tensor.dtype != copy.dtype:
                    tensor.data = copy.clone()
                elif 0 not in tensor.stride():  # An expanded tensor cannot be written, so it has not changed.
                    # Through .data, so that a graph which saved the tensor stays valid.
                    tensor.data.copy_(copy)


class BufferSnapshot:
    """A reusable copy of the buffers of some modules."""

    def __init__(self, modules: Iterable[nn.Module]) -> None:
        self._modules = list(modules)
        self._tables = [torch_private.own_buffers(module) for module in self._modules]
        self._bound: list[tuple[int, str, Tensor | None]] = []
        self._uninitialized: set[int] = set()
        self._sorted: tuple[list[Tensor | None], list[Tensor]] = [], []
        self.copies = TensorCopies()

    def live(self) -> list[tuple[int, str, Tensor | None]]:
        """Each buffer as it is bound now: its module's position, its name, the tensor."""
        return [(at, name, buffer) for at, table in enumerate(self._tables) if table for name, buffer in table.items()]

    def dense(self) -> list[Tensor]:
        """Those that are bound now and whose values lie plainly in memory."""
        if not any(self._tables):
            return []
        buffers = [buffer for table in filter(None, self._tables) for buffer in table.values()]
        earlier = self._sorted[0]
        # A lazy buffer becomes dense in place. Any other stays what it is.
        if self._uninitialized or len(buffers) != len(earlier) or not all(map(operator.is_, buffers, earlier)):
            self._sorted = buffers, [buffer for buffer in buffers if is_dense(buffer) and buffer is not None]
        return self._sorted[1]

    def capture(self) -> None:
        if not (self._bound or any(self._tables)):
            return
        self._bound = self.live()
        dense = self.dense()
        self.copies.capture(dense)
        others = self._bound if len(dense) < len(self._bound) else ()
        self._uninitialized = {at for at, _, buffer in others if isinstance(buffer, nn.UninitializedBuffer)}

    def changed(self) -> list[tuple[int, str]]:
        """Those that differ from the capture, but for norm layers', which always do. It reads the device."""
        copies = self.copies.by_id()
        now = {(at, name): buffer for at, name, buffer in self.live()}
        changed = []
        for at, name, old in self._bound:
            if hasattr(self._modules[at], "track_running_stats"):
                continue
            is_written = old is not None and id(old) in copies and not torch.equal(old, copies[id(old)])
            if is_written or now.get((at, name)) is not old:
                changed.append((at, name))
        return changed

    def restore(self) -> None:
        for at, name, buffer in self._bound:
            if not self._is_regrown_cache(at, name, buffer):
                self._tables[at][name] = buffer
        for at in self._uninitialized:  # A lazy norm layer had no statistics to copy yet.
            getattr(self._modules[at], "reset_running_stats", lambda: None)()
        self.copies.restore()

    def _is_regrown_cache(self, at: int, name: str, old: Tensor | None) -> bool:
        # A cache's size is usually kept in a Python attribute too, which is not put back.
        new = dict(self._tables[at].items()).get(name)
        if new is None or new is old or torch_private.is_persistent(self._modules[at], name):
            return False
        return (old is None or old.shape != new.shape) and not bool(new.isnan().any())


class BatchSnapshot:
    """Notices what a loss function changes in its batches, and undoes it.

    Undoing a change to a tensor takes `copy`, and so does even noticing one to a NumPy array.
    """

    def __init__(self, batches: Any, *, copy: bool) -> None:
        self._containers: list[tuple[Any, list[tuple[Any, Any]]]] = []
        self._tensors: list[Tensor] = []
        self._arrays: list[tuple[Any, Any]] = []
        self._plain: list[tuple[Any, bytes]] = []
        self._copy = copy
        self._note(batches, _OBJECT_DEPTH)
        self._versions = torch_private.versions(self._tensors)
        self._copies = [tensor.detach().clone() for tensor in self._tensors] if copy else None
        self._was_changed = False

    def _note(self, nest: Any, objects_left: int) -> None:
        if isinstance(nest, Tensor):
            if not nest.is_inference():
                self._tensors.append(nest)
        elif isinstance(nest, np.ndarray):
            if self._copy and nest.flags.writeable and nest.dtype.kind in "biuf":
                self._arrays.append((nest, nest.copy()))
        elif packed := nests.packed(nest):
            self._plain.append((nest, packed))
        elif items := nests.children(nest):
            self._containers.append((nest, items))
            for _, child in items:
                self._note(child, objects_left)
        elif objects_left and hasattr(nest, "__dict__") and not (callable(nest) or inspect.ismodule(nest)):
            self._note(vars(nest), objects_left - 1)

    def _changed_arrays(self) -> list[tuple[Any, Any]]:
        return [(array, copy) for array, copy in self._arrays if not np.array_equal(array, copy, equal_nan=True)]

    @property
    def changed(self) -> bool:
        is_written = self._was_changed or torch_private.versions(self._tensors) != self._versions
        return is_written or bool(self._arrays and self._changed_arrays())

    @property
    def spoiled(self) -> bool:
        return self._copies is None and self.changed

    def restore(self) -> None:
        self._was_changed = self.changed
        for container, items in self._containers:
            nests.assign(container, items)
        for container, packed in self._plain:
            if nests.packed(container) != packed:
                _refill(container, marshal.loads(packed))
        for array, original in self._changed_arrays():
            array[...] = original
        if self._copies is None:
            return
        now = torch_private.versions(self._tensors)
        for tensor, copy, before, after in zip(self._tensors, self._copies, self._versions, now, strict=True):
            if before == after:
                continue
            if tensor.grad_fn is not None and not torch_private.is_view(tensor):
                tensor.detach_()  # The in-place op tied it to a graph that is gone.
            if tensor.shape == copy.shape:
                tensor.detach().copy_(copy)
            else:
                tensor.data = copy.clone()


def _refill(container: Any, original: Any) -> None:
    if isinstance(container, tuple):
        for part, original_part in zip(container, original, strict=True):
            _refill(part, original_part)
    else:
        nests.assign(container, nests.children(original))
