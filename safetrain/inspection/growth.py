"""How the weights grew from one checkpoint to the next."""

from __future__ import annotations

import math
import statistics

from ..diagnosis.clues import LARGE
from .checks import BAD_WEIGHTS, DIVERGED, GROWN, STATISTIC, Examination
from .contents import SavedCheckpoint

_SUSPICIOUS = 4.0
_RUNAWAY = 100.0


def factors(before: Examination, after: Examination, least: float = _SUSPICIOUS) -> dict[str, float]:
    """The weights that grew by at least that factor, the fastest first."""
    # A weight that starts at 0, as a bias does, is measured against the model's others.
    typical = statistics.median([peak for peak in before.peaks.values() if peak > 0] or [1.0])
    shared = [name for name in after.peaks if math.isfinite(before.peaks.get(name, math.inf))]
    grown = {name: after.peaks[name] / max(before.peaks[name], typical) for name in shared}
    return dict(sorted(((name, by) for name, by in grown.items() if by >= least), key=lambda item: -item[1]))


def check_runaway(before: Examination, after: Examination) -> None:
    """A run can blow up and stay within every range."""
    if BAD_WEIGHTS.isdisjoint(after.problems):
        for name in factors(before, after, _RUNAWAY):
            if after.peaks[name] >= LARGE and not STATISTIC.search(name):
                after.problems[GROWN].append(f"{name!r} from {before.peaks[name]:.3g} to {after.peaks[name]:.3g}")


def check_divergence(each: Examination, last: SavedCheckpoint) -> None:
    """A run whose `last` checkpoint says that it had diverged is wrecked, however ordinary its weights look."""
    saved = each.saved
    if last.sound_until is None:
        return
    # The verdict comes some steps after the harm. Only a trainer's steps are sure to be numbered as the verdict's.
    is_later = saved.resume is not None and saved.step is not None and saved.step > last.sound_until
    if is_later or saved.sound_until is not None:
        each.problems[DIVERGED].append(f"the run recorded that its loss rose after step {last.sound_until}")


def onset(series: list[Examination]) -> int | None:
    """The position of the checkpoint in which the growth began that ends in the last one's bad weights."""
    at = len(series)
    while at and not BAD_WEIGHTS.isdisjoint(series[at - 1].problems):
        at -= 1
    if at in (0, len(series)):
        return None
    while at > 1 and factors(series[at - 2], series[at - 1]):
        at -= 1
    return at
