"""One update in one precision, mended as a Guard would mend it, with no effect on the user's model or optimizer."""

from __future__ import annotations

import copy
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor, nn

from ..incidents.incident import Incident
from ..optimizer_families import adapt
from ..precision.loss_scale import LossScaler
from ..precision.promotion import PrecisionPlan
from ..recovery.decider import Monitors, decide
from ..recovery.decision import StepPlan
from ..replay.stats import StepStats
from ..replay.step import Step
from ..search.loss_scale import ScaleSearch
from ..settings import Settings
from ..state.model_index import ModelIndex
from ..update.updater import Updater

_AUDITS = 3  # As many as a Guard makes in its first steps: some findings wait for a second look.


@dataclass(frozen=True)
class ComparedStep:
    """One of a training step's updates. A GAN has two."""

    models: Sequence[nn.Module]
    """The one that is trained, then the others that the loss runs."""
    loss_fn: Callable[[Any, Any], Any]
    batch: Any
    optimizers: Sequence[Any] = ()

    def weights(self) -> list[Tensor]:
        listed = [weight for each in self.optimizers for group in each.param_groups for weight in group["params"]]
        return [weight for weight in listed or self.models[0].parameters() if weight.requires_grad]


class CopiedOptimizers:
    """Copies of the optimizers and their weights, which take the real gradients. The originals never move."""

    def __init__(self, update: ComparedStep) -> None:
        self._weights = update.weights()
        cores = [adapter.core for adapter in adapt(update.optimizers)]
        listed = (weight for core in cores for group in core.param_groups for weight in group["params"])
        memo: dict[int, Any] = {id(weight): weight for weight in listed if not weight.requires_grad}
        twins = [_copy_of(core, memo) for core in cores]
        self._copies = [memo[id(weight)] for weight in self._weights]
        for twin in twins:
            if twin.param_groups[0].get("train_mode") is False:  # Schedule-free optimizers start in eval mode.
                twin.train()
        self._updater = Updater(ModelIndex([], lambda: self._copies), adapt(twins))

    def step(self, stats: StepStats) -> None:
        for weight, twin in zip(self._weights, self._copies, strict=True):
            twin.grad = weight.grad
        self._updater.move_weights(self._updater.clip(stats, scale=stats.scale))
        for twin in self._copies:
            twin.grad = None


def _copy_of(optimizer: Any, memo: dict[int, Any]) -> Any:
    twin = copy.deepcopy(optimizer, memo)
    # torch copies only the groups and the state. A scheduler's `step` would call the original.
    for name in vars(optimizer).keys() - vars(twin).keys() - {"step"}:
        setattr(twin, name, copy.deepcopy(getattr(optimizer, name), memo))
    return twin


class Rehearsal:
    """Finds the precision plan and the loss scale with which a Guard would go on, and what it would report."""

    def __init__(self, step: Step, dtype: torch.dtype, optimizers: CopiedOptimizers | None = None) -> None:
        self._step = step
        self._optimizers = optimizers
        self._scaler = LossScaler()
        self.precision_plan = PrecisionPlan(dtype, step.model_index.device, step.model_index.paths)
        self.incidents: list[Incident] = []
        self.scale = 1.0
        self._penalty_scales: list[float] = []

    def at_its_best_scale(self) -> StepStats:
        """A pass in the present plan. It leaves its gradients in the weights."""
        if self.precision_plan.uses_fp16:
            search = ScaleSearch(lambda *how: self._step.run(self.precision_plan, *how), self._scaler, self._step.ranks)
            stats = search.best(self._scaler.scale.value)
        else:
            stats = self._step.run(self.precision_plan, 1.0)
        self.scale = stats.scale
        return stats

    def mend(self) -> None:
        """Make a Guard's first audits on this batch, and keep what they change."""
        step = self._step
        scaler = self._scaler
        monitors = Monitors()
        monitors.audits.precision.has_one_batch = True
        for updates in range(_AUDITS):
            observer = monitors.audits.observer(True, self.precision_plan, step.model_index, updates, 1)
            plan = StepPlan(
                precision_plan=self.precision_plan, scale=self.scale, audited=True, observer=observer, updates=updates
            )
            plan.known = self.incidents
            decision = decide(
                step, step.run(self.precision_plan, self.scale, observer), plan, Settings(), scaler, monitors
            )
            self.precision_plan = decision.precision_plan
            found = (replace(note.incident, action=note.action) for note in decision.notes)
            self.incidents += [each for each in found if each not in self.incidents]
            if not decision.applies:
                return
            self.scale = decision.stats.scale
            scaler.record(self.scale)

    def run(self) -> None:
        step = self._step
        step.options.penalty_scales = self._penalty_scales
        stats = step.run(self.precision_plan, self.scale)
        if not step.options.penalty_scales and step.last_pass is not None:  # As a Guard keeps them.
            self._penalty_scales = [each.item() for each in step.last_pass.penalties.used]
        if self._optimizers is not None and stats.healthy:
            self._optimizers.step(stats)
