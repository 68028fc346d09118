"""The training batches, epoch after epoch, with a place that can be saved and found again."""

from __future__ import annotations

import itertools
import logging
from collections.abc import Callable, Iterator, Mapping
from typing import Any

from torch.utils.data import DataLoader, IterableDataset

from ..errors import CheckpointError
from ..state.random_state import RandomState
from .placement import to_device
from .processes import Processes
from .sharding import generators_of, length_of, reshuffle, samplers_of, share_of
from .stored_keys import RANDOM_STATE, attributes, stored

logger = logging.getLogger("safetrain")


class TrainingBatches:
    """Owns this rank's iterator over the training loader, and its place in the epoch."""

    def __init__(self, loader: Any, processes: Processes, *, shard: bool) -> None:
        self._loader, self._processes = loader, processes
        self._share = share_of(loader, processes, even=True) if shard else loader
        self._stateful = hasattr(self._share, "state_dict") and hasattr(self._share, "load_state_dict")
        self._batches: Iterator[Any] = iter(())
        self._epoch_start: dict[str, Any] = {}
        self.epoch = self.position = 0
        self.exhausted = False
        self._told_of_leftovers = False

    def batches_per_epoch(self) -> int | None:
        length = length_of(self._loader)
        return length if length is None or self._share is self._loader else -(-length // self._processes.size)

    def begin(self, epoch: int, loader_state: Any = None) -> None:
        self.epoch, self.position, self.exhausted = epoch, 0, False
        self._epoch_start = {
            "random": stored(RandomState.capture(self._processes.device), RANDOM_STATE),
            "generators": [generator.get_state() for generator in generators_of(self._loader)],
        }
        for part in (*samplers_of(self._loader), getattr(self._loader, "dataset", None)):
            if hasattr(part, "set_epoch") and part is not None:
                part.set_epoch(epoch)
        if loader_state is not None:
            self._share.load_state_dict(loader_state)
        reshuffle(self._share)
        self._batches = iter(self._share)

    def take(self, count: int, stopping: Callable[[], bool]) -> list[Any] | None:
        """As many batches as every rank has, up to `count`: fewer at the end of the epoch, then none.

        None if a stop signal has killed the loader's workers, on any rank. Every rank must call it.
        """
        try:
            batches = list(itertools.islice(self._batches, count))
        except RuntimeError:
            if not stopping():
                raise
            batches = None
        fewest = -self._processes.highest(1 if batches is None else -len(batches))
        if batches is None or fewest < 0:
            self._stateful = False  # The loader's own state is ahead of the position now.
            return None
        if fewest < len(batches) and not self._told_of_leftovers:
            self._told_of_leftovers = True
            logger.warning(
                "Another rank's loader ended after %d batches, so the epoch ends there and rank %d leaves the rest of "
                "its own unused. Give the ranks equal shares, or one loader with shard=True.",
                self.position + fewest,
                self._processes.rank,
            )
        self.position, self.exhausted = self.position + fewest, fewest < count
        return [to_device(batch, self._processes.device) for batch in batches[:fewest]]

    def state_dict(self) -> dict[str, Any]:
        return {
            "epoch": self.epoch,
            "position": self.position,
            "epoch_start": self._epoch_start,
            "loader": self._share.state_dict() if self._stateful else None,
            "batches_per_epoch": self.batches_per_epoch(),
        }

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Start the epoch as it started then, and go to the same place. This uses up global random numbers."""
        if state["batches_per_epoch"] != self.batches_per_epoch():
            logger.warning("The loader's length has changed, so the epoch starts again and the resume is not exact.")
            self.begin(state["epoch"])
            return
        through_state = self._stateful and state["loader"] is not None
        persistent = getattr(self._loader, "persistent_workers", False) and state["epoch"]
        if persistent or (through_state and getattr(self._loader, "num_workers", 0)):
            logger.warning("The loader's workers start afresh. If they draw random numbers, the resume is not exact.")
        if persistent and not through_state:
            iter(self._share)  # Only the first epoch of persistent workers draws a seed for them.
        RandomState(**attributes(state["epoch_start"]["random"], RANDOM_STATE)).restore(self._processes.device)
        for generator, saved in zip(generators_of(self._loader), state["epoch_start"]["generators"], strict=False):
            generator.set_state(saved)
        self.begin(state["epoch"], state["loader"] if through_state else None)
        self.position = state["position"]
        if not through_state:
            self._read_forward(self.position)

    def _read_forward(self, count: int) -> None:
        read = sum(1 for _ in itertools.islice(self._batches, min(count, 1)))
        after_first = RandomState.capture(self._processes.device)
        if read + sum(1 for _ in itertools.islice(self._batches, count - read)) < count:
            raise CheckpointError(f"The loader ended before batch {count}. Resume with the same data.")
        # A map-style loader fixes its order at the first batch. A stream may go on drawing it.
        is_stream = not isinstance(self._loader, DataLoader) or isinstance(self._loader.dataset, IterableDataset)
        if is_stream and not RandomState.capture(self._processes.device).equals(after_first):
            logger.warning(
                "The loader draws global random numbers as it goes. If they set its order, the resume is not exact: "
                "give it a generator of its own."
            )
