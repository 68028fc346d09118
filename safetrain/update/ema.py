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

    def track(self, weights: Mapping[str, Tensor], masters: Mapping[Tensor, Tensor]) -> None:
        self._weights |= weights
        sources = [masters.get(weight, weight) for weight in self._weights.values()]
        for name, source in zip(self._weights, sources, strict=True):
            average = self.averages.get(name)
            wide = torch.promote_types(source.dtype, torch.float32)
            # Until the first update the weights may still be loaded or initialised.
            start = local(source).detach() if average is None or not self.updates else part_for(source, average)
            self.averages[name] = spread_like(source, torch.empty_like(local(source), dtype=wide).copy_(start))
        averages, sources = [local(self.averages[name]) for name in self._weights], list(map(local, sources))
        self._groups = [([averages[i] for i in group], [sources[i] for i in group]) for group in by_kind(sources)]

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
