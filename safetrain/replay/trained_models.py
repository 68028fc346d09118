"""What lasts from one step of some models to the next."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from ..parallel.choosing import strategy_for
from ..parallel.hook_states import HookStates
from ..parallel.ranks import Ranks
from ..parallel.strategies import ddp_of
from ..precision.derivatives import SoundDerivatives
from ..precision.exchanges import KernelExchanges
from ..state.model_index import ModelIndex
from ..state.snapshots.model_snapshot import ModelSnapshot, Stateful
from .backward import Backward
from .stats import LocalStats, StepStats, read


class TrainedModels:
    """The models that steps train, with their index, snapshot and strategy, and the kernels that were replaced."""

    def __init__(
        self, models: Sequence[nn.Module], parameters: Callable[[], Any], objects: Sequence[Stateful] = ()
    ) -> None:
        self.strategy = strategy_for(models)
        self.model_index = ModelIndex(models, parameters)
        if ddp_of(models[0]) is not None:
            objects = [*objects, HookStates(lambda: self.model_index.models[0])]
        self.snapshot = ModelSnapshot(self.model_index, objects)
        self.backward = self._new_backward()
        self.can_be_observed = True
        self.derivatives = SoundDerivatives()
        self.exchanges = KernelExchanges()

    @property
    def ranks(self) -> Ranks:
        return self.strategy.ranks

    def refresh(self) -> None:
        """Follow changes to the model's modules and weights."""
        self.strategy.refresh()
        self.model_index.refresh()
        self.snapshot.refresh()
        self.backward = self._new_backward()

    def rewrap(self, model: nn.Module) -> None:
        """The same model in another wrapper."""
        self.model_index.models[0] = model
        self.strategy = strategy_for(self.model_index.models)

    def _new_backward(self) -> Backward:
        weights = self.strategy.differentiated(self.model_index.weights)
        return Backward(weights, self.model_index.models[1:], self.strategy)

    def read(
        self,
        gradients: Sequence[Tensor | None],
        ranks: Ranks,
        loss: Tensor | None = None,
        *,
        scale: float = 1.0,
        metrics: Mapping[str, Tensor | float] | None = None,
        local_stats: LocalStats | None = None,
    ) -> StepStats:
        """The health of `gradients`. With a pass's `loss`, that of the buffers too."""
        device = self.model_index.device
        return read(
            scale=scale,
            loss=torch.zeros((), device=device) if loss is None else loss,
            gradients=gradients,
            buffers=[] if loss is None else self.snapshot.checked_buffers(),
            metrics=metrics or {},
            local_stats=local_stats or LocalStats(),
            ranks=ranks,
            device=device,
            shards=self.strategy.shards,
        )

    def clear_gradients(self) -> None:
        for weight in self.backward.weights:
            weight.grad = None
