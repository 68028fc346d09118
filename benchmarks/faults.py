"""Faults through each contestant: who ends with a usable model, and who points to the cause."""

from __future__ import annotations

import contextlib
import copy
import functools
import gc
import inspect
import io
import logging
import traceback
import warnings
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from .contestants import CONTESTANTS, HOST_MODULES, Contestant, adamw, installed
from .processes import result_of
from .tables import Row, Setup, Table
from .workloads import Workload

STEPS = 80
FAULT_AT = 20
MARK = "# at fault"


def _plain(model: nn.Module, x: Tensor, y: Tensor) -> Tensor:
    return F.cross_entropy(model(x), y)


def _with_bad_input(model: nn.Module, x: Tensor, y: Tensor) -> Tensor:
    logits = model(x)  # at fault
    return F.cross_entropy(logits, y)


def _with_no_target(model: nn.Module, x: Tensor, y: Tensor) -> Tensor:
    logits = model(x)
    return F.cross_entropy(logits, y, ignore_index=-100)  # at fault


def _with_distance(model: nn.Module, x: Tensor, y: Tensor) -> Tensor:
    logits = model(x).float()
    distance = (logits[0] - logits[1]).square().sum().sqrt()  # at fault
    return F.cross_entropy(logits, y) + 0.01 * distance


def _with_large_intermediate(model: nn.Module, x: Tensor, y: Tensor) -> Tensor:
    logits = model(x)
    huge = logits * 1e5  # at fault
    return F.cross_entropy(huge.float() / 1e5, y)


def _with_swallowed_overflow(model: nn.Module, x: Tensor, y: Tensor) -> Tensor:
    large = 1000 * model(x)
    squares = large * large  # at fault
    return F.cross_entropy(3 * large * squares.mean(-1, keepdim=True).rsqrt(), y)


@dataclass(frozen=True)
class Fault:
    name: str
    loss: Callable[[nn.Module, Tensor, Tensor], Tensor] = _plain
    spoil_batch: Callable[[Tensor, Tensor], Any] = lambda x, y: None
    spoil_optimizer: Callable[[Any], Any] = lambda optimizer: None
    half_weights: bool = False

    @property
    def clue(self) -> str:
        """What the output must show: the line at fault, or the parameter where no line is."""
        lines = inspect.getsourcelines(self.loss)[0]
        return next((line.strip() for line in lines if MARK in line), "0.weight")


def _negate_a_moment(optimizer: Any) -> None:
    next(iter(optimizer.state.values()))["exp_avg_sq"][0].fill_(-1.0)


FAULTS = [
    Fault("NaN in one batch", _with_bad_input, lambda x, y: x[3].fill_(torch.nan)),
    Fault("a batch with no target", _with_no_target, lambda x, y: y.fill_(-100)),
    Fault("root of a zero distance", _with_distance, lambda x, y: x[0].copy_(x[1])),
    Fault("activations past 65,504", _with_large_intermediate),
    Fault("an overflow that rsqrt swallows", _with_swallowed_overflow),
    Fault("model.half() with Adam", half_weights=True),
    Fault("a negative second moment", spoil_optimizer=_negate_a_moment),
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


@contextlib.contextmanager
def _all_output(said: io.StringIO) -> Iterator[None]:
    """All that a user would see: logs, prints, and the warning in which anomaly mode puts its traceback."""
    logger, handler = logging.getLogger("safetrain"), logging.StreamHandler(said)
    level = logger.level
    logger.setLevel(logging.WARNING)
    logger.addHandler(handler)
    with (
        warnings.catch_warnings(record=True) as caught,
        contextlib.redirect_stdout(said),
        contextlib.redirect_stderr(said),
    ):
        warnings.simplefilter("always")
        try:
            yield
        finally:
            said.writelines(str(warning.message) for warning in caught)
            logger.removeHandler(handler)
            logger.setLevel(level)


def outcome(fault: Fault, contestant: Contestant, device: torch.device) -> str:
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(8, 32), nn.BatchNorm1d(32), nn.ReLU(), nn.Linear(32, 4))
    model.to(device, torch.float16 if fault.half_weights else torch.float32)
    optimizer, said, stopped = adamw(model, lr=1e-2), io.StringIO(), False
    work = Workload(model, lambda model, batch: fault.loss(model, batch[0].to(model[0].weight.dtype), batch[1]), [])
    with _all_output(said):
        try:
            contestant(work, model, optimizer, "fp16")(_Batches(fault, optimizer, device))
        except (RuntimeError, ValueError):
            traceback.print_exc()
            stopped = True
        del optimizer
        gc.collect()  # A protected loop gives its summary when its optimizer is gone.
    x = torch.randn(1000, 8)
    logits = copy.deepcopy(model).float().cpu().eval()(x)
    usable = logits.isfinite().all() and (logits.argmax(1) == x[:, :4].argmax(1)).float().mean() > 0.85
    state = "stops" if stopped else "usable" if usable else "ruined"
    return state + (", names it" if fault.clue in said.getvalue() else "")


def _outcomes(contestant: Contestant, device: torch.device) -> dict[str, str]:
    return {fault.name: outcome(fault, contestant, device) for fault in FAULTS}


def _one_round(setup: Setup) -> Iterator[Row]:
    for name, contestant in installed(*CONTESTANTS).items():
        yield name, result_of(functools.partial(_outcomes, contestant, setup.device), setup)


def _obstacle(setup: Setup) -> str | None:
    if setup.device.type == "cpu":  # There transformers would run fp32, and Lightning bf16.
        return "it needs real fp16. Run `python -m tests.simulated_cuda -m benchmarks faults`."
    return None


TABLE = Table("Faults in fp16", "Loop", _one_round, 150, is_timed=False, imports=HOST_MODULES, obstacle=_obstacle)
