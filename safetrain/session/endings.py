"""The status of a run that has reached its end, the same by every way in."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass

from ..errors import TrainingHalted
from .counters import Counters

RUNNING = "running"
FINISHED = "finished"
DIVERGED = "diverged"
DATA_LEFT_OUT = "data_left_out"
REACHED_THE_END = (FINISHED, DIVERGED, DATA_LEFT_OUT)

_LARGE_SHARE = 0.1
_FEW_STEPS = 2  # So many bad batches are a large share of a short run, and say nothing about its data.
_MOST = 0.5


@dataclass(frozen=True)
class Ending:
    """The `status` and `reason` of summary.json."""

    status: str
    reason: str | None = None

    @property
    def last_line(self) -> str | None:
        """What to tell the user of a run that reached its end, unless all is well."""
        if self.reason is None or self.status not in REACHED_THE_END:
            return None
        return f"The run has ended with the status {self.status!r}, and its result is in doubt. {self.reason}"


def ending_by(error: BaseException) -> Ending:
    """How a run ends that `error` cuts short."""
    if isinstance(error, TrainingHalted):
        return Ending("halted", str(error))
    return Ending("failed" if isinstance(error, Exception) else "interrupted", repr(error))


def share_left_out(counters: Iterable[Counters]) -> float:
    """The share of the data that was not learnt from, for the optimizer that lost most."""
    return max((each.share_left_out for each in counters), default=0.0)


def ending_of(counters: Iterable[Counters], diverged_at: int | None, remarks: Iterable[str] = ()) -> Ending:
    """How a run ends that has taken all its steps. `remarks` are further sentences for its reason."""
    status = FINISHED
    sentences = []
    if diverged_at is not None:
        status = DIVERGED
        sentences.append(f"The loss diverged at step {diverged_at}, and has not come back. Lower the learning rate.")
    if share := share_left_out(filter(_left_out_much, counters)):
        status = DATA_LEFT_OUT if status == FINISHED else status
        sentences.append(f"{share:.0%} of the training data was left out. The incidents say why.")
    return Ending(status, " ".join(filter(None, [*sentences, *remarks])) or None)


def _left_out_much(counters: Counters) -> bool:
    is_more_than_chance = counters.skipped + counters.dropped > _FEW_STEPS
    return counters.share_left_out > _MOST or (is_more_than_chance and counters.share_left_out >= _LARGE_SHARE)
