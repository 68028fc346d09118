"""What the second stage is given, and what it gives."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

from ..diagnosis.incident import Incident
from ..diagnosis.log import Note
from ..diagnosis.watch import RangeWatch
from ..errors import require_positive, unknown_choice
from ..health.divergence import Alarm
from ..health.reading import Reading
from ..precision.promotion import Arithmetic
from ..state.random_state import RandomState
from .audit_plan import AuditWatch

POLICIES = ("mend", "skip", "raise")


@dataclass(frozen=True, kw_only=True)
class Policy:
    """What the user allows. `Guard` documents each field."""

    name: str = "mend"
    audit_every: int | None = 500
    max_skips: int | None = 50
    skip_spikes: bool = False

    def __post_init__(self) -> None:
        require_positive(audit_every=self.audit_every, max_skips=self.max_skips)
        if self.name not in POLICIES:
            raise unknown_choice("policy", self.name, POLICIES)

    @property
    def may_mend(self) -> bool:
        return self.name == "mend"


@dataclass(kw_only=True, slots=True)
class Plan:
    """How a step's first pass is run, and what is known of the steps before it."""

    arithmetic: Arithmetic
    scale: float = 1.0
    audited: bool = False
    """Whether the checks that are too dear for every step are due."""
    watch: AuditWatch | None = None
    """What the audit observes in the step's own pass."""
    scale_watch: RangeWatch | None = None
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

    arithmetic: Arithmetic | None = None
    scale: float = 1.0


@dataclass(slots=True)
class Decision:
    """What becomes of a step. Any redoing is over: if it `applies`, the weights hold the gradients of `reading`."""

    applies: bool
    reading: Reading
    arithmetic: Arithmetic
    """For the steps to come too."""
    notes: Sequence[Note] = ()
    alarm: Alarm | None = None
    untried_random_state: RandomState | None = None
    dropped: float = 0.0
    """The share of the micro-batches that an applied step leaves out."""

    @property
    def cap(self) -> float | None:
        """The norm to which a spike's gradient is scaled down."""
        return None if self.alarm is None or self.alarm.spike is None else self.alarm.spike.cap
