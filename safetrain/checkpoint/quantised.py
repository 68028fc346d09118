"""Loads layers that save more than they load, as bitsandbytes' do with the scales of their quantised weights."""

from __future__ import annotations

import copy
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn

from ..errors import CheckpointError
from ..incidents.wording import listed
from ..state.tensors import is_packed


def has_any_length(name: str) -> bool:
    """Whether this entry is the text that describes a 4-bit weight, whose length follows from the values."""
    return ".quant_state.bitsandbytes__" in name


def load_entries(model: nn.Module, entries: dict[str, Any], *, strict: bool = True) -> None:
    """As `load_state_dict`, but whatever the model itself saves is loaded too."""
    entries = copy.copy(entries)  # It keeps the modules' versions.
    own = model.state_dict()
    for prefix, layer in _packed_layers(model).items():
        scales = {name.removeprefix(prefix): entries.pop(name) for name in list(entries) if name.startswith(prefix)}
        if scales:
            _load_scales(layer, scales)
    # An 8-bit layer refuses its own scales once it has run.
    by_hand = {name: entries.pop(name) for name in list(entries) if name in own and name.split(".")[-1] == "SCB"}
    missing, unexpected = model.load_state_dict(entries, strict=False)
    by_hand |= {name: entries[name] for name in unexpected if isinstance(own.get(name), Tensor)}
    with torch.no_grad():
        for name, value in by_hand.items():
            own[name].copy_(value)
    if strict and (misfits := [*missing, *(name for name in unexpected if name not in by_hand)]):
        names = listed([repr(name) for name in misfits], most=3)
        raise CheckpointError(f"The checkpoint and the model differ in {names}. Resume with the same model.")


def _packed_layers(model: nn.Module) -> dict[str, nn.Module]:
    """By the prefix of their scales' names."""
    return {
        f"{path}.weight.".lstrip("."): module
        for path, module in model.named_modules(remove_duplicate=False)
        if is_packed(dict(module.named_parameters(recurse=False)).get("weight"))
        and hasattr(getattr(module.weight, "quant_state", None), "from_dict")
    }


def _load_scales(layer: Any, scales: Mapping[str, Tensor]) -> None:
    weight = layer.weight
    weight.quant_state = weight.quant_state.from_dict({k: v.clone() for k, v in scales.items()}, weight.device)
    layer.quant_state = weight.quant_state
