"""The contents of a folder that `torch.distributed.checkpoint` wrote, with each tensor left on the disk.

Its `.metadata` is a pickle that says where each entry's pieces lie in the ranks' files. `torch.save` wrote each piece.
"""

from __future__ import annotations

import functools
from collections import defaultdict
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from ..errors import CheckpointError
from . import torch_files
from .safetensors_files import StoredTensor

METADATA = ".metadata"
SUFFIX = ".distcp"


def load(path: Path) -> Any:
    """The nested state, given the path of its metadata."""
    if not path.exists():
        raise CheckpointError(f"Its {SUFFIX} files have no {METADATA} beside them. Its saving may have been cut short.")
    metadata = torch_files.load_pickle(path)
    pieces: dict[str, list[Any]] = defaultdict(list)
    for index, place in metadata["storage_data"].items():
        if place.get("transform_descriptors"):
            raise CheckpointError("Its files are compressed. Convert it with torch's dcp_to_torch_save first.")
        file = path.parent / Path(place["relative_path"]).name
        if not file.exists() or file.stat().st_size < place["offset"] + place["length"]:
            raise CheckpointError(f"{file.name} is missing or cut short. Copy the files of all ranks into its folder.")
        read = functools.partial(torch_files.load_piece, file, place["offset"], place["length"])
        pieces[index["fqn"]].append((index.get("offset"), read))
    entries = metadata["state_dict_metadata"]
    # Entries are listed by rank. Only the paths keep the order of the state dict.
    paths = metadata["planner_data"] or {name: (name,) for name in entries}
    return _nested({keys: _entry(entries[name], pieces[name]) for name, keys in paths.items()})


def _entry(described: dict[str, Any], pieces: list[Any]) -> Any:
    if "size" not in described:  # It is no tensor, and so in one piece.
        ((_, read),) = pieces
        return read()
    (shape,) = described["size"].arguments
    return StoredTensor(shape, functools.partial(_gathered, shape, pieces))


def _gathered(shape: tuple[int, ...], pieces: list[Any]) -> Tensor:
    """One piece at a time, since each holds a file open, and there may be a thousand ranks."""
    whole = None
    for corner, read in pieces:
        part = read().read()
        if part.numel():
            whole = part.new_zeros(shape) if whole is None else whole
            spans = zip(corner.arguments[0], part.shape, strict=True)
            whole[tuple(slice(start, start + size) for start, size in spans)] = part
    return torch.zeros(shape) if whole is None else whole


def _nested(leaves: dict[tuple[Any, ...], Any]) -> Any:
    """In these paths, the keys of dicts have become text, and numbers are positions in lists."""
    if () in leaves:
        return leaves[()]
    branches: dict[Any, dict[tuple[Any, ...], Any]] = defaultdict(dict)
    for keys, leaf in leaves.items():
        branches[keys[0]][keys[1:]] = leaf
    if all(isinstance(key, int) for key in branches):
        return [_nested(branches[key]) for key in sorted(branches)]
    return {key: _nested(branch) for key, branch in branches.items()}
