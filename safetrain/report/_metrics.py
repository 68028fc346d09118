"""metrics.jsonl as one array per metric."""

from __future__ import annotations

from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ._jsonl import Log, Row
from ._text import as_count, as_finite

Floats = NDArray[np.float64]
Steps = NDArray[np.int64]

_BOOKKEEPING = {"step", "epoch", "seconds", "skipped"}
_TITLES = {
    "loss": "Loss",
    "grad_norm": "Gradient norm",
    "scale": "Loss scale",
    "samples_per_second": "Throughput",
    "val": "Validation",
    "lr": "Learning rate",
}
_MAX_SERIES = 120  # Bounds the memory that a log with ever new keys can take.


@dataclass(frozen=True)
class Series:
    """One metric in the order logged. NaN stands for null."""

    name: str
    steps: Steps
    values: Floats

    @property
    def has_gaps(self) -> bool:
        return bool(np.isnan(self.values).any())


@dataclass(frozen=True)
class Metrics:
    series: list[Series]  # The most telling first.
    names: int  # How many metrics the log has; `series` may hold fewer.
    steps: Steps
    skipped: Steps
    seconds: float | None
    notes: list[str]


def role(name: str) -> str:
    """Which of the trainer's own metrics this is, or "" for one of the user's."""
    last = "val" if name.startswith("val/") else name.rpartition("/")[2]
    return last if last in _TITLES and name != "val" else ""


def title(name: str) -> str:
    if role(name) in ("", "val"):
        return name
    update, _, last = name.rpartition("/")
    return f"{_TITLES[last]}: {update}" if update else _TITLES[last]


def read_metrics(path: Path) -> Metrics:
    log = Log(path, lambda row: as_count(row.get("step")) is not None)
    columns = _Columns()
    step_parts = [np.empty(0, np.int64)]
    skip_parts = [np.empty(0, bool)]
    seconds = None
    for rows in log.chunks():
        step_parts.append(np.array([row["step"] for row in rows], dtype=np.int64))
        skip_parts.append(np.array([row.get("skipped") is True for row in rows]))
        seconds = as_finite(rows[-1].get("seconds")) or seconds
        columns.add(rows, step_parts[-1])
    steps = np.concatenate(step_parts)
    skipped = np.concatenate(skip_parts)
    series = columns.series()
    names = len(series) + len(columns.dropped)
    return Metrics(series, names, steps, steps[skipped], seconds, log.notes)


class _Columns:
    def __init__(self) -> None:
        self._parts: dict[str, list[tuple[Steps, Floats]]] = {}
        self.dropped: set[str] = set()

    def add(self, rows: list[Row], steps: Steps) -> None:
        for name in sorted(set().union(*rows) - _BOOKKEEPING - self.dropped, key=_rank):
            if name not in self._parts and len(self._parts) >= _MAX_SERIES * (2 if role(name) else 1):
                self.dropped.add(name)
            elif (part := _column(rows, steps, name)) is not None:
                self._parts.setdefault(name, []).append(part)

    def series(self) -> list[Series]:
        return [
            Series(name, np.concatenate([s for s, _ in parts]), np.concatenate([v for _, v in parts]))
            for name, parts in sorted(self._parts.items(), key=lambda item: _rank(item[0]))
        ]


def _rank(name: str) -> tuple[int, str]:
    return [*_TITLES, ""].index(role(name)), name


def _column(rows: list[Row], steps: Steps, name: str) -> tuple[Steps, Floats] | None:
    cells = [row[name] for row in rows if name in row]
    types = set(map(type, cells))
    if types.isdisjoint((float, int, type(None))):
        return None
    if len(cells) < len(rows):
        steps = steps[[name in row for row in rows]]
    return steps, _floats(cells, plain=types <= {float, type(None)})


def _floats(cells: list[Any], plain: bool) -> Floats:
    values = np.array(cells if plain else [as_finite(cell) for cell in cells], dtype=np.float64)
    values[np.isinf(values)] = np.nan
    return values
