"""The training batches, epoch after epoch, with a place that can be saved and found again."""

from __future__ import annotations

import itertools
import logging
import zlib
from collections.abc import Iterator, Mapping
from typing import Any

import torch
from torch.utils.data import DataLoader, IterableDataset

from ...errors import CheckpointError
from ...state import nests
from ...state.snapshots.random_state import RandomState, seed_all
from ...state.storage import require_storable
from ..distributed.processes import Processes
from ..signals import StopSignals
from .indices import IndexedBatch, IndexedLoader, batches_in_use
from .shares import generators_of, length_of, reshuffle, samplers_of, share_of

logger = logging.getLogger("safetrain")

_LONG_REPLAY = 1000  # Batches. Reading fewer again is too quick to be worth a line on the terminal.


class TrainingBatches:
    """Takes this rank's batches from the training loader, and can find its place in the epoch again."""

    def __init__(self, loader: Any, processes: Processes, signals: StopSignals, *, shard: bool, is_saved: bool) -> None:
        """`is_saved` says that the run writes checkpoints, so that its place must be known after any error."""
        self._loader = loader
        self._processes = processes
        self._signals = signals
        self._is_saved = is_saved
        self._share = share_of(loader, processes, even=True) if shard else loader
        self._keeper = _state_keeper(loader, self._share)
        self._batches: Iterator[IndexedBatch] = iter(())
        self._epoch_start: dict[str, Any] = {}
        self._starts_of_all_ranks: list[dict[str, Any]] = []
        self.epoch = 0
        self.position = 0
        """How many batches of this epoch have been trained on."""
        self._samples = 0
        self._first_size = 0
        self.exhausted = False
        self._told_of_leftovers = False
        self._sizes_in_use: list[int] = []
        self._before_taking: RandomState | None = None

    def batches_per_epoch(self) -> int | None:
        length = length_of(self._loader)
        return length if length is None or self._share is self._loader else -(-length // self._processes.size)

    def begin(self, epoch: int, loader_state: Any = None) -> None:
        self.epoch = epoch
        self.exhausted = False
        self._starts_of_all_ranks = []
        self.position = 0
        self._samples = 0
        self._first_size = 0
        self._epoch_start = {
            "random": vars(RandomState.capture(self._processes.device)),
            "generators": [generator.get_state() for generator in generators_of(self._loader)],
        }
        for part in (*samplers_of(self._loader), getattr(self._loader, "dataset", None)):
            if hasattr(part, "set_epoch") and part is not None:
                part.set_epoch(epoch)
        if loader_state is not None:
            self._keeper.load_state_dict(loader_state)
        reshuffle(self._share)
        self._batches = iter(IndexedLoader(self._share))

    def take(self, count: int) -> list[Any]:
        """As many batches as every rank has, up to `count`: fewer at the end of the epoch, then none.

        There are none either if a stop signal has killed the loader's workers, on any rank. Every rank must call it.
        """
        if self._is_saved:
            self._share_epoch_start()
            self._before_taking = RandomState.capture(self._processes.device)
        batches = []
        try:
            batches = list(itertools.islice(self._batches, count))
            available = len(batches)
        except RuntimeError:
            if not self._signals.received:
                raise
            available = -1
        fewest = -self._processes.highest(-available)
        self.exhausted = 0 <= fewest < count
        if fewest < 0:
            self._keeper = None  # The loader's own state is ahead of the position now.
        elif fewest < available and not self._told_of_leftovers:
            self._told_of_leftovers = True
            logger.warning(
                "Another rank's loader ended after %d batches, so the epoch ends there and rank %d leaves the rest of "
                "its own unused. Give the ranks equal shares, or one loader with shard=True.",
                self.position + fewest,
                self._processes.rank,
            )
        if fewest <= 0:
            self.note_used()
            return []
        self._sizes_in_use = [nests.sample_count(indexed.batch) for indexed in batches[:fewest]]
        taken = [indexed.on(self._processes.device) for indexed in batches[:fewest]]
        batches_in_use.set(taken)
        return [indexed.batch for indexed in taken]

    def note_used(self) -> int:
        """What `take` gave has been trained on. Return its number of samples."""
        sizes = self._sizes_in_use
        self._sizes_in_use = []
        self._before_taking = None
        batches_in_use.set(())
        for size in sizes:
            self._count(size)
        return sum(sizes)

    def _count(self, size: int) -> None:
        self._first_size = self._first_size if self.position else size
        self.position += 1
        self._samples += size

    def give_back(self) -> None:
        """After an error: the place to save is that of the first batch which was not trained on."""
        if self._before_taking is not None or self.exhausted:
            self._keeper = None  # The loader's own state is ahead of that place.
        if self._before_taking is not None:
            self._before_taking.restore(self._processes.device)

    def close(self) -> None:
        """Stop the loader's workers, even if a traceback keeps the run alive."""
        self._batches = iter(())
        batches_in_use.set(())

    def _share_epoch_start(self) -> None:
        """Once an epoch, tell rank 0 how each rank began it. It can then find their places, should one be killed."""
        if self._processes.size > 1 and not self._starts_of_all_ranks:
            start = {"epoch_start": self._epoch_start, "batches_per_epoch": self.batches_per_epoch()}
            self._starts_of_all_ranks = self._processes.gather(start)

    def states_of_all_ranks(self) -> list[dict[str, Any]]:
        """Without asking them. The ranks take their batches in step, so each is as far into its epoch as this one."""
        own = self.state_dict()
        if not self._starts_of_all_ranks:
            return [own]  # The epoch has only just begun, so starting it again costs nothing.
        # All must find their places in the same way: by the number of batches, whose sizes may differ.
        return [own | start | {"loader": None, "first_batch_size": 0} for start in self._starts_of_all_ranks]

    def state_dict(self) -> dict[str, Any]:
        # A data set may begin its new pass only at the first batch, and until then reports the end of the last.
        has_state = self._keeper is not None and (self._keeper is self._share or self.position > 0)
        return {
            "epoch": self.epoch,
            "position": self.position,
            "epoch_start": self._epoch_start,
            "loader": self._keeper.state_dict() if has_state else None,
            "batches_per_epoch": self.batches_per_epoch(),
            # Since format 2:
            "samples": self._samples,
            "first_batch_size": self._first_size,
            "batch_size": _batch_size(self._loader),
        }

    def load_state_dict(self, state: Mapping[str, Any], *, fast_forward: bool) -> None:
        """Start the epoch as it started then, and go to the same place. This uses up global random numbers."""
        if state["batches_per_epoch"] != self.batches_per_epoch():
            logger.warning("The loader's length has changed, so the epoch starts again and the resume is not exact.")
            self.begin(state["epoch"])
            return
        through_state = self._keeper is not None and state["loader"] is not None
        persistent = getattr(self._loader, "persistent_workers", False) and state["epoch"]
        if persistent or (through_state and getattr(self._loader, "num_workers", 0)):
            logger.warning("The loader's workers start afresh. If they draw random numbers, the resume is not exact.")
        size = _batch_size(self._loader)
        old = state.get("batch_size", size)
        if through_state and size != old:
            logger.warning(
                "The loader's batch size was %s and is %s, so the resume is not exact. If its state counts batches, it "
                "goes on from another sample.",
                old,
                size,
            )
        if not (through_state or fast_forward):
            self._go_on_anew(state)
            return
        if persistent and not through_state:
            iter(self._share)  # Only the first epoch of persistent workers draws a seed for them.
        RandomState(**state["epoch_start"]["random"]).restore(self._processes.device)
        for generator, saved in zip(generators_of(self._loader), state["epoch_start"]["generators"], strict=False):
            generator.set_state(saved)
        self.begin(state["epoch"], state["loader"] if through_state else None)
        if through_state:
            self._take_counts(state)
        elif state["position"]:
            self._read_forward(state)

    def _take_counts(self, state: Mapping[str, Any]) -> None:
        self.position = state["position"]
        self._samples = state.get("samples", 0)
        self._first_size = state.get("first_batch_size", 0)

    def _go_on_anew(self, state: Mapping[str, Any]) -> None:
        # The program's own seed would give the workers and the shuffle the very numbers that began the run.
        def new_seed(*sources: int) -> int:
            return zlib.crc32(repr((state["epoch"], state["position"], *sources)).encode())

        seed_all(new_seed(torch.initial_seed(), self._processes.rank))
        for generator in generators_of(self._loader):
            generator.manual_seed(new_seed(generator.initial_seed()))
        self.begin(state["epoch"])
        if self.batches_per_epoch() is None:
            self._take_counts(state)
        self._processes.announce("The loader starts anew, as fast_forward=False asks, so the resume is not exact.")

    def _read_forward(self, state: Mapping[str, Any]) -> None:
        count = state["position"]
        if self.batches_per_epoch() is None:
            hint = "To avoid that, give it state_dict and load_state_dict, or pass fast_forward=False."
            self._processes.announce(
                f"Reading the loader forward by {count} batches. {hint}", always=count >= _LONG_REPLAY
            )
        self._pass_over_one(count)
        after_first = RandomState.capture(self._processes.device)
        is_resized = state.get("first_batch_size", 0) not in (0, self._first_size)
        while self._samples < state["samples"] if is_resized else self.position < count:
            self._pass_over_one(count)
        if is_resized:
            logger.warning(
                "The loader's batch size was %d and is %d, so the resume is not exact. The run had used %d samples of "
                "this epoch, and goes on after %d.",
                *(state["first_batch_size"], self._first_size, state["samples"], self._samples),
            )
        # A map-style loader fixes its order at the first batch. A stream may go on drawing it.
        is_stream = not isinstance(self._loader, DataLoader) or isinstance(self._loader.dataset, IterableDataset)
        if is_stream and not RandomState.capture(self._processes.device).equals(after_first):
            logger.warning(
                "The loader draws global random numbers as it goes. If they set its order, the resume is not exact: "
                "give it a generator of its own."
            )

    def _pass_over_one(self, count: int) -> None:
        try:
            self._count(nests.sample_count(next(self._batches).batch))
        except StopIteration:
            raise CheckpointError(f"The loader ended before batch {count}. Resume with the same data.") from None


def _has_state(source: Any) -> bool:
    return hasattr(source, "state_dict") and hasattr(source, "load_state_dict")


def _state_keeper(loader: Any, share: Any) -> Any:
    """What can save and restore the place in the data: the loader, or the stream that a plain DataLoader reads."""
    if _has_state(share):
        return share
    # A stream in worker processes is a copy, whose state never comes back.
    is_plain = type(loader) is DataLoader and isinstance(loader.dataset, IterableDataset) and not loader.num_workers
    if not is_plain and length_of(loader) is not None:
        return None
    stream = loader.dataset if is_plain else loader
    if not _has_state(stream):
        return None
    try:
        require_storable(stream.state_dict())
    except CheckpointError:
        return None
    return stream


def _batch_size(loader: Any) -> int | None:
    size = getattr(loader, "batch_size", None)
    return size if isinstance(size, int) else None
