"""A fixed part of a data set, for metrics whose cost must not grow with it."""

from __future__ import annotations

from typing import TypeVar

from ..data import Samples

T = TypeVar("T")


class Spread(Samples[T]):
    """At most `limit` samples from all over the data set, which may be sorted by class."""

    def __init__(self, samples: Samples[T], limit: int) -> None:
        self._samples = samples
        self._count = min(limit, len(samples))

    def __len__(self) -> int:
        return self._count

    def __getitem__(self, index: int) -> T:
        return self._samples[index * len(self._samples) // self._count]
