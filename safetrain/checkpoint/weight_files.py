"""Weights in files. A checkpoint stores tied weights once, and shares unchanged frozen ones with the run's others."""

from __future__ import annotations

import contextlib
import hashlib
import json
import logging
from collections.abc import Collection, Iterable, Mapping
from pathlib import Path
from typing import Any

import safetensors
import safetensors.torch
import torch
from torch import Tensor, nn

from ..errors import CheckpointError
from ..incidents.wording import listed
from ..state.files import flush_to_disk, replacing
from ..state.shards import local, whole
from ..state.storage import flatten_composites, is_composite, load_tree, storable, unflatten_composites
from . import gathered_file, manifests, shard_files

logger = logging.getLogger("safetrain")

FILE = "model.safetensors"
INDEX_FILE = "weights.safetensors"
"""In a sharded checkpoint: the weights that are not sharded, and references to the others."""
SHARED_FILES = "frozen-*.safetensors"
_LEFT_OUT = "safetrain.left_out"  # The key in an exported file's metadata.
_COMPOSITES = "safetrain.composites"  # The key that says how quantised weights are put together. Their parts' prefix.


def digest(tensor: Tensor) -> str:
    """A SHA-256 of a tensor's dtype, shape and values, on whatever device and in whatever memory layout.

    Every rank must call it for a sharded tensor, which is gathered so that the number of ranks does not matter.
    """
    tensor = whole(tensor.detach())
    found = hashlib.sha256(f"{tensor.dtype}{tuple(tensor.shape)}".encode())
    if is_composite(tensor):
        parts, _ = tensor.__tensor_flatten__()  # type: ignore[attr-defined]
        found.update("".join(digest(getattr(tensor, part)) for part in parts).encode())
    elif tensor.numel():
        found.update(tensor.detach().cpu().contiguous().view(-1).view(torch.uint8).numpy().data)
    return found.hexdigest()


def tied_names(weights: Mapping[str, Tensor]) -> dict[str, str]:
    """For each name that is another name of an earlier tensor, that earlier name."""
    firsts: dict[Any, str] = {}
    places = {name: _place_of(weight) for name, weight in weights.items()}
    for_each = {name: firsts.setdefault(place, name) for name, place in places.items() if place is not None}
    return {name: first for name, first in for_each.items() if name != first}


def _place_of(weight: Tensor) -> tuple[Any, ...] | None:
    """What two names of one tensor have in common. An empty shard is padded, so it has a storage too."""
    part = local(weight)
    address = part.untyped_storage().data_ptr() if type(part) in (Tensor, nn.Parameter) else 0
    if not address:
        return None
    return part.device, address, part.storage_offset(), weight.dtype, weight.shape, weight.stride()


def write(weights: Mapping[str, Tensor], path: Path, *, left_out: Mapping[str, str] | None = None) -> None:
    """Write one safetensors file, which gets its name only when it is whole."""
    metadata = _metadata(left_out)
    tensors = {name: storable(weight) for name, weight in weights.items() if not is_composite(weight)}
    if composites := {name: weight for name, weight in weights.items() if name not in tensors}:
        parts, metadata[_COMPOSITES] = flatten_composites(composites, f"{_COMPOSITES}.")
        tensors |= parts
    with replacing(path) as partial:
        safetensors.torch.save_file(tensors, partial, metadata=metadata)


def write_gathered(
    weights: Mapping[str, Tensor], values: Iterable[Tensor], path: Path, *, left_out: Mapping[str, str]
) -> None:
    """The same for sharded weights. `values` yields each of them whole, in their order."""
    with replacing(path) as partial:
        gathered_file.write(weights, values, partial, _metadata(left_out))


def _metadata(left_out: Mapping[str, str] | None) -> dict[str, str]:
    return {"format": "pt"} | ({_LEFT_OUT: json.dumps(left_out)} if left_out else {})


def read(path: Path) -> tuple[dict[str, Tensor], dict[str, str]]:
    """The weights in a safetensors file, and the digests of the frozen ones that it was written without."""
    with safetensors.safe_open(path, "pt") as file:
        metadata = file.metadata() or {}
    tensors = safetensors.torch.load_file(path)
    weights = {name: tensor for name, tensor in tensors.items() if not name.startswith(f"{_COMPOSITES}.")}
    composites = unflatten_composites(tensors, metadata.get(_COMPOSITES, "{}"))
    return weights | composites, json.loads(metadata.get(_LEFT_OUT, "{}"))


class CheckpointWeights:
    """Writes each checkpoint's weights. Frozen ones are stored once, in files that the checkpoints share."""

    def __init__(self) -> None:
        self._last_digests: dict[str, str] = {}
        self._files: dict[tuple[str, str], str] = {}

    def write(
        self, draft: Path, weights: Mapping[str, Tensor], frozen: Collection[str], left_out: Mapping[str, str]
    ) -> dict[str, Any]:
        """Write the weights of the checkpoint in `draft`, and return their entries for its manifest.

        `frozen` names those that may be shared. Those in `left_out`, by digest, are not stored at all.
        """
        folder = draft.parent
        tied = tied_names(weights)
        left_out = {name: each for name, each in left_out.items() if name not in tied}
        digests = {name: digest(weights[name]) for name in frozen if name not in tied and name not in left_out}
        # A frozen weight that moves all the same, such as a target network's, belongs to one checkpoint.
        steady = {name: each for name, each in digests.items() if self._last_digests.get(name, each) == each}
        self._last_digests = digests
        self._files = {key: file for key, file in self._files.items() if (folder / file).is_file()}
        if new := {name: each for name, each in steady.items() if (name, each) not in self._files}:
            file = SHARED_FILES.replace("*", hashlib.sha256(json.dumps(new, sort_keys=True).encode()).hexdigest()[:16])
            write({name: weights[name] for name in new}, folder / file)
            flush_to_disk(folder)
            self._files |= dict.fromkeys(new.items(), file)
        by_file: dict[str, dict[str, str]] = {}
        for name, each in steady.items():
            by_file.setdefault(self._files[name, each], {})[name] = each
        elsewhere = {*tied, *steady, *left_out}
        write({name: weight for name, weight in weights.items() if name not in elsewhere}, draft / FILE)
        return {"tied": tied, "frozen": by_file, "left_out": left_out}

    def go_on_from(self, checkpoint: Path) -> None:
        """Use the shared files of this run's `checkpoint` again, as far as they are whole."""
        for file, digests in manifests.read(checkpoint)["frozen"].items():
            if len(_whole_weights(checkpoint.parent / file, digests)) == len(digests):
                self._files |= dict.fromkeys(digests.items(), file)


def of_checkpoint(checkpoint: Path, model_weights: Mapping[str, Tensor]) -> tuple[dict[str, Tensor], dict[str, str]]:
    """The weights that a checkpoint has, and the digests of the frozen ones that it left out or has lost.

    Of shards that are meant for a sharded one of `model_weights`, only this rank's part is read.
    """
    manifest = manifests.read(checkpoint)
    if manifest["layout"] == manifests.SHARDED:
        weights = shard_files.resolve_references(load_tree(checkpoint / INDEX_FILE), checkpoint, model_weights)
    else:
        weights = read(checkpoint / FILE)[0]
    lacking = dict(manifest["left_out"])
    for file, digests in manifest["frozen"].items():
        weights |= _whole_weights(checkpoint.parent / file, digests)
        if lost := {name: each for name, each in digests.items() if name not in weights}:
            logger.warning(
                "%s is missing or damaged, so the model's own frozen weights must do.", checkpoint.parent / file
            )
            lacking |= lost
    weights |= {name: weights[first] for name, first in manifest["tied"].items() if first in weights}
    return weights, lacking | {name: lacking[first] for name, first in manifest["tied"].items() if first in lacking}


def completed(checkpoint: Path, model_weights: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """All of a checkpoint's weights. The model supplies the frozen ones that it lacks, if they are the same."""
    weights, lacking = of_checkpoint(checkpoint, model_weights)
    if others := differing(lacking, model_weights):
        raise CheckpointError(
            f"{checkpoint} does not hold its frozen weights, and this model's are not the ones that it was trained "
            f"with: {listed(list(map(repr, others)), most=3)}. Build the model on the same base, in the same dtype."
        )
    return weights | {name: model_weights[name] for name in lacking}


def differing(digests: Mapping[str, str], weights: Mapping[str, Tensor]) -> list[str]:
    """The names in `digests` whose weight is absent or has another digest."""
    return [
        name
        for name, each in digests.items()
        if name not in weights or nn.parameter.is_lazy(weights[name]) or digest(weights[name]) != each
    ]


def _whole_weights(path: Path, digests: Mapping[str, str]) -> dict[str, Tensor]:
    stored: dict[str, Tensor] = {}
    with contextlib.suppress(OSError, safetensors.SafetensorError):
        stored = read(path)[0]
    damaged = set(differing(digests, stored))
    return {name: stored[name] for name in digests if name not in damaged}
