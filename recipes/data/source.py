"""What every source of data offers."""

from __future__ import annotations

import os
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Generic, TypeVar

from torch import Tensor
from torch.utils.data import Dataset

from .errors import DataError, existing, whole_number

MAX_SIZE = 4096
MAX_CLASSES = 10_000

T = TypeVar("T")
Labelled = tuple[Tensor, int]
"""A float32 CHW image in [-1, 1], and its class."""
Boxed = tuple[Tensor, Tensor]
"""An image, and float32 boxes [n, 5]: class, then centre x, centre y, width and height as fractions."""


class Samples(Dataset[T]):
    """A map-style data set that makes each sample when it is asked for."""

    def __len__(self) -> int:
        raise NotImplementedError

    def __iter__(self) -> Iterator[T]:
        return (self[index] for index in range(len(self)))


@dataclass(frozen=True)
class Splits(Generic[T]):
    """Training and held-out samples, and what a model must know to fit them."""

    train: Samples[T]
    val: Samples[T]
    classes: list[str]
    size: int
    channels: int
    skipped: int = 0


@dataclass(kw_only=True)
class Source:
    """Options only: nothing is read or checked until `images` or `detections` is called."""

    root: str | os.PathLike[str] | None = None

    def images(self, size: int | None = None, channels: int | None = None, labelled: bool = True) -> Splits[Labelled]:
        """Square images with one class each. `labelled=False` says that the classes will not be used."""
        raise DataError(
            "This recipe needs whole images, and this data holds boxes for a detector. "
            "Choose data=digits, data=fashion_mnist or data=folder."
        )

    def detections(self, size: int | None = None, channels: int | None = None) -> Splits[Boxed]:
        """Square images with any number of boxes each."""
        raise DataError(
            "This recipe needs boxes, and this data has none. Choose data=digit_scenes, data=yolo or data=voc."
        )

    def _existing_root(self, expected: str) -> Path:
        if self.root is None or self.root == "":
            raise DataError(f"data.root is not set. Add data.root=PATH, where PATH is {expected}.")
        return existing(self.root)

    def _root_folder(self, expected: str) -> Path:
        root = self._existing_root(expected)
        if not root.is_dir():
            raise DataError(f"data.root={root} is a file. It must be {expected}; unpack an archive first.")
        return root

    def _refuse_root(self) -> None:
        if self.root is not None:
            raise DataError(
                f"The built-in digits read no files, so data.root={self.root} would be ignored. "
                "Say what it holds: data=folder, data=fashion_mnist, data=yolo or data=voc."
            )


def image_shape(size: int | None, channels: int | None, natural: tuple[int, int]) -> tuple[int, int]:
    """The checked size and channels, with the source's natural ones in place of None."""
    size = natural[0] if size is None else size
    channels = natural[1] if channels is None else channels
    check_shape(size, channels)
    return size, channels


def check_shape(size: int, channels: int) -> None:
    whole_number("The image size", size, 1, MAX_SIZE)
    if not isinstance(channels, int) or channels not in (1, 3):
        raise DataError(f"channels must be 1 (grey) or 3 (colour), not {channels!r}.")


def class_names(names: object) -> list[str] | None:
    """The checked `classes` option."""
    if names is None:
        return None
    if (
        not isinstance(names, Iterable)
        or isinstance(names, str | Mapping)
        or not (found := [str(name) for name in names])
    ):
        raise DataError(f"data.classes must be a list of names, such as data.classes=[cat,dog], not {names!r}.")
    if twice := [name for name, count in Counter(found).items() if count > 1]:
        raise DataError(f"data.classes has {twice[0]!r} more than once. Give each class its own name.")
    return found
