"""Which lines of the script's own code are running, read from the Python stack."""

from __future__ import annotations

import itertools
import sys
from collections.abc import Iterator

from ..state.user_code import innermost_users_frame
from .stand_ins import is_handled

_FRAMES_OF_A_STEP = 4
RELAYS = ("accelerate.", "lightning.", "lightning_fabric.", "pytorch_lightning.")


def script_line(own_frames: int = 1) -> tuple[str, int]:
    """The innermost line of the script's own code that is running. So many frames are known not to be its."""
    frame = innermost_users_frame(sys._getframe(own_frames), RELAYS)
    return ("<script>", 1) if frame is None else (frame.f_code.co_filename, frame.f_lineno)


def _script_lines() -> Iterator[tuple[str, int]]:
    frame = innermost_users_frame(sys._getframe(), RELAYS)
    while frame is not None:
        yield frame.f_code.co_filename, frame.f_lineno
        frame = innermost_users_frame(frame.f_back, RELAYS)


def errors_are_handled() -> bool:
    return is_handled(itertools.islice(_script_lines(), _FRAMES_OF_A_STEP))
