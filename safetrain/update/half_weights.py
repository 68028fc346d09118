"""Decides when half-precision weights need fp32 masters, and says so."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from ..diagnosis.incident import Incident
from ..diagnosis.log import Note
from ..precision.cpu_path import HALF
from .updater import Updater

_FIX = "keep the model in fp32 and let precision= do the casting."
_MOSTLY = 0.5  # Some elements' updates are always too small to count.


def master_fp16_weights(updater: Updater, *, may_mend: bool) -> list[Note]:
    """fp16 weights get masters before their first update, which with Adam would be NaN."""
    named = zip(updater.inventory.names, updater.inventory.weights, strict=True)
    name = next((name for name, w in named if w.dtype == torch.float16 and w not in updater.masters.of), None)
    if name is None:
        return []
    detail = (
        f"Weights such as {name!r} are stored in fp16, where small updates round away, and Adam's eps "
        "and second moment round to 0."
    )
    incident = Incident(kind="update_underflow", phase="optimizer", detail=detail, fix=_FIX)
    if may_mend:
        return [_add_masters(updater, incident)]
    if any("eps" in each.optimizer.defaults and not each.keeps_own_masters for each in updater.adapters):
        return [
            Note(incident, "halted", "Training halted before the update, since policy='skip' adds no master weights.")
        ]
    return [Note(incident)]


class RoundingCheck:
    """Spans an audited update, and looks for bf16 weights that did not move although they had a gradient."""

    def __init__(self, updater: Updater) -> None:
        self._updater = updater
        own_masters = {
            weight
            for adapter in updater.adapters
            for group in adapter.optimizer.param_groups
            for weight in group["params"]
            if adapter.keeps_own_masters or group.get("lr") == 0
        }
        self._before: dict[int, tuple[Tensor, Tensor]] = {
            at: (weight.detach().clone(), weight.grad.to_dense() != 0)
            for at, weight in enumerate(updater.inventory.weights)
            if weight.dtype == torch.bfloat16
            and weight.grad is not None
            and weight not in updater.masters.of
            and weight not in own_masters
        }

    def conclude(self, *, may_mend: bool) -> list[Note]:
        inventory = self._updater.inventory
        if not self._before:
            return []
        stuck = [
            (((inventory.weights[at] == before) & pushed).sum() / pushed.sum().clamp(min=1)).to(inventory.device)
            for at, (before, pushed) in self._before.items()
        ]
        share, at = max(zip(torch.stack(stuck).tolist(), self._before, strict=True))
        if share <= _MOSTLY:
            return []
        name = inventory.names[at]
        detail = f"{name!r} is stored in bf16, and {share:.0%} of its updates were too small to change it."
        where: dict[str, Any] = {"module": inventory.layers[at] or None, "tensor": name}
        incident = Incident(kind="update_underflow", phase="optimizer", detail=detail, fix=_FIX, **where)
        return [_add_masters(self._updater, incident) if may_mend else Note(incident)]


def _add_masters(updater: Updater, incident: Incident) -> Note:
    weights = [w for w in updater.inventory.weights if w.dtype in HALF and w not in updater.masters.of]
    updater.masters.add(weights)
    updater.track_weights()
    megabytes = 8 * sum(weight.numel() for weight in weights) / 1e6
    outcome = (
        f"The optimizer now updates fp32 master weights. They and their gradients take {megabytes:.3g} MB more, "
        "and its state is fp32 too."
    )
    return Note(incident, "master_weights", outcome)
