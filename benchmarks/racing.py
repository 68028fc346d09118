"""Times contestants in turns, and prints tables."""

from __future__ import annotations

import functools
import statistics
import time
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import torch

from safetrain.compare.meters import synchronize

from .contestants import Train

WARM_UP_STEPS = 4  # Covers a new Trainer's search for the loss scale and its first audits.


class Stopwatch:
    """Batches that time the steps between them, so that loops of any make are timed alike, without their setup."""

    def __init__(self, batch: Any, steps: int, device: torch.device, warm_up: int) -> None:
        self._batch, self._steps, self._warm_up = batch, steps, warm_up
        self._synchronize = functools.partial(synchronize, device)
        self._marks: list[float] = []

    def __len__(self) -> int:
        return self._warm_up + self._steps + 1

    def __iter__(self) -> Iterator[Any]:
        self._marks = []
        for step in range(len(self)):
            if step in (self._warm_up, self._warm_up + self._steps):
                self._synchronize()
                self._marks.append(time.perf_counter())
            yield self._batch

    @property
    def seconds_per_step(self) -> float:
        return (self._marks[1] - self._marks[0]) / self._steps


def race(
    contestants: Mapping[str, Train],
    batch: Any,
    device: torch.device,
    *,
    rounds: int,
    turn: float = 0.0,
    steps: int = 1,
    warm_up: int = 0,
) -> dict[str, list[float]]:
    """Seconds per step in each round. A turn lasts about `turn` seconds, and at least `steps` steps."""

    def timed(name: str, steps: int, warm_up: int) -> float:
        contestants[name](stopwatch := Stopwatch(batch, steps, device, warm_up))
        return stopwatch.seconds_per_step

    names = list(contestants)
    lengths = {name: max(steps, round(turn / timed(name, 2, WARM_UP_STEPS))) for name in names}
    times: dict[str, list[float]] = {name: [] for name in names}
    for name in in_turns(names, rounds):
        times[name].append(timed(name, lengths[name], warm_up))
    return times


def in_turns(names: list[str], rounds: int) -> Iterator[str]:
    """Each round starts with another contestant, so that drift favours none."""
    for number in range(rounds):
        yield from names[number % len(names) :] + names[: number % len(names)]


def spread(values: Sequence[float], digits: int = 2) -> str:
    low, median, high = statistics.quantiles(values, n=4, method="inclusive")
    return f"{median:.{digits}f} ({low:.{digits}f}-{high:.{digits}f})"


def ratio(times: Mapping[str, Sequence[float]], top: str, bottom: str, digits: int = 2) -> str:
    """Taken within each round, which cancels drift."""
    return spread([a / b for a, b in zip(times[top], times[bottom], strict=True)], digits)


def milliseconds(seconds: Sequence[float]) -> str:
    return f"{1000 * statistics.median(seconds):.1f}"


def print_header(title: str, *columns: str) -> None:
    print(f"\n{title}\n")
    print_row(*columns)
    print_row(*["---"] * len(columns))


def print_row(*cells: object) -> None:
    print(f"| {' | '.join(map(str, cells))} |", flush=True)
