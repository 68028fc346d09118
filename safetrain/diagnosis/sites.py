"""Which source line and module an op belongs to, read from the Python stack."""

from __future__ import annotations

import bisect
import inspect
import os
import sys
import traceback
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from types import FrameType
from typing import Any

from torch import nn

from .. import torch_private
from ..precision.cpu_path import PRODUCT_CODE
from ..state.functions import is_foreign
from ..state.user_code import TORCH_FOLDER, innermost_users_frame, is_users_file
from . import op_table

_RECOMPUTING = os.path.join(TORCH_FOLDER, "utils", "checkpoint.py")
_PRINTING = os.path.join(TORCH_FOLDER, "_tensor_str.py")
_FUNCTIONAL = os.path.join(TORCH_FOLDER, "nn", "functional.py")


@dataclass(slots=True, unsafe_hash=True)  # Never changed. A frozen one is slow to make, and each op has one.
class Site:
    """An op's place in the user's program."""

    op: str | None = None
    file: str | None = None
    line: int | None = None
    modules: tuple[str, ...] = ()
    """The paths of the modules being called, outermost first."""
    backward: bool = False
    number: int = field(default=-1, compare=False)
    """Counts the ops of a pass. A backward op has the number of the forward op that it differentiates."""
    is_derived: bool = field(default=False, compare=False)
    """It is a part of one of torch's derivatives, and no op of the user's own backward or hook."""
    inside: str | None = field(default=None, compare=False)
    """The function of torch.nn.functional that the user's line calls, and that makes this op."""

    @property
    def module(self) -> str | None:
        return self.modules[-1] if self.modules else None

    @property
    def phase(self) -> str:
        return "backward" if self.backward else "forward"

    def is_same_call(self, other: Site) -> bool:
        """Whether both are the same op on the same line, in forward or backward."""
        return replace(self, backward=other.backward) == other


@dataclass(slots=True)
class Surroundings:
    """What the stack shows about the op that is running. Its frames are valid only until the next op."""

    modules: tuple[str, ...] = ()
    inside: str | None = None
    product: str | None = None
    """The product for which autocast on a CPU makes this op."""
    recomputing: bool = False
    printing: bool = False
    user_frame: FrameType | None = None
    function_frame: FrameType | None = None
    """The call of the custom autograd function whose own code is running."""

    def function(self) -> tuple[str, Any] | None:
        """That function's name and arguments. torch's own, such as checkpointing, hide no kernel."""
        if self.function_frame is None:
            return None
        kind, arguments = torch_private.function_call_in(self.function_frame)
        return (kind.__name__, arguments) if is_foreign(kind) else None


def users_frame() -> FrameType:
    """The innermost frame of the user's own code, or else the outermost. accelerate only hands calls on."""
    frame = sys._getframe(1)  # Our own would refer to itself, and keep its callers' tensors alive.
    return innermost_users_frame(frame, ("accelerate.",)) or [*_stack(frame)][-1]


def variables_of(frame: FrameType) -> dict[str, Any]:
    """A frame's variables, read without keeping their values alive."""
    variables = frame.f_locals
    copy = dict(variables)
    # Before Python 3.13 a function keeps this snapshot until it returns, and with it one step's tensors. It is
    # also what locals() gives, so it is emptied only if the frame, this variable and the call are all that hold it.
    if sys.version_info < (3, 13) and frame.f_code.co_flags & inspect.CO_OPTIMIZED and sys.getrefcount(variables) == 3:
        variables.clear()
    return copy


class SiteFinder:
    """Locates ops as they run. A backward op gets the site of the forward op that it differentiates."""

    def __init__(self, paths: dict[str, nn.Module]) -> None:
        self._paths = {id(module): path for path, module in paths.items()}
        self._outer_frames: set[FrameType] = set()
        self._node_numbers: list[int] = []
        self._node_sites: list[Site] = []
        self.ops_seen = 0
        self.surroundings = Surroundings()
        """Those of the op that was located last."""
        self.calls: dict[str | None, dict[str, None]] = {}
        """The modules that each module called, in order. None stands for the loss function."""
        self.finished: list[str] = []
        """The innermost module of each forward op, without repeats in a row."""

    def start(self) -> None:
        self._outer_frames = set(_stack(sys._getframe()))

    def stop(self) -> None:
        self._outer_frames = set()
        self.surroundings = Surroundings()

    def locate(self, name: str) -> Site:
        """The site of the op that is about to run."""
        self.ops_seen += 1
        site = self.here(name)
        number = torch_private.newest_node_number()
        if not self._node_numbers or number > self._node_numbers[-1]:
            self._node_numbers.append(number)
            self._node_sites.append(site)
        elif number == self._node_numbers[-1] and self._node_sites[-1].op in ("clone", "detach"):
            self._node_sites[-1] = site  # Autograd saved the input of an in-place op, and now comes the op.
        return site

    def here(self, name: str = "") -> Site:
        """The site of the code that is running."""
        around = self.surroundings = self._read(_stack(sys._getframe(1)))
        frame = around.user_frame
        file, line = (None, None) if frame is None else (frame.f_code.co_filename, frame.f_lineno)
        modules = around.modules
        node = torch_private.running_node()
        if node is None:
            self._note_calls(modules)
        else:
            forward = self.of_node(node[0])
            if around.recomputing:
                modules = tuple(dict.fromkeys((*forward.modules, *modules)))
            elif frame is None:
                return Site(forward.op, forward.file, forward.line, forward.modules, True, forward.number, True)
            else:  # Code of the user's own runs in backward only in a custom function or a hook.
                return Site(node[1].removesuffix("Backward"), file, line, forward.modules, True, forward.number)
        return Site(around.product or name, file, line, modules, number=self.ops_seen, inside=around.inside)

    def of_node(self, number: int) -> Site:
        """The site of the forward op that made an autograd node."""
        # A node is made just before its op runs, so it belongs to the first op that saw its number.
        index = bisect.bisect_left(self._node_numbers, number)
        if index == len(self._node_numbers):
            return Site()
        return self._node_sites[index]

    def of_error(self, error: BaseException) -> Site:
        """Where a traceback points. The op is known only if it is one of torch.nn.functional's."""
        lines = {
            frame: line for frame, line in traceback.walk_tb(error.__traceback__) if frame not in self._outer_frames
        }
        around = self._read(reversed(lines))
        self._note_calls(around.modules)
        op = next((frame.f_code.co_name for frame in lines if frame.f_code.co_filename == _FUNCTIONAL), None)
        frame = around.user_frame
        file, line = (None, None) if frame is None else (frame.f_code.co_filename, lines[frame])
        return Site(op, file, line, around.modules, number=self.ops_seen, inside=around.inside)

    def _read(self, frames: Iterator[FrameType]) -> Surroundings:
        """`frames` come innermost first."""
        around = Surroundings()
        in_a_module = False
        module_call = torch_private.module_call_code()
        for frame in frames:
            code = frame.f_code
            file = code.co_filename
            name = code.co_name
            if frame in self._outer_frames or name == "_engine_run_backward":
                break
            if code is module_call:
                in_a_module = True
                path = self._paths.get(id(variables_of(frame)["self"]))
                if path is not None:
                    around.modules = (path, *around.modules)
            elif code is PRODUCT_CODE:
                around.product = op_table.name_of(variables_of(frame)["op"])
            elif is_users_file(file):
                around.user_frame = around.user_frame or frame
            elif file == _RECOMPUTING:
                around.recomputing = True
            elif file == _FUNCTIONAL and around.user_frame is None:
                around.inside = name
            elif file == _PRINTING or name == "__format__":
                around.printing = True
            may_be_a_function = name in ("apply", "forward") and not (in_a_module or around.function_frame)
            if may_be_a_function and torch_private.is_function_call(code):
                around.function_frame = frame
        return around

    def _note_calls(self, modules: tuple[str, ...]) -> None:
        for caller, callee in zip((None, *modules), modules, strict=False):
            self.calls.setdefault(caller, {})[callee] = None
        if modules and self.finished[-1:] != [modules[-1]]:
            self.finished.append(modules[-1])


def _stack(frame: FrameType | None) -> Iterator[FrameType]:
    while frame is not None:
        yield frame
        frame = frame.f_back
