"""Master weights in a Guard's state dict."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from ..errors import CheckpointError
from ..precision.cpu_path import HALF
from ..state.shards import local, part_for, spread_like
from .updater import Updater


def saved_masters(updater: Updater) -> dict[str, Any]:
    # The optimizer's state is kept here too, since its own load_state_dict rounds it to the weights' dtype.
    return {
        name: {"weight": updater.masters.of[weight], "state": dict(_optimizer_state(updater, weight))}
        for name, weight in zip(updater.inventory.names, updater.inventory.weights, strict=True)
        if weight in updater.masters.of
    }


def _optimizer_state(updater: Updater, weight: Tensor) -> dict[str, Any]:
    return next((each.core.state[weight] for each in updater.adapters if weight in each.core.state), {})


@torch.no_grad()
def load_masters(updater: Updater, saved: Mapping[str, Any]) -> None:
    weights = dict(zip(updater.inventory.names, updater.inventory.weights, strict=True))
    for name, entry in saved.items():
        if name in weights and weights[name].shape != entry["weight"].shape:
            raise CheckpointError(f"The saved master of {name!r} has another shape. Load it into the same model.")
    mastered = {name: weight for name, weight in weights.items() if name in saved and weight.dtype in HALF}
    updater.masters.add(list(mastered.values()))
    for name, weight in mastered.items():
        if weight not in updater.masters.of:  # Another rank updates it.
            continue
        local(updater.masters.of[weight]).copy_(part_for(weight, saved[name]["weight"]))
        state = _optimizer_state(updater, weight)
        for key, value in saved[name]["state"].items():
            if isinstance(value, Tensor) and key in state:
                part = part_for(state[key], value).to(state[key].device, copy=True)
                state[key] = spread_like(state[key], part)
