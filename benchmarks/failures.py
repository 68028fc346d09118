"""The price of explaining a fault, in healthy steps. It is highest in a graph of tiny ops, such as an unrolled GRU."""

from __future__ import annotations

import functools
import itertools
import statistics
from collections.abc import Callable, Iterator

import torch
from torch import Tensor, nn

import safetrain
from safetrain.compare.meters import seconds_for

from .contestants import adamw
from .processes import result_of
from .racing import WARM_UP_STEPS
from .tables import Figure, Row, Setup, Table, milliseconds
from .workloads import classify

_LENGTH = 32
Batch = tuple[Tensor, Tensor]


class UnrolledGru(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.cell = nn.GRUCell(32, 64)
        self.head = nn.Linear(64, 10)

    def forward(self, x: Tensor, root_at: int | None = None) -> Tensor:
        hidden = None
        for position, token in enumerate(x.unbind(1)):
            hidden = self.cell(token, hidden)
            if position == root_at:
                hidden = hidden + (0 * hidden).sqrt()
        return self.head(hidden)


def _root_in_the_loss(model: nn.Module, batch: Batch) -> Tensor:
    return (0 * classify(model, batch)).sqrt()


def _root_in_the_sequence(model: nn.Module, batch: Batch) -> Tensor:
    return classify(functools.partial(model, root_at=_LENGTH // 2), batch)


_FAULTS = {
    "NaN in the batch": (classify, True),
    "sqrt(0) in the loss": (_root_in_the_loss, False),
    "sqrt(0) in mid-sequence": (_root_in_the_sequence, False),
}


def _cells(fault: str, precision: str, device: torch.device) -> dict[str, Figure]:
    loss_fn, spoils_the_batch = _FAULTS[fault]
    model = UnrolledGru().to(device)
    guard = safetrain.Guard(model, adamw(model), precision=precision)
    x = torch.randn(16, _LENGTH, 32, device=device)
    labels = torch.randint(10, (16,), device=device)

    def times(count: int, loss_fn: Callable[[nn.Module, Batch], Tensor]) -> list[float]:
        return [seconds_for(functools.partial(guard.step, loss_fn, (x, labels)), device) for _ in range(count)]

    healthy = times(WARM_UP_STEPS + 5, classify)[WARM_UP_STEPS:]
    if spoils_the_batch:
        x[3, _LENGTH // 2] = torch.nan
    first, *later = times(3, loss_fn)
    if not any(incident.line for incident in guard.incidents):
        raise RuntimeError(f"{fault} was not traced to a line: {guard.incidents}")
    usual = statistics.median(healthy)
    return {
        "Healthy step, ms": milliseconds(healthy),
        "First time": Figure(first / usual, 1),
        "Next times": Figure(statistics.mean(later) / usual, 1),
    }


def _rows(device: torch.device) -> list[Row]:
    _cells("sqrt(0) in the loss", "fp32", device)  # A process's first trace loads code.
    cases = itertools.product(_FAULTS, ("fp32", "fp16"))
    return [(f"{fault}, {precision}", _cells(fault, precision, device)) for fault, precision in cases]


def _one_round(setup: Setup) -> Iterator[Row]:
    yield from result_of(functools.partial(_rows, setup.device), setup)


TABLE = Table("A failed step / a healthy step", "Fault", _one_round, seconds=30)
