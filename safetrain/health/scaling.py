"""Finding a loss scale at which a batch works, in a few passes."""

from __future__ import annotations

from collections.abc import Callable

from ..diagnosis.watch import RangeWatch, Watch
from ..parallel.ranks import Ranks
from ..precision.loss_scale import LossScale
from .reading import Reading

Attempt = Callable[[float, Watch | None], Reading]

_BACKOFF = 4.0
_MOST_RAISES = 3


def settle(attempt: Attempt, loss_scale: LossScale, ranks: Ranks, start: float, *, search: bool) -> Reading:
    """Attempt the batch at `start`, then lower if it overflows. With `search`, also move to the best scale."""
    if not search:
        reading = attempt(start, None)
        return _lowered(attempt, loss_scale, ranks, reading) if _overflowed(reading, loss_scale) else reading
    scale = start
    for _ in range(_MOST_RAISES):
        reading, peak = _measured(attempt, ranks, scale)
        if _overflowed(reading, loss_scale):
            return _from_the_floor(attempt, loss_scale, ranks, below=scale)
        if not reading.healthy or peak is None or (scale := loss_scale._fitted(scale, peak)) == reading.scale:
            return reading
        if peak > 0:
            break
    return settle(attempt, loss_scale, ranks, scale, search=False)


def _overflowed(reading: Reading, loss_scale: LossScale) -> bool:
    return reading.forward_healthy and not reading.healthy and reading.scale > loss_scale._floor


def _measured(attempt: Attempt, ranks: Ranks, scale: float) -> tuple[Reading, float | None]:
    """A reading, and the largest fp16 gradient on any rank, if there is one."""
    watch = RangeWatch(gradients=True)
    reading = attempt(scale, watch)
    peaks = ranks.gather(max(watch.gradient_peaks(), default=None))
    return reading, max((peak for peak in peaks if peak is not None), default=None)


def _lowered(attempt: Attempt, loss_scale: LossScale, ranks: Ranks, failed: Reading) -> Reading:
    reading = attempt(max(failed.scale / _BACKOFF, loss_scale._floor), None)
    if not _overflowed(reading, loss_scale):
        return reading
    return _from_the_floor(attempt, loss_scale, ranks, below=reading.scale)


def _from_the_floor(attempt: Attempt, loss_scale: LossScale, ranks: Ranks, *, below: float) -> Reading:
    # One pass at the floor tells whether any scale will do, and measures which.
    reading, peak = _measured(attempt, ranks, loss_scale._floor)
    if not reading.healthy:
        return reading
    scale = min(loss_scale._fitted(reading.scale, peak or 0.0), below / _BACKOFF)
    while scale > loss_scale._floor:
        if not _overflowed(reading := attempt(scale, None), loss_scale):
            return reading
        scale /= _BACKOFF**2
    return attempt(loss_scale._floor, None)
