"""An exponential moving average of the weights."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator, Mapping
from typing import Any

import torch
from torch import Tensor

from .. import torch_private
from ..errors import CheckpointError, ConfigurationError
from ..state.shards import local, part_for, spread_like
from ..state.tensors import by_kind
from .masters import MasterWeights


class Ema:
    """Kept in fp32 or wider. The decay starts low, so that the initial weights are soon forgotten."""

    def __init__(self, decay: float) -> None:
        if not 0 < decay < 1:
            raise ConfigurationError(f"ema_decay is {decay!r}. Set it between 0 and 1, such as 0.999.")
        self.decay = decay
        self.updates = 0
        self.averages: dict[str, Tensor] = {}
        self._weights: dict[str, Tensor] = {}
        self._groups: list[tuple[list[Tensor], list[Tensor]]] = []
        self._masters: MasterWeights | None = None
        self._of_masters: dict[Tensor, Tensor] = {}
        """This rank's part of the average of each weight that has a master."""

    def track(self, weights: Mapping[str, Tensor], masters: MasterWeights) -> None:
        self._weights |= weights
        self._masters = masters
        self._of_masters = {}
        averages = []
        sources = []
        for name, weight in self._weights.items():
            average = self._average_for(name, weight)
            self.averages[name] = spread_like(weight, average)
            if weight in masters.of:
                self._of_masters[weight] = average
            else:
                averages.append(average)
                sources.append(local(weight))
        self._groups = [([averages[i] for i in group], [sources[i] for i in group]) for group in by_kind(sources)]

    def _average_for(self, name: str, weight: Tensor) -> Tensor:
        """This rank's part. One that is in place is kept, since this also runs when memory is short."""
        own = local(weight).detach()
        wide = torch.promote_types(own.dtype, torch.float32)
        if name not in self.averages or not self.updates:  # Until then the weights may still be loaded or initialised.
            return torch.empty_like(own, dtype=wide).copy_(own)
        average = part_for(weight, self.averages[name])
        is_in_place = (average.device, average.dtype, average.stride()) == (own.device, wide, own.stride())
        if is_in_place and not torch_private.is_view(average):
            return average
        return torch.empty_like(own, dtype=wide).copy_(average)

    @torch.no_grad()
    def update(self) -> None:
        self.updates += 1
        decay = min(self.decay, self.updates / (self.updates + 9))
        for averages, sources in self._groups:
            if sources[0].dtype != averages[0].dtype:
                widened = [torch.empty_like(average) for average in averages]
                torch_private.foreach_copy_(widened, sources)
                sources = widened
            torch_private.foreach_lerp_(averages, sources, 1 - decay)
        if self._masters is not None and self._of_masters:
            for averages, sources in self._masters.beside(self._of_masters):
                torch_private.foreach_lerp_(averages, sources, 1 - decay)

    @contextlib.contextmanager
    def swapped_in(self) -> Iterator[None]:
        names = list(self._weights) if self.updates else []
        weights = [local(self._weights[name]).data for name in names]
        originals = [weight.clone() for weight in weights]
        try:
            _copy(weights, [local(self.averages[name]) for name in names])
            yield
        finally:
            _copy(weights, originals)

    def state_dict(self) -> dict[str, Any]:
        return {"updates": self.updates, "averages": dict(self.averages)}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        for name, average in state["averages"].items():
            if name in self._weights and average.shape != self._weights[name].shape:
                raise CheckpointError(f"The saved EMA of {name!r} has another shape. Load it into the same model.")
        self.updates = state["updates"]
        self.averages = {name: average.clone() for name, average in state["averages"].items()}


def _copy(targets: list[Tensor], sources: list[Tensor]) -> None:
    if targets:
        torch_private.foreach_copy_(targets, sources)
        torch.clear_autocast_cache()
