"""Notices when a weight's gradient norm leaves its usual range, from the norms that every step reads anyway.

An overflow that a later op swallows leaves the loss finite, but cuts off or distorts the gradients behind it.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
from torch import Tensor
from torch.nn.parameter import is_lazy

from ..replay.stats import StepStats

_WINDOW = 4  # Steps are judged this many at a time, so that the others only keep their norms.
_PACE = 0.25  # The usual noise is that of the last four windows or so.
_LEAST_JUMP = math.log(3)
_DEVIATIONS = 3  # A norm must change threefold, beyond its own noise.
_DRIFT = math.log(10)  # An overflow can also spread slowly, and then one layer's norm parts from the others'.
_SETTLED_AFTER = 4  # Windows. Before that layers part from each other anyway, as those that began at zero wake up.
_FEWEST_ELEMENTS = 16  # The norm of fewer passes through 0 by chance.
_FAINTEST = math.log(1e-3)  # A gradient this far below the largest may be nothing but rounding.
_LONGEST_WAIT = 16  # Windows. Noisy norms cost a watched step this often, and no jump waits longer.


class GradientJumps:
    """Tracks the usual size and noise of each weight's gradient, as logarithms, and says when a look is due."""

    def __init__(self) -> None:
        self._steps: list[tuple[Sequence[int], Sequence[float], float]] = []
        self._level = np.zeros(0)
        self._level_before = np.zeros(0)
        self._noise = np.zeros(0)
        self._level_at_last_look = np.zeros(0)
        self._seen = 0
        self._since_look = 0
        self._wait = 0
        self._owed = False
        self.wants_a_look = False
        """Whether the next step should be watched for infinities."""

    def observe(self, stats: StepStats, weights: Sequence[Tensor]) -> None:
        self._steps.append((stats.measured, stats.scaled_norms, stats.scale))
        self.wants_a_look = len(self._steps) == _WINDOW and self._judge(self._window(weights))

    def _window(self, weights: Sequence[Tensor]) -> Any:
        """A row for each step. A norm of 0 is left to `SilentLayers`: it becomes NaN, which compares as no jump."""
        steps = self._steps
        self._steps = []
        sizes = np.zeros((_WINDOW, len(weights)))
        for row, (measured, norms, scale) in zip(sizes, steps, strict=True):
            if max(measured, default=0) < len(weights):  # Weights may have been frozen since.
                row[list(measured)] = np.divide(norms, scale)
        is_large = np.array([not is_lazy(weight) and weight.numel() >= _FEWEST_ELEMENTS for weight in weights])
        return np.log(np.where((sizes > 0) & is_large, sizes, np.nan))

    def _judge(self, sizes: Any) -> bool:
        level = _median(sizes)
        noise = _median(abs(sizes[1:] - sizes[:-1]))
        if len(self._level) != len(level):
            self._level = level
            self._level_before = level
            self._noise = np.nan_to_num(noise)
            self._seen = 0
        if self._seen <= _SETTLED_AFTER:
            self._level_at_last_look = level
        floor = np.fmax.reduce(self._level, initial=-np.inf) + _FAINTEST
        change = np.abs(sizes[-2:] - self._level).min(0)  # One odd batch is no jump.
        jumped = change > _LEAST_JUMP + _DEVIATIONS * self._noise
        # A window's median is far steadier. The last one may be halfway, if the jump came in its middle.
        jumped |= np.fmax(abs(level - self._level), abs(level - self._level_before)) > _LEAST_JUMP + self._noise
        jumped &= self._level > floor
        drift = (level - self._level_at_last_look)[(self._level_at_last_look > floor) & ~np.isnan(level)]
        self._owed = bool(self._owed or jumped.any() or (drift.size and np.ptp(drift) > _DRIFT))
        self._level_before = self._level
        self._level = np.where(np.isnan(level), self._level, level)
        self._noise = np.where(np.isnan(noise), self._noise, self._noise + _PACE * (noise - self._noise))
        self._seen += 1
        self._since_look += 1
        if not self._owed or self._since_look < self._wait:
            return False
        # Each look that follows closely on another doubles the wait for the next.
        self._wait = 1 if self._since_look > 2 * _LONGEST_WAIT else min(max(2 * self._wait, 1), _LONGEST_WAIT)
        self._owed = False
        self._since_look = 0
        self._level_before = self._level
        self._level_at_last_look = self._level
        return True

    def state_dict(self) -> dict[str, Any]:
        return {
            "steps": [[list(measured), list(norms), scale] for measured, norms, scale in self._steps],
            "levels": [
                _listed(each) for each in (self._level, self._level_before, self._noise, self._level_at_last_look)
            ],
            "windows": [self._seen, self._since_look, self._wait],
            "looks": [self._owed, self.wants_a_look],
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._steps = [tuple(each) for each in state["steps"]]
        levels = (np.array(each, dtype=float) for each in state["levels"])
        self._level, self._level_before, self._noise, self._level_at_last_look = levels
        self._seen, self._since_look, self._wait = state["windows"]
        self._owed, self.wants_a_look = state["looks"]


def _median(rows: Any) -> Any:
    """Of each column, and NaN if that holds one. `np.median` makes some 25 calls in Python."""
    ordered = np.sort(rows, axis=0)
    middle = (ordered[(len(rows) - 1) // 2] + ordered[len(rows) // 2]) / 2
    return np.where(np.isnan(ordered[-1]), np.nan, middle)


def _listed(levels: Any) -> list[float | None]:
    return [None if math.isnan(level) else level for level in levels.tolist()]
