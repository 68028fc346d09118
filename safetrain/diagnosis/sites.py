"""Which source line and module an op belongs to, read from the Python stack."""

from __future__ import annotations

import bisect
import contextlib
import functools
import os
import sys
from collections.abc import Iterator
from dataclasses import dataclass, replace
from types import FrameType

import torch
from torch import nn

from .. import torch_private
from ..precision.cpu_path import PRODUCT_CODE

_NOT_THE_USERS = (
    os.path.dirname(torch.__file__) + os.sep,
    os.path.dirname(os.path.dirname(__file__)) + os.sep,
    contextlib.__file__,
    functools.__file__,
)
_RECOMPUTING = os.path.join("torch", "utils", "checkpoint.py")
_FAMILIAR_NAMES = {"to_copy": "cast", "addmm": "linear", "mm": "matmul", "bmm": "matmul", "safe_softmax": "softmax"}


@dataclass(frozen=True)
class Site:
    op: str | None = None
    file: str | None = None
    line: int | None = None
    modules: tuple[str, ...] = ()
    """The paths of the modules being called, outermost first."""
    backward: bool = False

    @property
    def module(self) -> str | None:
        return self.modules[-1] if self.modules else None


def familiar_name(aten_name: str) -> str:
    name = aten_name.strip("_").removeprefix("native_").removeprefix("cudnn_").removesuffix("_forward")
    return _FAMILIAR_NAMES.get(name, name)


class SiteFinder:
    """Locates ops as they run. A backward op gets the site of the forward op that it differentiates."""

    def __init__(self, paths: dict[str, nn.Module]) -> None:
        self._paths = {id(module): path for path, module in paths.items()}
        self._outer_frames: set[FrameType] = set()
        self._node_numbers: list[int] = []
        self._node_sites: list[Site] = []
        self.calls: dict[str | None, dict[str, None]] = {}
        """The modules that each module called, in order. None stands for the loss function."""
        self.finished: list[str] = []
        """The innermost module of each forward op, without repeats in a row."""

    def start(self) -> None:
        self._outer_frames = set(_stack(sys._getframe()))

    def stop(self) -> None:
        self._outer_frames = set()

    def locate(self, aten_name: str) -> Site:
        site, recomputing = self._read_stack(aten_name)
        node = torch_private.running_node()
        if node is not None and not recomputing:
            forward = self.of_node(node[0])
            # Code of the user's own runs in backward only in a custom function or a hook.
            own = replace(forward, op=node[1].removesuffix("Backward"), file=site.file, line=site.line)
            site = replace(own if site.file else forward, backward=True)
        elif node is not None:
            site = replace(site, modules=tuple(dict.fromkeys((*self.of_node(node[0]).modules, *site.modules))))
        else:
            self._note_calls(site.modules)
        number = torch_private.newest_node_number()
        if not self._node_numbers or number > self._node_numbers[-1]:
            self._node_numbers.append(number)
            self._node_sites.append(site)
        elif number == self._node_numbers[-1] and self._node_sites[-1].op in ("clone", "detach"):
            self._node_sites[-1] = site  # Autograd saved the input of an in-place op, and now comes the op.
        return site

    def of_node(self, number: int) -> Site:
        # A node is made just before its op runs, so it belongs to the first op that saw its number.
        index = bisect.bisect_left(self._node_numbers, number)
        if index == len(self._node_numbers):
            return Site()
        return self._node_sites[index]

    def _read_stack(self, aten_name: str) -> tuple[Site, bool]:
        file, line, recomputing = None, None, False
        modules = []
        for frame in _stack(sys._getframe(1)):
            code = frame.f_code
            if frame in self._outer_frames or code.co_name == "_engine_run_backward":
                break
            if code is torch_private.MODULE_CALL_CODE:
                if (path := self._paths.get(id(frame.f_locals["self"]))) is not None:
                    modules.append(path)
            elif code is PRODUCT_CODE:
                aten_name = torch_private.op_name(frame.f_locals["op"])
            elif code.co_filename.endswith(_RECOMPUTING):
                recomputing = True
            elif file is None and not code.co_filename.startswith(_NOT_THE_USERS):
                file, line = code.co_filename, frame.f_lineno
        return Site(familiar_name(aten_name), file, line, tuple(reversed(modules))), recomputing

    def _note_calls(self, modules: tuple[str, ...]) -> None:
        for caller, callee in zip((None, *modules), modules, strict=False):
            self.calls.setdefault(caller, {})[callee] = None
        if modules and self.finished[-1:] != [modules[-1]]:
            self.finished.append(modules[-1])


def _stack(frame: FrameType | None) -> Iterator[FrameType]:
    while frame is not None:
        yield frame
        frame = frame.f_back
