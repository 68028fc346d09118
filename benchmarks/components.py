"""Times the ops and the guarded optimizer beside their torch twins."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor

from safetrain import ops
from safetrain.compare.meters import seconds_for
from safetrain.optim import GuardedAdamW

from .racing import in_turns, milliseconds, print_header, print_row, ratio
from .speed import Plan

FEATURE_MAP = (32, 64, 32, 32)
MODELS = {"10M parameters in 10 tensors": [(1000, 1000)] * 10, "500 tensors of 1,024 parameters": [(32, 32)] * 500}
WARM_UP_ROUNDS = 3


@dataclass(frozen=True)
class Contest:
    """Calls to time, and the ratios between them as (numerator, denominator, target or None)."""

    title: str
    calls: dict[str, Callable[[], object]]
    ratios: list[tuple[str, str, float | None]]


def op_contest(title: str, ours: Callable[..., Tensor], theirs: Callable[..., Tensor], *inputs: Tensor) -> Contest:
    """Forward and backward through an op and its twin."""
    seed = torch.randn_like(theirs(*inputs))

    def both_ways(op: Callable[..., Tensor]) -> object:
        return torch.autograd.grad(op(*inputs), inputs, seed)

    calls = {"torch": partial(both_ways, theirs), "safetrain": partial(both_ways, ours)}
    return Contest(title, calls, [("safetrain", "torch", 1.3)])


def op_contests(device: torch.device) -> Iterator[Contest]:
    x = torch.randn(FEATURE_MAP, device=device, requires_grad=True)
    weight, bias = (torch.randn(FEATURE_MAP[1], device=device, requires_grad=True) for _ in range(2))
    yield op_contest("std of each channel", partial(ops.std, dim=(2, 3)), partial(torch.std, dim=(2, 3)), x)
    yield op_contest("std of all", ops.std, torch.std, x)
    yield op_contest("instance_norm", ops.instance_norm, F.instance_norm, x)
    ours, theirs = (lambda x, w, b, f=f: f(x, weight=w, bias=b) for f in (ops.instance_norm, F.instance_norm))
    yield op_contest("affine instance_norm", ours, theirs, x, weight, bias)


def with_gradients(shapes: list[tuple[int, int]], device: torch.device) -> list[Tensor]:
    params = [torch.randn(shape, device=device, requires_grad=True) for shape in shapes]
    for p in params:
        p.grad = torch.randn_like(p)
    return params


def step_as_in_a_guard(optimizer: GuardedAdamW) -> None:
    """The optimizer's share of a Guard's update. The Guard checks the gradients and makes the read."""
    optimizer._state_probe()
    optimizer._step_checked()


def step_with_full_check(optimizer: GuardedAdamW) -> None:
    """The rare step that checks every moment against its floor. A write from outside brings it on."""
    for state in list(optimizer.state.values())[:1]:
        state["step"].add_(0)
    optimizer.step()


def optimizer_contests(device: torch.device) -> Iterator[Contest]:
    for title, shapes in MODELS.items():
        params = partial(with_gradients, shapes, device)
        calls = {
            "default": torch.optim.AdamW(params()).step,
            "fused": torch.optim.AdamW(params(), fused=True).step,
            "guarded": GuardedAdamW(params()).step,
            "in a Guard": partial(step_as_in_a_guard, GuardedAdamW(params())),
            "full check": partial(step_with_full_check, GuardedAdamW(params())),
        }
        ratios = [
            ("guarded", "default", 1.0),
            ("guarded", "fused", 1.8),
            ("in a Guard", "fused", 1.4),
            ("full check", "fused", None),
        ]
        yield Contest(f"AdamW step, {title}", calls, ratios)


def measure(contest: Contest, rounds: int, device: torch.device) -> dict[str, list[float]]:
    times: dict[str, list[float]] = {name: [] for name in contest.calls}
    for name in in_turns(list(contest.calls), WARM_UP_ROUNDS + rounds):
        times[name].append(seconds_for(contest.calls[name], device))
    return {name: values[WARM_UP_ROUNDS:] for name, values in times.items()}


def components(plan: Plan) -> None:
    print_header("Ops and optimizers beside torch's, fp32", "Task", "Compared", "Ours, ms", "Ratio", "Target")
    for contest in itertools.chain(op_contests(plan.device), optimizer_contests(plan.device)):
        times = measure(contest, 6 * plan.rounds, plan.device)
        for top, bottom, target in contest.ratios:
            print_row(
                contest.title, f"{top} / {bottom}", milliseconds(times[top]), ratio(times, top, bottom), target or ""
            )
