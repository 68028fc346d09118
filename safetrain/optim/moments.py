"""Finds and repairs damaged moments in any optimizer of the Adam family."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor, optim

from ._damage import PROBLEMS, Limits, count_damage, may_be_damaged, mend

_ADAM_FAMILY = (optim.Adam, optim.AdamW, optim.NAdam, optim.RAdam, optim.SparseAdam)


@dataclass(frozen=True)
class Repair:
    """One kind of damage in the moments of one parameter.

    Attributes:
        parameter: The parameter, as it stands in the optimizer's groups.
        problem: A few words, such as "negative second moments".
        count: How many elements have the problem.
    """

    parameter: Tensor
    problem: str
    count: int


@torch.no_grad()
def repair_moments(optimizer: optim.Optimizer, *, repair: bool = True) -> list[Repair]:
    """Find moments that no gradients could have left, and repair them so that no weight jumps or freezes.

    Works on Adam, AdamW, NAdam, RAdam, SparseAdam and their subclasses; any other optimizer gives `[]`.
    With `repair=False` it only looks. Looking takes one read from each device.

    >>> weight = torch.nn.Parameter(torch.ones(3))
    >>> optimizer = torch.optim.Adam([weight])
    >>> weight.grad = torch.ones(3)
    >>> optimizer.step()
    >>> optimizer.state[weight]["exp_avg_sq"][0] = -1.0
    >>> [(found.problem, found.count) for found in repair_moments(optimizer)]
    [('negative second moments', 1)]
    >>> repair_moments(optimizer)
    []
    """
    if not isinstance(optimizer, _ADAM_FAMILY):
        return []
    limits = _limits_by_parameter(optimizer)
    counts = _read({p: count_damage(optimizer.state[p], limits[p]) for p in limits})
    found = [Repair(p, problem, n) for p in limits for problem, n in zip(PROBLEMS, counts[p], strict=False) if n]
    if repair and found:
        for parameter in {damage.parameter for damage in found}:
            mend(optimizer.state[parameter], limits[parameter])
        if hasattr(optimizer, "_count_repairs"):  # A guarded optimizer keeps count, whoever repairs it.
            optimizer._count_repairs(found)
    return found


@torch.no_grad()
def may_need_repair(optimizer: optim.Optimizer) -> bool:
    """False only if `repair_moments` would find nothing, and far cheaper than that."""
    limits = _limits_by_parameter(optimizer) if isinstance(optimizer, _ADAM_FAMILY) else {}
    flags = _read({p: may_be_damaged(optimizer.state[p], limits[p])[None] for p in limits})
    return any(map(any, flags.values()))


def count_problems(state: Mapping[str, Tensor], betas: Sequence[float]) -> dict[str, int]:
    """The same findings for one parameter's saved moments: how many elements have each problem."""
    limits = Limits.of({"betas": betas}, {"betas": betas})
    return {problem: n for problem, n in zip(PROBLEMS, count_damage(state, limits).tolist(), strict=False) if n}


def _limits_by_parameter(optimizer: optim.Optimizer) -> dict[Tensor, Limits]:
    limits: dict[Tensor, Limits] = {}
    for group in optimizer.param_groups:
        started = [p for p in group["params"] if "exp_avg_sq" in optimizer.state.get(p, ())]
        limits.update(dict.fromkeys(started, Limits.of(group, optimizer.defaults)))
    return limits


def _read(counts: dict[Tensor, Tensor]) -> dict[Tensor, list[int]]:
    by_device = defaultdict(list)
    for parameter, count in counts.items():
        by_device[count.device].append(parameter)
    read: dict[Tensor, list[int]] = {}
    for parameters in by_device.values():
        rows = torch.nn.utils.rnn.pad_sequence([counts[p] for p in parameters], batch_first=True)
        read.update(zip(parameters, rows.tolist(), strict=True))
    return read
