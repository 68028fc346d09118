"""Keeps a part that runs in fp32 from holding widened copies of its weights until backward.

Under FSDP those would add up to the whole model on every rank, while the weights themselves are freed after each layer.
"""

from __future__ import annotations

import contextlib
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from .. import torch_private
from .autocasting import NOTHING


def widened_again_in_backward(given: Sequence[Any], widened: Sequence[Any]) -> contextlib.AbstractContextManager[Any]:
    """Spans one op that gets `widened` in place of `given`. Its backward keeps the weights and not their copies."""
    if torch.compiler.is_compiling() or not torch.is_grad_enabled():
        return NOTHING
    pairs = zip(given, widened, strict=True)
    weights = {wide.untyped_storage(): own for own, wide in pairs if type(own) is nn.Parameter and wide is not own}
    if not weights or torch_private.has_saved_tensor_hooks():  # As under activation checkpointing, which keeps nothing.
        return NOTHING

    def pack(tensor: Tensor) -> Any:
        weight = weights.get(tensor.untyped_storage()) if type(tensor) is Tensor and not tensor.is_sparse else None
        return tensor.detach() if weight is None else (weight, tensor.shape, tensor.stride(), tensor.storage_offset())

    def unpack(packed: Any) -> Tensor:
        return packed if isinstance(packed, Tensor) else packed[0].detach().float().as_strided(*packed[1:])

    stack = contextlib.ExitStack()
    stack.callback(weights.clear)  # Autograd keeps the hooks, and through them would keep the copies.
    stack.enter_context(torch.autograd.graph.saved_tensors_hooks(pack, unpack))
    return stack
