"""Repeats a table's rounds for as long as its time lasts, and prints the figures with their intervals."""

from __future__ import annotations

import contextlib
import math
import statistics
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import torch
from scipy import stats


class OutOfTime(Exception):
    """The table's deadline has passed."""


@dataclass(frozen=True)
class Setup:
    """What the command line asked for, and by when."""

    device: torch.device
    only: Sequence[str] | None = None
    deadline: float = math.inf

    def workloads(self, *usual: str) -> Sequence[str]:
        return self.only or usual


class Figure(NamedTuple):
    """One round's measurement."""

    value: float
    digits: int = 2
    has_interval: bool = True


Row = tuple[str, dict[str, Figure | str]]
"""Its name, and its cells by column."""


@dataclass(frozen=True)
class Table:
    title: str
    first_column: str
    one_round: Callable[[Setup], Iterator[Row]]
    seconds: float
    is_timed: bool = True
    """Otherwise one round says all."""
    imports: Sequence[str] = ()
    """What its processes need beside torch and safetrain."""
    obstacle: Callable[[Setup], str | None] = lambda _: None
    """Gets ready, and says why the table cannot be measured here, if so."""

    def run(self, setup: Setup, most_rounds: int) -> bool:
        """Measure and print. False if time ran out in the first round."""
        started = time.monotonic()
        setup = replace(setup, deadline=started + self.seconds)
        rows: dict[str, list[dict[str, Figure | str]]] = {}
        rounds = 0
        last_round = 0.0
        with contextlib.suppress(OutOfTime):
            while rounds < (most_rounds if self.is_timed else 1) and time.monotonic() + last_round < setup.deadline:
                round_started = time.monotonic()
                for name, cells in self.one_round(setup):
                    rows.setdefault(name, []).append(cells)
                rounds += 1
                last_round = time.monotonic() - round_started
        print(f"\n### {self.title}\n")
        for position, (name, measured) in enumerate(rows.items()):
            if position == 0:
                _print_row(self.first_column, *measured[0])
                _print_row("---", *["---"] * len(measured[0]))
            _print_row(name, *(_summary([cells[column] for cells in measured]) for column in measured[0]))
        count = f"{rounds} round{'s' * (rounds != 1)}" if rounds else "Time ran out in the first round"
        print(f"\n{count}, {time.monotonic() - started:.0f} s.", flush=True)
        return rounds > 0


def _summary(cells: Sequence[Figure | str]) -> str:
    """The geometric mean and its 95% confidence interval. The plain mean of noisy ratios is above 1 between equals."""
    first = cells[0]
    if isinstance(first, str):
        return first
    logs = [math.log(cell.value) for cell in cells]
    mean = math.exp(statistics.mean(logs))
    if len(cells) == 1 or not first.has_interval:
        return f"{mean:.{first.digits}f}"
    half_width = mean * stats.t.ppf(0.975, len(logs) - 1) * statistics.stdev(logs) / math.sqrt(len(logs))
    return f"{mean:.{first.digits}f} ± {half_width:.{first.digits}f}"


def milliseconds(seconds: Sequence[float], digits: int = 1) -> Figure:
    return Figure(1000 * statistics.median(seconds), digits, has_interval=False)


def _print_row(*cells: str) -> None:
    print(f"| {' | '.join(cells)} |")
