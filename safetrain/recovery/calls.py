"""A call without a backward pass, as in validation, that can be run again to find its fault and the cure."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from ..diagnosis.blame import Finding
from ..diagnosis.explaining import Outcome, finding_of, numbers_in
from ..diagnosis.taint import is_finite, values_of
from ..diagnosis.tracer import Tracer
from ..health.passes import Pass
from ..health.step import Step, StepOptions, Subject
from ..precision.loss_scaler import LossScaler
from ..precision.promotion import Arithmetic
from .replays import Replays


def subject_of_calls(models: Sequence[nn.Module], device: torch.device) -> Subject:
    """The models with nothing to train, so that replays leave their gradients alone."""
    nothing = [torch.empty(0, device=device)]
    return Subject(models, lambda: nothing)


def is_sound(result: Any, *, masks: bool = False) -> bool:
    """Whether a result is finite, by one read from the device. With `masks`, -Inf is allowed."""
    numbers = numbers_in(result)
    tensors = [values.detach() for values in map(values_of, numbers) if values is not None]
    ends = [end for values in tensors for end in ([values.amax().clamp(min=0)] if masks else values.aminmax())]
    on_device = not ends or bool(torch.stack([end.to(ends[0].device) for end in ends]).isfinite().all())
    return on_device and all(is_finite(number) for number in numbers if not isinstance(number, Tensor))


class CallReplays(Replays):
    """Owns the state from before `function(data)`. Make it before the call is first run.

    `inputs` are the parts of `data`, by the names that an incident gives them.
    """

    def __init__(
        self, subject: Subject, function: Callable[[Any], Any], data: Any, inputs: dict[str, Any], *, masks: bool
    ) -> None:
        super().__init__(Step(subject, StepOptions(copy_batches=True)), LossScaler(None))
        self._function, self._data, self.inputs, self.masks = function, data, inputs, masks
        self._result: Any = None
        self.step.add(data, self._run)

    def call(self, arithmetic: Arithmetic) -> Any:
        """The call itself, from the state before it. The caller has entered `arithmetic`."""
        self.step.new_pass(arithmetic, 1.0)
        return self._function(self._data)

    def _run(self, pass_: Pass, data: Any) -> None:
        with torch.no_grad(), pass_.forward():
            self._result = self._function(data)
        if not pass_.watches:  # A tracer would take this NaN for the fault.
            verdict = 0.0 if is_sound(self._result, masks=self.masks) else math.nan
            pass_.backward(torch.full((), verdict, device=self.inventory.device))

    def why_failed(self, arithmetic: Arithmetic, scale: float) -> Finding:
        tracer, self._result = Tracer(self.inventory.paths, self.inputs), None
        error = self.step.trial(arithmetic, scale, tracer).error
        return finding_of(tracer, Outcome(numbers_in(self._result), error=error))
