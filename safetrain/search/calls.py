"""A call without a backward pass, as in validation, that can be run again to find its fault and the cure."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from ..diagnosis.blame import Finding, blame, blame_error, finding_from, unexplained
from ..diagnosis.tracer import Tracer
from ..precision.loss_scaler import LossScaler
from ..precision.promotion import PrecisionPlan
from ..replay.errors import may_be_numerical
from ..replay.passes import Pass
from ..replay.step import Step, StepOptions, TrainedModels
from ..state import nests
from ..state.tensors import is_finite, values_of
from .faults import FaultSearch


def called_models(models: Sequence[nn.Module], device: torch.device) -> TrainedModels:
    """The models with nothing to train, so that replays leave their gradients alone."""
    nothing = [torch.empty(0, device=device)]
    return TrainedModels(models, lambda: nothing)


def is_sound(result: Any, *, masks: bool = False) -> bool:
    """Whether a result is finite, by one read from the device. With `masks`, -Inf is allowed."""
    numbers = numbers_in(result)
    tensors = [values.detach() for values in map(values_of, numbers) if values is not None]
    ends = [end for values in tensors for end in ([values.amax().clamp(min=0)] if masks else values.aminmax())]
    on_device = not ends or bool(torch.stack([end.to(ends[0].device) for end in ends]).isfinite().all())
    return on_device and all(is_finite(number) for number in numbers if not isinstance(number, Tensor))


class CallSearch(FaultSearch):
    """Owns the state from before `function(data)`. Make it before the call is first run.

    `inputs` are the parts of `data`, by the names that an incident gives them.
    """

    def __init__(
        self, trained: TrainedModels, function: Callable[[Any], Any], data: Any, inputs: dict[str, Any], *, masks: bool
    ) -> None:
        super().__init__(Step(trained, StepOptions(copy_batches=True)), LossScaler(None))
        self._function = function
        self._data = data
        self.inputs = inputs
        self.masks = masks
        self._result: Any = None
        self.step.add(data, self._run)

    def call(self, precision_plan: PrecisionPlan) -> Any:
        """The call itself, from the state before it. The caller has entered `precision_plan`."""
        self.step.new_pass(precision_plan, 1.0)
        return self._function(self._data)

    def _run(self, pass_: Pass, data: Any) -> None:
        with torch.no_grad(), pass_.forward():
            self._result = self._function(data)
        if not pass_.observers:  # A tracer would take this NaN for the fault.
            verdict = 0.0 if is_sound(self._result, masks=self.masks) else math.nan
            pass_.backward(torch.full((), verdict, device=self.model_index.device))

    def why_failed(self, precision_plan: PrecisionPlan, scale: float) -> Finding:
        tracer = Tracer(self.model_index.paths, self.inputs)
        self._result = None
        error = self.step.trial(precision_plan, scale, tracer).error
        return finding_of(tracer, CallOutcome(numbers_in(self._result), error=error))


@dataclasses.dataclass
class CallOutcome:
    """How one call of the explained function ended."""

    results: list[Any] = dataclasses.field(default_factory=list)
    gradients: list[Tensor] = dataclasses.field(default_factory=list)
    """Those of a backward call, if any of them is not finite."""
    error: Exception | None = None

    @property
    def is_healthy(self) -> bool:
        return self.error is None and not self.gradients and all(map(is_finite, self.results))


def finding_of(tracer: Tracer, outcome: CallOutcome) -> Finding:
    """Explain a traced call that failed."""
    if outcome.error is not None:
        return blame_error(tracer, outcome.error) if may_be_numerical(outcome.error) else unexplained(outcome.error)
    # A float or an array has left the tracer's sight.
    if tracer.last_fault and not all(is_finite(value) for value in outcome.results if not isinstance(value, Tensor)):
        return finding_from(tracer.last_fault, tracer.sites)
    return blame(tracer, outcome.results, {str(at): each for at, each in enumerate(outcome.gradients)}, [])


def numbers_in(result: Any, objects_left: int = 2) -> list[Any]:
    """The tensors, floats and float arrays in a result."""
    if isinstance(result, (Tensor, float, np.ndarray, np.floating)):
        return [result]
    if parts := nests.children(result):
        return [value for _, part in parts for value in numbers_in(part, objects_left)]
    is_plain_object = objects_left and hasattr(result, "__dict__") and not callable(result)
    return numbers_in(vars(result), objects_left - 1) if is_plain_object else []
