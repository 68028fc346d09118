"""Keeps a kernel that refuses fp32, as flash attention does, in half precision inside a promoted part.

No kernel is known by name. When a pass with promotions raises, the code that refused is suspected, and the pass is run
again with that code in half precision. If it raises the same error there, it is cleared.
"""

from __future__ import annotations

import contextlib
import dis
import functools
import inspect
import logging
import threading
import traceback
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from types import CodeType, FrameType, FunctionType
from typing import Any

import torch
from torch import Tensor, nn

from .. import torch_private
from ..state import nests
from ..state.functions import autograd_functions, replacing
from ..state.user_code import is_users_file
from .autocasting import casting

logger = logging.getLogger("safetrain")

_REFUSED_BY = "_safetrain_refused_by"
_RAISED_IN_HALF = "_safetrain_raised_in_half"


class _Widening(threading.local):
    is_suspended = False


_widening = _Widening()


@dataclass
class _Kernel:
    function: Callable[..., Any]
    holders: list[tuple[Any, str]]
    """The classes and global namespaces through which it is called, with its name there. An op has none."""
    refusal: tuple[CodeType, int]
    """The line that raised."""
    is_cleared: bool = False


_kernels: dict[Any, _Kernel] = {}
"""By function. A kernel that refuses fp32 does so in any model."""


def is_widening_suspended() -> bool:
    """Whether the running code keeps its own dtypes, although it is inside a promoted part."""
    return not torch.compiler.is_compiling() and _widening.is_suspended


@contextlib.contextmanager
def widening_suspended(is_suspended: bool = True) -> Iterator[None]:
    before = _widening.is_suspended
    _widening.is_suspended = is_suspended
    try:
        yield
    finally:
        _widening.is_suspended = before


@functools.cache  # The same object in every step, or a compiled model would compile anew.
def _in_half(function: Callable[..., Any], dtype: torch.dtype, device: torch.device) -> Callable[..., Any]:
    def call(*args: Any, **kwargs: Any) -> Any:
        with widening_suspended():
            floats = [each for each in nests.tensors_in((args, kwargs)) if each.is_floating_point()]
            # Beside queries and keys, attention takes small tensors such as ALiBi slopes, which must stay in fp32.
            least = min(floats[0].dim(), 3) if floats else 0

            def narrowed(tensor: Tensor) -> Tensor:
                return tensor.to(dtype) if tensor.dtype == torch.float32 and tensor.dim() >= least else tensor

            args, kwargs = nests.map_tensors(narrowed, (args, kwargs))
            try:
                with casting(dtype, device):
                    return function(*args, **kwargs)
            except Exception as error:
                vars(error)[_RAISED_IN_HALF] = True
                raise

    uncompiled: Callable[..., Any] = torch.compiler.disable(call)
    return functools.wraps(function)(uncompiled) if inspect.isfunction(function) else uncompiled


@contextlib.contextmanager
def installed(dtype: torch.dtype, device: torch.device) -> Iterator[None]:
    """Spans a pass with promotions."""
    with contextlib.ExitStack() as stack:
        for kernel in _kernels.values():
            for holder, name in () if kernel.is_cleared else kernel.holders:
                stack.enter_context(replacing(holder, name, _in_half(kernel.function, dtype, device)))
        yield


def call_op(op: Any, args: Any, kwargs: dict[str, Any], half: torch.dtype | None, device: torch.device) -> Any:
    """Call one of torch's functions or a custom op from a promoted part."""
    if torch.compiler.is_compiling() or half is None:
        return op(*args, **kwargs)
    if type(op).__module__ != "torch._ops" and getattr(op, "__name__", "") != "scaled_dot_product_attention":
        return op(*args, **kwargs)
    kernel = _kernels.get(op)
    try:
        return (op if kernel is None or kernel.is_cleared else _in_half(op, half, device))(*args, **kwargs)
    except Exception as error:
        vars(error).setdefault(_REFUSED_BY, op)
        raise


def learn_from(error: BaseException | None, modules: Iterable[nn.Module]) -> bool:
    """Note the error of a pass with promotions. True if the pass may go otherwise when it is run again."""
    if error is None or error.__traceback__ is None or isinstance(error, torch.OutOfMemoryError):
        return False
    lines: list[tuple[FrameType, int]] = []
    for frame, line in traceback.walk_tb(error.__traceback__):
        if frame.f_code is torch_private.module_call_code():
            lines = []  # What calls a module is more than a kernel.
        elif is_users_file(frame.f_code.co_filename):
            lines.append((frame, line))
    suspect = _suspect(error, [frame for frame, _ in lines], modules) if lines else None
    if suspect is None:
        return False
    function, holders = suspect
    refusal = (lines[-1][0].f_code, lines[-1][1])
    known = _kernels.get(function)
    if known is None:
        logger.debug("%r raised in a promoted part, and is tried in half precision.", function)
        _kernels[function] = _Kernel(function, holders, refusal)
        return True
    if known.is_cleared or known.refusal != refusal or _RAISED_IN_HALF not in vars(error):
        return False
    known.is_cleared = True
    return True


def _suspect(
    error: BaseException, frames: list[FrameType], modules: Iterable[nn.Module]
) -> tuple[Any, list[tuple[Any, str]]] | None:
    """An autograd function as a whole, since its backward needs the same dtypes. Else an op, or code with a `raise`."""
    functions = {_code_of(kind.forward): kind for kind in autograd_functions() if "forward" in vars(kind)}
    for frame in reversed(frames):
        if frame.f_code in functions:
            return functions[frame.f_code].forward, [(functions[frame.f_code], "forward")]
    if _REFUSED_BY in vars(error):
        return vars(error)[_REFUSED_BY], []
    if not _was_raised_by_hand(error):
        return None
    classes = {base for module in modules for base in type(module).__mro__}
    namespaces = {id(frame.f_globals): frame.f_globals for frame in frames}.values()
    for frame in reversed(frames):
        found = [
            (holder, name, value)
            for holder in (*namespaces, *(classes if frame is frames[-1] else ()))
            for name, value in (holder if isinstance(holder, dict) else vars(holder)).items()
            if type(value) is FunctionType and _code_of(value) is frame.f_code
        ]
        if found:
            function = found[0][2]
            return function, [(holder, name) for holder, name, value in found if value is function]
    return None


def _code_of(function: Any) -> CodeType | None:
    return getattr(inspect.unwrap(function), "__code__", None)


def _was_raised_by_hand(error: BaseException) -> bool:
    """Whether a `raise` or `assert` outside torch raised it."""
    last = error.__traceback__
    while last is not None and last.tb_next is not None:
        last = last.tb_next
    if last is None or not is_users_file(last.tb_frame.f_code.co_filename):
        return False
    return dis.opname[last.tb_frame.f_code.co_code[last.tb_lasti]] == "RAISE_VARARGS"
