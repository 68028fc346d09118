"""The part of an audit that confirms and mends what rounding has spoiled."""

from __future__ import annotations

import contextlib
import dataclasses
import logging
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel

from ..incidents.log import Note
from ..precision.promotion import EVERYTHING, PrecisionPlan, Promotion
from ..replay.protocol import Replay
from ..replay.stats import StepStats
from ..search.faults import describe_promotion
from ..state.shards import local
from . import rounding
from .budget import COMPARISON, RESERVE, START, PassBudget
from .rounding.samples import Values

logger = logging.getLogger("safetrain")

FIRST_COMPARISON = 3  # By this update zero-initialised layers have woken, and have had a gradient twice.
STAYS_AS_STORED = "No promotion can mend what is stored. Training goes on."
_VERSION = 1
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
        return not suspect.operands or updates >= self.at.get(suspect.key, 0)

    def put_off(self, verdict: rounding.RoundingVerdict, updates: int, every: int) -> None:
        backoff = _SHORT_BACKOFF if verdict.may_grow else _BACKOFF
        later = min(max(backoff * updates, _FIRST_RETRY), updates + (1 if verdict.may_grow else _BACKOFF) * every)
        self.at[verdict.suspect.key] = later
        self.extra_audits = {at for at in self.extra_audits if at > updates}
        if verdict.incident is None and later <= _LAST_EXTRA_AUDIT:
            self.extra_audits.add(later)


@dataclass
class PrecisionMemory:
    """What one search for precision losses leaves for the next."""

    retries: Retries = field(default_factory=Retries)
    budget: PassBudget = field(default_factory=PassBudget)
    earlier: dict[str, Values] = field(default_factory=dict)
    """Sketches of the gradients of the step before an audit, which show their noise."""
    largest_norm: float = 0.0
    harmed: list[str] = field(default_factory=list)
    """The gradients that rounding harmed at the last comparison."""
    has_reported: bool = False
    """Whether a loss was left unmended, which every comparison would find again."""

    def note_gradients(self, own: rounding.TrialResults | None, *, keep: bool) -> None:
        self.earlier = own.results if own and keep else {}
        self.largest_norm = max(self.largest_norm, own.norm if own else 0.0)

    def state_dict(self) -> dict[str, Any]:
        return {
            "version": _VERSION,
            "spent": self.budget.spent,
            "earlier": {name: sketch.tolist() for name, sketch in self.earlier.items()},
            "largest_norm": self.largest_norm,
            "harmed": list(self.harmed),
            "has_reported": self.has_reported,
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        if state.get("version") == _VERSION:
            self.budget = PassBudget(state["spent"])
            self.earlier = {name: np.array(sketch) for name, sketch in state["earlier"].items()}
            self.largest_norm = state["largest_norm"]
            self.harmed = list(state["harmed"])
            self.has_reported = state["has_reported"]


def shared_suspects(replay: Replay, observer: rounding.RoundingObserver) -> list[rounding.Suspect]:
    """Those of all ranks, each with the first rank that has it."""
    found = replay.ranks.gather(observer.suspects())
    if observer.failure is not None:
        logger.warning("An audit's search for precision loss was cut short by %r. Training goes on.", observer.failure)
    for rank, suspects in enumerate(found if replay.ranks.size > 1 else ()):
        for suspect in suspects:
            suspect.incident.rank = rank
    return rounding.merged(suspect for suspects in found for suspect in suspects)


def sketch_gradients(replay: Replay, trial: rounding.Trial, stats: StepStats) -> rounding.TrialResults | None:
    """The layers' gradients of the last pass, over all ranks. None if a rank has no memory for that."""
    model_index = replay.model_index
    named = zip(model_index.layers, model_index.names, replay.weight_gradients(), strict=True)
    gradients: list[tuple[str, Tensor]] = [
        (f"the gradient of {layer or name!r}", local(gradient))
        for layer, name, gradient in named
        if gradient is not None
    ]
    own = None
    with contextlib.suppress(torch.OutOfMemoryError):  # The other ranks are waiting for an answer.
        own = trial.outcome(gradients, scale=stats.scale, loss=stats.loss)
    outcomes = list(filter(None, replay.ranks.gather(own)))
    return rounding.TrialResults.of_ranks(outcomes) if len(outcomes) == replay.ranks.size else None


@dataclass
class PrecisionAudit:
    """One audit's search for precision losses. It keeps notes on what it only `reported` and what it `mended`."""

    replay: Replay
    scale: float
    memory: PrecisionMemory
    updates: int
    every: int
    may_mend: bool
    needs_math_attention: bool
    reported: list[Note] = field(default_factory=list)
    mended: list[Note] = field(default_factory=list)
    _passes: int = 0
    _plain_results: dict[frozenset[Promotion], rounding.TrialResults | None] = field(default_factory=dict)
    """What each plan gave, so that suspects and the comparison share their reference."""

    def examine(
        self, precision_plan: PrecisionPlan, suspects: Sequence[rounding.Suspect], own: rounding.TrialResults | None
    ) -> PrecisionPlan:
        """Judge the step's own pass, by its suspects and its gradients. Returns the plan to redo it in."""
        precision_plan = self._try_suspects(precision_plan, suspects)
        if own is not None and precision_plan.can_promote and not (self.mended or self._has_reported):
            precision_plan = self._compare(precision_plan, own)
        if self._passes and not (self.mended or self.reported):
            passes = self._passes + 1
            if self.updates < FIRST_COMPARISON and self._is_far_off(precision_plan):
                passes = COMPARISON  # The suspects do not explain it, so the first comparison must not be put off.
            self.memory.budget.spent += passes
        return precision_plan

    def _is_far_off(self, precision_plan: PrecisionPlan) -> bool:
        half = self._plain_results.get(frozenset(precision_plan.promotions))
        exact = self._plain_results.get(frozenset([EVERYTHING]))
        return half is not None and exact is not None and bool(rounding.far_off(half, exact))

    @property
    def _has_reported(self) -> bool:
        return not self.may_mend and self.memory.has_reported

    @property
    def _passes_left(self) -> int:
        return self.memory.budget.left(self.updates, self.every) - self._passes

    def _can_afford(self, passes: int) -> bool:
        """If not, the work is made up for once the start is over."""
        if self._passes_left < passes and self.updates < START:
            self.memory.retries.extra_audits.add(START)
        return self._passes_left >= passes

    def _run_trial(self, precision_plan: PrecisionPlan, trial: rounding.Trial) -> rounding.TrialResults | None:
        self._passes += 1
        lowered = max(self.scale / _HEADROOM, min(self.scale, 1.0))
        with sdpa_kernel(SDPBackend.MATH) if self.needs_math_attention else contextlib.nullcontext():
            stats = self.replay.trial(precision_plan, lowered, trial)
        results = sketch_gradients(self.replay, trial, stats) if stats.healthy else None
        if trial.changes_nothing:
            self._plain_results[frozenset(precision_plan.promotions)] = results
        return results

    def _try_suspects(self, precision_plan: PrecisionPlan, suspects: Sequence[rounding.Suspect]) -> PrecisionPlan:
        is_regular = self.updates % self.every == 0
        for _ in range(_MOST_ROUNDS):
            due = [suspect for suspect in suspects if self.memory.retries.are_due(suspect, self.updates)]
            if any(suspect.operands for suspect in due) and not (is_regular or self.mended):
                can_wait = self.updates == FIRST_COMPARISON - 1
                if can_wait or not self._can_afford(COMPARISON):
                    due = [suspect for suspect in due if not suspect.operands]
            verdicts = rounding.investigate(
                precision_plan,
                due,
                self._run_trial,
                cure=self.may_mend and precision_plan.can_promote,
                has_passes=lambda: self._passes_left > 1,
            )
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

    def _compare(self, precision_plan: PrecisionPlan, own: rounding.TrialResults) -> PrecisionPlan:
        """Measure the gradients against fp32's, and search for the cause of any harm."""
        memory = self.memory
        wide = precision_plan.promoting(EVERYTHING)
        reference = frozenset(wide.promotions)
        if not memory.earlier:
            return precision_plan
        if reference not in self._plain_results:
            is_routine = self.updates >= START and self.updates % self.every == 0
            if not self._can_afford(COMPARISON + RESERVE * is_routine):
                return precision_plan
            self._run_trial(wide, rounding.Trial(wide.paths, []))
        exact = self._plain_results[reference]
        if exact is None:
            logger.debug("The step cannot run in fp32, so its gradients were not compared.")
            return precision_plan
        # The step's own pass saves one, unless its random numbers depend on the dtype.
        half = self._plain_results.get(frozenset(precision_plan.promotions)) or own
        harmed_before = memory.harmed
        memory.harmed = sorted(rounding.harmed(half, exact, memory.earlier, memory.largest_norm))
        if not memory.harmed:
            return precision_plan
        search = rounding.CulpritSearch(precision_plan, self._run_trial, self.replay.ranks, exact)
        errors = rounding.harmed(search.half, exact, memory.earlier, memory.largest_norm) if search.half else {}
        memory.harmed = sorted(errors)
        if search.half is not None and not rounding.is_harmed_as_a_whole(search.half, exact, memory.earlier):
            errors = self._repeated(errors, harmed_before)
        found = search.locate(errors) if errors else None
        if found is None:
            return precision_plan
        if not self.may_mend:
            memory.has_reported = True
            self.reported.append(Note(found.incident))
            return precision_plan
        outcome = describe_promotion(precision_plan, found.cured)
        self.mended.append(Note(found.incident, "promoted", outcome, counted=False))
        return found.cured

    def _repeated(self, errors: dict[str, float], before: Sequence[str]) -> dict[str, float]:
        """A fault harms the same layers on every batch, and a choice that rounding happened to flip does not."""
        if errors and not before and self.updates >= START:
            self.memory.retries.extra_audits.add(self.updates + 2)
        repeated = {name: error for name, error in errors.items() if name in before}
        return repeated if 2 * len(repeated) > len({*errors, *before}) else {}

    def _note(self, precision_plan: PrecisionPlan, verdict: rounding.RoundingVerdict) -> None:
        self.memory.retries.put_off(verdict, self.updates, self.every)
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
            self.reported.append(Note(incident, outcome=STAYS_AS_STORED))
        else:
            self.memory.has_reported = True
            self.reported.append(Note(incident))
