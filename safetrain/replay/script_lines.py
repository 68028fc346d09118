"""Which lines of the script's own code are running, read from the Python stack."""

from __future__ import annotations

import contextlib
import itertools
import os
import sys
from collections.abc import Iterator
from typing import Any

import torch

from .stand_ins import is_handled

_FRAMES_OF_A_STEP = 4
_LIBRARIES = (os.path.dirname(torch.__file__) + os.sep, os.path.dirname(os.path.dirname(__file__)) + os.sep)
_NOT_THE_SCRIPT = (*_LIBRARIES, contextlib.__file__)
RELAYS = ("accelerate.", "lightning.", "lightning_fabric.", "pytorch_lightning.")
_IS_THE_SCRIPTS: dict[str, bool] = {}


def _script_frame(frame: Any) -> Any:
    """The innermost one of the script's own code, from `frame` outwards. None if there is none."""
    while frame is not None:
        file = frame.f_code.co_filename
        if file not in _IS_THE_SCRIPTS:
            is_relay = (frame.f_globals.get("__name__") or "").startswith(RELAYS)
            _IS_THE_SCRIPTS[file] = not (is_relay or file.startswith(_NOT_THE_SCRIPT))
        if _IS_THE_SCRIPTS[file]:
            break
        frame = frame.f_back
    return frame


def script_line(own_frames: int = 1) -> tuple[str, int]:
    """The innermost line of the script's own code that is running. So many frames are known not to be its."""
    frame = _script_frame(sys._getframe(own_frames))
    return ("<script>", 1) if frame is None else (frame.f_code.co_filename, frame.f_lineno)


def _script_lines() -> Iterator[tuple[str, int]]:
    frame = sys._getframe()
    while (frame := _script_frame(frame.f_back)) is not None:
        yield frame.f_code.co_filename, frame.f_lineno


def errors_are_handled() -> bool:
    return is_handled(itertools.islice(_script_lines(), _FRAMES_OF_A_STEP))
