"""Batches that depend only on the seed, the epoch and the position in it."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any, Protocol

import numpy as np
import torch
from numpy.typing import NDArray
from torch.utils.data import DataLoader, Dataset, default_collate

from .errors import DataError, log, whole_number

Transform = Callable[[Any, np.random.Generator], Any]
Collate = Callable[[list[Any]], Any]

# Separate streams of random numbers.
_ORDER = 1
_TRANSFORM = 2


class Indexable(Protocol):
    def __len__(self) -> int: ...
    def __getitem__(self, index: int, /) -> Any: ...


class Loader:
    """A `DataLoader` that resumes in mid-epoch, shards itself, and leaves the global random state alone.

    `transform(sample, rng)` gets a generator seeded from the seed, the epoch and the sample's position, so
    batches are the same with any number of workers or ranks. `batch_size` is per rank.
    """

    def __init__(
        self,
        dataset: Indexable,
        batch_size: int,
        *,
        shuffle: bool,
        seed: int = 0,
        transform: Transform | None = None,
        collate: Collate | None = None,
        workers: int = 0,
        drop_last: bool = False,
    ) -> None:
        if not len(dataset):
            raise DataError("The data set is empty, so there is nothing to make a batch of.")
        self.dataset = dataset
        self.batch_size = whole_number("batch_size", batch_size, 1)
        self._workers = whole_number("workers", workers, 0)
        self._shuffle = shuffle
        self._drop_last = drop_last
        self._seed = seed % 2**64  # NumPy refuses negative seeds
        self._transform = transform
        self.collate_fn = collate or default_collate
        self.last_batch_indices: list[int] | None = None
        """The data set's indices of the batch that was handed out last. The Trainer names them in an incident."""
        self._rank = 0
        self._world_size = 1
        self._even = True
        self._epoch = 0
        self._position = 0
        self._resuming = False

    def __len__(self) -> int:
        whole, rest = divmod(len(self.dataset), self._joined_size)
        has_tail = rest > (0 if self._even else self._rank) and not (self._drop_last and whole)
        return whole + has_tail

    def __iter__(self) -> Iterator[Any]:
        if not self._resuming:
            self._position = 0
        self._resuming = False
        count = len(self.dataset)
        order = _generator(_ORDER, self._seed, self._epoch).permutation(count) if self._shuffle else np.arange(count)
        return self._counting(self._batches_from(self._position, order), self._position, order)

    def set_epoch(self, epoch: int) -> None:
        """Choose the order and the transforms' random numbers. A position loaded for this epoch is kept."""
        if epoch != self._epoch or not self._resuming:
            self._epoch = epoch
            self._position = 0
            self._resuming = False

    def set_rank(self, rank: int, world_size: int, *, even: bool) -> None:
        """Give only this rank's part of each batch of `world_size * batch_size` samples.

        The two modes differ when the last batch has fewer samples than there are ranks. `even=True` repeats
        some, as every rank must join every training step; `even=False` leaves ranks without that batch.
        """
        whole_number("rank", rank, 0, whole_number("world_size", world_size, 1) - 1)
        self._rank = rank
        self._world_size = world_size
        self._even = even

    def state_dict(self) -> dict[str, int]:
        return {
            "epoch": self._epoch,
            "position": self._position,
            "joined_size": self._joined_size,
            "samples": len(self.dataset),
        }

    def load_state_dict(self, state: Mapping[str, int]) -> None:
        """Make the next `iter` go on after the last batch that was handed out."""
        self._epoch = state["epoch"]
        self._resuming = True
        self._position = state["position"] * state["joined_size"] // self._joined_size
        then = (state["samples"], state["joined_size"])
        now = (len(self.dataset), self._joined_size)
        if then != now:
            log.warning(
                "The resume is not exact: %d samples in batches of %d are now %d in batches of %d.", *then, *now
            )

    @property
    def _joined_size(self) -> int:
        return self.batch_size * self._world_size

    def _counting(self, batches: Iterable[Any], first: int, order: NDArray[np.integer]) -> Iterator[Any]:
        for number, batch in enumerate(batches, start=first):
            positions = self._positions(number)
            self.last_batch_indices = order[positions.start : positions.stop].tolist()
            self._position += 1
            yield batch

    def _batches_from(self, first: int, order: NDArray[np.integer]) -> Iterable[Any]:
        return DataLoader(
            _Epoch(self.dataset, order, self._seed, self._epoch, self._transform, self.collate_fn),
            batch_size=None,
            sampler=(self._positions(batch) for batch in range(first, len(self))),
            collate_fn=_unchanged,
            num_workers=self._workers,
            # By now a model is on its GPU. Asking `is_available` would start CUDA for a run with device=cpu.
            pin_memory=torch.cuda.is_initialized(),
            # Without a generator of its own, DataLoader draws the workers' seed from the global one.
            generator=torch.Generator().manual_seed((self._seed + self._epoch) % 2**63),
        )

    def _positions(self, batch: int) -> range:
        """The places in the epoch's order that this rank takes from a joined batch."""
        start = batch * self._joined_size
        count = min(self._joined_size, len(self.dataset) - start)
        if count < self._world_size:
            start += self._rank % count
            return range(start, start + 1)
        share, extra = divmod(count, self._world_size)
        start += self._rank * share + min(self._rank, extra)
        return range(start, start + share + (self._rank < extra))


@dataclass
class _Epoch(Dataset[Any]):
    """Makes a whole batch per call, so that DataLoader's own cost is paid per batch and not per sample."""

    samples: Indexable
    order: NDArray[np.integer]
    seed: int
    epoch: int
    transform: Transform | None
    collate: Collate

    def __getitem__(self, positions: range) -> Any:
        batch = [self.samples[index] for index in self.order[positions.start : positions.stop].tolist()]
        if self.transform is not None:
            batch = [
                self.transform(sample, _generator(_TRANSFORM, self.seed, self.epoch, position))
                for sample, position in zip(batch, positions, strict=True)
            ]
        return self.collate(batch)


def _generator(stream: int, seed: int, epoch: int, position: int = 0) -> np.random.Generator:
    return np.random.Generator(np.random.PCG64(stream << 192 | seed << 128 | epoch << 64 | position))


def _unchanged(batch: Any) -> Any:
    return batch
