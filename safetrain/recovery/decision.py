"""What the second stage is given, and what it gives."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

from ..audits.schedule import AuditObserver
from ..diagnosis.ranges import RangeObserver
from ..incidents.incident import Incident
from ..incidents.log import Note
from ..monitors.spikes import Spike
from ..precision.promotion import PrecisionPlan
from ..replay.stats import StepStats
from ..state.snapshots.random_state import RandomState


@dataclass(kw_only=True, slots=True)
class StepPlan:
    """How a step's first pass is run, and what is known of the steps before it."""

    precision_plan: PrecisionPlan
    scale: float = 1.0
    audited: bool = False
    """Whether the checks that are too dear for every step are due."""
    observer: AuditObserver | None = None
    """What the audit observes in the step's own pass."""
    scale_observer: RangeObserver | None = None
    """Measures the gradients, while no loss scale has been found."""
    max_grad_norm: float | None = None
    """The norm to which the update will be clipped, by us or by a host."""
    updates: int = 0
    known: Sequence[Incident] = ()
    repeats_random_numbers: bool = False
    """Whether the last step was skipped, and its random numbers were put back."""
    untried_random_state: RandomState | None = None


@dataclass(frozen=True)
class Failure(Note):
    """A note about a pass that failed in this arithmetic and at this scale, from which it can be reproduced."""

    precision_plan: PrecisionPlan | None = None
    scale: float = 1.0


@dataclass(slots=True)
class Decision:
    """What becomes of a step. Any redoing is over: if it `applies`, the weights hold the gradients of `stats`."""

    applies: bool
    stats: StepStats
    precision_plan: PrecisionPlan
    """For the steps to come too."""
    notes: Sequence[Note] = ()
    spike: Spike | None = None
    untried_random_state: RandomState | None = None
    dropped: float = 0.0
    """The share of the micro-batches that an applied step leaves out."""

    @property
    def cap(self) -> float | None:
        """The norm to which a spike's gradient is scaled down."""
        return None if self.spike is None else self.spike.cap
