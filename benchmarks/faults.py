"""Faults through each contestant: who ends with a usable model, and who names the cause."""

from __future__ import annotations

import copy
import logging
import warnings
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from .contestants import CONTESTANTS, adamw
from .racing import print_header, print_row
from .speed import Plan
from .workloads import Workload

STEPS, FAULT_AT = 80, 20


@dataclass(frozen=True)
class Fault:
    name: str
    clue: str
    """What a message must contain to count as naming the cause."""
    loss: Callable[[nn.Module, Tensor, Tensor], Tensor] = lambda model, x, y: F.cross_entropy(model(x), y)
    spoil_batch: Callable[[Tensor, Tensor], Any] = lambda x, y: None
    spoil_optimizer: Callable[[Any], Any] = lambda optimizer: None
    half_weights: bool = False


def _with_distance(model: nn.Module, x: Tensor, y: Tensor) -> Tensor:
    logits = model(x).float()
    return F.cross_entropy(logits, y) + 0.01 * (logits[0] - logits[1]).square().sum().sqrt()


def _with_large_intermediate(model: nn.Module, x: Tensor, y: Tensor) -> Tensor:
    return F.cross_entropy((model(x) * 1e5).float() / 1e5, y)


def _with_swallowed_overflow(model: nn.Module, x: Tensor, y: Tensor) -> Tensor:
    large = 1000 * model(x)
    return F.cross_entropy(3 * large * (large * large).mean(-1, keepdim=True).rsqrt(), y)


def _negate_a_moment(optimizer: Any) -> None:
    next(iter(optimizer.state.values()))["exp_avg_sq"][0].fill_(-1.0)


FAULTS = [
    Fault("NaN in one batch", "batch[0]", spoil_batch=lambda x, y: x[3].fill_(torch.nan)),
    Fault("a batch with no target", "nll", spoil_batch=lambda x, y: y.fill_(-100)),
    Fault("root of a zero distance", "sqrt", _with_distance, lambda x, y: x[0].copy_(x[1])),
    Fault("activations past 65,504", "overflow in mul", _with_large_intermediate),
    Fault("an overflow that rsqrt swallows", "overflow in mul", _with_swallowed_overflow),
    Fault("model.half() with Adam", "stored in fp16", half_weights=True),
    Fault("a negative second moment", "negative", spoil_optimizer=_negate_a_moment),
]


class _Batches:
    def __init__(self, fault: Fault, optimizer: Any, device: torch.device) -> None:
        self._fault, self._optimizer, self._device = fault, optimizer, device

    def __len__(self) -> int:
        return STEPS

    def __iter__(self) -> Iterator[tuple[Tensor, Tensor]]:
        for step, x in enumerate(torch.randn(STEPS, 64, 8, generator=torch.Generator().manual_seed(0))):
            y = x[:, :4].argmax(1)
            if step == FAULT_AT:
                self._fault.spoil_batch(x, y)
                self._fault.spoil_optimizer(self._optimizer)
            yield x.to(self._device), y.to(self._device)


def outcome(fault: Fault, contestant: Any, device: torch.device) -> str:
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(8, 32), nn.BatchNorm1d(32), nn.ReLU(), nn.Linear(32, 4))
    model.to(device, torch.float16 if fault.half_weights else torch.float32)
    optimizer = adamw(model, lr=1e-2)
    work = Workload(model, lambda model, batch: fault.loss(model, batch[0].to(model[0].weight.dtype), batch[1]), None)
    try:
        incidents = contestant(work, model, optimizer, "fp16")(_Batches(fault, optimizer, device))
        said, stopped = "\n".join(map(str, incidents or ())), False
    except (RuntimeError, ValueError) as error:
        said, stopped = str(error), True
    x = torch.randn(1000, 8)
    logits = copy.deepcopy(model).float().cpu().eval()(x)
    usable = logits.isfinite().all() and (logits.argmax(1) == x[:, :4].argmax(1)).float().mean() > 0.85
    state = "stops" if stopped else "usable" if usable else "ruined"
    return state + (", names it" if fault.clue in said.lower() else "")


def faults(plan: Plan) -> None:
    entered = dict(CONTESTANTS)
    entered["hand-written"] = partial(entered["hand-written"], stock=True)
    print_header("Faults, with fp16 asked of each contestant", "Fault", *entered)
    logging.disable(logging.ERROR)
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        for fault in FAULTS:
            print_row(fault.name, *(outcome(fault, contestant, plan.device) for contestant in entered.values()))
    logging.disable(logging.NOTSET)
