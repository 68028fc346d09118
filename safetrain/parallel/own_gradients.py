"""The gradients that one rank computed in a trial, before they were mixed with those of the others."""

from __future__ import annotations

import contextlib
import functools
import math
from collections.abc import Iterator, Sequence
from typing import Any

from torch import Tensor, nn

from .. import torch_private
from ..state.model_index import ModelIndex
from ..state.modules import named_state
from ..state.observer import Observer
from ..state.tensors import TOO_LARGE_TO_SQUARE, peak, values_of


class OwnGradients(Observer):
    """For trials that leave them in the weights."""

    def __init__(self, model_index: ModelIndex) -> None:
        self._model_index = model_index

    def by_name(self) -> dict[str, Tensor]:
        """At least those that could have made the pass fail."""
        named = zip(self._model_index.names, self._model_index.weights, strict=True)
        return {name: weight.grad for name, weight in named if weight.grad is not None}


class GatheredGradients(OwnGradients):
    """For a sharded model, whose whole weights and gradients last only while their layer runs.

    It shows `observer` each weight as it is first gathered, and keeps the worst of the gradients.
    """

    def __init__(self, model_index: ModelIndex, units: Sequence[nn.Module], observer: Observer) -> None:
        super().__init__(model_index)
        self._units = units
        self._observer = observer
        self._worst: dict[str, Tensor] = {}
        # Were all gradients below this, their norm would be below the limit.
        self._worst_size = TOO_LARGE_TO_SQUARE / math.sqrt(len(model_index.weights) or 1)

    @contextlib.contextmanager
    def running(self) -> Iterator[None]:
        unseen = {weight: (path, name) for path, name, weight in reversed(list(named_state(self._model_index.paths)))}

        def show_weights(unit: nn.Module, _: Any) -> None:
            for shard, gathered in torch_private.gathered_weights(unit).items():
                if (found := unseen.pop(shard, None)) is not None:
                    with torch_private.unobserved():
                        self._observer.on_gathered(*found, shard, gathered)
                    if gathered.requires_grad:
                        examine = functools.partial(self._examine, found[1])
                        hooks.callback(gathered.register_post_accumulate_grad_hook(examine).remove)

        with contextlib.ExitStack() as hooks:
            for unit in self._units:
                hooks.enter_context(unit.register_forward_pre_hook(show_weights))
            yield

    def _examine(self, name: str, weight: Tensor) -> None:
        with torch_private.unobserved():
            values = values_of(weight.grad) if math.isfinite(self._worst_size) else None
            if values is not None:
                size = peak(values) * math.sqrt(values.numel())
                if not size < self._worst_size:
                    self._worst = {name: values}
                    self._worst_size = size

    def by_name(self) -> dict[str, Tensor]:
        return self._worst
