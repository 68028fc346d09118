"""Lets the caller of a loss function hand `gradient_penalty` the scales that it chose in an earlier step."""

from __future__ import annotations

import contextvars
from collections.abc import Callable, Sequence

import torch
from torch import Tensor


class PenaltyScales:
    """While entered, gives each gradient penalty of a pass its inner scale, in the order of their calls."""

    def __init__(self, kept: Sequence[float] = ()) -> None:
        self._kept = kept
        self.used: list[Tensor] = []

    def __enter__(self) -> None:
        self._token = _entered.set(self)

    def __exit__(self, *_: object) -> None:
        _entered.reset(self._token)

    def following(self, choose: Callable[[], Tensor], device: torch.device) -> Tensor:
        at = len(self.used)
        self.used.append(torch.full((), self._kept[at], device=device) if at < len(self._kept) else choose())
        return self.used[at]


_entered: contextvars.ContextVar[PenaltyScales | None] = contextvars.ContextVar("penalty_scales", default=None)


def kept_or(choose: Callable[[], Tensor], device: torch.device) -> Tensor:
    """The scale for the penalty that is being computed."""
    scales = _entered.get()
    return choose() if scales is None else scales.following(choose, device)
