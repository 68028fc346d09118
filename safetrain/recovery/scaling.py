"""Finding a loss scale at which a batch works, in a few passes."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass

from ..diagnosis.watch import RangeWatch, Watch
from ..health.reading import Reading
from ..parallel.ranks import Ranks
from ..precision.loss_scaler import LossScaler

_BACKOFF = 4.0  # Enough for nearly every overflow of a healthy run.
_MOST_RAISES = 3  # Each raise reaches gradients that are 2**36 times smaller.


@dataclass(frozen=True)
class ScaleSearch:
    """Runs `attempt(scale, watch)` until a scale works, and gives that pass's reading. The scaler is only read."""

    attempt: Callable[[float, Watch | None], Reading]
    scaler: LossScaler
    ranks: Ranks

    def at(self, scale: float) -> Reading:
        """The batch at `scale`, or lower if it overflows."""
        return self.lowered(self.attempt(scale, None))

    def lowered(self, reading: Reading) -> Reading:
        if not self._overflowed(reading):
            return reading
        reading = self.attempt(max(reading.scale / _BACKOFF, self.scaler.floor), None)
        return self._from_the_floor(below=reading.scale) if self._overflowed(reading) else reading

    def best(self, start: float) -> Reading:
        """The batch at the scale that leaves the headroom."""
        watch = RangeWatch(gradients=True)
        return self.best_after(self.attempt(start, watch), watch)

    def best_after(self, reading: Reading, watch: RangeWatch, raises_left: int = _MOST_RAISES) -> Reading:
        """The same, going on from a pass that `watch` measured."""
        peak = self._peak(watch)
        if self._overflowed(reading):
            return self._from_the_floor(below=reading.scale)
        if not reading.healthy or peak is None or (scale := self.scaler.fitted(reading.scale, peak)) == reading.scale:
            return reading
        if peak > 0 or raises_left == 1:
            return self.at(scale)
        return self.best_after(self.attempt(scale, watch), watch, raises_left - 1)

    def _overflowed(self, reading: Reading) -> bool:
        return reading.forward_healthy and not reading.healthy and reading.scale > self.scaler.floor

    def _peak(self, watch: RangeWatch) -> float | None:
        """The largest fp16 gradient on any rank, if there is one."""
        peaks = self.ranks.gather(max(watch.gradient_peaks(), default=None))
        return max((peak for peak in peaks if peak is not None), default=None)

    def _from_the_floor(self, *, below: float) -> Reading:
        # One pass at the floor tells whether any scale will do, and measures which.
        floor, watch = self.scaler.floor, RangeWatch(gradients=True)
        if not (reading := self.attempt(floor, watch)).healthy:
            return reading
        scale = min(self.scaler.fitted(floor, self._peak(watch) or 0.0), below / _BACKOFF)
        while scale > floor:
            if not self._overflowed(reading := self.attempt(scale, None)):
                return reading
            scale /= _BACKOFF**2
        return self.attempt(floor, None)
