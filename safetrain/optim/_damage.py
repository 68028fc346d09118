"""Which of Adam's moments cannot be right, and what to put in their place."""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from ._shards import local

PROBLEMS = (
    "negative second moments",
    "non-finite second moments",
    "impossibly small second moments",
    "non-finite first moments",
    "negative or non-finite maximum second moments",
)

# Elements looked at in one go, so that a check needs little memory.
_CHUNK = 2**20
# The betas of earlier steps are unknown, so alarms use at most the floor of the laxest common pair, (0, 0.999).
_LAXEST_FLOOR = 1e-3
# The floor is tight: rounding alone crosses it.
_MARGIN = 0.5
# A first moment is kept if its second moment would be at most this many times its tensor's largest sound one,
# or at most the absolute limit where the tensor has no sound one.
_CREDIBLE_RATIO = 100.0
_CREDIBLE_LIMIT = 1e4


@dataclass(frozen=True)
class Limits:
    """What a parameter group's betas imply. The floors are the least `exp_avg_sq / exp_avg ** 2`."""

    betas: tuple[float, float]
    floor: float
    alarm_floor: float

    @classmethod
    def of(cls, group: Mapping[str, Any], defaults: Mapping[str, Any]) -> Limits:
        now = _betas(group)
        at_first = _betas(defaults)
        floor = min(_floor(*now), _floor(*at_first))
        return cls(now, _MARGIN * floor, _MARGIN * min(floor, 1 - now[1], 1 - at_first[1], _LAXEST_FLOOR))


def count_damage(state: Mapping[str, Any], limits: Limits) -> Tensor:
    """How many elements have each of `PROBLEMS`, on the device."""
    counts = [[mask.count_nonzero() for mask in _damage(limits.alarm_floor, *chunk)] for chunk in _chunks(state)]
    return torch.stack([torch.stack(row) for row in counts]).sum(0)


def may_be_damaged(state: Mapping[str, Any], limits: Limits) -> Tensor:
    """False only if `count_damage` would find nothing, and far cheaper than that."""
    are_sound = []
    for first, second, *maximum in _chunks(state):
        margin = second - _least_second(limits.alarm_floor, first, second.dtype).clamp_(min=0)
        for each in (margin, *map(_wide, maximum)):  # Each problem makes one of them negative, or not finite.
            are_sound += [each.sum() < math.inf, each.clamp(max=0).sum() == 0]
    return ~torch.stack(are_sound).all()


def mend(state: Mapping[str, Any], limits: Limits) -> None:
    """Repair one parameter's moments in place. They are known to be damaged, so the stricter floor applies."""
    first, second, *maximum = _moments(state)
    negative, non_finite, small, bad_first, *bad_maximum = _damage(limits.floor, first, second, *maximum)
    bad_second = negative | non_finite | small
    first.masked_fill_(bad_first, 0)
    steady = (_wide(first).square() * _steady_ratio(state["step"], *limits.betas)).to(second.dtype)
    # A huge first moment is part of the damage: a second moment to match it would freeze the weight.
    largest = _wide(second).masked_fill(bad_second, 0).max()
    limit = torch.where(largest > 0, largest * _CREDIBLE_RATIO, _CREDIBLE_LIMIT)
    credible = (steady > 0) & steady.isfinite() & (steady <= limit)
    first.masked_fill_(bad_second & ~credible, 0)
    second.copy_(torch.where(bad_second, steady.masked_fill(~credible, 0), second))
    if maximum:
        maximum[0].copy_(torch.where(bad_maximum[0], second, maximum[0]))


def as_real(x: Tensor) -> Tensor:
    """Adam treats a complex number as two real ones."""
    return torch.view_as_real(x) if x.is_complex() else x


def _moments(state: Mapping[str, Any]) -> list[Tensor]:
    moments = [state[key].detach() for key in ("exp_avg", "exp_avg_sq", "max_exp_avg_sq") if key in state]
    # Of a sharded tensor, each process looks after its own part.
    return [as_real(local(moment)) for moment in moments]


def _chunks(state: Mapping[str, Any]) -> Iterator[tuple[Tensor, ...]]:
    return zip(*(moment.reshape(-1).split(_CHUNK) for moment in _moments(state)), strict=True)


def _least_second(floor: float, first: Tensor, dtype: torch.dtype) -> Tensor:
    """The smallest second moments in `dtype` that can go with these first ones."""
    info = torch.finfo(dtype)
    # The square of a tiny gradient underflows while the gradient itself does not.
    underflow = max(4 * info.tiny * info.eps, torch.finfo(torch.float32).tiny)
    return (_wide(first) * math.sqrt(floor)).square_().sub_(underflow)


def _damage(floor: float, first: Tensor, second: Tensor, maximum: Tensor | None = None) -> list[Tensor]:
    """Masks in the order of `PROBLEMS`, the last only if there is a maximum."""
    finite = second.abs() < math.inf
    finite_first = first.abs() < math.inf
    negative = finite & (second < 0)
    small = _least_second(floor, first, second.dtype) > second
    masks = [negative, ~finite, small & finite_first & finite & ~negative, ~finite_first]
    return masks if maximum is None else [*masks, ~((maximum >= 0) & (maximum < math.inf))]


def _floor(beta1: float, beta2: float) -> float:
    """By Cauchy-Schwarz, no sequence of gradients leaves a lower ratio. Without beta1^2 < beta2 there is none."""
    return (1 - beta2) * (1 - beta1**2 / beta2) / (1 - beta1) ** 2 if beta1**2 < beta2 else 0.0


def _steady_ratio(step: Tensor | int, beta1: float, beta2: float) -> float:
    """The ratio that a constant gradient leaves, at which a weight moves by one learning rate a step."""
    steps = max(float(step), 1.0)
    return float((1 - beta2**steps) / (1 - beta1**steps) ** 2)


def _betas(options: Mapping[str, Any]) -> tuple[float, float]:
    beta1, beta2 = options["betas"]
    return float(beta1), float(beta2)


def _wide(x: Tensor) -> Tensor:
    return x.to(torch.promote_types(x.dtype, torch.float32))
