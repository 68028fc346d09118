"""The part of an audit that finds and mends what rounding has spoiled."""

from __future__ import annotations

import contextlib
import logging
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from ..incidents.log import Note
from ..monitors.memory import StoredFields
from ..precision.promotion import PrecisionPlan
from ..replay.protocol import Replay
from ..replay.stats import StepStats
from ..search.faults import describe_promotion
from ..state.shards import local
from . import rounding
from .rounding.measuring import LOSS, MATERIAL, size_of
from .rounding.samples import Values

logger = logging.getLogger("safetrain")

START = 20  # The updates that share the first passes.
SECOND_LOOK = 3  # By this update zero-initialised layers have woken, and have had a gradient twice.
STAYS_AS_STORED = "No promotion can mend what is stored. Training goes on."
_VERSION = 2
_HEADROOM = 4  # In fp16, a promotion can change gradients enough to overflow at the step's own loss scale.
_DOUBT = 2  # Two updates change a gradient too, so an error that is this far from harm gets a second look.

# The extra passes that a healthy run's audits may make. Counting passes keeps ranks and resumed runs alike.
_COMPARISON = 2
"""One in fp32, and one that makes the step's gradients again. By default each 500 updates earn them."""
_RESERVE = 6  # What a routine comparison leaves for one that a change calls for.
_AT_THE_START = 6
_WHILE_YOUNG = 12  # A young model changes too fast to wait until passes have been earned.


@dataclass
class PrecisionMemory(StoredFields):
    """What one search for precision losses leaves for the next."""

    spent: int = 0
    """The passes of an audit that finds a fault are not counted, and a measured harm is always followed up."""
    comparisons: set[int] = field(default_factory=set)
    """The updates at which one has been called for."""
    earlier: dict[str, Values] = field(default_factory=dict)
    """Sketches of the gradients of the step before a comparison, which show their noise."""
    doubts: dict[str, float] = field(default_factory=dict)
    """The large errors of the first comparison, until a second batch has shown the noise."""
    largest_norm: float = 0.0
    harmed: list[str] = field(default_factory=list)
    """The gradients that rounding harmed at the last comparison."""
    has_reported: bool = False
    """Whether a loss was left unmended, which every comparison would find again."""
    known_storage: list[str | None] = field(default_factory=list)
    has_one_batch: bool = False
    """Whether every step is given the same batch, so that there is no noise to judge by."""

    def passes_left(self, updates: int, every: int) -> int:
        granted = _AT_THE_START if updates < START else _AT_THE_START + _WHILE_YOUNG
        return granted + _COMPARISON * (updates // every) - self.spent

    def compares_at(self, updates: int, every: int) -> bool:
        is_called_for = updates in self.comparisons
        if self.has_reported or not (is_called_for or updates % every == 0):
            return False
        reserve = 0 if is_called_for or updates <= START else _RESERVE
        return self.passes_left(updates, every) >= _COMPARISON + reserve

    def call_for(self, updates: int) -> None:
        self.comparisons = {at for at in self.comparisons if at >= updates - 2 * SECOND_LOOK} | {updates}

    def note_gradients(self, own: rounding.TrialResults | None) -> None:
        """Those of the step before a comparison. They may show that the first one's errors were harmless."""
        noise = rounding.Noise(self.earlier, 0.0)
        doubts = self.doubts.items()
        if own and doubts and not any(noise.is_rivalled(name, _DOUBT * size, own.results) for name, size in doubts):
            self.comparisons.discard(SECOND_LOOK)
        self.doubts = {}
        self.earlier = own.results if own else {}
        self.largest_norm = max(self.largest_norm, own.norm if own else 0.0)

    def state_dict(self) -> dict[str, Any]:
        earlier = {name: torch.tensor(sketch) for name, sketch in self.earlier.items()}
        return super().state_dict() | {"version": _VERSION, "earlier": earlier}

    @classmethod
    def from_state_dict(cls, state: Mapping[str, Any]) -> PrecisionMemory:
        if state.get("version") != _VERSION:
            return cls()
        earlier = {name: sketch.cpu().numpy().copy() for name, sketch in state["earlier"].items()}
        return super().from_state_dict({**state, "earlier": earlier})


def sketch_gradients(replay: Replay, stats: StepStats) -> rounding.TrialResults | None:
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
        own = rounding.sketch(gradients, scale=stats.scale, loss=stats.loss)
    outcomes = list(filter(None, replay.ranks.gather(own)))
    return rounding.TrialResults.of_ranks(outcomes) if len(outcomes) == replay.ranks.size else None


@dataclass
class PrecisionAudit:
    """One audit's search for precision losses. It keeps notes on what it only `reported` and what it `mended`."""

    replay: Replay
    values: rounding.ValueTrace
    """Those of the step's own pass."""
    memory: PrecisionMemory
    updates: int
    every: int
    may_mend: bool
    reported: list[Note] = field(default_factory=list)
    mended: list[Note] = field(default_factory=list)
    _scale: float = 1.0
    _passes: int = 0
    _lacks_memory: bool = False

    def compare(self, precision_plan: PrecisionPlan, scale: float, own: rounding.TrialResults | None) -> PrecisionPlan:
        """Measure the step against fp32, and search for the cause of any harm. Returns the plan to redo it in."""
        memory = self.memory
        self._scale = max(scale / _HEADROOM, min(scale, 1.0))
        noise = None if memory.has_one_batch else rounding.Noise(memory.earlier, memory.largest_norm)
        comparison = rounding.Fp32Comparison(
            precision_plan,
            self._run_trial,
            self.replay.ranks,
            noise,
            memory.harmed,
            memory.known_storage,
            self._can_afford,
        )
        found = comparison.find((own, self.values) if own else None)
        if comparison.exact is None and self._lacks_memory:
            # A quarter of the batch needs half as much memory in fp32 as the step does.
            with self.replay.on_a_quarter() as is_smaller:
                found = comparison.find() if is_smaller else None
        if comparison.exact is None and self.updates == 0 and self.replay.ranks.rank == 0:
            level = logging.WARNING if self._lacks_memory else logging.INFO
            logger.log(level, "The step could not be tried in fp32, so this audit did not see what rounding does.")
        self._plan_ahead(comparison, own, has_found=found is not None)
        if found is None:
            memory.spent += self._passes + 1
        elif found.cured is None:
            memory.known_storage.append(found.incident.tensor)
            self.reported.append(Note(found.incident, outcome=STAYS_AS_STORED))
        elif self.may_mend:
            outcome = describe_promotion(precision_plan, found.cured)
            self.mended.append(Note(found.incident, "promoted", outcome, counted=False))
            return found.cured
        else:
            memory.has_reported = True
            self.reported.append(Note(found.incident))
        return precision_plan

    def _plan_ahead(
        self, comparison: rounding.Fp32Comparison, own: rounding.TrialResults | None, *, has_found: bool
    ) -> None:
        memory = self.memory
        exact = comparison.exact
        is_first = self.updates == 0
        if has_found or (comparison.harmed and not memory.harmed and self.updates >= START):
            memory.call_for(self.updates + SECOND_LOOK)  # Another fault may hide behind this one.
        memory.harmed = comparison.harmed
        memory.earlier = {}
        memory.doubts = {}
        if exact is None or has_found:
            return
        memory.largest_norm = max(memory.largest_norm, exact.norm)
        errors = {name: error for name, error in comparison.errors.items() if error > MATERIAL and name != LOSS}
        is_asleep = 2 * sum(not each.any() for each in exact.results.values()) > len(exact.results)
        if is_first and (errors or is_asleep):
            memory.call_for(SECOND_LOOK)
        if is_first and errors and own and not is_asleep:
            memory.earlier = {name: own.results.get(name, exact.results[name]) for name in errors}
            memory.doubts = {name: error * size_of(exact.results[name]) for name, error in errors.items()}

    def _can_afford(self, passes: int) -> bool:
        """One more is needed afterwards, to make the step's gradients again."""
        return self.memory.passes_left(self.updates, self.every) > self._passes + passes

    def _run_trial(self, precision_plan: PrecisionPlan, trial: rounding.ValueTrace) -> rounding.TrialResults | None:
        self._passes += 1
        with self.values.repeated_by(trial):
            stats = self.replay.trial(precision_plan, self._scale, trial)
        if stats.healthy:
            return sketch_gradients(self.replay, stats)
        self._lacks_memory = self.replay.ranks.any(isinstance(stats.error, torch.OutOfMemoryError))
        return None
