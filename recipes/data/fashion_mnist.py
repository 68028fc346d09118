"""Fashion-MNIST, or any data set in the same four IDX files."""

from __future__ import annotations

import os
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from .arrays import ArrayImages
from .download import fetch, is_intact
from .errors import DataError
from .files import Finder, child, children, contents
from .idx import read_idx
from .source import Labelled, Source, Splits, class_names, image_shape

URL = "http://fashion-mnist.s3-website.eu-central-1.amazonaws.com"
CLASSES = ("T-shirt/top", "Trouser", "Pullover", "Dress", "Coat", "Sandal", "Shirt", "Sneaker", "Bag", "Ankle boot")
SHA256 = {
    "train-images-idx3-ubyte": "c59f468a2f672dc815687fe0f83887768d799fd8a3f3276145d20f83aa44d888",
    "train-labels-idx1-ubyte": "bad3541b69d912435c50bb6ba87bec294ff4f6a2e1246121d8633921760443d9",
    "t10k-images-idx3-ubyte": "5b4141f0afbad91edebe8549f8fcffe087ea10ca49f1dbef5c9a5cd8815ce37b",
    "t10k-labels-idx1-ubyte": "0402a96d92fd2663957122ceb108a494c5af83dab82d92729df917d7dec38c34",
}


@dataclass(kw_only=True)
class FashionMnist(Source):
    """The official split, from `root`, or else downloaded from `url` into the user's cache."""

    url: str = URL
    classes: Sequence[str] | None = None

    def images(self, size: int | None = None, channels: int | None = None, labelled: bool = True) -> Splits[Labelled]:
        size, channels = image_shape(size, channels, natural=(28, 1))
        classes = class_names(self.classes) or list(CLASSES)
        files = self._download(_cache()) if self.root is None else self._from_root()
        train, val = (_read(images, labels, len(classes), size, channels) for images, labels in (files[:2], files[2:]))
        return Splits(train, val, classes, size, channels)

    def _from_root(self) -> list[Path]:
        root = self._root_folder("the folder of the four IDX files")
        folder = Finder().find(root, "FashionMNIST/raw") or child(root, "raw") or root  # torchvision's layout
        found = {name: _find(root, name) or _find(folder, name) for name in SHA256}
        if all(found.values()):
            return [file for file in found.values() if file]
        # Fill an empty folder or finish a download, but never mix our files with other data.
        if all(is_intact(entry, SHA256.get(entry.stem, "")) for entry in children(root)):
            return self._download(root)
        missing = ", ".join(name for name, file in found.items() if file is None)
        raise DataError(
            f"{root} lacks {missing} (plain or .gz); it holds {contents(root)}. "
            "Point data.root at the four IDX files, or leave it out to download them."
        )

    def _download(self, folder: Path) -> list[Path]:
        try:
            for name, sha256 in SHA256.items():
                fetch(f"{str(self.url).rstrip('/')}/{name}.gz", folder / f"{name}.gz", sha256)
        except DataError as error:
            fix = "Try again, name a mirror with data.url, or set data.root to a folder with the four IDX files."
            raise DataError(f"{error} {fix}") from None
        return [folder / f"{name}.gz" for name in SHA256]


def _cache() -> Path:
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "safetrain" / "fashion-mnist"


def _find(folder: Path, name: str) -> Path | None:
    dotted = name.replace("-idx", ".idx")  # the name stored inside MNIST's archives
    found = child(folder, name, dotted, f"{name}.gz", f"{dotted}.gz")
    return child(found, name, dotted) if found and found.is_dir() else found


def _read(image_file: Path, label_file: Path, classes: int, size: int, channels: int) -> ArrayImages:
    pixels = read_idx(image_file, 3)
    labels = read_idx(label_file, 1)
    if len(pixels) != len(labels):
        raise DataError(
            f"{image_file} has {len(pixels):,} images, but {label_file.name} has {len(labels):,} labels. "
            "Use files from the same data set."
        )
    if labels.max() >= classes:
        raise DataError(
            f"{label_file}: label {labels.max()} of image {labels.argmax()} is out of range for {classes} classes. "
            "Name all classes with data.classes."
        )
    return ArrayImages(pixels, labels.tolist(), white=255, size=size, channels=channels)
