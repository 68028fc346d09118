"""Validation metrics that are not finite: finding the batch and the line, and mending what precision broke."""

from __future__ import annotations

import contextlib
import dataclasses
import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

from ..guard.explaining import explain
from ..incidents.incident import Incident, site_of
from ..incidents.log import Note
from ..incidents.wording import listed
from ..precision.promotion import EVERYTHING, Promotion
from ..session.engine import Engine
from ..state.random_state import random_state_kept
from .data.samples import own_samples
from .distributed.lockstep import LoneCollective, collectives_refused
from .distributed.processes import Processes

Metrics = Mapping[str, float]
Batches = Callable[[], Iterable[Any]]

_MOST_TRACED = 10  # Batches on each rank, in each validation. A trace costs many forward passes.


class ValidationFaults:
    """Owns the names of the metrics that fp32 does not make finite. Every rank makes each call.

    `engine` is the one whose autocast is entered last, so that its promotions hold.
    """

    def __init__(self, engine: Engine, processes: Processes) -> None:
        self._engine = engine
        self._processes = processes
        self._incurable: set[str] = set()

    def mended_by_batch(
        self, means: Callable[[], Metrics], function: Callable[[Any], Any], batches: Batches, step: int
    ) -> Metrics:
        """The `means` of `function` over the batches, taken again for as long as a batch can be mended."""
        engine = self._engine
        metrics = self._undisturbed(means)
        while _not_finite(metrics):
            shares = self._processes.gather(self._faults_in(function, batches()))
            faults = [
                (dataclasses.replace(incident, rank=rank if len(shares) > 1 else None), cure)
                for rank, share in enumerate(shares)
                for incident, cure in share
            ]
            adopted = [engine.inference.adopt(engine.precision_plan, *fault) for fault in faults]
            if not any(adopted):
                if faults:
                    incident = _with_samples_of_repeats([incident for incident, _ in faults])
                    engine.log.add(Note(incident, outcome="Training is not affected."), step)
                    self._incurable |= _not_finite(metrics)
                break
            with engine.autocast():
                metrics = self._undisturbed(means)
        return metrics

    def _faults_in(
        self, function: Callable[[Any], Any], loader: Iterable[Any]
    ) -> list[tuple[Incident, Sequence[Promotion]]]:
        """This rank's first faults that have no cure, with their samples, up to its first that has one."""
        engine = self._engine
        faults = list[tuple[Incident, Sequence[Promotion]]]()
        # Each rank searches its own batches, which it cannot do through a collective.
        alone = collectives_refused() if self._processes.size > 1 else contextlib.nullcontext()
        with contextlib.suppress(LoneCollective), alone, random_state_kept(engine.model_index.device):
            may_cure = engine.inference.can_replay and engine.policy.may_mend and engine.precision_plan.can_promote
            for batch in loader:
                fault = self._fault_in(function, batch, trace=len(faults) < _MOST_TRACED)
                if fault is None:
                    continue
                faults.append(fault)
                incident, cure = fault
                records = own_samples(incident, [batch], "val_loader", self._processes)
                incident.samples = [record for record in records if record["exact"] or not cure] or None
                if cure or (len(faults) >= _MOST_TRACED and not may_cure):
                    break
        return faults

    def _fault_in(
        self, function: Callable[[Any], Any], batch: Any, *, trace: bool
    ) -> tuple[Incident, Sequence[Promotion]] | None:
        engine = self._engine
        if engine.inference.can_replay:
            return engine.inference.examine(engine.precision_plan, function, batch, explain=trace)
        incident = explain(function, batch, precision=engine.precision_plan.name)
        return None if incident is None else (incident, ())

    def mended_as_a_whole(self, evaluate: Callable[[], Metrics]) -> Metrics:
        """The last resort, for an `evaluate` of the user's own or one with collectives: all of it in fp32."""
        engine = self._engine
        metrics = self._undisturbed(evaluate)
        half = engine.inference.precision_plan(engine.precision_plan)
        if not (engine.policy.may_mend and half.can_promote):
            return metrics
        if not (broken := self._on_any_rank(_not_finite(metrics)) - self._incurable):
            return metrics
        wide = half.promoting(EVERYTHING)
        with wide.installed(), wide.forward():
            again = self._undisturbed(evaluate)
        self._incurable |= self._on_any_rank(_not_finite(again) | (metrics.keys() - again.keys()))
        if not (cured := sorted(broken - self._incurable)):
            return metrics
        detail = (
            f"In validation, {listed([repr(name) for name in cured])} came out finite only in fp32. An evaluate of "
            "your own, or one with collectives, is not traced: safetrain.explain finds the line in one batch."
        )
        engine.inference.adopt(engine.precision_plan, Incident(kind="unexplained", detail=detail), [EVERYTHING])
        return again

    def _undisturbed(self, evaluate: Callable[[], Metrics]) -> dict[str, float]:
        """Every attempt draws the same random numbers."""
        with random_state_kept(self._engine.model_index.device):
            return {name: float(value) for name, value in evaluate().items()}

    def _on_any_rank(self, names: set[str]) -> set[str]:
        return set().union(*self._processes.gather(names))


def _with_samples_of_repeats(incidents: list[Incident]) -> Incident:
    """The first incident, with the samples of all that are the same fault."""
    repeats = [each for each in incidents if site_of(each) == site_of(incidents[0])]
    records = [record for each in repeats for record in each.samples or ()]
    return dataclasses.replace(incidents[0], samples=records or None)


def _not_finite(metrics: Metrics) -> set[str]:
    return {name for name, value in metrics.items() if not math.isfinite(value)}
