"""What `explain` compares between the precisions, for a function that need not be a training step."""

from __future__ import annotations

import contextlib
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from ...precision.promotion import PrecisionPlan
from ...replay.calls import numbers_in
from ...state import nests
from ...state.graph import graph_nodes
from ...state.modules import named_state
from .samples import is_plain

_FP16_SCALE = 256.0
"""It keeps ordinary gradients from flushing to zero, which would pass for an error of rounding."""


class _AtBackward(BaseException):
    """Ends the function before it can change its weights. It is no Exception, so that the function cannot catch it."""


class _UntilBackward(TorchFunctionMode):
    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is Tensor.backward or func is torch.autograd.backward:
            raise _AtBackward(*nests.tensors_in(args[0]))
        return func(*args, **(kwargs or {}))


def results_of(call: Callable[[], Any], precision_plan: PrecisionPlan) -> list[tuple[str, Tensor]]:
    """The layers' gradients if `call` gives or differentiates a loss, and otherwise the numbers that it gives."""
    try:
        with _UntilBackward():
            numbers = [torch.as_tensor(each) for each in numbers_in(call())]
    except _AtBackward as stop:
        numbers = list(stop.args)
    loss = next((each for each in numbers if each.numel() == 1 and each.requires_grad), None)
    gradients = [] if loss is None else _gradients(loss, precision_plan)
    unmasked = (each.float().nan_to_num(0.0, 0.0, 0.0) if is_plain(each) else each for each in numbers)
    return gradients or [("what the function returns", each) for each in unmasked]


def _gradients(loss: Tensor, precision_plan: PrecisionPlan) -> list[tuple[str, Tensor]]:
    leaves = (getattr(node, "variable", None) for node in graph_nodes(loss))
    weights = sorted((leaf for leaf in leaves if isinstance(leaf, nn.Parameter)), key=id)
    layers = {id(weight): repr(path or name) for path, name, weight in named_state(precision_plan.paths)}
    names = [f"the gradient of {layers.get(id(each), f'a weight of shape {tuple(each.shape)}')}" for each in weights]
    # Reentrant checkpointing refuses `grad`.
    with contextlib.suppress(RuntimeError), torch.autocast(precision_plan.device.type, enabled=False):
        for scale in (_FP16_SCALE, 1.0) if weights else ():
            found = torch.autograd.grad(loss.float() * scale, weights, retain_graph=True, materialize_grads=True)
            if all(each.to_dense().isfinite().all() for each in found):
                return [(name, each.float() / scale) for name, each in zip(names, found, strict=True)]
    return []
