"""A checkpoint's manifest: the sealed list of its files, by which damage is found."""

from __future__ import annotations

import hashlib
import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from ..errors import CheckpointError

FORMAT = 2
REPLICATED = "replicated"
"""The layout in which one process writes the whole state."""
SHARDED = "sharded"
"""The layout in which each rank writes its part of the sharded tensors."""
LAYOUTS = (REPLICATED, SHARDED)
FILE = "manifest.json"

# Format 2 added these. Format 1 has `format`, `layout`, `step`, `files` and `sha256`.
_SINCE_FORMAT_2: dict[str, Any] = {"name": None, "best": None, "tied": {}, "frozen": {}, "left_out": {}}


def write(folder: Path, entries: Mapping[str, Any]) -> None:
    """Seal `entries` and write them. `entries["files"]` holds the `checksum` of each file in `folder`."""
    manifest = {"format": FORMAT, **entries}
    (folder / FILE).write_text(json.dumps(manifest | {"sha256": _seal(manifest)}, indent=2))


def read(folder: Path) -> dict[str, Any]:
    """The entries of a manifest of any format, under today's keys."""
    entries: dict[str, Any] = _SINCE_FORMAT_2 | json.loads((folder / FILE).read_bytes())
    return entries


def checksum(path: Path) -> dict[str, Any]:
    """A file's entry in a manifest."""
    digest = hashlib.sha256()
    with path.open("rb") as file:
        while block := file.read(1 << 22):
            digest.update(block)
    return {"bytes": path.stat().st_size, "sha256": digest.hexdigest()}


def damage(folder: Path) -> str | None:
    """What is wrong with a checkpoint, in words. One from a newer safetrain is an error, and no damage."""
    try:
        manifest = json.loads((folder / FILE).read_bytes())
        is_newer = manifest["format"] > FORMAT
        seal = manifest.pop("sha256", None)
    except (OSError, ValueError, KeyError, TypeError):
        return f"{FILE} is missing or unreadable"
    # If the seal fits a format that we know, then the number itself was altered.
    if is_newer and all(seal != _seal(manifest | {"format": known + 1}) for known in range(FORMAT)):
        raise CheckpointError(
            f"{folder} has format {manifest['format']}, from a newer safetrain; this one reads up to format {FORMAT}. "
            "Upgrade safetrain to resume it."
        )
    if seal != _seal(manifest):
        return f"{FILE} was altered"
    if manifest["layout"] not in LAYOUTS:
        raise CheckpointError(f"{folder} has the layout {manifest['layout']!r}. Upgrade safetrain to resume it.")
    for name, expected in manifest["files"].items():
        try:
            found = checksum(folder / name)
        except OSError:
            return f"{name} is missing or unreadable"
        if found["bytes"] != expected["bytes"]:
            return f"{name} has {found['bytes']} bytes instead of {expected['bytes']}"
        if found != expected:
            return f"{name} does not match its checksum"
    return None


def _seal(manifest: Mapping[str, Any]) -> str:
    return hashlib.sha256(json.dumps(manifest, sort_keys=True).encode()).hexdigest()
