"""Tells a full disk from other failures to write, since only then does it help to delete something."""

from __future__ import annotations

import errno
import re
import shutil
from pathlib import Path

import safetensors

from ..errors import CheckpointError

_FULL = (errno.ENOSPC, errno.EDQUOT)
_NEXT_TO_NOTHING = 2**16  # Bytes.


class DiskFull(CheckpointError):
    """A write failed for want of space or quota."""


def errno_of(error: BaseException) -> int | None:
    """The operating system's code for `error`. safetensors passes it on only inside its message."""
    if isinstance(error, safetensors.SafetensorError):
        found = re.search(r"os error (\d+)", str(error))
        return int(found[1]) if found else None
    return error.errno if isinstance(error, OSError) else None


def is_for_want_of_space(error: BaseException, folder: Path) -> bool:
    """Whether `error`, or the one that it was raised from, says that `folder` has no room."""
    if isinstance(error, DiskFull) or errno_of(error) in _FULL:
        return True
    if error.__cause__ is not None and errno_of(error.__cause__) in _FULL:
        return True
    # torch.save gives no code, but leaves the part that it wrote.
    return isinstance(error, RuntimeError) and folder.is_dir() and shutil.disk_usage(folder).free < _NEXT_TO_NOTHING
