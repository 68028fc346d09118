"""Reduces a series of any length to SVG paths of bounded size, keeping every spike."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass, field

import numpy as np

from ._axes import HUGE, Axis, Tick, step_ticks, value_axis
from ._incidents import IncidentEntry
from ._metrics import Floats, Series, Steps, role, title
from ._run import Run
from ._text import clip, number

SIZE = 1000  # Paths are drawn in a square of this side, which the page stretches to fit.
_COLUMNS = 400
_FEW = 40  # Up to this many points, each gets a dot.


@dataclass(frozen=True)
class Timeline:
    """The step axis that all charts share, so that events line up from one to the next."""

    first: int
    last: int

    def place(self, steps: Steps) -> Floats:
        return (steps - self.first) / max(self.last - self.first, 1)

    def columns(self, steps: Steps) -> Steps:
        return np.rint(self.place(steps) * _COLUMNS).astype(np.int64)

    def rules(self, steps: Steps) -> str:
        """A path with an upright line at each step, and one at most to a column."""
        _, firsts = np.unique(self.columns(steps), return_index=True)
        return "".join(f"M{x * SIZE:.0f} 0v{SIZE}" for x in self.place(steps[firsts]))

    def ticks(self) -> list[Tick]:
        return step_ticks(self.first, self.last)


@dataclass(frozen=True)
class Marks:
    rules: dict[str, str]  # A path for each tone.
    pins: list[tuple[float, IncidentEntry]]


@dataclass
class Chart:
    name: str
    title: str
    unit: str
    gaps: str  # Marks for steps that were skipped or have no value.
    caption: str = "no finite values"
    axis: str = "linear"
    ticks: list[Tick] = field(default_factory=list)
    line: str = ""
    dots: str = ""
    spread: str = ""  # From the lowest to the highest value of each column, where `line` is their mean.


@dataclass(frozen=True)
class _Reduced:
    """One value of each array for each column that has rows. NaN where none of them is finite."""

    x: Floats
    low: Floats
    mean: Floats
    high: Floats


def timeline_of(run: Run) -> Timeline:
    ends = [step for step, _ in run.incidents.marks]
    for steps in (run.metrics.steps, *(series.steps for series in run.metrics.series)):
        ends += [int(steps.min()), int(steps.max())] if len(steps) else []
    return Timeline(min(ends, default=0), max(ends, default=0))


def mark(run: Run, timeline: Timeline, shown: Iterable[IncidentEntry]) -> Marks:
    rules = {}
    for tone in ("uncured", "cured", "rollback", "halt"):
        if steps := sorted(step for step, its_tone in run.incidents.marks if its_tone == tone):
            rules[tone] = timeline.rules(np.array(steps))
    pins: dict[int, tuple[float, IncidentEntry]] = {}
    for entry in shown:
        if entry.step is not None:
            at = float(timeline.place(np.array([entry.step]))[0])
            pins.setdefault(round(at * 50), (at, entry))  # Pins any closer would hide each other.
    return Marks(rules, list(pins.values()))


def draw(series: Series, timeline: Timeline, skipped: Steps) -> Chart:
    finite = ~np.isnan(series.values)
    gaps = timeline.rules(np.concatenate([skipped, series.steps[~finite]]))
    unit = "samples/s" if role(series.name) == "samples_per_second" else ""
    chart = Chart(clip(series.name, 80), clip(title(series.name), 80), unit, gaps)
    if not finite.any():
        return chart
    values = series.values.clip(-HUGE, HUGE)
    axis = value_axis(values[finite], doublings=role(series.name) == "scale")
    chart.axis = axis.kind
    chart.ticks = axis.ticks()
    chart.caption = _caption(series.values)
    reduced = _reduce(series.steps, values, timeline, axis)
    chart.line = _line(reduced.x, reduced.mean)
    chart.dots = _dots(reduced.x, reduced.mean)
    if (reduced.high > reduced.low).any():
        chart.spread = _spread(reduced)
    return chart


def _caption(values: Floats) -> str:
    low = np.nanmin(values)
    high = np.nanmax(values)
    last = values[~np.isnan(values)][-1]
    if low == high:
        return f"always {number(low)}" if len(values) > 1 else number(low)
    return (
        f"{'last finite' if np.isnan(values[-1]) else 'last'} {number(last)} · min {number(low)} · max {number(high)}"
    )


def _reduce(steps: Steps, values: Floats, timeline: Timeline, axis: Axis) -> _Reduced:
    order = np.argsort(steps, kind="stable")
    steps = steps[order]
    y = (1 - axis.place(values[order])) * SIZE
    starts = np.flatnonzero(np.diff(timeline.columns(steps), prepend=-1))
    finite = np.add.reduceat(~np.isnan(y), starts)
    mean = np.add.reduceat(np.nan_to_num(y), starts) / np.where(finite, finite, np.nan)
    return _Reduced(
        timeline.place(steps[starts]) * SIZE, np.fmin.reduceat(y, starts), mean, np.fmax.reduceat(y, starts)
    )


def _line(xs: Floats, ys: Floats) -> str:
    """A path through the points that lifts the pen at each NaN."""
    starts = np.isnan(np.concatenate([[np.nan], ys[:-1]]))
    points = zip(starts, xs, ys, strict=True)
    return "".join(f"{'M' if start else 'L'}{x:.0f} {y:.0f}" for start, x, y in points if not np.isnan(y))


def _dots(xs: Floats, ys: Floats) -> str:
    """A point between two gaps has no line to show it."""
    gap = np.isnan(np.concatenate([[np.nan], ys, [np.nan]]))
    dotted = ~gap[1:-1] & ((gap[:-2] & gap[2:]) | (len(ys) <= _FEW))
    return "".join(f"M{x:.0f} {y:.0f}h0" for x, y in zip(xs[dotted], ys[dotted], strict=True))


def _spread(reduced: _Reduced) -> str:
    columns = zip(reduced.x, reduced.low, reduced.high, strict=True)
    return "".join(f"M{x:.0f} {low:.0f}V{high:.0f}" for x, low, high in columns if not np.isnan(low))
