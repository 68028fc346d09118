"""The price of explaining a failure, and of curing one, in healthy steps."""

from __future__ import annotations

import statistics
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

import safetrain
from safetrain.compare.meters import peak_bytes, seconds_for

from .contestants import adamw
from .racing import WARM_UP_STEPS, StepPlan
from .tables import interval, print_header, print_row
from .workloads import Workload, classify

_WIDTH, _BLOCKS, _ROWS = 256, 8, 128


class Block(nn.Module):
    """A residual branch whose output grows with `gain`, as in T5."""

    def __init__(self) -> None:
        super().__init__()
        self.norm, self.up, self.down = nn.LayerNorm(_WIDTH), nn.Linear(_WIDTH, _WIDTH), nn.Linear(_WIDTH, _WIDTH)

    def forward(self, x: Tensor) -> Tensor:
        return x.float() + self.down(self.up(self.norm(x)).relu())


def _residual_net(device: torch.device) -> Workload:
    model = nn.Sequential(*(Block() for _ in range(_BLOCKS)), nn.LayerNorm(_WIDTH), nn.Linear(_WIDTH, 10))
    batch = torch.randn(_ROWS, _WIDTH, device=device), torch.randint(10, (_ROWS,), device=device)
    return Workload(model.to(device), classify, batch)


def _bad_input(work: Workload, model: nn.Module) -> Workload:
    return replace(work, batch=(work.batch[0] * torch.nan, work.batch[1]))


def _singular_gradient(work: Workload, model: nn.Module) -> Workload:
    return replace(work, loss_fn=lambda model, batch: (0 * classify(model, batch)).sqrt())


@torch.no_grad()
def _overflowing(layers: int, work: Workload, model: Any) -> Workload:
    for block in model[:layers]:
        block.up.weight *= 600
        block.down.weight *= 600
    return work


Spoil = Callable[[Workload, nn.Module], Workload]
_FAILURES: dict[str, Spoil] = {
    "NaN in the batch": _bad_input,
    "A singular gradient": _singular_gradient,
    "One layer that overflows, cured": partial(_overflowing, 1),
    "Eight layers that overflow, cured": partial(_overflowing, 8),
}


def failures(plan: StepPlan) -> None:
    print_header("A failed fp16 step / a healthy one", "Failure", "First time", "Next time", "Peak memory")
    for name, spoil in _FAILURES.items():
        first, again = zip(*(_times(spoil, plan.device) for _ in range(plan.rounds + 1)), strict=True)
        healthy, failing = _steps(spoil, plan.device)
        usual = peak_bytes(healthy, plan.device)
        memory = peak_bytes(failing(), plan.device) / usual
        print_row(name, interval(first[1:], 1), interval(again[1:], 1), f"{memory:.2f}")  # The first round imports.


def _steps(spoil: Spoil, device: torch.device) -> tuple[Callable[[], Any], Callable[[], Callable[[], Any]]]:
    """A healthy step of a warm Guard, and what brings on the fault and gives a step that meets it."""
    work = _residual_net(device)
    guard = safetrain.Guard(work.model, adamw(work.model), precision="fp16")
    healthy = partial(guard.step, work.loss_fn, work.batch)
    for _ in range(WARM_UP_STEPS):
        healthy()

    def failing() -> Callable[[], Any]:
        spoiled = spoil(work, work.model)
        return partial(guard.step, spoiled.loss_fn, spoiled.batch)

    return healthy, failing


def _times(spoil: Spoil, device: torch.device) -> tuple[float, float]:
    healthy, failing = _steps(spoil, device)
    usual = statistics.median(seconds_for(healthy, device) for _ in range(7))
    step = failing()
    first = seconds_for(step, device)
    return first / usual, statistics.median(seconds_for(step, device) for _ in range(3)) / usual
