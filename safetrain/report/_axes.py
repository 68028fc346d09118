"""Chooses an axis for some values, and places values and ticks on it."""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from ._metrics import Floats
from ._text import number

# Values are drawn within these magnitudes, so that the axis's own arithmetic stays finite.
HUGE = 1e150
_TINY = 1e-150
_WIDE = 50  # A spike this many times the usual value would flatten the rest of a linear chart.
_MARGIN = 0.06
_TICK_GAP = 0.09


@dataclass(frozen=True)
class Tick:
    at: float  # From 0 to 1.
    label: str


@dataclass(frozen=True)
class Axis:
    kind: str
    warp: Callable[[Floats], Floats]
    low: float
    high: float
    tick_values: list[float]  # Of two that would collide, the earlier stays.

    def place(self, values: Floats) -> Floats:
        """Where the values lie, from 0 at the low end to 1 at the high end."""
        low, high = self.warp(np.array([self.low, self.high]))
        if low == high:
            return values * 0 + 0.5
        return np.asarray(_MARGIN + (1 - 2 * _MARGIN) * (self.warp(values) - low) / (high - low))

    def ticks(self) -> list[Tick]:
        ticks: list[Tick] = []
        for at, label in zip(self.place(np.array(self.tick_values)), _labels(self.tick_values), strict=True):
            if 0 <= at <= 1 and all(abs(at - tick.at) > _TICK_GAP for tick in ticks):
                ticks.append(Tick(float(at), label))
        return ticks


def value_axis(values: Floats, *, doublings: bool = False) -> Axis:
    """An axis for finite values. `doublings` suits a loss scale, which moves in powers of two."""
    low = float(values.min())
    high = float(values.max())
    if high - low <= max(_TINY, 1e-9 * abs(high)):
        return Axis("linear", np.asarray, low, low, [low])
    if low > _TINY and doublings and high >= 2 * low:
        return Axis("log", np.log, low, high, _powers(low, high, 2))
    usual = max(float(np.median(np.abs(values[values != 0]))), _TINY)
    if max(high, -low) < _WIDE * usual:
        return Axis("linear", np.asarray, low, high, _round_values(low, high))
    if low > _TINY:
        return Axis("log", np.log, low, high, _powers(low, high, 10))
    powers = [value for value in _powers(usual, max(high, -low), 10) if value >= usual]
    return Axis(
        "symmetric log", lambda x: np.arcsinh(x / usual), low, high, [0, *powers, *(-value for value in powers)]
    )


def step_ticks(first: int, last: int) -> list[Tick]:
    span = max(last - first, 1)
    stride = max(int(_stride(span, 4)), 1)
    steps = range(-(-first // stride) * stride, last + 1, stride)
    unit, suffix = next((pair for pair in ((10**6, "M"), (1000, "k")) if stride % pair[0] == 0), (1, ""))
    return [Tick((step - first) / span, f"{step // unit:,}{suffix}" if step else "0") for step in steps]


def _stride(span: float, parts: int) -> float:
    """The round stride that cuts `span` into about `parts`."""
    power = 10.0 ** math.floor(math.log10(span / parts))
    return next(factor * power for factor in (1, 2, 5, 10) if factor * power * 1.4 >= span / parts)


def _round_values(low: float, high: float) -> list[float]:
    stride = _stride(high - low, 4)
    return [index * stride for index in range(math.floor(low / stride), math.ceil(high / stride) + 1)]


def _powers(low: float, high: float, base: float) -> list[float]:
    first = math.floor(math.log(low, base))
    last = math.ceil(math.log(high, base))
    return [float(base) ** exponent for exponent in range(first, last + 1, math.ceil((last - first + 1) / 6))]


def _labels(values: list[float]) -> list[str]:
    """The shortest labels that tell the values apart."""
    for digits in range(3, 10):
        labels = [number(value, digits) for value in values]
        if len(set(labels)) == len(labels):
            return labels
    return [f"{value:.10g}" for value in values]
