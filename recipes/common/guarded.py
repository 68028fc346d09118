"""Inference that is checked as a training step is, so that no NaN ends up as a class, a box or a pixel."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

import safetrain


@dataclass
class GuardedInference:
    """Calls functions in `precision`. The first result that is not finite is explained, and the rest run in fp32."""

    precision: str
    device: torch.device
    report: Callable[[safetrain.Incident], object]

    @torch.no_grad()
    def __call__(self, function: Callable[..., Any], *args: Any, where: Callable[[], str] = str) -> Any:
        """`function(*args)`, which returns a tensor or a tuple of them. `where` adds to an incident's detail."""
        with safetrain.autocast(self.precision, self.device):
            result = function(*args)
        if all(part.isfinite().all() for part in ((result,) if isinstance(result, Tensor) else result)):
            return result

        incident = safetrain.explain(function, *args, precision=self.precision)
        incident = incident or safetrain.Incident(kind="not_reproduced", detail="A result was not finite.")
        incident = replace(incident, detail=f"{where()} {incident.detail or ''}".strip())
        if self.precision == "fp32":
            incident = replace(incident, action="halted", outcome="That was in fp32, so inference cannot go on.")
            self.report(incident)
            raise safetrain.TrainingHalted(incident)
        self.report(replace(incident, outcome="The call was redone in fp32, as the rest will be."))
        self.precision = "fp32"
        return self(function, *args, where=where)
