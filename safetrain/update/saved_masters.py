"""Master weights in a Guard's state dict."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from ..errors import CheckpointError
from ..optimizer_families import Adapter
from ..state.shards import part_for, spread_like
from ..state.tensors import HALF
from .master_store import Level
from .updater import Updater


def saved_masters(updater: Updater) -> dict[str, Any]:
    masters = updater.masters.copies()
    adapters = _adapters_by_weight(updater) if masters else {}
    saved: dict[str, Any] = {}
    for name, weight in zip(updater.model_index.names, updater.model_index.weights, strict=True):
        if weight not in masters:
            continue
        # The optimizer's state is kept here too, since its own load_state_dict rounds it to the weights' dtype.
        saved[name] = {"weight": masters[weight], "state": dict(adapters[weight].core.state.get(weight, {}))}
        if not updater.masters.dtypes.is_as_usual(adapters[weight], weight):
            saved[name]["was_half"] = dict(updater.masters.dtypes.was_half[weight])
    return saved


def _adapters_by_weight(updater: Updater) -> dict[Tensor, Adapter]:
    return {weight: adapter for adapter in updater.adapters for weight in adapter.own_weights}


@torch.no_grad()
def load_masters(updater: Updater, saved: Mapping[str, Any], level: int = Level.FULL) -> None:
    """Afterwards just the weights in `saved` have masters, which keep what `level` allows."""
    masters = updater.masters
    weights = dict(zip(updater.model_index.names, updater.model_index.weights, strict=True))
    for name, entry in saved.items():
        if name in weights and weights[name].shape != entry["weight"].shape:
            raise CheckpointError(f"The saved master of {name!r} has another shape. Load it into the same model.")
    adapters = _adapters_by_weight(updater)  # Under ZeRO, other ranks update the rest.
    entries = {w: saved[name] for name, w in weights.items() if name in saved and w.dtype in HALF and w in adapters}
    masters.remove([weight for weight in masters.of if weight not in entries or masters.level != level])
    masters.level = Level(level)
    masters.add(list(entries))
    masters.load({weight: part_for(weight, entry["weight"]) for weight, entry in entries.items()})
    for weight, entry in entries.items():
        if "was_half" in entry:
            masters.dtypes.was_half[weight] = dict(entry["was_half"])
        state = adapters[weight].core.state.get(weight, {})
        for key, value in entry["state"].items():
            if isinstance(value, Tensor) and key in state:
                part = part_for(state[key], value).to(state[key].device, copy=True)
                state[key] = spread_like(state[key], part)
