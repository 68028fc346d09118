"""The replay of a function that may call backward itself, whose gradients are then checked."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from .. import torch_private
from ..precision.promotion import PrecisionPlan
from ..replay.calls import CallReplay, numbers_in
from ..replay.protocol import PassValues
from ..state import nests
from ..state.graph import graph_nodes
from ..state.observer import Observer
from ..state.tensors import is_finite


class FunctionReplay(CallReplay):
    """Runs a function again in the caller's grad mode. A backward that gives bad gradients ends it."""

    _backward_calls: _BackwardCalls | None = None

    def keep_gradients(self) -> None:
        """Leave the gradients of the last pass in their leaves for good."""
        self._backward_calls = None

    def rewind(self) -> None:
        super().rewind()
        if self._backward_calls is not None:
            self._backward_calls.restore()
            self._backward_calls = None

    def _compute(self, precision_plan: PrecisionPlan, observer: Observer) -> PassValues:
        self._backward_calls = _BackwardCalls(precision_plan.device, observer.before_backward)
        try:
            with torch_private.backward_seen_by_function_modes(), self._backward_calls, precision_plan.forward():
                return PassValues(numbers_in(self._function(self._data)))
        except _BadGradients as bad:
            return PassValues(bad.losses, {str(at): gradient for at, gradient in enumerate(bad.gradients)})


class _BadGradients(BaseException):
    """Ends the function before it can apply them. It is no Exception, so that the function cannot catch it."""

    def __init__(self, losses: list[Tensor], gradients: list[Tensor]) -> None:
        self.losses = losses
        self.gradients = gradients


class _BackwardCalls(TorchFunctionMode):
    """Raises _BadGradients from a backward that gives any, and can put back what the leaves had before."""

    def __init__(self, device: torch.device, before_backward: Callable[[Tensor], None]) -> None:
        super().__init__()
        self._device = device
        self._before_backward = before_backward
        self._at_first: dict[Tensor, Tensor | None] = {}

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is not Tensor.backward and func is not torch.autograd.backward:
            return func(*args, **(kwargs or {}))
        losses = nests.tensors_in(args[0])
        nodes = (node for loss in losses for node in graph_nodes(loss))
        # Reentrant checkpointing hides its weights from the graph, but their fault reaches the others.
        earlier = {node.variable: node.variable.grad for node in nodes if hasattr(node, "variable")}
        self._at_first = earlier | self._at_first
        for leaf in earlier:
            leaf.grad = None  # What an earlier call left there is not this call's fault.
        for loss in losses:
            self._before_backward(loss)
        with torch.autocast(self._device.type, enabled=False):
            func(*args, **(kwargs or {}))
        gradients = [leaf.grad for leaf in earlier if leaf.grad is not None]
        if not all(map(is_finite, gradients)):
            raise _BadGradients([loss.detach() for loss in losses], gradients)
        for leaf, gradient in earlier.items():
            if gradient is not None:
                leaf.grad = gradient if leaf.grad is None else gradient + leaf.grad
        return None

    def restore(self) -> None:
        """Put back the gradients from before the first call."""
        for leaf, gradient in self._at_first.items():
            leaf.grad = gradient
