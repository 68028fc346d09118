"""Validation metrics that are not finite: finding the batch and the line, and mending what precision broke."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Callable, Iterable, Mapping
from typing import Any

from ...incidents.incident import Incident, SampleRecord, site_of
from ...incidents.log import Note
from ...incidents.wording import listed
from ...precision.promotion import EVERYTHING
from ...state.snapshots.random_state import random_state_kept
from .mending import Cure, Evaluation
from .whole_model import WholeModel

Explain = Callable[..., Incident | None]
"""`safetrain.explain`, for a sharded model, whose batches one rank cannot replay."""
FindSamples = Callable[[Incident, Any], list[SampleRecord]]
"""The samples of a batch that are behind an incident."""
Metrics = Mapping[str, float]
Batches = Callable[[], Iterable[Any]]

_MOST_TRACED = 10  # Batches on each rank, in each validation. A trace costs many forward passes.


class Validation:
    """Runs a validation again when its metrics are not finite. Every rank makes each call, inside `evaluating`."""

    def __init__(
        self,
        evaluation: Evaluation,
        whole: WholeModel,
        tell: Callable[[Note, int], None],
        explain: Explain,
        find_samples: FindSamples,
    ) -> None:
        self._evaluation = evaluation
        self._whole = whole
        self._tell = tell
        self._explain = explain
        self._find_samples = find_samples
        self._incurable: set[str] = set()
        """The metrics that fp32 does not make finite."""

    def mended_by_batch(
        self, means: Callable[[], Metrics], function: Callable[[Any], Any], batches: Batches, step: int
    ) -> Metrics:
        """The `means` of `function` over the batches, taken again for as long as a batch can be mended."""
        evaluation = self._evaluation
        metrics = self._undisturbed(means)
        while _not_finite(metrics):
            faults = evaluation.of_all_ranks(self._faults_in(function, batches()))
            adopted = [evaluation.adopt(*fault) for fault in faults]
            if not any(adopted):
                if faults:
                    incident = _with_samples_of_repeats([incident for incident, _ in faults])
                    self._tell(Note(incident, outcome="Training is not affected."), step)
                    self._incurable |= _not_finite(metrics)
                break
            plan = evaluation.precision_plan()
            with plan.installed(), plan.forward():
                metrics = self._undisturbed(means)
        return metrics

    def _faults_in(self, function: Callable[[Any], Any], loader: Iterable[Any]) -> list[Cure]:
        """This rank's first faults that have no cure, with their samples, up to its first that has one."""
        faults: list[Cure] = []
        may_cure = self._evaluation.may_promote and not self._whole.is_sharded
        with self._evaluation.alone(), random_state_kept(self._whole.device):
            for batch in loader:
                fault = self._fault_in(function, batch, trace=len(faults) < _MOST_TRACED)
                if fault is None:
                    continue
                faults.append(fault)
                incident, cure = fault
                records = self._find_samples(incident, batch)
                incident.samples = [record for record in records if record["exact"] or not cure] or None
                if cure or (len(faults) >= _MOST_TRACED and not may_cure):
                    break
        return faults

    def _fault_in(self, function: Callable[[Any], Any], batch: Any, *, trace: bool) -> Cure | None:
        if not self._whole.is_sharded:
            return self._evaluation.examine(function, batch, explain=trace)
        incident = self._explain(function, batch, precision=self._whole.precision_plan().name)
        return None if incident is None else (incident, ())

    def mended_as_a_whole(self, evaluate: Callable[[], Metrics]) -> Metrics:
        """The last resort, for an `evaluate` of the user's own or one with collectives: all of it in fp32."""
        metrics = self._undisturbed(evaluate)
        if not self._evaluation.may_promote:
            return metrics
        if not (broken := self._on_any_rank(_not_finite(metrics)) - self._incurable):
            return metrics
        wide = self._evaluation.precision_plan().promoting(EVERYTHING)
        with wide.installed(), wide.forward():
            again = self._undisturbed(evaluate)
        self._incurable |= self._on_any_rank(_not_finite(again) | (metrics.keys() - again.keys()))
        if not (cured := sorted(broken - self._incurable)):
            return metrics
        detail = (
            f"In validation, {listed([repr(name) for name in cured])} came out finite only in fp32. An evaluate of "
            "your own, or one with collectives, is not traced: safetrain.explain finds the line in one batch."
        )
        self._evaluation.adopt(Incident(kind="unexplained", detail=detail), [EVERYTHING])
        return again

    def _undisturbed(self, evaluate: Callable[[], Metrics]) -> dict[str, float]:
        """Every attempt draws the same random numbers."""
        with random_state_kept(self._whole.device):
            return {name: float(value) for name, value in evaluate().items()}

    def _on_any_rank(self, names: set[str]) -> set[str]:
        return set().union(*self._whole.ranks.gather(names))


def _with_samples_of_repeats(incidents: list[Incident]) -> Incident:
    """The first incident, with the samples of all that are the same fault."""
    repeats = [each for each in incidents if site_of(each) == site_of(incidents[0])]
    records = [record for each in repeats for record in each.samples or ()]
    return dataclasses.replace(incidents[0], samples=records or None)


def _not_finite(metrics: Metrics) -> set[str]:
    return {name for name, value in metrics.items() if not math.isfinite(value)}
