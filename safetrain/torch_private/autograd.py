"""The nodes of the autograd graph, and what it saves for backward."""

from __future__ import annotations

import contextlib
import functools
import inspect
from collections.abc import Iterator
from typing import Any

import torch

from .probes import Feature

AUTOGRAD_NODES = Feature(
    "Following backward to its forward op",
    """torch:_C._autograd._get_sequence_nr torch:_C._current_autograd_node torch:_C._FunctionBase._sequence_nr""",
    loss="Bad steps are still skipped, but are not traced to a line, and precision is not audited. The backward of a "
    "part that was moved to fp32 may use TF32.",
)
SAVED_TENSOR_HOOKS = Feature(
    "Freeing the fp32 copies of sharded weights",
    "torch:_C._autograd._saved_tensors_hooks_is_enabled torch:_C._autograd._top_saved_tensors_default_hooks",
    loss="A sharded layer that was moved to fp32 takes more memory.",
)


def newest_node_number() -> int:
    """The number of the autograd node that this thread made last."""
    return int(torch._C._autograd._get_sequence_nr()) - 1 if AUTOGRAD_NODES.works else -1


def node_number(node: Any) -> int:
    return int(node._sequence_nr()) if AUTOGRAD_NODES.works else -1


def running_node() -> tuple[int, str] | None:
    """The number and name of the autograd node whose backward is running."""
    node: Any = torch._C._current_autograd_node() if AUTOGRAD_NODES.works else None
    return None if node is None else (node._sequence_nr(), node.name())


def function_of(node: Any) -> type | None:
    """The custom autograd function that made a node, if one did."""
    return getattr(type(node), "_forward_cls", None)


def has_gradient_hooks(leaf: torch.Tensor) -> bool:
    """Whether a hook may change its gradient. True if torch no longer says."""
    return any(getattr(leaf, name, True) for name in ("_backward_hooks", "_post_accumulate_grad_hooks"))


def has_saved_tensor_hooks() -> bool:
    """Whether someone else decides what autograd keeps, or has forbidden that."""
    if not SAVED_TENSOR_HOOKS.works:
        return True
    autograd: Any = torch._C._autograd
    return not autograd._saved_tensors_hooks_is_enabled() or bool(autograd._top_saved_tensors_default_hooks(False))


@contextlib.contextmanager
def backward_seen_by_function_modes() -> Iterator[None]:
    """In older torch, such as 2.9, function modes see `Tensor.backward` but not `torch.autograd.backward`."""
    stock = torch.autograd.backward
    if "has_torch_function" in inspect.unwrap(stock).__code__.co_names:
        yield
        return

    @functools.wraps(stock)
    def backward(tensors: Any, *args: Any, **kwargs: Any) -> Any:
        if torch._C._is_torch_function_mode_enabled():
            return torch.overrides.handle_torch_function(backward, (), tensors, *args, **kwargs)
        return stock(tensors, *args, **kwargs)

    torch.autograd.backward = backward
    try:
        yield
    finally:
        torch.autograd.backward = stock
