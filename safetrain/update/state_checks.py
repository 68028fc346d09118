"""Checks of weights, buffers and optimizer state, made before an update because it cannot be undone."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from .. import torch_private
from ..diagnosis.causes import describe_non_finite, listed
from ..diagnosis.incident import Incident
from ..diagnosis.taint import is_finite, values_of
from ..diagnosis.tracer import bad_weight
from ..guard.learner import Learner, weights_of
from ..guard.ledger import Ledger
from ..health.reading import measure
from ..optim import GuardedAdam
from ..optim.moments import repair_moments
from ..state.modules import named_state

_STATE_FIX = "find what wrote to the state or the file it came from."


def non_finite(named: Sequence[tuple[Any, Tensor]]) -> list[tuple[Any, Tensor]]:
    """Those of the named tensors that hold NaN or Inf, in one read."""
    found = [(name, values) for name, tensor in named if (values := values_of(tensor.detach())) is not None]
    if not found:
        return []
    order, peaks = measure([values for _, values in found], math.inf, found[0][1].device)
    return [
        found[at]
        for at, peak in sorted(zip(order, torch.stack(peaks).tolist(), strict=True))
        if not math.isfinite(peak)
    ]


class StateChecks:
    def __init__(self, learner: Learner, ledger: Ledger) -> None:
        self._learner, self._ledger = learner, ledger
        self._plain_adams = [
            optimizer
            for optimizer in learner.optimizers
            if not isinstance(optimizer, GuardedAdam) and "betas" in optimizer.defaults
        ]
        self._states: list[Any] = []
        self._repairs_seen: dict[int, Counter[str]] = {}
        self._moment_marks: Any = None
        self._weight_versions: list[int] | None = None

    def note_update(self) -> None:
        """Remember enough to notice when something else writes to the weights or the state."""
        self._moment_marks = self._current_moment_marks()
        self._weight_versions = torch_private.versions(self._learner.weights)

    def _current_moment_marks(self) -> Any:
        states = (state for optimizer in self._plain_adams for state in optimizer.state.values())
        moments = [state["exp_avg_sq"] for state in states if "exp_avg_sq" in state]
        return list(map(id, moments)), torch_private.versions(moments)

    def state_was_loaded(self) -> bool:
        """True once after each `optimizer.load_state_dict`, and at the start."""
        before, self._states = self._states, [optimizer.state for optimizer in self._learner.optimizers]
        return list(map(id, before)) != list(map(id, self._states))

    def moments_were_written(self) -> bool:
        # One rank's write cannot be agreed on without a collective on every step, so ranks wait for the audit.
        if not self._plain_adams or self._learner.ranks.size > 1:
            return False
        return self._moment_marks is not None and self._current_moment_marks() != self._moment_marks

    def flags(self) -> list[Tensor]:
        """Scalars on the device that are not 0 if a guarded optimizer's state is damaged."""
        probes = [o._state_probe() for o in self._learner.optimizers if isinstance(o, GuardedAdam)]
        return [probe for probe in probes if probe is not None]

    def bad_weight(self) -> Incident | None:
        """The first weight or running statistic that makes training pointless, as agreed by the ranks."""
        learner = self._learner
        incident = None
        for (path, name, tensor), values in non_finite([(entry, entry[2]) for entry in named_state(learner.paths)]):
            module, own_name = learner.paths[path], name.rpartition(".")[2]
            is_weight = isinstance(tensor, nn.Parameter)
            if is_weight and not bool((values.isnan() | values.isposinf()).any()):
                continue  # -Inf can be a deliberate mask. If it is not, the step fails and says so.
            if is_weight or own_name.startswith("running_"):
                incident = incident or Incident(**vars(bad_weight(name, values)), module=path or None, tensor=name)
            elif self._weight_versions is None:
                learner.excused_buffers.add((id(module), own_name))
        rank, incident = learner.ranks.first(incident)
        if incident is not None:
            incident.rank = rank
            self.attribute(incident)
        return incident

    def attribute(self, incident: Incident) -> None:
        """Blame the optimizer for a bad weight that nothing else has written to since the last update."""
        learner = self._learner
        if incident.tensor not in learner.names:
            return
        at = learner.names.index(incident.tensor)
        now, then = torch_private.versions(learner.weights), self._weight_versions
        if not learner.ranks.any(then is not None and len(then) == len(now) and then[at] == now[at]):
            return
        optimizer = next(o for o in learner.optimizers if any(w is learner.weights[at] for w in weights_of(o)))
        incident.phase = "optimizer"
        incident.detail = f"{incident.detail} It was finite until {type(optimizer).__name__} last updated it."
        incident.fix = "check the learning rate, eps and the optimizer's state, then go back to a checkpoint."
        states = [
            value for value in optimizer.state.get(learner.weights[at], {}).items() if isinstance(value[1], Tensor)
        ]
        broken = [name for name, value in states if not is_finite(value) or (_is_a_square(name) and (value < 0).any())]
        if learner.ranks.any(bool(broken)):
            incident.kind = "optimizer_state"
            incident.detail += f" Its state {listed(broken or ['on another rank'])} is negative or not finite."

    def check_optimizers(self) -> None:
        """Repair impossible Adam state. Halt on state that cannot, or may not, be repaired."""
        learner, ledger = self._learner, self._ledger
        for optimizer in learner.optimizers:
            with learner.masters.standing_in([optimizer]):
                found = repair_moments(optimizer, repair=ledger.may_mend)
            damage = [(*learner.name_of(each.parameter), f"{each.count} {each.problem}") for each in found]
            self._report_own_repairs(optimizer, already_told=bool(found))
            rank, agreed = learner.ranks.first(damage or None)
            if agreed is None:
                continue
            incident = _state_incident(optimizer, agreed, rank)
            if not ledger.may_mend:
                ledger.halt(
                    incident, f"Training halted before the update, since policy={ledger.policy!r} repairs nothing."
                )
            if rank is not None:
                learner.ranks.broadcast_(_state_tensors(optimizer), source=rank)
            ledger.record(incident, "repaired", "The moments were repaired before the update, so no weight jumped.")
        self._moment_marks = self._current_moment_marks()
        if (unrepairable := self.bad_optimizer_state()) is not None:
            ledger.halt(unrepairable, "Training halted before the update. The weights are untouched.")

    def _report_own_repairs(self, optimizer: Any, *, already_told: bool) -> None:
        """A guarded optimizer repairs a state as it loads it, before the Guard can look."""
        if not isinstance(optimizer, GuardedAdam):
            return
        new = optimizer.repairs - self._repairs_seen.get(id(optimizer), Counter())
        self._repairs_seen[id(optimizer)] = optimizer.repairs.copy()
        if new and not already_told:
            damage: list[Any] = [(None, name, f"{count} damaged moments") for name, count in new.items()]
            outcome = "The optimizer repaired them as it loaded its state."
            self._ledger.record(_state_incident(optimizer, damage, None), "repaired", outcome)

    def bad_optimizer_state(self) -> Incident | None:
        learner = self._learner
        for optimizer in learner.optimizers:
            entries = [
                ((weight, key), value)
                for weight, state in optimizer.state.items()
                if isinstance(weight, Tensor)
                for key, value in state.items()
                if isinstance(value, Tensor)
            ]
            damage = [
                (*learner.name_of(weight), f"{describe_non_finite(values)} of {key}")
                for (weight, key), values in non_finite(entries)
            ]
            rank, agreed = learner.ranks.first(damage or None)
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
        fix=_STATE_FIX + ("" if isinstance(optimizer, GuardedAdam) else " GuardedAdam checks on every step."),
    )


def _is_a_square(name: str) -> bool:
    return "sq" in name or name in ("sum", "acc_delta", "exp_inf")


def _state_tensors(optimizer: torch.optim.Optimizer) -> list[Tensor]:
    states = (optimizer.state.get(weight, {}) for weight in weights_of(optimizer))
    return [value for state in states for value in state.values() if isinstance(value, Tensor) and value.dim()]
