"""Checks the gradients of a function that calls backward itself."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from ..state import nests
from ..state.graph import graph_nodes
from ..state.tensors import is_finite


class BadGradients(BaseException):
    """Ends the function before it can apply them. It is no Exception, so that the function cannot catch it."""

    def __init__(self, losses: list[Tensor], gradients: list[Tensor]) -> None:
        self.losses = losses
        self.gradients = gradients


class BackwardCalls(TorchFunctionMode):
    """Raises BadGradients from a backward that gives any. It owns the gradients that the leaves had before."""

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
            raise BadGradients([loss.detach() for loss in losses], gradients)
        for leaf, gradient in earlier.items():
            if gradient is not None:
                leaf.grad = gradient if leaf.grad is None else gradient + leaf.grad
        return None

    def restore(self) -> None:
        """Put back the gradients from before the first call."""
        for leaf, gradient in self._at_first.items():
            leaf.grad = gradient
