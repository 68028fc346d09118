"""Reads the weights that a run starts from, wherever the user points."""

from __future__ import annotations

import json
import pickle
from collections.abc import Mapping
from pathlib import Path

import safetensors
import torch
from torch import Tensor

from ..errors import CheckpointError, missing_folder
from . import checkpoints, weight_files

_INDEX = "model.safetensors.index.json"  # save_pretrained splits a large model, and lists the parts here.
_WHAT_WORKS = "Name a run folder, a checkpoint, a folder with model.safetensors, or a file that holds a state dict."


def read_weights(path: Path, model_weights: Mapping[str, Tensor]) -> tuple[Path, dict[str, Tensor], dict[str, str]]:
    """Where the weights were found, the weights, and the digests of frozen ones that were saved without values."""
    if not path.exists():
        raise missing_folder("init_from", path)
    try:
        if path.is_file():
            return path, *(weight_files.read(path) if path.suffix == ".safetensors" else (_torch_file(path), {}))
        if not checkpoints.is_checkpoint(path) and (path / weight_files.FILE).is_file():
            return read_weights(path / weight_files.FILE, model_weights)
        if (path / _INDEX).is_file():
            parts = sorted(set(json.loads((path / _INDEX).read_bytes())["weight_map"].values()))
            return path, {name: w for part in parts for name, w in weight_files.read(path / part)[0].items()}, {}
        if (checkpoint := checkpoints.find(path)) is not None:
            return checkpoint, *weight_files.of_checkpoint(checkpoint, model_weights)
    except (OSError, EOFError, KeyError, RuntimeError, json.JSONDecodeError, safetensors.SafetensorError) as error:
        raise CheckpointError(
            f"init_from: {path} cannot be read ({type(error).__name__}: {error}). {_WHAT_WORKS}"
        ) from error
    raise CheckpointError(f"init_from: {path} holds no weights. {_WHAT_WORKS}")


def _torch_file(path: Path) -> dict[str, Tensor]:
    try:
        saved = torch.load(path, map_location="cpu", weights_only=True)
    except (pickle.UnpicklingError, IndexError, UnicodeDecodeError) as error:
        raise CheckpointError(f"init_from: {path} holds more than tensors, or none. {_WHAT_WORKS}") from error
    weights = {name: w for name, w in saved.items() if isinstance(w, Tensor)} if isinstance(saved, Mapping) else {}
    if not weights:
        raise CheckpointError(f"init_from: {path} is no state dict. Save model.state_dict() to a file of its own.")
    return weights
