"""The learning rates that an update is about to use, read without stalling a device."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor


class LearningRates:
    """Copies each parameter group's rate before an update, since a scheduler changes it in place."""

    def __init__(self, optimizers: Iterable[Any]) -> None:
        rates = [group.get("lr") for optimizer in optimizers for group in optimizer.param_groups]
        self._rates = [_start_copy(rate) if isinstance(rate, Tensor) else rate for rate in rates]
        devices = {rate.device for rate in rates if isinstance(rate, Tensor) and not rate.is_cpu}
        self._arrivals = [torch.accelerator.current_stream(device).record_event() for device in devices]

    def logged(self) -> dict[str, float]:
        """`lr` is the largest, and `group_0/lr` and so on are the groups' if there are several.

        Call it after the update: that has read from the device, so the copies have arrived and nothing waits.
        """
        for arrival in self._arrivals:
            arrival.synchronize()
        rates = {f"group_{index}/lr": float(rate) for index, rate in enumerate(self._rates) if rate is not None}
        largest = {"lr": max(rates.values())} if rates else {}
        return largest | rates if len(self._rates) > 1 else largest


def _start_copy(rate: Tensor) -> Tensor:
    return rate.detach().to("cpu", non_blocking=True, copy=True)
