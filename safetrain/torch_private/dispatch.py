"""Dispatch modes, which see every op, and the schemas of those ops."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable
from typing import Any, TypeVar

import torch
from torch import Tensor

from .autograd import AUTOGRAD_NODES
from .frames import inside_weight_transport
from .probes import Feature

_Mode = TypeVar("_Mode", bound="DispatchMode")


class DispatchMode:
    """A context that sees every op below autograd, in forward and backward. It sees none if torch does not allow it."""

    sees_sharding = False
    """Whether it also sees FSDP gather weights and reduce gradients, in buffers that hold leftovers."""
    needs_autograd_nodes = True
    """Whether it must be able to tell backward from forward."""

    def __init__(self) -> None:
        self._entered_modes: list[Any] = []

    def on_op(self, op: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        raise NotImplementedError

    def __enter__(self: _Mode) -> _Mode:
        works = DISPATCH_MODES.works and (not self.needs_autograd_nodes or AUTOGRAD_NODES.works)
        mode = _torch_mode()(self.on_op, self.sees_sharding) if works else contextlib.nullcontext()
        mode.__enter__()
        self._entered_modes.append(mode)
        return self

    def __exit__(self, *error: Any) -> None:
        self._entered_modes.pop().__exit__(*error)


@functools.cache
def _torch_mode() -> Any:
    """It is defined on first use, since its base class is private."""
    from torch.utils._python_dispatch import TorchDispatchMode

    composite = torch._C.DispatchKey.CompositeImplicitAutograd

    class TorchMode(TorchDispatchMode):
        supports_higher_order_operators = True

        def __init__(self, on_op: Callable[..., Any], sees_sharding: bool) -> None:
            super().__init__()  # type: ignore[no-untyped-call]
            self.on_op = on_op
            self.sees_sharding = sees_sharding

        def __torch_dispatch__(self, func: Any, types: Any, args: tuple[Any, ...] = (), kwargs: Any = None) -> Any:
            kwargs = kwargs or {}
            if not isinstance(func, torch._ops.OpOverload):  # Such as cond and flex_attention, which hold whole graphs.
                return func(*args, **kwargs)
            if not self.sees_sharding and inside_weight_transport():
                return func(*args, **kwargs)
            # Inference mode skips autograd, where composite ops are usually taken apart.
            if torch.is_inference_mode_enabled() and func.has_kernel_for_dispatch_key(composite):
                with self:
                    return func._op_dk(composite, *args, **kwargs)
            return self.on_op(func, args, kwargs)

    return TorchMode


def _watch_one_op() -> None:
    seen = []

    def on_op(op: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        seen.append((op_name(op), len(written_arguments(op, args, kwargs))))
        return op(*args, **kwargs)

    with torch.utils._python_dispatch._disable_current_modes():
        tensor = torch.zeros(1, device="cpu")
        with _torch_mode()(on_op, True):
            tensor.neg_()
    if seen != [("neg_", 1)]:
        raise RuntimeError(f"a dispatch mode saw {seen} for neg_")


DISPATCH_MODES = Feature(
    "Tracing ops",
    """torch.utils._python_dispatch:TorchDispatchMode torch.utils._python_dispatch:_disable_current_modes
    torch:_ops.OpOverload torch:ops.aten.add.Tensor._op_dk torch:Tensor._is_zerotensor""",
    loss="Bad steps are still skipped, but are not traced to a line, and precision is not audited. If your own code "
    "makes a collective that not all ranks reach, it hangs as it would without safetrain.",
    trial=_watch_one_op,
)


def unobserved() -> contextlib.AbstractContextManager[Any]:
    """Hides the ops inside from every dispatch mode."""
    if not DISPATCH_MODES.works:
        return contextlib.nullcontext()
    hidden: contextlib.AbstractContextManager[Any] = torch.utils._python_dispatch._disable_current_modes()
    return hidden


def is_symbolic_zero(tensor: Tensor) -> bool:
    """Double backward uses zero tensors that have no memory."""
    return DISPATCH_MODES.works and tensor._is_zerotensor()


def op_name(op: Any) -> str:
    return str(op._schema.name).partition("::")[2]


def argument(op: Any, args: tuple[Any, ...], kwargs: dict[str, Any], names: tuple[str, ...]) -> Any:
    """The value of the argument that has one of these names, or None if `op` has none."""
    for index, each in enumerate(op._schema.arguments):
        if each.name in names:
            return args[index] if index < len(args) else kwargs.get(each.name, each.default_value)
    return None


def written_arguments(op: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> list[Any]:
    """The arguments that `op` changes in place."""
    return [args[index] if index < len(args) else kwargs.get(name) for index, name in _written(op)]


@functools.cache
def _written(op: Any) -> list[tuple[int, str]]:
    return [
        (index, argument.name)
        for index, argument in enumerate(op._schema.arguments)
        if argument.alias_info is not None and argument.alias_info.is_write
    ]
