"""Checkpoints on disk: atomic, checksummed, and pruned only after a newer one is whole."""

from __future__ import annotations

import contextlib
import itertools
import logging
import math
import re
import shutil
from collections.abc import Collection, Iterator, Mapping
from pathlib import Path
from typing import Any

import safetensors

from ..errors import CheckpointError
from ..state.files import flush_to_disk, replacing
from ..state.storage import load_tree
from . import manifests, weight_files
from .disk_space import DiskFull, is_for_want_of_space

logger = logging.getLogger("safetrain")

FOLDER = "checkpoints"
STATE_FILE = "state.safetensors"
RESCUED = "rescued-"
"""In front of the name of a checkpoint that is not exact, and that `resume=True` passes over for one that is."""
_DRAFT = ".partial-"
_NAME = re.compile(r"step-(\d+)(?:-(\d+))?")


class Checkpoints:
    """A run's folder of checkpoints. It names them, publishes each one whole, and prunes the old ones.

    A checkpoint is made in three moves: `draft` gives a hidden folder, any number of processes write files into it,
    and `publish` seals them and gives the folder its name.
    """

    def __init__(self, folder: Path) -> None:
        self.folder = folder

    def listed(self, prefix: str = "") -> dict[Path, int]:
        """Each checkpoint's step, oldest first. A `prefix` picks those that have it in front of their name."""
        numbers = {path: _numbers_in(path.name.removeprefix(prefix)) for path in self.folder.glob(f"{prefix}step-*")}
        return {path: each[0] for each, path in sorted((each, path) for path, each in numbers.items() if each)}

    def next_name(self, step: int) -> str:
        """The name that a new checkpoint of `step` gets."""
        editions = [_numbers_in(path.name)[1] for path, saved in self.listed().items() if saved == step]
        return f"step-{step:08d}" + (f"-{editions[-1] + 1}" if editions else "")

    def newest_of_each_step(self) -> dict[int, str]:
        return {step: path.name for path, step in self.listed().items()}

    def later_than(self, checkpoint: Path) -> list[Path]:
        """Those that were made after it. If it has been renamed or set aside, those of its step count too."""
        listed = self.listed()
        if self.folder / checkpoint.name in listed:
            return [path for path in listed if _numbers_in(path.name) > _numbers_in(checkpoint.name)]
        return [path for path, step in listed.items() if step >= manifests.read(checkpoint)["step"]]

    @contextlib.contextmanager
    def draft(self, name: str) -> Iterator[Path]:
        """An empty folder for the checkpoint's files. It is removed again unless it has been published."""
        draft = self.folder / f"{_DRAFT}{name}"
        try:
            with self.writing(name):
                self._sweep()
                draft.mkdir(parents=True)
                yield draft
        finally:
            shutil.rmtree(draft, ignore_errors=True)

    @contextlib.contextmanager
    def writing(self, name: str) -> Iterator[None]:
        """Turns a failure to write into a CheckpointError."""
        try:
            yield
        except (OSError, safetensors.SafetensorError) as error:
            if is_for_want_of_space(error, self.folder):
                message = f"The checkpoint {name} could not be written ({error}). Free some space for {self.folder}."
                raise DiskFull(message) from error
            raise CheckpointError(
                f"The checkpoint {name} could not be written ({error}). Earlier ones are intact. "
                f"Free some space, or check the permissions of {self.folder}."
            ) from error

    def publish(self, draft: Path, entries: Mapping[str, Any]) -> None:
        """Write the manifest, and give the draft its name.

        `entries["files"]` may bring the checksums of files that other processes wrote. The rest are computed here.
        """
        known = entries.get("files", {})
        files = {path.name: known.get(path.name) or manifests.checksum(path) for path in sorted(draft.iterdir())}
        manifests.write(draft, {**entries, "files": {**known, **files}})
        self._rename_whole(draft)

    def _rename_whole(self, draft: Path) -> None:
        for written in (*draft.iterdir(), draft):
            flush_to_disk(written)
        draft.rename(self.folder / draft.name.removeprefix(_DRAFT))
        flush_to_disk(self.folder)

    def copy_in(self, checkpoint: Path) -> Path:
        """Make a checkpoint from elsewhere one of this run's, with the frozen weights that it shares."""
        manifest = manifests.read(checkpoint)
        name = name_of(checkpoint)
        if not (self.folder / name).exists():
            with self.draft(name) as draft:
                for file in manifest["frozen"]:
                    if (checkpoint.parent / file).is_file() and not (self.folder / file).exists():
                        with replacing(self.folder / file) as partial:
                            shutil.copyfile(checkpoint.parent / file, partial)
                for file in (*manifest["files"], manifests.FILE):
                    shutil.copyfile(checkpoint / file, draft / file)
                self._rename_whole(draft)
        return self.folder / name

    def set_aside(self, paths: Collection[Path], label: str) -> str:
        """Rename checkpoints so that they are neither used nor pruned. Return the prefix that their names got."""
        prefixes = (f"{label}-{number}-" for number in itertools.count())
        prefix = next(each for each in prefixes if not any(self.folder.glob(f"{each}*")))
        for path in paths:
            path.rename(path.with_name(prefix + path.name))
        return prefix

    def prune(self, keep: int, spared: Collection[str | None]) -> None:
        """Keep the newest `keep` steps and the checkpoints named in `spared`, and the frozen weights that they use."""
        newest = self.newest_of_each_step()
        kept = {*list(newest.values())[-keep:], *spared}
        overtaken = [path for path, step in self.listed(RESCUED).items() if step <= max(newest, default=-1)]
        self.remove([*(path for path in self.listed() if path.name not in kept), *overtaken])

    def give_up_one(self, spared: Collection[str | None], *, even_the_newest: bool) -> str | None:
        """Delete the checkpoint that is worth least, and return its name. A whole one and those `spared` remain."""
        own = list(self.listed())
        candidates = [
            *sorted(self.folder.glob("damaged-*-step-*")),
            *own[:-1],
            *sorted(self.folder.glob("superseded-*-step-*")),
            *self.listed(RESCUED),
            *(own[-1:] if even_the_newest else ()),
        ]
        for path in candidates:
            others = (other for other in reversed(own) if other != path)
            if path.name not in spared and any(manifests.damage(other) is None for other in others):
                self.remove([path])
                return path.name
        return None

    def remove(self, paths: Collection[Path]) -> None:
        """Delete checkpoints, and the frozen weights that no other uses."""
        for path in paths:
            # Renamed first, so that a kill cannot leave half a checkpoint under a valid name.
            path.rename(self.folder / f"{_DRAFT}{path.name}")
        self._sweep()
        unused = {path.name for path in self.folder.glob(weight_files.SHARED_FILES)}
        for manifest in self.folder.glob(f"*/{manifests.FILE}") if unused else ():
            with contextlib.suppress(OSError, ValueError, TypeError):
                unused -= set(manifests.read(manifest.parent)["frozen"])
        for name in unused:
            (self.folder / name).unlink()

    def _sweep(self) -> None:
        for leftover in self.folder.glob(f"{_DRAFT}*"):
            if leftover.is_file():
                leftover.unlink()
            shutil.rmtree(leftover, ignore_errors=True)

    def newest_whole(self, up_to: float = math.inf, *, is_ours: bool = True) -> Path | None:
        """Damaged checkpoints on the way are named, and set aside if the folder is ours. Only such is an error."""
        damaged: list[tuple[Path, str]] = []
        for path in reversed([path for path, step in self.listed().items() if step <= up_to]):
            if (damage := manifests.damage(path)) is not None:
                damaged.append((path, damage))
                continue
            prefix = self.set_aside([broken for broken, _ in damaged], "damaged") if is_ours and damaged else ""
            for broken, why in damaged:
                logger.warning("Checkpoint %s is damaged: %s. It is kept as %s.", broken, why, prefix + broken.name)
            return path
        if damaged:
            reasons = "; ".join(f"{path.name}: {why}" for path, why in damaged)
            raise CheckpointError(
                f"Every checkpoint in {self.folder} is damaged ({reasons}). Restore one, or choose a new output_dir."
            )
        return None


def _numbers_in(name: str) -> tuple[int, ...]:
    """The step and the edition, or nothing if it is no checkpoint's name."""
    match = _NAME.fullmatch(name)
    return () if match is None else (int(match[1]), int(match[2] or 0))


def name_of(checkpoint: Path) -> str:
    """The name that a checkpoint was given, whatever its folder is called now."""
    manifest = manifests.read(checkpoint)
    is_unchanged = _NAME.fullmatch(checkpoint.name)
    return manifest["name"] or (checkpoint.name if is_unchanged else f"step-{manifest['step']:08d}")


def best_named_by(checkpoint: Path) -> str | None:
    """The name of the checkpoint that was the best when `checkpoint` was written."""
    manifest = manifests.read(checkpoint)
    if manifest["format"] > 1:
        return manifest["best"]  # type: ignore[no-any-return]
    step = load_tree(checkpoint / STATE_FILE)["totals"]["best_step"]
    return Checkpoints(checkpoint.parent).newest_of_each_step().get(step)


def is_checkpoint(path: Path) -> bool:
    """Whether `path` is a checkpoint's own folder, whole or not."""
    return (path / manifests.FILE).is_file() or (path / STATE_FILE).is_file()


def find(path: Path) -> Path | None:
    """The checkpoint that a user means by `path`: itself, or a run's newest whole one. Nothing there is changed."""
    if not is_checkpoint(path):
        return Checkpoints(path / FOLDER if (path / FOLDER).is_dir() else path).newest_whole(is_ours=False)
    if (damage := manifests.damage(path)) is not None:
        raise CheckpointError(f"The checkpoint {path} is damaged: {damage}. Name another one, or the run's folder.")
    return path
