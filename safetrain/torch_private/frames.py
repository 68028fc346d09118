"""Recognises torch's own frames in the Python stack."""

from __future__ import annotations

import functools
import inspect
import os
import sys
import types
from typing import Any

import torch
from torch import nn

from .probes import Feature

STACK_FRAMES = Feature(
    "Locating an op's module",
    """torch.nn:Module._call_impl.__code__ torch.autograd.function:BackwardCFunction.apply.__code__
    torch.autograd.graph:_engine_run_backward""",
    loss="Incidents name no module, so an overflow is mended only by running far more in fp32, or is skipped.",
)
_FSDP = os.path.join(os.path.dirname(torch.__file__), "distributed", "fsdp", "_fully_shard", "_fsdp_")
_FSDP_TRANSPORT = (f"{_FSDP}param", f"{_FSDP}collectives")


@functools.cache
def module_call_code() -> types.CodeType | None:
    """The code of the stack frame whose `self` is the module being called."""
    return nn.Module._call_impl.__code__ if STACK_FRAMES.works else None


@functools.cache
def _forward_call_code() -> types.CodeType | None:
    # From torch 2.14 on, `apply` is C++ and leaves no frame, so the function's own `forward` stands in for it.
    return getattr(torch.autograd.Function.apply, "__code__", None)


def is_function_call(code: types.CodeType) -> bool:
    """Whether a stack frame with this code marks a custom autograd function's forward or backward."""
    if not STACK_FRAMES.works:
        return False
    forward = _forward_call_code()
    if code is forward or code is torch.autograd.function.BackwardCFunction.apply.__code__:
        return True
    return forward is None and code.co_name == "forward" and _function_with_forward(code) is not None


def function_call_in(frame: types.FrameType) -> tuple[type, tuple[Any, ...]]:
    """The autograd function that such a frame calls, and its inputs or the gradients of its outputs."""
    names, rest, _, values = inspect.getargvalues(frame)
    given = [*(values.get(name) for name in names), *values.get(rest or "", ())]
    if given and isinstance(given[0], torch.autograd.function.BackwardCFunction):
        return given[0]._forward_cls, tuple(given[1:])  # type: ignore[attr-defined]
    if frame.f_code is _forward_call_code():
        return values["cls"], tuple(given[1:])
    return _function_with_forward(frame.f_code) or torch.autograd.Function, tuple(given)


@functools.lru_cache(maxsize=1024)
def _function_with_forward(code: types.CodeType) -> type | None:
    kinds = torch.autograd.Function.__subclasses__()
    for kind in kinds:
        if getattr(inspect.unwrap(kind.forward), "__code__", None) == code:
            return kind
        kinds.extend(kind.__subclasses__())
    return None


def inside_sharding() -> bool:
    """Whether the running op is one of FSDP's own, its casts of a unit's inputs and outputs included."""
    return _called_from(_FSDP)


def inside_weight_transport() -> bool:
    """Whether the running op is one by which FSDP gathers weights or reduces gradients."""
    return _called_from(_FSDP_TRANSPORT)


def _called_from(files: str | tuple[str, ...]) -> bool:
    if "torch.distributed.fsdp" not in sys.modules or not torch.distributed.is_initialized():
        return False
    frame = sys._getframe().f_back
    module_call = module_call_code()
    while frame is not None and frame.f_code is not module_call:
        if frame.f_code.co_filename.startswith(files):
            return True
        frame = frame.f_back
    return False
