"""What keeps `torch.compile` out of safetrain's code, and out of its way."""

from __future__ import annotations

import contextlib
import inspect
import sys
import weakref
from collections.abc import Callable
from typing import Any

import torch
from torch import nn

from .probes import Feature

SKIPPED_FRAMES = Feature(
    "Hiding safetrain's own code from torch.compile",
    """torch._dynamo.eval_frame:set_code_exec_strategy torch._dynamo.types:FrameAction.SKIP
    torch._dynamo.types:FrameExecStrategy""",
    loss="A compiled model may be recompiled more often, and run more slowly.",
)
COMPILED_BACKWARD = Feature(
    "Keeping a compiled backward in fp32",
    "torch._functorch.config:backward_pass_autocast",
    loss="Under torch.compile, a part that was moved to fp32 may still overflow in backward, and that step is skipped.",
)
_COMPILED: weakref.WeakSet[nn.Module] = weakref.WeakSet()  # noqa: TID251 (it is never garbage)


def never_compile(function: Callable[..., Any], *, nor_its_callees: bool) -> None:
    """As torch.compiler.disable would, but at no cost per call."""
    if not SKIPPED_FRAMES.works:
        return
    from torch._dynamo.eval_frame import set_code_exec_strategy  # type: ignore[attr-defined]
    from torch._dynamo.types import FrameAction, FrameExecStrategy  # type: ignore[attr-defined]

    callees = FrameAction.SKIP if nor_its_callees else FrameAction.DEFAULT
    set_code_exec_strategy(function.__code__, FrameExecStrategy(FrameAction.SKIP, callees))


def compiling_backward_without_autocast() -> contextlib.AbstractContextManager[None]:
    """By default torch.compile traces backward under forward's autocast, which would undo a part kept in fp32."""
    if not COMPILED_BACKWARD.works:
        return contextlib.nullcontext()
    from torch._functorch import config

    patch: contextlib.AbstractContextManager[None] = config.patch(backward_pass_autocast="off")
    return patch


def uses_cuda_graphs(device: torch.device) -> bool:
    """Whether code that was compiled with mode="reduce-overhead" has run there. If torch does not say, it may have."""
    trees = sys.modules.get("torch._inductor.cudagraph_trees")
    if trees is None or device.type != "cuda":
        return False
    get_manager = getattr(trees, "get_manager", None)
    return get_manager is None or get_manager(device.index or 0, create_if_none_exists=False) is not None


def compiled_original(module: nn.Module) -> nn.Module | None:
    """The module that `torch.compile` wrapped, if `module` is such a wrapper."""
    original = module._modules["_orig_mod"] if "_orig_mod" in module._modules else None  # noqa: SIM401 (TorchScript)
    if original is not None:
        _COMPILED.add(original)
    return original


def is_compiled(module: nn.Module) -> bool:
    """Whether it was compiled in place, or was found in a wrapper, to which nothing leads back from it."""
    in_place = hasattr(vars(module).get("_compiled_call_impl"), "_torchdynamo_orig_callable")
    return in_place or module in _COMPILED or compiled_original(module) is not None


def uses_the_compiler(function: Any) -> bool:
    """Whether a function is compiled, names `compile`, or names a global that is compiled."""
    if not inspect.isfunction(function):
        return False
    inner = inspect.unwrap(function)
    names = inner.__code__.co_names if inspect.isfunction(inner) else ()
    named = filter(inspect.isfunction, [function, *(inner.__globals__.get(name) for name in names)])
    return "compile" in names or any("_torchdynamo_orig_callable" in vars(each) for each in named)
