"""Checks of weights, buffers and optimizer state, made before an update because it cannot be undone."""

from __future__ import annotations

import dataclasses
import itertools
import math
import operator
import statistics
from collections import Counter
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from .. import torch_private
from ..audits.stored import BetweenSteps
from ..diagnosis.causes import huge_weight
from ..diagnosis.clues import HUGE_WEIGHT, LARGE, is_a_mask
from ..diagnosis.tracer import bad_weight
from ..incidents import advice
from ..incidents.incident import Incident
from ..incidents.log import Note
from ..incidents.wording import describe_non_finite, listed
from ..optim import GuardedAdam
from ..optim.moments import may_need_repair, repair_moments
from ..optimizer_families import Adapter
from ..parallel.agreement import first_disagreement
from ..replay.stats import measure
from ..replay.trained_models import TrainedModels
from ..state.modules import named_state
from ..state.shards import local
from ..state.tensors import is_finite, is_finite_or_masked, values_of
from .updater import Updater

_STATE = operator.attrgetter("state")
_SECOND_MOMENT = operator.itemgetter("exp_avg_sq")


def non_finite(named: Sequence[tuple[Any, Tensor]]) -> list[tuple[Any, Tensor]]:
    """Those of the named tensors that hold NaN or Inf. If none does, it takes one read."""
    suspects = [(name, values) for name, values, norm in _with_norms(named, 2.0) if not math.isfinite(norm)]
    return [(name, values) for name, values, peak in _with_norms(suspects, math.inf) if not math.isfinite(peak)]


@torch.no_grad()
def _with_norms(named: Sequence[tuple[Any, Tensor]], order: float) -> list[tuple[Any, Tensor, float]]:
    """The 2-norm bounds the peak, and a CPU finds it many times faster. So it picks the suspects."""
    found = [(name, values) for name, tensor in named if (values := values_of(tensor)) is not None]
    if not found:
        return []
    positions, norms = measure([values for _, values in found], order, found[0][1].device)
    return [(*found[at], norm) for at, norm in sorted(zip(positions, torch.stack(norms).tolist(), strict=True))]


class StateChecks:
    """Finds damaged weights and optimizer state, and tells whether the last update or another write did it."""

    def __init__(self, trained: TrainedModels, updater: Updater, between_steps: BetweenSteps) -> None:
        self._between_steps = between_steps
        self._trained = trained
        self._model_index = trained.model_index
        self._updater = updater
        cores = [adapter.core for adapter in updater.adapters]
        self._cores = cores
        self._plain_adams = [core for core in cores if not isinstance(core, GuardedAdam) and "betas" in core.defaults]
        self._states: list[Any] = [None] * len(cores)
        self._repairs_seen: dict[int, Counter[str]] = {}
        self._moment_marks: Any = None
        self._weight_versions: list[int] | None = None
        self._looked_for_huge_weights = False

    def note_update(self) -> None:
        """Remember enough to notice when something else writes to the weights or the state."""
        self._moment_marks = self._current_moment_marks()
        self._weight_versions = torch_private.versions(self._model_index.weights)
        if self._between_steps.is_wanted:
            self._between_steps.after_update(self._model_index.paths)

    def _current_moment_marks(self) -> Any:
        """Every step takes them twice, so this runs no Python for each weight."""
        moments: list[Tensor] = []
        for optimizer in self._plain_adams:
            states = optimizer.state.values()
            has_moment = map(operator.contains, states, itertools.repeat("exp_avg_sq"))
            moments += map(_SECOND_MOMENT, itertools.compress(states, has_moment))
        return list(map(id, moments)), torch_private.versions(moments)

    def state_was_loaded(self) -> bool:
        """True once after each `optimizer.load_state_dict`, and at the start."""
        before = self._states
        self._states = list(map(_STATE, self._cores))
        return any(map(operator.is_not, before, self._states))

    def moments_were_written(self) -> bool:
        # One rank's write cannot be agreed on without a collective on every step, so ranks wait for the audit.
        if not self._plain_adams or self._trained.ranks.size > 1:
            return False
        return self._moment_marks is not None and self._current_moment_marks() != self._moment_marks

    def flags(self) -> list[Tensor]:
        """Scalars on the device that are not 0 if a guarded optimizer's state is damaged."""
        return [probe for adapter in self._updater.adapters if (probe := adapter.state_flag()) is not None]

    def bad_weight(self) -> Incident | None:
        """The first weight or running statistic that makes training pointless, as agreed by the ranks."""
        model_index = self._model_index
        incident = None
        for (path, name, tensor), values in non_finite([(entry, entry[2]) for entry in named_state(model_index.paths)]):
            module = model_index.paths[path]
            own_name = name.rpartition(".")[2]
            is_weight = isinstance(tensor, nn.Parameter)
            if is_weight and is_finite_or_masked(values):
                continue  # -Inf can be a deliberate mask. If it is not, the step fails and says so.
            if is_weight or own_name.startswith("running_"):
                incident = incident or Incident(**vars(bad_weight(name, values)), module=path or None, tensor=name)
            elif self._weight_versions is None:
                self._trained.snapshot.excused.add((id(module), own_name))
        rank, incident = self._trained.ranks.first(incident)
        if incident is not None:
            incident.rank = rank
            self.attribute(incident)
        return incident

    def huge_weight(self) -> list[Note]:
        """Leftover memory in a weight may fail no step, and still drown every input. This looks only once."""
        if self._looked_for_huge_weights:
            return []
        self._looked_for_huge_weights = True
        incident = None
        state = named_state(self._model_index.paths)
        named = [((path, name), each) for path, name, each in state if isinstance(each, nn.Parameter)]
        are_small = all(norm < HUGE_WEIGHT / 2 for *_, norm in _with_norms(named, 2.0))
        weights = [] if are_small else _with_norms(named, math.inf)
        typical = statistics.median_low([peak for *_, peak in weights] or [0.0])
        for (path, name), values, peak in weights:
            if typical < LARGE and HUGE_WEIGHT <= peak < math.inf and not is_a_mask(values):
                cause = huge_weight(name, peak, typical)
                incident = incident or Incident(**vars(cause), module=path or None, tensor=name)
        rank, incident = self._trained.ranks.first(incident)
        return [] if incident is None else [Note(dataclasses.replace(incident, rank=rank))]

    def attribute(self, incident: Incident) -> None:
        """Blame the optimizer for a bad weight that nothing else has written to since the last update."""
        model_index = self._model_index
        if incident.tensor not in model_index.names:
            return
        at = model_index.names.index(incident.tensor)
        now = torch_private.versions(model_index.weights)
        then = self._weight_versions
        if not self._trained.ranks.any(then is not None and len(then) == len(now) and then[at] == now[at]):
            return
        optimizer = next(a.core for a in self._updater.adapters if any(w is model_index.weights[at] for w in a.weights))
        incident.phase = "optimizer"
        incident.detail = f"{incident.detail} {type(optimizer).__name__} made the last write that torch counted."
        incident.fix = advice.CHECK_THE_UPDATE
        states = _plain_tensors(optimizer.state.get(model_index.weights[at], {})).items()
        broken = [name for name, value in states if not is_finite(value) or (_is_a_square(name) and (value < 0).any())]
        if self._trained.ranks.any(bool(broken)):
            incident.kind = "optimizer_state"
            incident.detail += f" Its state {listed(broken or ['on another rank'])} is negative or not finite."

    def check_optimizers(self, *, may_mend: bool) -> list[Note]:
        """Repair impossible Adam state. Halt on state that cannot, or may not, be repaired."""
        ranks = self._trained.ranks
        replicas = self._trained.strategy.replicas
        notes = []
        for adapter in self._updater.adapters:
            optimizer = adapter.core
            with self._updater.masters.standing_in(adapter):
                found = repair_moments(optimizer, repair=may_mend) if may_need_repair(optimizer) else []
            damage = [(*self._name_of(each.parameter), f"{each.count} {each.problem}") for each in found]
            notes += self._own_repairs(optimizer, already_told=bool(found))
            rank, agreed = ranks.first(damage or None)
            if agreed is None:
                continue
            incident = _state_incident(optimizer, agreed, rank)
            if not may_mend:
                outcome = "Training halted before the update, since policy='skip' repairs nothing."
                return [*notes, Note(incident, "halted", outcome)]
            source, damaged_here = replicas.first(damage or None)
            if damaged_here:
                replicas.broadcast_(_state_tensors(adapter), source=source or 0)
            notes.append(
                Note(incident, "repaired", "The moments were repaired before the update, so no weight jumped.")
            )
        self._moment_marks = self._current_moment_marks()
        if (unrepairable := self.bad_optimizer_state()) is not None:
            notes.append(Note(unrepairable, "halted", "Training halted before the update. The weights are untouched."))
        return notes

    def check_ranks_agree(self, *, may_mend: bool) -> list[Note]:
        """Replicas that have drifted apart train different models, and only rank 0's is saved."""
        model_index = self._model_index
        strategy = self._trained.strategy
        weights = list(map(local, model_index.weights))
        ranks = strategy.replicas
        found = first_disagreement(weights, ranks, model_index.device) if ranks.size > 1 else None
        if strategy.shards.size > 1 and ranks.size > 1:  # Each group has compared another part of the weights.
            rank, found = strategy.ranks.first(found if found and found[1] == ranks.rank else None)
            found = found and (found[0], rank or 0)
        if found is None:
            return []
        name = model_index.names[found[0]]
        layer = model_index.layers[found[0]]
        incident = Incident(
            kind="bad_parameter",
            phase="optimizer",
            module=layer or None,
            tensor=name,
            rank=found[1],
            detail=f"The ranks have drifted apart: {name!r} differs from rank 0's.",
            fix=advice.SAME_ON_ALL_RANKS,
        )
        if not may_mend:
            return [Note(incident)]
        ranks.broadcast_(weights)
        for states in map(_state_tensors, self._updater.adapters):
            if len(set(ranks.gather(tuple(state.shape for state in states)))) == 1:
                ranks.broadcast_(states)
        return [Note(incident, "repaired", "Every rank now has the weights and the optimizer state of rank 0.")]

    def _own_repairs(self, optimizer: Any, *, already_told: bool) -> list[Note]:
        """A guarded optimizer repairs a state as it loads it, before the Guard can look."""
        if not isinstance(optimizer, GuardedAdam):
            return []
        new = optimizer.repairs - self._repairs_seen.get(id(optimizer), Counter())
        self._repairs_seen[id(optimizer)] = optimizer.repairs.copy()
        if not new or already_told:
            return []
        damage: list[Any] = [(None, name, f"{count} damaged moments") for name, count in new.items()]
        outcome = "The optimizer repaired them as it loaded its state."
        return [Note(_state_incident(optimizer, damage, None), "repaired", outcome)]

    def _name_of(self, weight: Tensor) -> tuple[str | None, str]:
        """The module path and name of a weight, or of the weight that a master stands for."""
        for at, known in enumerate(self._model_index.weights):
            if weight is known or weight is self._updater.masters.of.get(known):
                return self._model_index.layers[at], self._model_index.names[at]
        return None, "<frozen parameter>"

    def bad_optimizer_state(self) -> Incident | None:
        for optimizer in self._cores:
            entries = [
                ((weight, key), value)
                for weight, state in optimizer.state.items()
                if isinstance(weight, Tensor)
                for key, value in state.items()
                if isinstance(value, Tensor)
            ]
            damage = [
                (*self._name_of(weight), f"{describe_non_finite(values)} of {key}")
                for (weight, key), values in non_finite(entries)
            ]
            rank, agreed = self._trained.ranks.first(damage or None)
            if agreed is not None:
                return _state_incident(optimizer, agreed, rank)
        return None


def _state_incident(optimizer: Any, damage: list[tuple[str | None, str, str]], rank: int | None) -> Incident:
    problems = listed([f"{problem} for {name!r}" for _, name, problem in damage], most=3)
    layer, name, _ = damage[0]
    detail = f"{type(optimizer).__name__} holds {problems}, which no gradients could have left."
    return Incident(
        kind="optimizer_state",
        phase="optimizer",
        module=layer or None,
        tensor=name,
        rank=rank,
        detail=detail,
        fix=advice.FIND_THE_WRITER if isinstance(optimizer, GuardedAdam) else advice.FIND_THE_WRITER_SOONER,
    )


def _is_a_square(name: str) -> bool:
    return "sq" in name or name in ("sum", "acc_delta", "exp_inf")


def _state_tensors(adapter: Adapter) -> list[Tensor]:
    """The state that is the same on all replicas."""
    states = (adapter.core.state.get(weight, {}) for weight in adapter.weights if not adapter.is_partitioned)
    return [value for state in states for value in _plain_tensors(state).values() if value.dim()]


def _plain_tensors(state: dict[str, Any]) -> dict[str, Tensor]:
    """This rank's part of each entry. What another class of tensor stores is its own business."""
    parts = {key: local(value) for key, value in state.items() if isinstance(value, Tensor)}
    return {key: part for key, part in parts.items() if type(part) is Tensor}
