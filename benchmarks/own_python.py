"""Where a step's time goes outside forward, backward, the norms and the optimizer. A GPU cannot speed that up."""

from __future__ import annotations

import statistics
import time
from collections import defaultdict
from collections.abc import Callable
from dataclasses import replace
from typing import Any
from unittest import mock

import torch

from .contestants import adamw, hand_written, with_guard
from .racing import WARM_UP_STEPS, Plan, in_turns
from .tables import interval, print_header, print_row

_TURNS, _STEPS = 6, 10


class _Clocks:
    """Owns the start and end of the last call of each part, and the seconds spent in all of them."""

    def __init__(self) -> None:
        self.inside = 0.0
        self.spans: dict[str, tuple[float, float]] = {}

    def timed(self, part: str, function: Callable[..., Any]) -> Callable[..., Any]:
        def call(*args: Any, **kwargs: Any) -> Any:
            started = time.perf_counter()
            result = function(*args, **kwargs)
            ended = time.perf_counter()
            self.spans[part] = started, ended
            self.inside += 0.0 if part == "read" else ended - started
            return result

        return call


def own_python(plan: Plan) -> None:
    if plan.device.type != "cpu":  # Only there does a call end when its work does.
        return
    clocks, work = _Clocks(), plan.workload("mlp")
    work = replace(work, loss_fn=clocks.timed("forward", work.loss_fn))
    rounds: dict[str, list[float]] = defaultdict(list)
    with (
        mock.patch.object(torch.autograd, "backward", clocks.timed("backward", torch.autograd.backward)),
        mock.patch.object(torch, "_foreach_norm", clocks.timed("norms", torch._foreach_norm)),
        mock.patch.object(torch.Tensor, "tolist", clocks.timed("read", torch.Tensor.tolist)),
    ):
        for _ in range(plan.rounds):
            for name, seconds in _one_round(work, clocks).items():
                rounds[name].append(statistics.median(seconds))
    print_header("A step of the MLP in fp32", "Part", "Microseconds", "Share of the hand-written step, %")
    for name, seconds in rounds.items():
        shares = [100 * each / step for each, step in zip(seconds, rounds["The hand-written step"], strict=True)]
        print_row(name, interval([1e6 * each for each in seconds], 0), interval(shares, 1))


def _one_round(work: Any, clocks: _Clocks) -> dict[str, list[float]]:
    loops, parts = {}, defaultdict(list)
    for name, contestant in {"hand": hand_written, "Guard": with_guard}.items():
        optimizer = adamw(model := work.fresh_model())
        optimizer.step = clocks.timed("optimizer", optimizer.step)
        loops[name] = contestant(work, model, optimizer, "fp32")
        loops[name]([work.batch] * WARM_UP_STEPS)

    def batches(name: str) -> Any:
        for _ in range(_STEPS):
            clocks.inside, started = 0.0, time.perf_counter()
            yield work.batch
            whole, spans = time.perf_counter() - started, clocks.spans
            if name == "hand":
                parts["The hand-written step"].append(whole)
                parts["Its own Python, with zero_grad"].append(whole - clocks.inside)
            else:
                parts["The Guard's norms"].append(spans["norms"][1] - spans["norms"][0])
                parts["The Guard's own Python"].append(whole - clocks.inside)
                parts["Of that, between the read and the update"].append(spans["optimizer"][0] - spans["read"][1])

    for name in in_turns(list(loops), _TURNS):
        loops[name](batches(name))
    return parts
