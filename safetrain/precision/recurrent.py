"""Keeps cuDNN's RNNs out of fp16 when bf16 is asked for.

torch's autocast runs them in fp16 whatever its dtype. bf16 has no loss scale, so their small gradients would flush to
zero unseen. Here they run in their weights' dtype instead, and return bf16 as they do on the CPU.
"""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor

from .. import torch_private
from ..state import nests
from .cpu_path import RECURRENT

# Not by thread: autograd's threads recompute checkpointed layers, and must get the same dtypes.
_open_blocks: list[None] = []


@contextlib.contextmanager
def kept_out_of_fp16() -> Iterator[None]:
    """Switch the rule on. Outside such a block RNNs behave as torch's do."""
    _register()
    _open_blocks.append(None)
    try:
        yield
    finally:
        _open_blocks.pop()


@functools.cache
def _register() -> None:
    torch_private.register_cuda_autocast_kernels(dict.fromkeys(RECURRENT.split(), _recurrence))


def _recurrence(op: Callable[..., Any], *args: Any) -> Any:
    if not _open_blocks or torch.get_autocast_dtype("cuda") != torch.bfloat16 or not torch.backends.cudnn.enabled:
        return op(*args)
    # The weights are the last tensors. Casting them would take them out of the flat buffer that cuDNN needs.
    dtype = list(nests.tensors_in(args))[-1].dtype
    if dtype == torch.float64:  # Autocast leaves these alone.
        return op(*args)
    args = nests.map_tensors(lambda tensor: tensor.to(dtype) if tensor.is_floating_point() else tensor, args)
    with torch.autocast("cuda", enabled=False):
        return nests.map_tensors(Tensor.bfloat16, op(*args))
