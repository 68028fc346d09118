"""Which items of a data set each batch of a loader was made of."""

from __future__ import annotations

import collections
import contextlib
import contextvars
import dataclasses
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import DataLoader, IterableDataset, default_collate

from ... import torch_private
from ...state import nests
from ..distributed.placement import to_device


@dataclasses.dataclass
class IndexedBatch:
    """A batch with the data set's indices that went into it. They are None if the loader does not show them."""

    batch: Any
    indices: Sequence[Any] | None = None
    loader: Any = None
    _versions: list[tuple[Tensor, int]] = dataclasses.field(default_factory=list)

    def on(self, device: torch.device) -> IndexedBatch:
        """The same on the device, with a note of the tensors that the loop hands out."""
        batch = to_device(self.batch, device)
        if self.indices is None:
            return IndexedBatch(batch)
        # A tensor from inference mode has no version counter.
        tensors = [tensor for tensor in nests.tensors_in(batch) if not tensor.is_inference()]
        versions = list(zip(tensors, torch_private.versions(tensors), strict=True))
        return IndexedBatch(batch, self.indices, self.loader, versions)

    def holds(self, tensor: Tensor) -> bool:
        return any(tensor is own for own, _ in self._versions)

    def has_a_row_for_each_index(self, tensor: Tensor) -> bool:
        """Only torch's collate function is known not to sort, filter or join. A write since may have moved rows."""
        is_unchanged = any(tensor is own and torch_private.versions([own]) == [then] for own, then in self._versions)
        is_stacked = getattr(self.loader, "collate_fn", None) is default_collate
        return is_unchanged and is_stacked and not tensor.is_nested and tensor.shape[:1] == (len(self.indices or ()),)


batches_in_use: contextvars.ContextVar[Sequence[IndexedBatch]] = contextvars.ContextVar("batches_in_use", default=())
"""The batches of the present training step, or the present validation batch. The user's code lies in between."""


class IndexedLoader:
    """Gives a loader's batches as `IndexedBatch`. The loader draws the same order and random numbers as without."""

    def __init__(self, loader: Any) -> None:
        self._loader = loader

    def __len__(self) -> int:
        return len(self._loader)

    def __iter__(self) -> Iterator[IndexedBatch]:
        if _follows_its_sampler(self._loader):
            return _with_sampled_indices(self._loader)
        return map(self._with_declared_indices, self._loader)

    def _with_declared_indices(self, batch: Any) -> IndexedBatch:
        if isinstance(batch, IndexedBatch):  # The ranks deal out the batches of one `IndexedLoader`.
            return batch
        return IndexedBatch(batch, _copied(getattr(self._loader, "last_batch_indices", None)), self._loader)


def _follows_its_sampler(loader: Any) -> bool:
    """Whether it gives one batch for each draw from its sampler, in that order."""
    if not isinstance(loader, DataLoader) or isinstance(loader.dataset, IterableDataset):
        return False
    iterates_as_torch_does = all(
        getattr(type(loader), name, None) is getattr(DataLoader, name, None)
        for name in ("__iter__", "_get_iterator", "_index_sampler")
    )
    return iterates_as_torch_does and (loader.in_order or not loader.num_workers)


def _with_sampled_indices(loader: DataLoader[Any]) -> Iterator[IndexedBatch]:
    is_batched = loader.batch_sampler is not None
    name = "batch_sampler" if is_batched else "sampler"
    recorder = _SamplerRecorder(getattr(loader, name), is_batched=is_batched)
    # The iterator takes its sampler as it starts, so the loader is left as it was.
    with _replaced(loader, name, recorder):
        persistent = vars(loader).get("_iterator")
        with _replaced(persistent, "_index_sampler", recorder):
            batches = iter(loader)
    if vars(batches).get("_index_sampler") is recorder:
        vars(batches)["_index_sampler"] = recorder.sampler
    return map(lambda batch: IndexedBatch(batch, recorder.oldest(), loader), batches)  # noqa: C417


@contextlib.contextmanager
def _replaced(owner: Any, name: str, value: Any) -> Iterator[None]:
    """Set an attribute, if it is there. A DataLoader refuses plain assignment."""
    attributes = getattr(owner, "__dict__", {})
    if name not in attributes:
        yield
        return
    original = attributes[name]
    attributes[name] = value
    try:
        yield
    finally:
        attributes[name] = original


class _SamplerRecorder:
    """Passes a sampler's draws on, and keeps those whose batches the workers have not delivered yet."""

    def __init__(self, sampler: Any, *, is_batched: bool) -> None:
        self.sampler = sampler
        self._is_batched = is_batched
        self._waiting: collections.deque[Sequence[Any] | None] = collections.deque()

    def __iter__(self) -> Iterator[Any]:
        return map(self._recorded, self.sampler)

    def _recorded(self, draw: Any) -> Any:
        # Without batching, a draw is one key, or a list of them that the data set itself makes a batch of.
        is_one_key = not self._is_batched and not isinstance(draw, (list, range)) and not getattr(draw, "ndim", 0)
        self._waiting.append([draw] if is_one_key else _copied(draw))
        return draw

    def oldest(self) -> Sequence[Any] | None:
        return self._waiting.popleft() if self._waiting else None


def _copied(indices: Any) -> list[Any] | None:
    """A sampler may fill the same list again. An iterator is left for the loader to use up."""
    if isinstance(indices, (list, tuple, range)):
        return list(indices)
    is_on_host = isinstance(indices, np.ndarray) or (isinstance(indices, Tensor) and indices.is_cpu)
    return indices.tolist() if is_on_host and indices.ndim == 1 else None
