"""A step's time outside forward, backward, the norms and the optimizer. A GPU cannot speed that up."""

from __future__ import annotations

import statistics
import time
from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import Any

import torch

from .contestants import adamw, hand_written, in_mid_run
from .processes import result_of
from .racing import WARM_UP_STEPS, in_turns
from .tables import Figure, Row, Setup, Table, milliseconds
from .workloads import mlp

_TURNS = 8
_STEPS = 16


class _Clock:
    """Times steps, and the parts of each that are torch's work."""

    def __init__(self) -> None:
        self._in_torch = 0.0

    def timed(self, function: Callable[..., Any]) -> Callable[..., Any]:
        def call(*args: Any, **kwargs: Any) -> Any:
            before = self._in_torch
            began = time.perf_counter()
            result = function(*args, **kwargs)
            self._in_torch = before + time.perf_counter() - began
            return result

        return call

    def batches(self, batch: Any, whole: list[float], own: list[float]) -> Iterator[Any]:
        for _ in range(_STEPS):
            self._in_torch = 0.0
            began = time.perf_counter()
            yield batch
            whole.append(time.perf_counter() - began)
            own.append(whole[-1] - self._in_torch)


def _rows() -> list[Row]:
    clock = _Clock()
    torch.autograd.backward = clock.timed(torch.autograd.backward)
    torch._foreach_norm = clock.timed(torch._foreach_norm)
    loops = {}
    for name, contestant in {"hand-written": hand_written, "Guard": in_mid_run}.items():
        work = mlp(torch.device("cpu"))
        optimizer = adamw(work.model)
        optimizer.step = clock.timed(optimizer.step)
        loops[name] = contestant(replace(work, loss=clock.timed(work.loss)), work.model, optimizer, "fp32")
        loops[name](work.batches * WARM_UP_STEPS)
    whole = {name: [] for name in loops}
    own = {name: [] for name in loops}
    for name in in_turns(list(loops), _TURNS):
        loops[name](clock.batches(work.batches[0], whole[name], own[name]))

    def share(average: Callable[[list[float]], float], name: str) -> Figure:
        return Figure(100 * average(own[name]) / average(whole["hand-written"]), 1)

    def cells(name: str) -> dict[str, Figure]:
        return {
            "Step, ms": milliseconds(whole[name]),
            "Own Python, µs": Figure(1e6 * statistics.median(own[name]), 0),
            "Share in a median step, %": share(statistics.median, name),
            "Share over all steps, %": share(statistics.mean, name),
        }

    return [(name, cells(name)) for name in loops]


def _one_round(setup: Setup) -> Iterator[Row]:
    yield from result_of(_rows, setup)


def _obstacle(setup: Setup) -> str | None:
    return None if setup.device.type == "cpu" else "only on a CPU does a call end when its work does."


TABLE = Table("Python outside torch", "Loop", _one_round, seconds=20, obstacle=_obstacle)
