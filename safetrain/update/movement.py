"""Whether updates really move the weights."""

from __future__ import annotations

import contextlib
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from ..incidents import advice
from ..incidents.log import Note
from ..optimizer_families import groups_by_weight
from ..parallel.ranks import Ranks
from ..precision.autocasting import NOTHING
from ..state.shards import local
from ..state.tensors import HALF, is_dense
from .half_weights import master_what_fits, passes_need, underflow, without_room
from .master_store import Level
from .optimizer_writes import Drift, OptimizerWrites
from .state_dtypes import float_entries
from .updater import Updater

_SAMPLED = 4096  # Elements of each weight: enough for a share to within a percent or two, and next to no memory.
_MOSTLY = 0.5  # Some elements' updates are always too small to count.
_PATIENCE = 8  # Updates. RAdam and its kin hold the weights still for their first five.
_PLAINLY = 16  # An update of this many roundings of fp32 shows under any optimizer.


@dataclass
class _WeightSample:
    at: int
    values: Tensor
    pushed: Tensor
    """The elements with a gradient."""
    due: Tensor
    """Whether any of them must move visibly, at this learning rate."""


class _Moved(NamedTuple):
    """What one rank saw of an update. Weights go by their position in the model index."""

    stuck: dict[int, float]
    """The share of each bf16 weight's updates that rounded away, where that is most of them."""
    moved: set[int]
    due: set[int]
    mastered: set[int]
    drifts: list[Drift]


class MovementCheck:
    """Spans audited updates, and counts those in a row that moved nothing.

    It finds bf16 weights whose updates round away, state that no longer decays, and optimizers that do nothing.
    """

    def __init__(self, updater: Updater) -> None:
        self._updater = updater
        self._samples: list[_WeightSample] = []
        self._passes_need: dict[torch.device, int] = {}
        self._writes: OptimizerWrites | None = None
        self._idle_updates = 0
        self._may_add_masters = True
        self.wants_the_next = False
        """Whether the next update is to be checked too, audited or not."""

    @torch.no_grad()
    def before(self, divisor: Tensor | None) -> None:
        """Call with the clipped gradients, and what the kernels are still to divide them by."""
        updater = self._updater
        self._samples = []
        self._passes_need = passes_need(updater)  # Read now, so that the optimizer's temporaries do not count.
        groups = groups_by_weight(updater.optimizers)
        for at, (weight, gradient) in enumerate(zip(updater.model_index.weights, updater.gradients(), strict=True)):
            own = local(weight)
            if gradient is None or not is_dense(own) or not own.is_floating_point() or not own.numel():
                continue
            group = groups[weight]
            rate = 1.0 if group.get("lr") is None else group["lr"]
            values = updater.masters.sampled(weight, _sample)
            push = _sample(local(gradient).to_dense()).float().abs()
            if weight in updater.masters.of:
                push = updater.masters.with_factor(push)
            push = (push if divisor is None else push / divisor.to(weight.device)).clamp_(max=1.0) * rate
            due = (push > _PLAINLY * torch.finfo(torch.float32).eps * values.abs()).any()
            self._samples.append(_WeightSample(at, values, push > 0, due))
        self._writes = OptimizerWrites(updater)

    def watching(self) -> contextlib.AbstractContextManager[None]:
        """Spans the optimizers' steps, between `before` and `after`."""
        return NOTHING if self._writes is None else self._writes.watching()

    @torch.no_grad()
    def after(self, ranks: Ranks, updates: int, *, may_mend: bool) -> list[Note]:
        updater = self._updater
        model_index = self._updater.model_index
        samples = self._samples
        self._samples = []
        rows = []
        for sample in samples:
            weight = model_index.weights[sample.at]
            same = updater.masters.sampled(weight, _sample) == sample.values
            share = (same & sample.pushed).sum() / sample.pushed.sum().clamp(min=1)
            rows.append(torch.stack([share, ~same.all(), sample.due]).to(model_index.device))
        read = list(zip(samples, torch.stack(rows).tolist() if rows else [], strict=True))
        drifts, compensating = ([], set()) if self._writes is None else self._writes.judge(updates)
        self._writes = None
        at_risk = self._at_risk(compensating)
        own = _Moved(
            stuck={s.at: share for s, (share, _, _) in read if share > _MOSTLY and s.at in at_risk},
            moved={sample.at for sample, (_, moved, _) in read if moved},
            due={sample.at for sample, (_, _, due) in read if due},
            mastered={at for at, weight in enumerate(model_index.weights) if weight in updater.masters.of},
            drifts=drifts,
        )
        by_rank = ranks.gather(own)
        moved = set().union(*(each.moved for each in by_rank))
        due = set().union(*(each.due for each in by_rank))
        # Under ZeRO, only the rank that updates a weight holds its master.
        mastered = set().union(*(each.mastered for each in by_rank))
        stuck = {at: share for each in by_rank for at, share in each.stuck.items() if at not in mastered}
        masters_idle = due & mastered and not moved & mastered
        self._idle_updates = self._idle_updates + 1 if masters_idle or (due and not moved and not stuck) else 0
        self.wants_the_next = 0 < self._idle_updates < _PATIENCE
        if self._idle_updates == _PATIENCE:
            return [self._idle(had_masters=bool(mastered))]
        may_mend = may_mend and self._may_add_masters
        if stuck:
            return self._rounded_away(stuck, ranks, may_mend=may_mend)
        return self._drifted([drift for each in by_rank for drift in each.drifts], mastered, ranks, may_mend=may_mend)

    def _drifted(self, drifts: Sequence[Drift], mastered: set[int], ranks: Ranks, *, may_mend: bool) -> list[Note]:
        """Beside masters, an optimizer's state is in fp32 too. Beside fp32 weights it is widened where it lies."""
        if not drifts:
            return []
        updater = self._updater
        position, key, stall = drifts[0]
        adapter = updater.adapters[position]
        own = set(adapter.weights)
        weights = [each for at, each in enumerate(updater.model_index.weights) if each in own and at not in mastered]
        halves = [weight for weight in weights if weight.dtype in HALF]
        if not may_mend or (stall.needs_one_dtype and not halves):
            return [Note(stall.incident)]
        if halves and updater.masters.level is not Level.FULL:
            return [without_room(stall.incident, len(halves))]
        if halves:
            self.wants_the_next = True
            return master_what_fits(updater, ranks, stall.incident, halves, self._passes_need)
        for state, name in (entry for weight in weights for entry in float_entries(adapter, weight)):
            if name == key:
                state[name] = state[name].float()
        return [Note(stall.incident, "promoted", f"From now on the optimizer's {key!r} is stored in fp32.")]

    def _at_risk(self, compensating: set[int]) -> set[int]:
        """The bf16 weights whose optimizer lets small updates round away. Some settle that in their first step."""
        adapters = self._updater.adapters
        kept = {weight for adapter in adapters for weight in adapter.compensated_weights}
        kept.update(weight for at in compensating for weight in adapters[at].weights)
        weights = self._updater.model_index.weights
        return {at for at, weight in enumerate(weights) if weight.dtype == torch.bfloat16 and weight not in kept}

    def _rounded_away(self, stuck: dict[int, float], ranks: Ranks, *, may_mend: bool) -> list[Note]:
        model_index = self._updater.model_index
        worst = max(stuck, key=stuck.__getitem__)
        name = model_index.names[worst]
        detail = f"{name!r} is stored in bf16, and {stuck[worst]:.0%} of its updates were too small to change it."
        incident = underflow(detail, advice.KEEP_MODEL_IN_FP32, module=model_index.layers[worst] or None, tensor=name)
        if not may_mend:
            return [Note(incident)]
        if self._updater.masters.level is not Level.FULL:
            return [without_room(incident, len(stuck))]
        self.wants_the_next = True  # An optimizer that keeps its own list of the weights would not see the masters.
        weights = [model_index.weights[at] for at in sorted(stuck)]
        return master_what_fits(self._updater, ranks, incident, weights, self._passes_need)

    def _idle(self, *, had_masters: bool) -> Note:
        updater = self._updater
        self._idle_updates = 0
        names = " and ".join(type(adapter.optimizer).__name__ for adapter in updater.adapters)
        what = "master weight" if had_masters else "weight"
        detail = f"{names} made {_PATIENCE} updates in a row that moved no {what}, though the gradients were not 0."
        incident = underflow(detail, advice.CHECK_THE_OPTIMIZER)
        if not had_masters:
            return Note(incident)
        self._may_add_masters = False
        incident.fix = advice.KEEP_MODEL_IN_FP32
        updater.masters.remove(list(updater.masters.of))
        updater.track_weights()
        return Note(incident, outcome="It may not see the master weights, so they were taken away again.")


def _sample(tensor: Tensor) -> Tensor:
    # An odd stride, so that it does not keep to one column.
    return local(tensor).flatten()[:: (local(tensor).numel() // _SAMPLED) | 1].clone()
