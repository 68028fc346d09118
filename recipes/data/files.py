"""Finding files among the clutter that real folders collect."""

from __future__ import annotations

import os
import re
import unicodedata
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path

from PIL import Image

from .errors import DataError, examples, existing, log, warn_about

# Pillow goes by content and not by name, and hands some other formats (EPS) to outside programs.
IMAGE_FORMATS = ("JPEG", "PNG", "BMP", "GIF", "TIFF", "WEBP", "AVIF", "JPEG2000", "PPM")
IMAGE_SUFFIXES = tuple(each for each, kind in Image.registered_extensions().items() if kind in (*IMAGE_FORMATS, "MPO"))
VAL_NAMES = ("val", "valid", "validation", "test", "testing")  # best first

_CLUTTER = frozenset({"__macosx", "__pycache__", "@eadir", "$recycle.bin", "thumbs.db", "desktop.ini", "icon\r"})


def find_images(path: str | os.PathLike[str]) -> list[Path]:
    """The file itself, or all images in and below the folder, in a fixed order."""
    found = existing(path)
    if not found.is_dir():
        return [found]
    if images := only_images(walk(found)):
        return images
    raise no_images(found)


def no_images(folder: Path) -> DataError:
    return DataError(f"{folder} holds no images. Their names must end in {', '.join(IMAGE_SUFFIXES)}.")


def is_image(path: Path) -> bool:
    return path.suffix.lower() in IMAGE_SUFFIXES


def only_images(files: Iterable[Path], *, expected: tuple[str, ...] = ()) -> list[Path]:
    """The images among the files. The user hears of the rest, except those with an `expected` suffix."""
    files = list(files)
    others = (file for file in files if not is_image(file) and file.suffix.lower() not in expected)
    warn_about(others, "Files left out because they are not images of a supported type")
    return [file for file in files if is_image(file)]


def fold(name: str) -> str:
    """A name as macOS and Windows compare it, since data sets made there rely on that."""
    return unicodedata.normalize("NFC", name).casefold().replace("\xa0", " ")  # spreadsheets swap in this space


def children(folder: Path) -> list[Path]:
    """A folder's entries without hidden files and system clutter, in the same order on every machine."""
    try:
        names = [name for name in os.listdir(folder) if not name.startswith(".") and name.lower() not in _CLUTTER]
    except OSError as error:
        raise DataError(f"The folder {folder} cannot be read: {error.strerror}.") from None
    return [folder / name for name in sorted(names, key=lambda name: unicodedata.normalize("NFC", name))]


def child(folder: Path, *names: str) -> Path | None:
    """The entry with the first of these names that exists, in any letter case."""
    entries = {fold(entry.name): entry for entry in children(folder)} if folder.is_dir() else {}
    return next((entries[fold(name)] for name in names if fold(name) in entries), None)


def walk(folder: Path, _above: frozenset[Path] = frozenset()) -> Iterator[Path]:
    """All files in and below a folder. Links are followed, except back up the tree."""
    real = folder.resolve()
    if real in _above:
        return
    for entry in children(folder):
        if os.path.isdir(entry):
            yield from walk(entry, _above | {real})
        else:
            yield entry


def subfolders(folder: Path) -> list[Path]:
    return [entry for entry in children(folder) if os.path.isdir(entry)]


def unwrapped(folder: Path) -> Path:
    """Go down through the lone folders that unpacking an archive leaves around a data set."""
    inner = subfolders(folder)
    if len(inner) != 1 or inner[0].is_symlink() or not subfolders(inner[0]):
        return folder
    if any(is_image(entry) or entry.suffix.lower() in (".yaml", ".yml") for entry in children(folder)):
        return folder
    log.info("Reading %s, the only folder in %s.", inner[0].name, folder)
    return unwrapped(inner[0])


def split_folders(folder: Path) -> tuple[Path, Path] | None:
    """The training and validation folders, if there is such a pair: train and val, seg_train and seg_test."""
    folders = {fold(entry.name): entry for entry in subfolders(folder)}
    for name, train in folders.items():
        # Only a pair counts, since "train" alone may well be a class.
        twins = (re.sub("train(ing)?", word, name) for word in VAL_NAMES if "train" in name)
        if val := next((folders[twin] for twin in twins if twin in folders), None):
            warn_about((other for other in folders.values() if other not in (train, val)), "Folders not used")
            return train, val
    return None


class Finder:
    """Follows paths written on any system: either kind of slash, any letter case, any Unicode form."""

    def __init__(self) -> None:
        self._listings: dict[Path, dict[str, str]] = {}

    def find(self, base: Path, written: str) -> Path | None:
        path = Path(os.path.expanduser(written.replace("\\", "/"))) if "\0" not in written else None
        if path is None or os.path.exists(base / path):
            return path and base / path
        here = base
        for part in path.parts:
            here /= part if os.path.exists(here / part) else self._listing(here).get(fold(part), part)
        return here if os.path.exists(here) else None

    def first(self, written: Iterable[str], bases: Sequence[Path | None]) -> Path | None:
        """The first of the paths that exists below any of the bases."""
        return next(filter(None, (self.find(base, each) for each in written for base in bases if base)), None)

    def find_moved(self, base: Path, written: str) -> Path | None:
        """For a path from before the data set was moved to `base`: the longest ending of it that is in there."""
        parts = [part for part in re.split(r"[/\\]", written.rpartition("../")[2].rpartition("..\\")[2]) if part]
        own_name = fold(os.path.basename(os.path.abspath(base)))
        # What follows the folder's own name comes first, or a copy that was unpacked inside it would win.
        starts = [at + 1 for at, part in enumerate(parts[:-1]) if fold(part) == own_name]
        is_foreign = re.match(r"[/\\~]|[A-Za-z]:|\.\.[/\\]", written)
        starts = [*starts, *range(len(parts))] if is_foreign else [at for at in starts if at == 1]
        endings = ("/".join(parts[start:]) for start in starts)
        # Many folders are called "images", so that name alone does not stand for a split's.
        is_of_a_split = is_foreign and any(fold(part) in ("train", *VAL_NAMES) for part in parts[-2:-1])
        return self.first((each for each in endings if fold(each) != "images" or not is_of_a_split), [base])

    def _listing(self, folder: Path) -> dict[str, str]:
        if folder not in self._listings:
            entries = children(folder) if os.path.isdir(folder) else []
            self._listings[folder] = {fold(entry.name): entry.name for entry in entries}
        return self._listings[folder]


def is_within(path: Path, folder: Path) -> bool:
    """Judged by the names alone, so that a link inside the folder counts as inside."""
    return Path(os.path.abspath(path)).is_relative_to(os.path.abspath(folder))


def contents(folder: Path) -> str:
    """What is in a folder, for a message about what is not."""
    return examples((entry.name for entry in children(folder)), limit=6) or "nothing"
