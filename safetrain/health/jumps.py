"""Notices when a weight's gradient norm leaves its usual range, from the norms that every step reads anyway.

An overflow that a later op swallows leaves the loss finite, but cuts off or distorts the gradients behind it.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
from torch import Tensor

from .reading import Reading

_PACE = 0.125  # The usual range is that of the last eight steps or so.
_FIRST_NOISE = math.log(2)  # Until a norm's noise is known, it is taken to be large.
_LEAST_JUMP, _DEVIATIONS = math.log(3), 4  # A norm must change threefold, beyond its own noise.
_DRIFT = math.log(10)  # An overflow can also spread slowly, and then one layer's norm parts from the others'.
_SETTLED_AFTER = 16  # Before that, layers part from each other anyway, as those that began at zero wake up.
_FEWEST_ELEMENTS = 16  # The norm of fewer passes through 0 by chance.
_FAINTEST = math.log(1e-3)  # A gradient this far below the largest may be nothing but rounding.
_LONGEST_WAIT = 64  # Restless norms cost a watched step this often, and no overflow waits longer.


class Jumps:
    """Owns the usual size and noise of each weight's gradient, as logarithms, and whether a look is owed."""

    def __init__(self) -> None:
        self._level = self._noise = self._level_at_last_look = np.zeros(0)
        self._seen = self._since_look = self._wait = 0
        self._owed = False
        self._weights: Sequence[Tensor] = ()
        self._is_large = np.zeros(0, dtype=bool)

    def observe(self, reading: Reading, weights: Sequence[Tensor]) -> None:
        if weights is not self._weights:
            self._weights, self._is_large = weights, np.array([each.numel() >= _FEWEST_ELEMENTS for each in weights])
        sizes = np.zeros(len(weights))
        sizes[np.asarray(reading.measured, dtype=int)] = reading.scaled_norms
        # A norm of 0 is left to `Silence`, and NaN compares as no jump.
        sizes = np.log(sizes / reading.scale, out=np.full(len(sizes), np.nan), where=(sizes > 0) & self._is_large)
        if len(self._level) != len(sizes):
            self._level, self._noise, self._seen = sizes, np.full(len(sizes), _FIRST_NOISE), 0
        if self._seen <= _SETTLED_AFTER:
            self._level_at_last_look = self._level
        self._seen, self._since_look = self._seen + 1, self._since_look + 1
        change, floor = np.nan_to_num(sizes - self._level), np.fmax.reduce(self._level, initial=-np.inf) + _FAINTEST
        jumped = (np.abs(change) > _LEAST_JUMP + _DEVIATIONS * self._noise) & (self._level > floor)
        drift = (self._level - self._level_at_last_look)[(self._level_at_last_look > floor) & ~np.isnan(self._level)]
        self._owed = bool(self._owed or jumped.any() or (drift.size and np.ptp(drift) > _DRIFT))
        self._level = np.where(np.isnan(self._level), sizes, self._level + max(_PACE, 1 / self._seen) * change)
        self._noise = self._noise + max(_PACE, 1 / (self._seen + 1)) * (np.abs(change) - self._noise)

    def wants_a_look(self) -> bool:
        """True once after a jump. Each look that follows closely on another doubles the wait for the next."""
        if not self._owed or self._since_look < self._wait:
            return False
        self._wait = 2 if self._since_look > 2 * self._wait + _LONGEST_WAIT else min(2 * self._wait + 2, _LONGEST_WAIT)
        self._owed, self._since_look, self._level_at_last_look = False, 0, self._level
        return True

    def state_dict(self) -> dict[str, Any]:
        return {
            "levels": [_listed(self._level), _listed(self._level_at_last_look)],
            "noise": self._noise.tolist(),
            "seen": self._seen,
            "since_look": self._since_look,
            "wait": self._wait,
            "owed": self._owed,
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._level, self._level_at_last_look = (np.array(each, dtype=float) for each in state["levels"])
        self._noise, self._owed = np.array(state["noise"], dtype=float), state["owed"]
        self._seen, self._since_look, self._wait = state["seen"], state["since_look"], state["wait"]


def _listed(levels: Any) -> list[float | None]:
    return [None if math.isnan(level) else level for level in levels.tolist()]
