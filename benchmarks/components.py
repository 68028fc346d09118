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
from safetrain.optim.adam import probe_state, step_checked

from .racing import StepPlan, race_here
from .tables import milliseconds, print_header, print_row, ratio

FEATURE_MAP = (32, 64, 32, 32)
MODELS = {"10M parameters in 10 tensors": [(1000, 1000)] * 10, "500 tensors of 1,024 parameters": [(32, 32)] * 500}


@dataclass(frozen=True)
class Contest:
    """Calls to time, and the ratios between them as (numerator, denominator)."""

    title: str
    calls: dict[str, Callable[[], object]]
    ratios: list[tuple[str, str]]


def op_contest(title: str, ours: Callable[..., Tensor], theirs: Callable[..., Tensor], *inputs: Tensor) -> Contest:
    """Forward and backward through an op and its twin."""
    seed = torch.randn_like(theirs(*inputs))

    def both_ways(op: Callable[..., Tensor]) -> object:
        return torch.autograd.grad(op(*inputs), inputs, seed)

    calls = {"torch": partial(both_ways, theirs), "safetrain": partial(both_ways, ours)}
    return Contest(title, calls, [("safetrain", "torch")])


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
    probe_state(optimizer)
    step_checked(optimizer)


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
        ratios = [("guarded", "default"), ("guarded", "fused"), ("in a Guard", "fused"), ("full check", "fused")]
        yield Contest(f"AdamW step, {title}", calls, ratios)


def components(plan: StepPlan) -> None:
    print_header("Ops and optimizers beside torch's, fp32", "Task", "Compared", "Ours, ms", "Ratio")
    for contest in itertools.chain(op_contests(plan.device), optimizer_contests(plan.device)):
        calls = {name: partial(seconds_for, call, plan.device) for name, call in contest.calls.items()}
        times = race_here(calls, plan.rounds)
        for top, bottom in contest.ratios:
            print_row(contest.title, f"{top} / {bottom}", milliseconds(times[top]), ratio(times, top, bottom, 2))
