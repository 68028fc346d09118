"""Copies of the training state in host memory, and going back to one while the schedule goes on."""

from __future__ import annotations

import copy
from collections.abc import Mapping
from typing import Any, NamedTuple

from torch import Tensor, nn

from ...precision.promotion import PrecisionPlan
from ...state import nests
from ..distributed.placement import weights_outside
from ..models import model_state
from ..models.guarded_models import GuardedModels


class KeptState(NamedTuple):
    """The models and everything else, as they were before `step`."""

    step: int
    weights: Mapping[str, Tensor]
    rest: Mapping[str, Any]


def keep(guarded: GuardedModels, step: int) -> KeptState:
    """Copy the present state."""
    weights = nests.map_tensors(model_state.on_host, model_state.weights_of(guarded))
    rest = nests.map_tensors(model_state.on_host, model_state.state_dict(guarded))
    return KeptState(step, weights, copy.deepcopy(rest, {id(tensor): tensor for tensor in nests.tensors_in(rest)}))


def optimized_weights(guarded: GuardedModels, state: KeptState) -> list[tuple[Tensor, Tensor]]:
    """Each weight that an optimizer holds, with its value in `state`."""
    optimizers = guarded.all_optimizers()
    held = {id(weight) for optimizer in optimizers for group in optimizer.param_groups for weight in group["params"]}
    live = guarded.whole.state_dict(keep_vars=True)
    pairs = [(weight, state.weights[name]) for name, weight in live.items() if id(weight) in held]
    pairs += zip(weights_outside(guarded.whole, optimizers), state.rest["outside_weights"], strict=True)
    return [(weight, saved) for weight, saved in pairs if not nn.parameter.is_lazy(saved)]


def restore(
    guarded: GuardedModels, state: KeptState, plans: Mapping[str, PrecisionPlan], lr_factor: float, after_step: int
) -> None:
    """Load `state`. Incidents, counters and the schedule stay, and each Guard goes on with its one of `plans`."""
    live = model_state.weights_of(guarded)
    weights = {name: live[name] if nn.parameter.is_lazy(saved) else saved for name, saved in state.weights.items()}
    model_state.load_models_and_optimizers(guarded, weights, state.rest, keep_rates=True)
    for name, plan in plans.items():
        guarded.session.go_back(state.rest["guards"][name], name, after_step=after_step, precision_plan=plan)
    if lr_factor != 1:
        _scale_learning_rate(guarded, lr_factor)


def _scale_learning_rate(guarded: GuardedModels, factor: float) -> None:
    for optimizer in guarded.all_optimizers():
        for group in optimizer.param_groups:
            group.update({key: group[key] * factor for key in ("lr", "initial_lr", "max_lr", "min_lr") if key in group})
    schedulers = guarded.all_schedulers()
    for scheduler in schedulers:
        schedulers += vars(scheduler).get("_schedulers", [])
        if hasattr(scheduler, "base_lrs"):
            scheduler.base_lrs = [rate * factor for rate in scheduler.base_lrs]
