"""Sharded tensors in a checkpoint: torch.distributed.checkpoint writes them as safetensors files, a few for each rank.

The rest of the state is stored as ever, with a reference in the place of each sharded tensor.
"""

from __future__ import annotations

import importlib
import os
import warnings
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from ..errors import CheckpointError
from ..parallel.ranks import Ranks
from ..state import nests
from ..state.files import flush_to_disk
from ..state.shards import empty_on_host, mesh_of
from . import manifests
from .disk_space import errno_of

_REFERENCE = "in_shards"
_FILE_BYTES = 2**30  # A file is put together in host memory before it is written.
_PREFIX = "shard-"  # torch's choice. The rank's number follows, counted from 1.


def with_references(tree: Any, name: str, sharded: dict[str, Tensor]) -> Any:
    """`tree` with references. Its sharded tensors are added to `sharded`, under their paths from `name`."""
    keys = {id(tensor): key for key, tensor in sharded.items()}

    def refer(tensor: Tensor, path: str) -> Any:
        key = keys.setdefault(id(tensor), path)
        sharded[key] = tensor
        return {_REFERENCE: key, "shape": list(tensor.shape), "dtype": tensor.dtype}

    return nests.map_leaves(refer, tree, lambda value: mesh_of(value) is not None, name)


def write(sharded: Mapping[str, Tensor], folder: Path, ranks: Ranks) -> dict[str, Any]:
    """Every rank writes its parts. All get the files' entries for the manifest, or the same OSError."""
    dcp = _library()
    numbers = {}
    size = 0
    for key, tensor in sharded.items():
        numbers[key] = 1 + size // _FILE_BYTES
        size += tensor.numel() * tensor.element_size() // ranks.size
    writer = dcp.HuggingFaceStorageWriter(str(folder), numbers, save_distributed=True)
    try:
        dcp.save({key: t.detach() for key, t in sharded.items()}, storage_writer=writer, process_group=ranks.group)
    except dcp.CheckpointException as error:
        rank, (cause, _) = min(error.failures.items(), key=lambda failure: failure[0])
        raise _on_rank(rank, cause) from error
    own: dict[str, Any] | OSError
    try:
        own = {path.name: manifests.checksum(path) for path in folder.glob(f"{_PREFIX}{ranks.rank + 1:05d}-*")}
        for name in own:
            flush_to_disk(folder / name)
    except OSError as error:
        own = _on_rank(ranks.rank, error)
    files: dict[str, Any] = {}
    for each in ranks.gather(own):
        if isinstance(each, OSError):
            raise each
        files |= each
    return dict(sorted(files.items()))


def _on_rank(rank: int, cause: BaseException) -> OSError:
    message = f"on rank {rank}: {cause}"
    code = errno_of(cause)
    return OSError(message) if code is None else OSError(code, message)


def require_visible(files: Mapping[str, Any], folder: Path) -> None:
    """A checkpoint whose parts lie on the disks of several machines could never be opened."""
    if unseen := sorted(set(files) - set(os.listdir(folder))):
        raise CheckpointError(
            f"Rank 0 cannot see {unseen[0]}, which another rank wrote to {folder}. Put output_dir on a file system "
            "that all nodes share."
        )


def resolve_references(tree: Any, checkpoint: Path, model_weights: Mapping[str, Tensor]) -> Any:
    """`tree` with tensors in host memory for its references. It takes no collective.

    Of a tensor that has the shape of a sharded weight in `model_weights`, only this rank's part is read.
    """
    models = _sharded_by_shape(model_weights)
    tensors = dict[str, Tensor]()

    def allocate(reference: Mapping[str, Any], _: str) -> Tensor:
        key = reference[_REFERENCE]
        shape = torch.Size(reference["shape"])
        dtype = reference["dtype"]
        if key not in tensors:
            tensors[key] = empty_on_host(models[shape], dtype) if shape in models else torch.empty(shape, dtype=dtype)
        return tensors[key]

    tree = nests.map_leaves(allocate, tree, lambda value: type(value) is dict and _REFERENCE in value)
    if tensors:
        _read_into(tensors, checkpoint)
    return tree


def _read_into(tensors: dict[str, Tensor], checkpoint: Path) -> None:
    dcp = _library()
    # torch reads whatever files it finds, and says nothing of a part that none of them holds.
    files = [str(checkpoint / name) for name in manifests.read(checkpoint)["files"] if name.startswith(_PREFIX)]
    reader = dcp.HuggingFaceStorageReader(str(checkpoint))
    vars(reader.fs)["ls"] = lambda _: files
    try:
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "torch.distributed is disabled")
            dcp.load(tensors, storage_reader=reader, no_dist=True)
    except dcp.CheckpointException as error:
        ((cause, _),) = error.failures.values()
        raise CheckpointError(
            f"The shards of {checkpoint} cannot be read ({cause}). Check that every node sees the whole folder."
        ) from error


def _library() -> Any:
    return importlib.import_module("torch.distributed.checkpoint")  # It takes a second to import.


def _sharded_by_shape(weights: Mapping[str, Tensor]) -> dict[torch.Size, Tensor]:
    """A sharded weight of each shape, unless weights of that shape are divided in different ways."""
    models = {weight.shape: weight for weight in weights.values() if mesh_of(weight) is not None}
    for weight in weights.values() if models else ():
        if _layout(models.get(weight.shape, weight)) != _layout(weight):
            del models[weight.shape]
    return models


def _layout(weight: Tensor) -> tuple[Any, Any]:
    return mesh_of(weight), getattr(weight, "placements", None)
