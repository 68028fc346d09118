"""Writes a sharded model as one plain safetensors file, with a single whole tensor in memory at a time."""

from __future__ import annotations

import itertools
import json
import struct
from collections.abc import Iterable, Mapping
from pathlib import Path

import safetensors
import safetensors.torch
import torch
from torch import Tensor

_ALIGNMENT = 8  # Bytes. Readers map the file, and the widest dtype must start on a multiple of its size.


def in_file_order(weights: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """The widest dtypes first, so that every tensor is aligned."""
    return dict(sorted(weights.items(), key=lambda item: -item[1].element_size()))


def write(weights: Mapping[str, Tensor], values: Iterable[Tensor], path: Path, metadata: Mapping[str, str]) -> None:
    """`values` yields each of `weights`, whole and in order. The library's own writer needs all of them at once."""
    ends = list(itertools.accumulate(weight.numel() * weight.element_size() for weight in weights.values()))
    entries = {
        name: {"dtype": _name_of(weight.dtype), "shape": list(weight.shape), "data_offsets": offsets}
        for (name, weight), offsets in zip(weights.items(), itertools.pairwise([0, *ends]), strict=True)
    }
    header = json.dumps({"__metadata__": metadata, **entries}).encode()
    header += b" " * (-len(header) % _ALIGNMENT)
    with path.open("wb") as file:
        file.write(struct.pack("<Q", len(header)) + header)
        for value in values:
            if value.numel():
                file.write(value.detach().cpu().contiguous().view(-1).view(torch.uint8).numpy().data)


def _name_of(dtype: torch.dtype) -> str:
    probe = safetensors.torch.save({"probe": torch.zeros(1, dtype=dtype)})
    ((_, entry),) = safetensors.deserialize(probe)  # type: ignore[no-untyped-call]
    return str(entry["dtype"])
