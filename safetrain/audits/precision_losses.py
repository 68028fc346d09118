"""The part of an audit that confirms and mends what rounding has spoiled."""

from __future__ import annotations

import contextlib
import dataclasses
import logging
from collections.abc import Sequence
from dataclasses import dataclass, field

import torch
from torch import Tensor

from ..incidents.log import Note
from ..precision.promotion import PrecisionPlan
from ..replay.protocol import Replay
from ..search.faults import describe_promotion
from ..state.shards import local
from . import rounding

logger = logging.getLogger("safetrain")

_MOST_ROUNDS = 4  # Each mends one line. What is left waits for a later audit.
# A harmless suspect is tried again when the run is four times as old, and a nearly harmful one at twice the age.
_FIRST_RETRY = 3
_BACKOFF = 4
_SHORT_BACKOFF = 2
_LAST_EXTRA_AUDIT = 400  # Until then a model changes too fast to wait for the regular audits.
_HEADROOM = 4  # In fp16, a promotion can change gradients enough to overflow at the step's own loss scale.


@dataclass
class Retries:
    """When each suspect that was tried is to be tried again."""

    at: dict[str, int] = field(default_factory=dict)
    extra_audits: set[int] = field(default_factory=set)

    def are_due(self, suspect: rounding.Suspect, updates: int) -> bool:
        needs_no_replay = not suspect.operands and not suspect.dormant
        return needs_no_replay or updates >= self.at.get(suspect.key, 0)

    def put_off(self, verdict: rounding.RoundingVerdict, updates: int, every: int) -> None:
        backoff = _SHORT_BACKOFF if verdict.may_grow else _BACKOFF
        later = min(max(backoff * updates, _FIRST_RETRY), updates + (1 if verdict.may_grow else _BACKOFF) * every)
        self.at[verdict.suspect.key] = later
        self.extra_audits = {at for at in self.extra_audits if at > updates}
        if verdict.incident is None and later <= _LAST_EXTRA_AUDIT:
            self.extra_audits.add(later)


def shared_suspects(replay: Replay, observer: rounding.RoundingObserver) -> list[rounding.Suspect]:
    """Those of all ranks, each with the first rank that has it."""
    found = replay.ranks.gather(observer.suspects())
    if observer.failure is not None:
        logger.warning("An audit's search for precision loss was cut short by %r. Training goes on.", observer.failure)
    for rank, suspects in enumerate(found if replay.ranks.size > 1 else ()):
        for suspect in suspects:
            suspect.incident.rank = rank
    return rounding.merged(suspect for suspects in found for suspect in suspects)


def trials_of(replay: Replay, scale: float) -> rounding.RunTrial:
    """Runs the step to try a suspect. The results that are compared are the layers' gradients."""
    model_index = replay.model_index
    lowered = max(scale / _HEADROOM, min(scale, 1.0))

    def run_trial(precision_plan: PrecisionPlan, trial: rounding.Trial) -> rounding.TrialResults | None:
        stats = replay.trial(precision_plan, lowered, trial)
        if not stats.healthy:
            return None
        found = replay.weight_gradients()
        gradients: list[tuple[str, Tensor]] = [
            (f"the gradient of {layer or name!r}", local(gradient))
            for layer, name, gradient in zip(model_index.layers, model_index.names, found, strict=True)
            if gradient is not None
        ]
        own = None
        with contextlib.suppress(torch.OutOfMemoryError):  # The other ranks are waiting for an answer.
            own = trial.outcome(gradients, scale=lowered, loss=stats.loss)
        outcomes = list(filter(None, replay.ranks.gather(own)))
        return rounding.TrialResults.of_ranks(outcomes) if len(outcomes) == replay.ranks.size else None

    return run_trial


@dataclass
class PrecisionAudit:
    """One audit's search for precision losses. It keeps notes on what it only `reported` and what it `mended`."""

    replay: Replay
    scale: float
    retries: Retries
    updates: int
    every: int
    may_mend: bool
    reported: list[Note] = field(default_factory=list)
    mended: list[Note] = field(default_factory=list)

    def examine(self, precision_plan: PrecisionPlan, suspects: Sequence[rounding.Suspect]) -> PrecisionPlan:
        """Try the suspects of the step's own pass. Returns the plan in which it is to be redone."""
        run_trial = trials_of(self.replay, self.scale)
        cure = self.may_mend
        for _ in range(_MOST_ROUNDS):
            due = [suspect for suspect in suspects if self.retries.are_due(suspect, self.updates)]
            verdicts = rounding.investigate(precision_plan, due, run_trial, cure=cure and precision_plan.can_promote)
            for verdict in verdicts:
                self._note(precision_plan, verdict)
            cured = verdicts[-1].cured if verdicts else None
            if cured is None:
                break
            # The same numbers may be rounded again further on, and a fault may have hidden behind this one.
            precision_plan = cured
            observer = rounding.RoundingObserver(cured.paths)
            self.replay.trial(precision_plan, self.scale, observer)
            suspects = shared_suspects(self.replay, observer)
        return precision_plan

    def _note(self, precision_plan: PrecisionPlan, verdict: rounding.RoundingVerdict) -> None:
        self.retries.put_off(verdict, self.updates, self.every)
        if verdict.untried and self.replay.ranks.rank == 0:
            where = f"{verdict.suspect.incident.file}:{verdict.suspect.incident.line}"
            logger.warning("Rounding at %s could not be tried in fp32, for want of memory or of a kernel.", where)
        if verdict.incident is None:
            return
        incident = dataclasses.replace(verdict.incident)
        if verdict.cured is not None:
            outcome = describe_promotion(precision_plan, verdict.cured)
            self.mended.append(Note(incident, "promoted", outcome, counted=False))
        elif verdict.suspect.stored:
            self.reported.append(Note(incident, outcome="No promotion can mend what is stored. Training goes on."))
        else:
            self.reported.append(Note(incident))
