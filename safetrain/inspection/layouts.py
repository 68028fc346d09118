"""Which files make up each checkpoint under a path."""

from __future__ import annotations

import json
import os
import re
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from ..checkpoint import checkpoints, manifests, weight_files
from ..errors import CheckpointError
from . import distcp_files, safetensors_files, torch_files
from .contents import SavedCheckpoint

_SUFFIXES = (".pt", ".pth", ".ckpt", ".safetensors", ".bin", ".tar")
_ALSO_DATA = (".bin", ".tar")
_WEIGHTS = re.compile(r"((adapter_|pytorch_|diffusion_pytorch_)?model|.*-\d+-of-\d+)\.(safetensors|bin|pth?)")
_BESIDE = re.compile(r"(optimizer|optim|scaler)\.(pth?|bin)|safetrain\.state|trainer_state\.json")
_INDEX = ".index.json"
# Drafts, checkpoints that a run has set aside, shared frozen weights, and the failed steps kept for `reproduce`.
_PASSED_OVER = re.compile(r"\..*|(damaged|superseded)-\d+-.*|frozen-\w+\.safetensors|incidents|site-packages")


def find(path: Path) -> list[SavedCheckpoint]:
    """The checkpoints that a user means by `path`. If there is none, the one result has an `error`."""
    if not path.exists():
        return [SavedCheckpoint(path, error="There is no such file or folder. Check the path.")]
    if _is_shard(path) or path.name == distcp_files.METADATA:  # Alone, it says nothing.
        path = path.parent
    found = _in_folder(path, set()) if path.is_dir() else _unless_empty(_opened(path, [path]))
    none = "It holds no weights and no optimizer state. Name a checkpoint, or a run's folder."
    return found or [SavedCheckpoint(path, error=none)]


def _unless_empty(saved: SavedCheckpoint) -> list[SavedCheckpoint]:
    return [saved] if saved.error or saved.weights or saved.slots or saved.scales else []


def _in_folder(folder: Path, seen: set[Path]) -> list[SavedCheckpoint]:
    if folder.resolve() in seen:
        return []
    seen.add(folder.resolve())
    name = folder.resolve().name
    if (folder / checkpoints.STATE_FILE).is_file() or ("step-" in name and checkpoints.is_checkpoint(folder)):
        return [_opened(folder, None)]
    if any(map(_is_shard, folder.glob("*"))):
        return _unless_empty(_opened(folder, _files_among(folder.glob("*"))))
    if re.fullmatch(r"checkpoint-\d+", name):  # As transformers and diffusers write them. All of it belongs together.
        saved = _opened(folder, _files_among(folder.rglob("*")))
        if not saved.weights and saved.error is None:
            saved.error = "It has no weights from torch.save or safetensors. Its saving may have been cut short."
        return [saved]
    entries = [path for path in sorted(folder.glob("*")) if not _PASSED_OVER.fullmatch(path.name)]
    parts = list(filter(_is_part, entries)) if any(_WEIGHTS.fullmatch(path.name) for path in entries) else []
    found = []
    for path in entries:
        if path.is_dir():
            found += _in_folder(path, seen)
        elif path not in parts and _may_be_one(path):
            found += _unless_empty(_opened(path, [path]))
    if parts:
        found += _unless_empty(_opened(parts[0] if found and len(parts) == 1 else folder, parts))
    return found


def _files_among(entries: Iterable[Path]) -> list[Path]:
    """The files to load, of entries that all belong to one checkpoint."""
    paths = sorted(entries)
    metadata = [path.with_name(distcp_files.METADATA) for path in paths if _is_shard(path)]
    return metadata + [path for path in paths if _is_part(path) or _may_be_one(path)]


def _is_shard(path: Path) -> bool:
    return path.suffix == distcp_files.SUFFIX and not path.is_dir()


def _is_part(path: Path) -> bool:
    return path.is_file() and bool(_WEIGHTS.fullmatch(path.name) or _BESIDE.fullmatch(path.name) or _is_index(path))


def _may_be_one(path: Path) -> bool:
    if path.suffix not in _SUFFIXES or not path.is_file():
        return False
    return path.suffix not in _ALSO_DATA or (os.access(path, os.R_OK) and torch_files.is_torch_file(_head(path)))


def _is_index(path: Path) -> bool:
    return path.name.endswith((f".safetensors{_INDEX}", f".bin{_INDEX}"))


def _head(path: Path) -> bytes:
    with path.open("rb") as file:
        return file.read(32)


def _opened(path: Path, files: list[Path] | None) -> SavedCheckpoint:
    """Without `files`, it is a checkpoint of our Trainer, whose manifest lists them."""
    saved = SavedCheckpoint(path)
    file = path
    try:
        files = _files_of_ours(saved) if files is None else files
        for file in filter(_is_index, list(files)):
            files += [file.parent / shard for shard in json.loads(file.read_bytes())["weight_map"].values()]
        for file in dict.fromkeys(each for each in files if not _is_index(each)):
            saved.add(_load(file))
    except CheckpointError as error:
        saved.error = str(error)
    except OSError as error:
        saved.error = f"{file.name} cannot be opened: {error.strerror}."
    except Exception as error:  # Damaged bytes can make a parser raise anything.
        saved.error = f"{file.name} is cut short or damaged ({error}). Copy it again, or use another checkpoint."
    if any(file.name == "trainer_state.json" for file in files or ()):
        saved.resume = "trainer.train(resume_from_checkpoint={!r})"
    return saved


def _files_of_ours(saved: SavedCheckpoint) -> list[Path]:
    folder = saved.path
    saved.resume = "trainer.fit(..., resume={!r}). A recipe takes the same path as resume=PATH."
    saved.is_ours = True
    damage = manifests.damage(folder)
    if damage is not None:
        raise CheckpointError(f"It is damaged: {damage}.")
    manifest = manifests.read(folder)
    weights = weight_files.INDEX_FILE if manifest["layout"] == manifests.SHARDED else weight_files.FILE
    # A resume takes frozen weights from the model if their file is gone.
    frozen = [folder.parent / name for name in manifest["frozen"] if (folder.parent / name).exists()]
    return [folder / weights, *frozen, folder / checkpoints.STATE_FILE]


def _load(file: Path) -> Any:
    if file.name == "trainer_state.json":
        return {"global_step": json.loads(file.read_bytes())["global_step"]}
    if file.name == distcp_files.METADATA:
        return distcp_files.load(file)
    head = _head(file)
    if torch_files.is_torch_file(head):
        return torch_files.load(file)
    if head[8:9] == b"{" and head[5:8] == bytes(3):
        return safetensors_files.load(file)
    if head.startswith(b"version https://git-lfs"):
        raise CheckpointError(f"{file.name} is only a Git LFS pointer. Run: git lfs pull")
    if not head:
        raise CheckpointError(f"{file.name} is empty. The disk may have been full when it was written.")
    raise CheckpointError(f"{file.name} is no checkpoint: neither torch.save nor safetensors wrote it.")
