"""Tells the user's code from the code that only passes its calls on. A model's own library counts as the user's."""

from __future__ import annotations

import contextlib
import functools
import os
from types import FrameType

import torch

TORCH_FOLDER = os.path.dirname(torch.__file__) + os.sep
_OWN_FOLDER = os.path.dirname(os.path.dirname(__file__)) + os.sep


@functools.cache
def is_users_file(file: str) -> bool:
    return not file.startswith((TORCH_FOLDER, _OWN_FOLDER, contextlib.__file__, functools.__file__))


def innermost_users_frame(frame: FrameType | None, relays: tuple[str, ...]) -> FrameType | None:
    """The first one from `frame` outwards. Modules whose names start with one of `relays` are passed over too."""
    while frame is not None:
        if is_users_file(frame.f_code.co_filename) and not (frame.f_globals.get("__name__") or "").startswith(relays):
            break
        frame = frame.f_back
    return frame
