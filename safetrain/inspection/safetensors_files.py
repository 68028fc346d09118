"""The contents of a safetensors file, with each tensor left on the disk until it is asked for."""

from __future__ import annotations

import functools
import json
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import safetensors
import torch
from torch import Tensor

from ..checkpoint import shard_files


@dataclass(frozen=True)
class StoredTensor:
    """A tensor in a file."""

    shape: tuple[int, ...]
    read: Callable[[], Tensor]
    place: Any = None
    """In a file that keeps the order of the state dict, where the values lie. Tied weights share it."""


def load(path: Path) -> Any:
    """The tensors by name, or the nested state that `save_tree` wrote."""
    with safetensors.safe_open(path, "pt") as file:
        names = file.keys()
        shapes = {name: tuple(file.get_slice(name).get_shape()) for name in names}
    tensors = {name: StoredTensor(shape, functools.partial(_read, path, name)) for name, shape in shapes.items()}
    if "structure" not in tensors or not all(name.isdecimal() for name in tensors.keys() - {"structure"}):
        return tensors
    structure = tensors["structure"].read().numpy().tobytes()
    return json.loads(structure, object_hook=functools.partial(_decode, tensors, path.parent))


def _read(path: Path, name: str) -> Tensor:
    with safetensors.safe_open(path, "pt") as file:  # Opened anew, so that the pages of earlier tensors are let go.
        tensor: Tensor = file.get_tensor(name)
    return tensor


def _decode(tensors: dict[str, StoredTensor], folder: Path, stored: dict[str, Any]) -> Any:
    """Unlike `load_tree`, it reads no tensor and needs none of the program's classes."""
    match stored:
        case {"tensor": name}:
            return tensors[name]
        case {"torch_dtype": name}:
            return vars(torch)[name]
        case {"numpy": value} | {"items": value} | {"complex": value} | {"composite": [value, *_]}:
            return value
        case {"mapping": pairs} | {"fields": pairs} | {"list": pairs}:
            entries = {key if isinstance(key, int) else str(key): value for key, value in pairs}
            if "in_shards" in entries:
                gather = functools.partial(shard_files.resolve_references, entries, folder, {})
                return StoredTensor(tuple(entries["shape"]), gather)
            return entries
    return None
