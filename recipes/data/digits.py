"""The handwritten digits that come with scikit-learn, alone and composed into scenes."""

from __future__ import annotations

from dataclasses import dataclass
from functools import cache

import numpy as np
from numpy.typing import NDArray

from .arrays import ArrayImages
from .errors import whole_number
from .scenes import Scenes
from .source import MAX_SIZE, Boxed, Labelled, Source, Splits, image_shape

WHITE = 16
CLASSES = "0123456789"

_Part = tuple[NDArray[np.uint8], list[int]]


@dataclass(kw_only=True)
class Digits(Source):
    """1,797 real 8 x 8 digits, of which a fixed fifth of each class is held out."""

    def images(self, size: int | None = None, channels: int | None = None, labelled: bool = True) -> Splits[Labelled]:
        self._refuse_root()
        size, channels = image_shape(size, channels, natural=(8, 1))
        train, val = (ArrayImages(*part, white=WHITE, size=size, channels=channels) for part in _split_digits())
        return Splits(train, val, list(CLASSES), size, channels)

    def detections(self, size: int | None = None, channels: int | None = None) -> Splits[Boxed]:
        return DigitScenes(root=self.root).detections(size, channels)


@dataclass(kw_only=True)
class DigitScenes(Source):
    """Scenes of a few digits each. The validation scenes show only held-out digits."""

    train_scenes: int = 20_000
    val_scenes: int = 400
    max_digits: int = 3

    def detections(self, size: int | None = None, channels: int | None = None) -> Splits[Boxed]:
        self._refuse_root()
        size, channels = image_shape(size, channels, natural=(64, 1))
        whole_number("The size of a scene", size, 16, MAX_SIZE)
        whole_number("data.max_digits", self.max_digits, 1, 10)
        counts = (
            whole_number("data.train_scenes", self.train_scenes, 1),
            whole_number("data.val_scenes", self.val_scenes, 1),
        )
        train, val = (
            Scenes(pixels / WHITE, labels, counts[part], seed=part, most=self.max_digits, size=size, channels=channels)
            for part, (pixels, labels) in enumerate(_split_digits())
        )
        return Splits(train, val, list(CLASSES), size, channels)


@cache
def _split_digits() -> tuple[_Part, _Part]:
    from sklearn.datasets import load_digits  # slow to import, and no other source needs it

    digits = load_digits()
    pixels = digits.images.astype(np.uint8)
    labels = digits.target
    # Every fifth of each class: no random numbers, so no library release can move the split.
    held = np.zeros(len(labels), dtype=bool)
    for digit in range(len(CLASSES)):
        held[np.flatnonzero(labels == digit)[2::5]] = True
    return (pixels[~held], labels[~held].tolist()), (pixels[held], labels[held].tolist())
