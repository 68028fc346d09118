"""Replays of a call that is no training step, as in validation."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from ..precision.promotion import PrecisionPlan
from ..state import nests
from ..state.model_index import ModelIndex
from ..state.observer import Observer
from ..state.snapshots.copies import BatchSnapshot
from ..state.snapshots.model_snapshot import ModelSnapshot
from ..state.snapshots.random_state import RandomState
from ..state.tensors import is_finite, values_of
from .protocol import LocalReplay, PassValues
from .stats import StepStats


class CalledModels:
    """The models that a call runs, and a snapshot of them that one call after another can use."""

    def __init__(self, models: Sequence[nn.Module], device: torch.device) -> None:
        nothing_to_train = [torch.empty(0, device=device)]
        self.model_index = ModelIndex(models, lambda: nothing_to_train)
        self.snapshot = ModelSnapshot(self.model_index)


class CallReplay(LocalReplay):
    """Runs `function(data)` again, without gradients. Make it before the call is first run.

    Args:
        inputs: The parts of `data`, by the names that an incident gives them.
        masks: Whether a healthy result may hold -Inf.
        thorough: Look for state that forward changes and the snapshot does not know of.
    """

    def __init__(
        self,
        models: CalledModels,
        function: Callable[[Any], Any],
        data: Any,
        inputs: dict[str, Any],
        *,
        masks: bool = False,
        thorough: bool = False,
    ) -> None:
        super().__init__(models.model_index, inputs)
        self.masks = masks
        self._function = function
        self._data = data
        self._model_snapshot = models.snapshot
        self._model_snapshot.capture(thorough=thorough)
        self._data_snapshot = BatchSnapshot(data, copy=True)
        self._random_state = RandomState.capture(self.model_index.device)
        self._dirty = False

    def call(self) -> Any:
        """The call itself, from the state before it, in the caller's precision."""
        self.rewind()
        self._dirty = True
        return self._function(self._data)

    def rewind(self) -> None:
        if self._dirty:
            self._model_snapshot.restore()
            self._data_snapshot.restore()
            self._random_state.restore(self.model_index.device)
            self._dirty = False

    def _run_pass(self, precision_plan: PrecisionPlan, scale: float, observer: Observer) -> StepStats:
        self._dirty = True
        with precision_plan.installed(), observer.running():
            self._values = self._compute(precision_plan, observer)
        loss = 0.0 if is_sound(self._values.outputs, masks=self.masks) else math.nan
        grad_norm = 0.0 if is_sound(self._values.gradients) else math.nan
        return StepStats(scale, loss=loss, grad_norm=grad_norm)

    def _compute(self, precision_plan: PrecisionPlan, observer: Observer) -> PassValues:
        with torch.no_grad(), precision_plan.forward():
            return PassValues(numbers_in(self._function(self._data)))


def is_sound(result: Any, *, masks: bool = False) -> bool:
    """Whether a result is finite, by one read from the device. With `masks`, -Inf is allowed."""
    numbers = numbers_in(result)
    tensors = [values.detach() for values in map(values_of, numbers) if values is not None]
    ends = [end for values in tensors for end in ([values.amax().clamp(min=0)] if masks else values.aminmax())]
    on_device = not ends or bool(torch.stack([end.to(ends[0].device) for end in ends]).isfinite().all())
    return on_device and all(is_finite(number) for number in numbers if not isinstance(number, Tensor))


def numbers_in(result: Any, objects_left: int = 2) -> list[Any]:
    """The tensors, floats and float arrays in a result."""
    if isinstance(result, (Tensor, float, np.ndarray, np.floating)):
        return [result]
    parts = nests.children(result)
    if parts:
        return [value for _, part in parts for value in numbers_in(part, objects_left)]
    is_plain_object = objects_left and hasattr(result, "__dict__") and not callable(result)
    return numbers_in(vars(result), objects_left - 1) if is_plain_object else []
