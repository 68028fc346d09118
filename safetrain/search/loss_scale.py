"""Finding a loss scale at which a batch works, in a few passes."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass

from ..diagnosis.ranges import RangeObserver
from ..parallel.ranks import Ranks
from ..precision.loss_scale import LossScaler
from ..replay.stats import StepStats
from ..state.observer import Observer

_BACKOFF = 4.0  # Enough for nearly every overflow of a healthy run.
_MOST_RAISES = 3  # Each raise reaches gradients that are 2**36 times smaller.


@dataclass(frozen=True)
class ScaleSearch:
    """Runs `attempt(scale, observer)` until a scale works, and gives that pass's stats. The scaler is only read."""

    attempt: Callable[[float, Observer | None], StepStats]
    scaler: LossScaler
    ranks: Ranks

    def at(self, scale: float) -> StepStats:
        """The batch at `scale`, or lower if it overflows."""
        return self.lowered(self.attempt(scale, None))

    def lowered(self, stats: StepStats) -> StepStats:
        if not self._overflowed(stats):
            return stats
        stats = self.attempt(max(stats.scale / _BACKOFF, self.scaler.floor), None)
        return self._from_the_floor(below=stats.scale) if self._overflowed(stats) else stats

    def best(self, start: float) -> StepStats:
        """The batch at the scale that leaves the headroom."""
        observer = RangeObserver(gradients=True)
        return self.best_after(self.attempt(start, observer), observer)

    def best_after(self, stats: StepStats, observer: RangeObserver, raises_left: int = _MOST_RAISES) -> StepStats:
        """The same, going on from a pass that `observer` measured."""
        peak = self._peak(observer)
        if self._overflowed(stats):
            return self._from_the_floor(below=stats.scale)
        if not stats.healthy or peak is None:
            return stats
        scale = self.scaler.fitted(stats.scale, peak)
        if scale == stats.scale:
            return stats
        if peak > 0 or raises_left == 1:
            return self.at(scale)
        return self.best_after(self.attempt(scale, observer), observer, raises_left - 1)

    def _overflowed(self, stats: StepStats) -> bool:
        return stats.forward_healthy and not stats.healthy and stats.scale > self.scaler.floor

    def _peak(self, observer: RangeObserver) -> float | None:
        """The largest fp16 gradient on any rank, if there is one."""
        peaks = self.ranks.gather(max(observer.gradient_peaks(), default=None))
        return max((peak for peak in peaks if peak is not None), default=None)

    def _from_the_floor(self, *, below: float) -> StepStats:
        # One pass at the floor tells whether any scale will do, and measures which.
        floor = self.scaler.floor
        observer = RangeObserver(gradients=True)
        stats = self.attempt(floor, observer)
        if not stats.healthy:
            return stats
        scale = min(self.scaler.fitted(floor, self._peak(observer) or 0.0), below / _BACKOFF)
        while scale > floor:
            stats = self.attempt(scale, None)
            if not self._overflowed(stats):
                return stats
            scale /= _BACKOFF**2
        return self.attempt(floor, None)
