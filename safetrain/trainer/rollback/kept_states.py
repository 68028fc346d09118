"""Copies of the training state in host memory, and going back to one while the schedule goes on."""

from __future__ import annotations

import copy
from collections.abc import Mapping
from pathlib import Path

from torch import nn

from ...errors import CheckpointError
from ...precision.promotion import PrecisionPlan
from ...state import nests
from ..models import layouts, model_state
from ..models.guarded_models import GuardedModels
from ..models.model_state import KeptState


def keep(guarded: GuardedModels, step: int) -> KeptState:
    """Copy the present state."""
    weights = model_state.on_host(model_state.weights_of(guarded))
    rest = model_state.on_host(model_state.state_dict(guarded))
    return KeptState(step, weights, copy.deepcopy(rest, {id(tensor): tensor for tensor in nests.tensors_in(rest)}))


def read(guarded: GuardedModels, checkpoint: Path) -> KeptState | None:
    """A checkpoint's state, if every rank can go back to it."""
    try:
        weights, state = layouts.read(checkpoint, guarded)
        kept = KeptState(state["step"], weights, state["ensemble"])
    except CheckpointError:  # Weights that it left out as frozen have changed since.
        kept = None
    if guarded.processes.highest(kept is None) or kept is None:
        return None
    return kept if model_state.has_same_optimizers(guarded, kept.rest) else None


def restore(
    guarded: GuardedModels, state: KeptState, plans: Mapping[str, PrecisionPlan], lr_factor: float, after_step: int
) -> None:
    """Load `state`. Incidents, counters and the schedule stay, and each Guard goes on with its one of `plans`."""
    live = model_state.weights_of(guarded)
    weights = {name: live[name] if nn.parameter.is_lazy(saved) else saved for name, saved in state.weights.items()}
    model_state.require_fit(guarded, weights, state.rest)
    model_state.load_models_and_optimizers(guarded, weights, state.rest, keep_rates=True)
    for name, plan in plans.items():
        guarded.session.go_back(state.rest["guards"][name], name, after_step=after_step, precision_plan=plan)
    if lr_factor != 1:
        _scale_learning_rate(guarded, lr_factor)


def _scale_learning_rate(guarded: GuardedModels, factor: float) -> None:
    for group in guarded.all_groups():
        group.update({key: group[key] * factor for key in ("lr", "initial_lr", "max_lr", "min_lr") if key in group})
    schedulers = guarded.all_schedulers()
    for scheduler in schedulers:
        schedulers += vars(scheduler).get("_schedulers", [])
        if hasattr(scheduler, "base_lrs"):
            scheduler.base_lrs = [rate * factor for rate in scheduler.base_lrs]
