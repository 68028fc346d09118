"""Prints Markdown tables, and figures with their intervals."""

from __future__ import annotations

import math
import statistics
from collections.abc import Sequence

from scipy import stats

from .racing import Times, ratios


def interval(values: Sequence[float], digits: int = 3) -> str:
    """The mean of the rounds, with its 95% confidence interval."""
    return f"{statistics.mean(values):.{digits}f} ± {_half_width(values):.{digits}f}"


def ratio_interval(values: Sequence[float], digits: int = 3) -> str:
    """The same with the geometric mean. The plain mean of noisy ratios is above 1 between equals."""
    mean = statistics.geometric_mean(values)
    return f"{mean:.{digits}f} ± {mean * _half_width(list(map(math.log, values))):.{digits}f}"


def _half_width(values: Sequence[float]) -> float:
    return float(stats.t.ppf(0.975, len(values) - 1)) * statistics.stdev(values) / math.sqrt(len(values))


def ratio(times: Times, top: str, bottom: str, digits: int = 3) -> str:
    return ratio_interval(ratios(times, top, bottom), digits)


def milliseconds(rounds: Sequence[Sequence[float]]) -> str:
    return f"{1000 * statistics.median(seconds for turns in rounds for seconds in turns):.1f}"


def print_header(title: str, *columns: str) -> None:
    print(f"\n{title}\n")
    print_row(*columns)
    print_row(*["---"] * len(columns))


def print_row(*cells: object) -> None:
    print(f"| {' | '.join(map(str, cells))} |", flush=True)
