"""The dtype of an optimizer's state: fp32 beside a master, and what it was before once the master is gone."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from ..optimizer_families import Adapter
from ..state.shards import local, mesh_of
from ..state.tensors import HALF

# What torch's optimizers keep in fp32 whatever the weights are. A scalar weight's moments look just like them.
_COUNTERS = ("step", "mu_product", "eta", "mu")


def float_entries(adapter: Adapter, weight: Tensor) -> Iterator[tuple[dict[str, Any], str]]:
    """Each state dict and key with a floating-point tensor. What another class of tensor stores is its own business."""
    for holder in adapter.holders:
        state = holder.state.get(weight, {})
        for key in list(state):
            is_plain = type(state[key]) is Tensor or mesh_of(state[key]) is not None
            if is_plain and state[key].is_floating_point() and local(state[key]).element_size() > 1:
                yield state, key


class StateDtypes:
    """Remembers which entries were in half precision, since only those may be narrowed again.

    Some optimizers, such as bitsandbytes', keep fp32 state beside half weights and silently do nothing with another.
    """

    def __init__(self) -> None:
        self.was_half: dict[Tensor, dict[str, bool]] = {}
        """By weight and key. State that was made beside a master is missing."""

    def remember(self, adapter: Adapter, weight: Tensor) -> None:
        """Call before the weight's state is first widened."""
        self.was_half[weight] = {key: state[key].dtype in HALF for state, key in float_entries(adapter, weight)}

    def widen(self, adapter: Adapter, weight: Tensor) -> None:
        for state, key in float_entries(adapter, weight):
            if state[key].dtype in HALF:
                self.was_half[weight].setdefault(key, True)
                state[key] = state[key].to(torch.float32)

    def narrow(self, adapter: Adapter, weight: Tensor, dtype: torch.dtype) -> None:
        """Cast the entries that the optimizer would keep in the weight's dtype."""
        for state, key in float_entries(adapter, weight):
            if self.was_half[weight].get(key, adapter.is_elementwise and key not in _COUNTERS):
                _narrow(state, key, dtype)

    def is_as_usual(self, adapter: Adapter, weight: Tensor) -> bool:
        """Whether `narrow` would do the same without what was remembered, which then need not be saved."""
        known = self.was_half[weight]
        return adapter.is_elementwise and all(was_half or key in _COUNTERS for key, was_half in known.items())

    def can_narrow(self, adapter: Adapter, weight: Tensor) -> bool:
        """Whether it is known what the optimizer needs its state in, once the weight has no master."""
        known = self.was_half[weight]
        entries = float_entries(adapter, weight)
        return adapter.is_elementwise or all(key in known or key in _COUNTERS for _, key in entries)

    def added_bytes(self, adapter: Adapter, weight: Tensor) -> int:
        """What this rank holds now beyond the same state beside a half-precision weight."""
        known = self.was_half[weight]
        widened = [
            local(state[key]).numel()
            for state, key in float_entries(adapter, weight)
            if state[key].dtype == torch.float32 and key not in _COUNTERS and known.get(key, True)
        ]
        return 2 * sum(widened)


def _narrow(state: dict[str, Any], key: str, dtype: torch.dtype) -> None:
    try:
        state[key] = state[key].to(dtype)
    except torch.OutOfMemoryError as error:
        error.__traceback__ = None  # It may hold the wide tensor.
        device = state[key].device
        state[key] = state[key].to("cpu")
        state[key] = state[key].to(dtype).to(device)
