"""Autocast rules of our own, registered with torch's dispatcher."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Iterable, Iterator
from operator import attrgetter
from typing import Any

import torch

from .compiler import never_compile
from .probes import Feature

# An autocast key that CPU and CUDA tensors never carry, and that ranks above the CPU's. Kernels registered for it
# do nothing until a thread switches it on, and ops without such a kernel pass it by at C++ speed.
_SPARE_KEY_NAME = "AutocastIPU"
_LIBRARIES: list[torch.library.Library] = []  # A registration lasts as long as its library.


@functools.cache
def _spare_key() -> Any:
    return torch._C._parse_dispatch_key(_SPARE_KEY_NAME)


@functools.cache
def _cpu_autocast_keys() -> Any:
    cpu: Any = torch._C._parse_dispatch_key("AutocastCPU")
    return torch._C.DispatchKeySet(_spare_key()).add(cpu)


def _switch_the_keys() -> None:
    with kernels_enabled(), torch._C._ExcludeDispatchKeyGuard(_cpu_autocast_keys()):
        pass


CPU_AUTOCAST = Feature(
    "Casting on the CPU as a GPU does",
    """torch:_C._parse_dispatch_key torch:_C._dispatch_get_registrations_for_dispatch_key
    torch:_C._dispatch_tls_is_dispatch_key_included
    torch:_ops._HIGHER_ORDER_OP_DEFAULT_FALLTHROUGH_DISPATCH_KEYS torch:_ops._higher_order_ops
    torch:ops.aten.add.Tensor._op torch:ops.aten.add.Tensor._op_dk torch:ops.aten.add.Tensor._schema""",
    loss="Half precision on a CPU follows torch's own rules: it may be far slower, and fail where a GPU would not.",
    trial=_switch_the_keys,
)
CUDA_AUTOCAST = Feature(
    "Keeping cuDNN's RNNs out of fp16",
    """torch:_C._parse_dispatch_key torch:_C._dispatch_get_registrations_for_dispatch_key
    torch:ops.aten.add.Tensor.redispatch""",
    loss="Under bf16 they run in fp16, where small gradients become zero. Use fp16 or fp32 for such a model.",
)
HALF_HARDWARE = Feature(
    "Using the CPU's half-precision hardware",
    "torch:ops.mkldnn._is_mkldnn_fp16_supported torch:ops.mkldnn._is_mkldnn_bf16_supported",
    loss="Half-precision products on a CPU are computed in fp32 and rounded, which may be slower.",
)


def register_kernels(kernels: dict[str, Callable[..., Any]]) -> None:
    """Register `kernel(op, *args, **kwargs)` by aten name, for `kernels_enabled`. Both need `CPU_AUTOCAST`."""
    fallback = torch.library.Library("_", "IMPL")
    aten = torch.library.Library("aten", "IMPL")
    never_compile(_uncompiled_call, nor_its_callees=True)
    fallback.fallback(torch.library.fallthrough_kernel, _SPARE_KEY_NAME)
    for name, kernel in kernels.items():
        packet, _, overload = name.partition(".")
        op = getattr(getattr(torch.ops.aten, packet, None), overload or "default", None)
        if op is not None:
            aten.impl(name, functools.partial(_uncompiled_call, kernel, op), _SPARE_KEY_NAME)
    _LIBRARIES.extend((fallback, aten))
    # Higher-order ops dispatch in Python, where the fallback does not reach.
    torch._ops._HIGHER_ORDER_OP_DEFAULT_FALLTHROUGH_DISPATCH_KEYS.append(_spare_key())
    for operator in torch._ops._higher_order_ops.values():
        operator.fallthrough(_spare_key())


def register_cuda_autocast_kernels(kernels: dict[str, Callable[..., Any]]) -> None:
    """Register `kernel(op, *args)` for ops that CUDA's autocast has no rule for. Its `op` goes on as torch would."""
    if not CUDA_AUTOCAST.works:
        return
    aten = torch.library.Library("aten", "IMPL")
    key = torch._C._parse_dispatch_key("AutocastCUDA")
    never_compile(_uncompiled_call, nor_its_callees=True)

    def call(kernel: Callable[..., Any], op: Any, keys: Any, *args: Any) -> Any:
        return kernel(functools.partial(op.redispatch, keys.remove(key)), *args)

    for name, kernel in kernels.items():
        if not has_cuda_autocast_policy(name):
            op = attrgetter(name)(torch.ops.aten)
            aten.impl(name, functools.partial(_uncompiled_call, call, kernel, op), "AutocastCUDA", with_keyset=True)
    _LIBRARIES.append(aten)


def _uncompiled_call(kernel: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    return kernel(*args, **kwargs)


def has_cuda_autocast_policy(name: str) -> bool:
    return f"aten::{name}" in _cuda_autocast_ops()


@functools.cache
def _cuda_autocast_ops() -> frozenset[str]:
    return frozenset(torch._C._dispatch_get_registrations_for_dispatch_key("AutocastCUDA"))


@contextlib.contextmanager
def kernels_enabled() -> Iterator[None]:
    with torch._C._IncludeDispatchKeyGuard(_spare_key()), torch._C._SetExcludeDispatchKeyGuard(_spare_key(), False):
        yield


def are_kernels_enabled() -> bool:
    return CPU_AUTOCAST.works and bool(torch._C._dispatch_tls_is_dispatch_key_included(_spare_key()))


def kernels_disabled() -> contextlib.AbstractContextManager[Any]:
    """torch's own kernels, inside a block of `kernels_enabled`."""
    if not CPU_AUTOCAST.works:
        return contextlib.nullcontext()
    guard: contextlib.AbstractContextManager[Any] = torch._C._SetExcludeDispatchKeyGuard(_spare_key(), True)
    return guard


def call_uncast(op: Any, args: Iterable[Any], kwargs: dict[str, Any]) -> Any:
    """Run `op`, and whatever it is made of, with neither our kernels nor the CPU's autocast."""
    with torch._C._ExcludeDispatchKeyGuard(_cpu_autocast_keys()):
        return op._op(*args, **kwargs)


def call_by_its_parts(op: Any, args: Iterable[Any], kwargs: dict[str, Any]) -> Any:
    """Run a composite `op` itself without autocast, while the ops it is made of still get it."""
    return op._op_dk(torch._C.DispatchKey.CompositeImplicitAutograd, *args, **kwargs)


@functools.cache
def cpu_has_hardware_for(dtype: torch.dtype) -> bool:
    if not torch.backends.mkldnn.is_available() or not HALF_HARDWARE.works:
        return False
    mkldnn = torch.ops.mkldnn
    return bool(mkldnn._is_mkldnn_fp16_supported() if dtype == torch.float16 else mkldnn._is_mkldnn_bf16_supported())
