"""Decides when half-precision weights need fp32 masters, and says so."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from ..diagnosis.incident import Incident
from ..guard.learner import Learner
from ..guard.ledger import ONLY_REPORTED, Ledger
from ..optim import GuardedAdam
from ..precision.cpu_path import HALF

_FIX = "keep the model in fp32 and let precision= do the casting."
_MOSTLY = 0.5


def master_fp16_weights(learner: Learner, ledger: Ledger) -> None:
    """fp16 weights get masters before their first update, which with Adam would be NaN."""
    at = next(
        (at for at, w in enumerate(learner.weights) if w.dtype == torch.float16 and w not in learner.masters.of), None
    )
    if at is None:
        return
    detail = (
        f"Weights such as {learner.names[at]!r} are stored in fp16, where small updates round away, and Adam's eps "
        "and second moment round to 0."
    )
    incident = Incident(kind="update_underflow", phase="optimizer", detail=detail, fix=_FIX)
    divides_by_eps = any("eps" in o.defaults and not isinstance(o, GuardedAdam) for o in learner.optimizers)
    if ledger.policy == "skip" and divides_by_eps:
        ledger.halt(incident, "Training halted before the update, since policy='skip' adds no master weights.")
    _add_masters(learner, ledger, incident)


class RoundingCheck:
    """Spans an audited update, and looks for bf16 weights that did not move although they had a gradient."""

    def __init__(self, learner: Learner) -> None:
        self._learner = learner
        own_masters = {
            weight
            for optimizer in learner.optimizers
            for group in optimizer.param_groups
            for weight in group["params"]
            if isinstance(optimizer, GuardedAdam) or group.get("lr") == 0
        }
        self._before: dict[int, tuple[Tensor, Tensor]] = {
            at: (weight.detach().clone(), weight.grad.to_dense() != 0)
            for at, weight in enumerate(learner.weights)
            if weight.dtype == torch.bfloat16
            and weight.grad is not None
            and weight not in learner.masters.of
            and weight not in own_masters
        }

    def conclude(self, ledger: Ledger) -> bool:
        """Return whether updates were rounding away."""
        learner = self._learner
        if not self._before:
            return False
        stuck = [
            (((learner.weights[at] == before) & pushed).sum() / pushed.sum().clamp(min=1)).to(learner.device)
            for at, (before, pushed) in self._before.items()
        ]
        share, at = max(zip(torch.stack(stuck).tolist(), self._before, strict=True))
        if share > _MOSTLY:
            name = learner.names[at]
            detail = f"{name!r} is stored in bf16, and {share:.0%} of its updates were too small to change it."
            where: dict[str, Any] = {"module": learner.layers[at] or None, "tensor": name}
            _add_masters(
                learner, ledger, Incident(kind="update_underflow", phase="optimizer", detail=detail, fix=_FIX, **where)
            )
        return bool(share > _MOSTLY)


def _add_masters(learner: Learner, ledger: Ledger, incident: Incident) -> None:
    if not ledger.may_mend:
        ledger.record(incident, "reported", ONLY_REPORTED)
        return
    weights = [weight for weight in learner.weights if weight.dtype in HALF and weight not in learner.masters.of]
    learner.masters.add(weights)
    learner.masters.widen_state(learner.optimizers)
    megabytes = 8 * sum(weight.numel() for weight in weights) / 1e6
    outcome = (
        f"The optimizer now updates fp32 master weights. They and their gradients take {megabytes:.3g} MB more, "
        "and its state is fp32 too."
    )
    ledger.record(incident, "master_weights", outcome)
