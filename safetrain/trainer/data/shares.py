"""Gives each rank its share of a loader, and puts batches on the device."""

from __future__ import annotations

import contextlib
import itertools
import math
from collections.abc import Iterable, Iterator
from typing import Any

import torch
from accelerate.data_loader import BatchSamplerShard
from torch.utils.data import BatchSampler, DataLoader, DistributedSampler, IterableDataset, SequentialSampler

from ...state.snapshots.random_state import RandomState, random_state_kept, seed_all
from ..distributed.lockstep import collectives_refused
from ..distributed.processes import Processes
from ..signals import StopSignals
from .indices import IndexedLoader, batches_in_use

_CARRIED_OVER = (
    "num_workers collate_fn pin_memory timeout worker_init_fn multiprocessing_context prefetch_factor "
    "persistent_workers"
)


def length_of(loader: Any) -> int | None:
    """The number of batches, or None for a stream."""
    try:
        return len(loader)
    except TypeError:
        return None


def samplers_of(loader: Any) -> list[Any]:
    """The loader and those of its parts that may shuffle."""
    batch_sampler = getattr(loader, "batch_sampler", None)
    parts = (loader, getattr(loader, "sampler", None), batch_sampler, getattr(batch_sampler, "sampler", None))
    return list({id(part): part for part in parts if part is not None}.values())


def generators_of(loader: Any) -> list[torch.Generator]:
    found = (getattr(part, "generator", None) for part in samplers_of(loader))
    return [generator for generator in found if isinstance(generator, torch.Generator)]


def share_of(loader: Any, processes: Processes, *, even: bool) -> Any:
    """`even` gives all ranks the same number of batches, as training needs. Otherwise each sample comes once."""
    if processes.size == 1:
        return loader
    if hasattr(loader, "set_rank"):
        loader.set_rank(processes.rank, processes.size, even=even)
        return loader
    sharded_already = any(isinstance(part, DistributedSampler) for part in samplers_of(loader))
    can_rebuild = type(loader) is DataLoader and not isinstance(loader.dataset, IterableDataset)
    if sharded_already and (even or not can_rebuild or loader.batch_size is None):
        return loader
    for generator in generators_of(loader):
        generator.set_state(processes.gather(generator.get_state())[0])
    if not can_rebuild or loader.batch_sampler is None:
        return _InStep(_Dealt(IndexedLoader(loader), processes, even=even), processes)
    # A DistributedSampler repeats samples to fill the ranks, which would bias validation.
    batches = loader.batch_sampler
    if sharded_already:
        batches = BatchSampler(SequentialSampler(loader.dataset), loader.batch_size, drop_last=False)
    if even and getattr(batches, "batch_size", None) is not None:
        mine = BatchSamplerShard(batches, processes.size, processes.rank)
    else:
        mine = _Dealt(batches, processes, even=even)
    # Only the order is shared. Workers take their seeds from each rank's own random state.
    options = {name: getattr(loader, name) for name in _CARRIED_OVER.split()}
    return DataLoader(loader.dataset, batch_sampler=_InStep(mine, processes), **options)


class _Dealt:
    """Every nth item. With `even`, a last round that is short is filled from the first."""

    def __init__(self, items: Iterable[Any], processes: Processes, *, even: bool) -> None:
        self._items = items
        self._rank = processes.rank
        self._size = processes.size
        self._even = even

    def __len__(self) -> int:
        return len(range(0 if self._even else self._rank, len(self._items), self._size))  # type: ignore[arg-type]

    def __iter__(self) -> Iterator[Any]:
        items = iter(self._items)
        first_round = None
        while this_round := list(itertools.islice(items, self._size)):
            first_round = first_round or this_round
            if self._rank < len(this_round):
                yield this_round[self._rank]
            elif self._even:
                yield first_round[(self._rank - len(this_round)) % len(first_round)]


class _InStep:
    """Draws its items from random numbers that the ranks share, so that they shuffle alike."""

    def __init__(self, items: Any, processes: Processes) -> None:
        self._items = items
        self._processes = processes
        self._seed = 0

    def share_seed(self) -> None:
        self._seed = self._processes.gather(int(torch.randint(2**31, ())))[0]

    def __len__(self) -> int:
        return len(self._items)

    def __iter__(self) -> Iterator[Any]:
        device = self._processes.device
        with random_state_kept(device):
            seed_all(self._seed)
            items = iter(self._items)
            shared = RandomState.capture(device)
        while True:
            with random_state_kept(device):
                shared.restore(device)
                drawn = list(itertools.islice(items, 1))
                shared = RandomState.capture(device)
            if not drawn:
                return
            yield drawn[0]


def reshuffle(share: Any) -> None:
    """Give a shared shuffle its next order. Every rank must call it."""
    for part in samplers_of(share):
        if isinstance(part, _InStep):
            part.share_seed()


class ValidationBatches:
    """This rank's share of a loader, whose batches arrive on the device. Other attributes are the loader's own."""

    def __init__(self, loader: Any, processes: Processes, signals: StopSignals, *, shard: bool) -> None:
        self._loader = loader
        self._share = share_of(loader, processes, even=False) if shard else loader
        self._processes = processes
        self._signals = signals
        self.was_cut_short = False
        self._common_length: float = math.inf

    def compare_lengths(self) -> None:
        """Learn how many batches every rank has. Every rank must call it."""
        lengths = {math.inf if each is None else each for each in self._processes.gather(length_of(self._share))}
        self._common_length = min(lengths) if len(lengths) > 1 else math.inf

    def __bool__(self) -> bool:
        return True

    def __len__(self) -> int:
        return len(self._share)

    def __iter__(self) -> Iterator[Any]:
        outer = batches_in_use.get()
        moved = None
        try:
            for index, indexed in enumerate(IndexedLoader(self._share)):
                with collectives_refused() if index >= self._common_length else contextlib.nullcontext():
                    moved = indexed.on(self._processes.device)
                    batches_in_use.set([moved])
                    yield moved.batch
        except RuntimeError:
            if not self._signals.received:
                raise
            self.was_cut_short = True  # The stop signal killed the loader's workers.
        finally:
            # A generator that was left early may be closed much later, when other batches are in use.
            if any(each is moved for each in batches_in_use.get()):
                batches_in_use.set(outer)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._loader, name)
