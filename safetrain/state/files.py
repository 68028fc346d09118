"""Writes files so that a crash or a loss of power leaves either the old content or the new."""

from __future__ import annotations

import contextlib
import os
import uuid
from collections.abc import Iterator
from pathlib import Path


@contextlib.contextmanager
def replacing(path: Path, tag: str = "") -> Iterator[Path]:
    """Yields a path to write to, which then takes the place of `path`.

    Without a `tag` its name is always the same, so a large file that a killed process left is overwritten.
    """
    # Not tempfile: its files are private to their owner.
    partial = path.with_name(f".partial-{tag}{path.name}")
    try:
        yield partial
        flush_to_disk(partial)
        os.replace(partial, path)
    finally:
        partial.unlink(missing_ok=True)


def write_atomically(path: Path, content: str | bytes) -> None:
    """For small files. Several processes may write the same one at once."""
    with replacing(path, f"{uuid.uuid4().hex}-") as partial:
        partial.write_bytes(content.encode() if isinstance(content, str) else content)


def flush_to_disk(path: Path) -> None:
    """Make a file, or a folder's list of names, survive a loss of power."""
    if os.name == "nt" and path.is_dir():
        return
    descriptor = os.open(path, os.O_RDWR if path.is_file() else os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)
