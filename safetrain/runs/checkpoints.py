"""Checkpoints on disk: atomic, checksummed, and pruned only after a newer one is whole."""

from __future__ import annotations

import hashlib
import json
import logging
import os
import re
import shutil
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import safetensors
import safetensors.torch
from torch import Tensor

from ..errors import CheckpointError
from ..state.storage import load_tree, save_tree, storable

logger = logging.getLogger("safetrain")

FORMAT = 1
LAYOUT = "replicated"  # Every rank holds the whole model. A sharded layout would come with a new format.
_MANIFEST, _WEIGHTS, _STATE = "manifest.json", "model.safetensors", "state.safetensors"
_NAME = re.compile(r"step-(\d+)(?:-(\d+))?")


class Checkpoints:
    def __init__(self, folder: Path, keep: int) -> None:
        self._folder, self._keep = folder, keep

    def _listed(self) -> list[tuple[int, int, Path]]:
        """Step, edition and path, oldest first."""
        matches = ((_NAME.fullmatch(path.name), path) for path in self._folder.glob("step-*"))
        return sorted((int(match[1]), int(match[2] or 0), path) for match, path in matches if match)

    def save(self, step: int, weights: Mapping[str, Tensor], state: Any, *, best_step: int | None) -> Path:
        editions = [edition + 1 for saved, edition, _ in self._listed() if saved == step]
        path = self._folder / (f"step-{step:08d}" + (f"-{max(editions)}" if editions else ""))
        partial = self._folder / f".partial-{path.name}"
        try:
            self._sweep()
            partial.mkdir(parents=True)
            write_weights(weights, partial / _WEIGHTS)
            save_tree(state, partial / _STATE)
            files = {name: _digest(partial / name) for name in (_WEIGHTS, _STATE)}
            manifest = {"format": FORMAT, "layout": LAYOUT, "step": step, "files": files}
            (partial / _MANIFEST).write_text(json.dumps(manifest | {"sha256": _seal(manifest)}, indent=2))
            for written in (*partial.iterdir(), partial):
                flush_to_disk(written)
            partial.rename(path)
            flush_to_disk(self._folder)
        except (OSError, safetensors.SafetensorError) as error:
            shutil.rmtree(partial, ignore_errors=True)
            raise CheckpointError(
                f"The checkpoint of step {step} could not be written ({error}). Earlier ones are intact. "
                f"Free some space, or check the permissions of {self._folder}."
            ) from error
        self._prune(best_step)
        return path

    def _prune(self, best_step: int | None) -> None:
        newest_editions = {step: path for step, _, path in self._listed()}
        kept = {*list(newest_editions.values())[-self._keep :], newest_editions.get(best_step or -1)}
        for _, _, path in self._listed():
            if path not in kept:
                # Renamed first, so that a kill cannot leave half a checkpoint under a valid name.
                path.rename(self._folder / f".partial-{path.name}")
        self._sweep()

    def _sweep(self) -> None:
        for leftover in self._folder.glob(".partial-*"):
            shutil.rmtree(leftover, ignore_errors=True)

    def newest_whole(self, up_to: float) -> Path | None:
        """Damaged checkpoints on the way are named and set aside. If there are only damaged ones, that is an error."""
        damaged: list[tuple[Path, str]] = []
        for path in reversed([path for step, _, path in self._listed() if step <= up_to]):
            if (damage := _damage(path)) is not None:
                damaged.append((path, damage))
                continue
            for broken, why in damaged:
                aside = next(
                    p for n in range(10**6) if not (p := broken.with_name(f"damaged-{n}-{broken.name}")).exists()
                )
                logger.warning("Checkpoint %s is damaged: %s. It is kept as %s.", broken, why, aside.name)
                broken.rename(aside)
            return path
        if damaged:
            reasons = "; ".join(f"{path.name}: {why}" for path, why in damaged)
            raise CheckpointError(
                f"Every checkpoint in {self._folder} is damaged ({reasons}). Restore one, or choose a new output_dir."
            )
        return None


def load(path: Path) -> tuple[dict[str, Tensor], Any]:
    if not path.is_dir():
        raise CheckpointError(f"This rank cannot see {path}. Put output_dir on a file system that all nodes share.")
    return safetensors.torch.load_file(path / _WEIGHTS), load_tree(path / _STATE)


def write_weights(weights: Mapping[str, Tensor], path: Path) -> None:
    # Tied weights are stored under each of their names, so that a strict load_state_dict accepts the file.
    safetensors.torch.save_file({name: storable(w) for name, w in weights.items()}, path, metadata={"format": "pt"})


def flush_to_disk(path: Path) -> None:
    if os.name == "nt" and path.is_dir():
        return
    descriptor = os.open(path, os.O_RDWR if path.is_file() else os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def _digest(path: Path) -> dict[str, Any]:
    digest = hashlib.sha256()
    with path.open("rb") as file:
        while block := file.read(1 << 22):
            digest.update(block)
    return {"bytes": path.stat().st_size, "sha256": digest.hexdigest()}


def _seal(manifest: Mapping[str, Any]) -> str:
    return hashlib.sha256(json.dumps(manifest, sort_keys=True).encode()).hexdigest()


def _damage(path: Path) -> str | None:
    try:
        manifest = json.loads((path / _MANIFEST).read_bytes())
        is_newer = manifest["format"] > FORMAT
        seal = manifest.pop("sha256", None)
    except (OSError, ValueError, KeyError, TypeError):
        return f"{_MANIFEST} is missing or unreadable"
    if is_newer and seal != _seal(manifest | {"format": FORMAT}):  # Otherwise the number itself was altered.
        raise CheckpointError(
            f"{path} has format {manifest['format']}, from a newer safetrain; this one reads up to format {FORMAT}. "
            "Upgrade safetrain to resume it."
        )
    if seal != _seal(manifest):
        return f"{_MANIFEST} was altered"
    for name, expected in manifest["files"].items():
        try:
            found = _digest(path / name)
        except OSError:
            return f"{name} is missing or unreadable"
        if found["bytes"] != expected["bytes"]:
            return f"{name} has {found['bytes']} bytes instead of {expected['bytes']}"
        if found != expected:
            return f"{name} does not match its checksum"
    return None
