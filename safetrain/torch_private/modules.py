"""A module's own tables, and taking the place of its call."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor, nn

from .autograd import AUTOGRAD_NODES
from .compiler import never_compile
from .probes import Feature, require_attributes
from .tensors import TENSOR_INTERNALS

MODULE_CALLS = Feature(
    "Intercepting a module's call",
    "torch.nn:Module._compiled_call_impl torch.nn:Module._call_impl",
    loss="An fp16 overflow in evaluation is not mended call by call.",
)
SCRIPT_RECORDING = Feature(
    "Recording a script's step",
    """torch.overrides:_get_current_function_mode_stack torch.fx._symbolic_trace:is_fx_symbolic_tracing
    torch:_C._is_tracing torch:_C._are_functorch_transforms_active""",
)


def require_basics() -> None:
    """Refuse a torch in which no step could be undone."""
    TENSOR_INTERNALS.require("any model")
    require_attributes("any model", nn.Module(), "_buffers _parameters _modules _non_persistent_buffers_set")


def own_buffers(module: nn.Module) -> dict[str, Tensor | None]:
    """The live table of a module's buffers: reading it is far cheaper than `named_buffers`."""
    return module._buffers


def own_parameters(module: nn.Module) -> dict[str, Any]:
    """The live table of a module's parameters."""
    return module._parameters


def own_hooks(module: nn.Module) -> list[Any]:
    """Those around its forward and backward."""
    tables = ("_forward_pre_hooks", "_forward_hooks", "_backward_pre_hooks", "_backward_hooks")
    return [hook for name in tables for hook in vars(module).get(name, {}).values()]


def is_persistent(module: nn.Module, buffer_name: str) -> bool:
    return buffer_name not in module._non_persistent_buffers_set


@contextlib.contextmanager
def calls_through(module: nn.Module, function: Callable[[Any, tuple[Any, ...], dict[str, Any]], Any]) -> Iterator[None]:
    """Calling `module` runs `function(call, args, kwargs)`, where `call` is the whole call with its hooks.

    It takes the place that `Module.compile` uses, which copies and pickles leave out.
    """
    if not MODULE_CALLS.works:
        yield
        return
    compiled = vars(module).get("_compiled_call_impl")
    call = module_call(module)
    vars(module)["_compiled_call_impl"] = lambda *args, **kwargs: function(call, args, kwargs)
    try:
        yield
    finally:
        del vars(module)["_compiled_call_impl"]
        if compiled is not None:
            vars(module)["_compiled_call_impl"] = compiled


def route_module_calls(route: Callable[[nn.Module], Callable[..., Any] | None] | None) -> None:
    """Calling any module runs `route(module)` in its place, unless that is None. No module is changed. None ends it."""
    for feature in (TENSOR_INTERNALS, MODULE_CALLS, SCRIPT_RECORDING, AUTOGRAD_NODES):
        feature.require("an unchanged training loop (a Guard needs less)")
    never_compile(_Routed.__get__, nor_its_callees=True)
    nn.Module._compiled_call_impl = route and _Routed(route)  # type: ignore[assignment]


class _Routed:
    """It is no property, since TorchScript compiles those."""

    def __init__(self, route: Callable[[nn.Module], Any]) -> None:
        self._route = route

    def __get__(self, module: nn.Module | None, owner: type | None = None) -> Any:
        if module is None:
            return None
        own = vars(module).get("_compiled_call_impl")
        return own if torch.compiler.is_dynamo_compiling() else self._route(module) or own

    def __set__(self, module: nn.Module, compiled: Any) -> None:
        vars(module)["_compiled_call_impl"] = compiled


def module_call(module: nn.Module) -> Callable[..., Any]:
    """What calling `module` runs if it is not routed."""
    return vars(module).get("_compiled_call_impl") or module._call_impl


def function_modes() -> list[Any]:
    """The `TorchFunctionMode`s that are entered, the innermost last. A default device keeps beneath all others."""
    return [
        mode for mode in torch.overrides._get_current_function_mode_stack() if type(mode).__name__ != "DeviceContext"
    ]


def is_transforming() -> bool:
    """Whether a tracer or a `torch.func` transform is running, whose tensors must not be kept."""
    by_fx = torch.fx._symbolic_trace.is_fx_symbolic_tracing() or torch.compiler.is_compiling()
    return bool(by_fx or torch._C._is_tracing() or torch._C._are_functorch_transforms_active())
