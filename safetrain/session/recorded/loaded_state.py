"""Keeps the digits of an optimizer's state that its own `load_state_dict` rounds away."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator, Mapping
from typing import Any

import torch
from torch import Tensor


class LoadedState:
    """torch casts the state to the weights' dtype as it loads it, and in fp16 most second moments become 0.

    A script has no other place for the fp32 state of its master weights than its optimizer's state dict.
    """

    def __init__(self, optimizer: Any) -> None:
        self._saved: list[tuple[Tensor, str, Tensor]] = []
        with contextlib.suppress(AttributeError):  # A wrapper may have no hooks.
            optimizer.register_load_state_dict_pre_hook(self._keep)

    def _keep(self, optimizer: Any, state_dict: Mapping[str, Any]) -> None:
        self._saved = [
            (weight, key, value.cpu())  # The script may count on getting the device's memory back.
            for weight, state in _by_weight(optimizer, state_dict)
            for key, value in state.items()
            if weight.dtype == torch.float16 and type(value) is Tensor and value.dtype == torch.float32
        ]

    @torch.no_grad()
    def put_back(self, optimizer: Any) -> None:
        """Once the state is in fp32 again. What the script has written to it since the load stays."""
        for weight, key, saved in self._saved:
            live = optimizer.state.get(weight, {}).get(key)
            if type(live) is Tensor and live.dtype == torch.float32 and live.shape == saved.shape:
                exact = saved.to(live.device)
                torch.where(exact.half() == live, exact, live, out=live)
        self._saved = []


def _by_weight(optimizer: Any, state_dict: Mapping[str, Any]) -> Iterator[tuple[Tensor, Mapping[str, Any]]]:
    """A state dict that does not fit is left for torch to refuse."""
    for group, saved_group in zip(optimizer.param_groups, state_dict.get("param_groups", ()), strict=False):
        for weight, number in zip(group["params"], saved_group["params"], strict=False):
            yield weight, state_dict["state"].get(number, {})
