"""The state of a Trainer's models, optimizers, schedulers and Guards, as checkpoints and rollbacks keep it."""

from __future__ import annotations

import copy
from collections.abc import Mapping
from typing import Any

from torch import Tensor, nn

from .. import torch_private
from ..diagnosis.causes import listed
from ..errors import CheckpointError
from .guarded_models import GuardedModels
from .placement import follow_weights, is_plain, weights_outside

State = tuple[int, Mapping[str, Tensor], Mapping[str, Any]]
"""A step, with `weights_of` and `state_dict` as they were before it."""


def weights_of(guarded: GuardedModels) -> dict[str, Tensor]:
    return {name: value for name, value in guarded.whole.state_dict().items() if is_plain(value)}


def state_dict(guarded: GuardedModels) -> dict[str, Any]:
    """Everything but `weights_of`."""
    return {
        "extra_state": {name: value for name, value in guarded.whole.state_dict().items() if not is_plain(value)},
        "outside_weights": weights_outside(guarded.whole, guarded.all_optimizers()),
        "optimizer_types": _optimizer_types(guarded),
        "optimizer_settings": guarded.initial_settings,
        "optimizers": [optimizer.state_dict() for optimizer in guarded.all_optimizers()],
        "schedulers": [_without_functions(scheduler.state_dict()) for scheduler in guarded.all_schedulers()],
        "guards": {name: guard.state_dict() for name, guard in guarded.guards.items()},
    }


def has_same_optimizers(guarded: GuardedModels, state: Mapping[str, Any]) -> bool:
    return bool(state["optimizer_types"] == _optimizer_types(guarded))


def changed_settings(guarded: GuardedModels, state: Mapping[str, Any]) -> str:
    """Optimizer arguments that differ from those of the run that saved `state`, in words."""
    pairs = zip(state["optimizer_settings"], guarded.initial_settings, strict=True)
    changed = [(key, old[key], new[key]) for old, new in pairs for key in old if new.get(key, old[key]) != old[key]]
    return ", ".join(f"{key}={old} and not {new}" for key, old, new in changed)


def _optimizer_types(guarded: GuardedModels) -> list[str]:
    return [
        f"{name}: {type(each).__name__.removeprefix('Guarded')} of {[len(g['params']) for g in each.param_groups]}"
        for name, optimizers in guarded.optimizers.items()
        for each in optimizers
    ]


def load(
    guarded: GuardedModels, weights: Mapping[str, Tensor], state: Mapping[str, Any], *, keep_schedule: bool = False
) -> None:
    """With `keep_schedule`, the learning rates and schedulers stay where they are."""
    _require_fit(guarded, weights, state)
    guarded.whole.load_state_dict({**weights, **state["extra_state"]})
    outside = weights_outside(guarded.whole, guarded.all_optimizers())
    for weight, saved in zip(outside, state["outside_weights"], strict=True):
        weight.data.copy_(saved)
    for optimizer, saved in zip(guarded.all_optimizers(), state["optimizers"], strict=True):
        groups = optimizer.state_dict()["param_groups"] if keep_schedule else saved["param_groups"]
        # Copied, since load_state_dict keeps the tensors that it is given.
        optimizer.load_state_dict(copy.deepcopy(dict(saved)) | {"param_groups": groups})
        torch_private.mark_as_stepped(optimizer)
        follow_weights(optimizer)
    if not keep_schedule:
        for scheduler, saved in zip(guarded.all_schedulers(), state["schedulers"], strict=True):
            scheduler.load_state_dict(saved)
    for name, guard in guarded.guards.items():
        guard.load_state_dict(state["guards"][name])


def _require_fit(guarded: GuardedModels, weights: Mapping[str, Tensor], state: Mapping[str, Any]) -> None:
    ours = weights_of(guarded)
    differences = [f"{name!r} is missing" for name in ours if name not in weights]
    differences += [f"{name!r} is not in this model" for name in weights if name not in ours]
    differences += [
        f"{name!r} has shape {tuple(weights[name].shape)} and not {tuple(weight.shape)}"
        for name, weight in ours.items()
        if name in weights and not nn.parameter.is_lazy(weight) and weights[name].shape != weight.shape
    ]
    if not has_same_optimizers(guarded, state):
        differences.append(f"its optimizers are {state['optimizer_types']} and not {_optimizer_types(guarded)}")
    if len(state["schedulers"]) != len(guarded.all_schedulers()):
        differences.append(f"it has {len(state['schedulers'])} schedulers and not {len(guarded.all_schedulers())}")
    if differences:
        raise CheckpointError(
            f"The checkpoint is of another model or optimizer: {listed(differences, most=3)}. "
            "Resume with the same ones, or choose a new output_dir."
        )


def _without_functions(state: Any) -> Any:
    """A scheduler's functions are code, which the program supplies again when it resumes."""
    if type(state) is dict:
        return {key: _without_functions(value) for key, value in state.items() if not callable(value)}
    return [_without_functions(item) for item in state] if type(state) is list else state
