"""Detection scenes, composed on demand from small grey glyphs."""

from __future__ import annotations

import random

import numpy as np
import torch
from numpy.typing import NDArray
from PIL import Image

from .source import Boxed, Samples

HEIGHTS = (0.22, 0.45)  # of a glyph, as a fraction of the scene
STRETCH = (0.9, 1.2)
PLACING_TRIES = 10

_Rectangle = tuple[int, int, int, int]  # left, top, width, height


class Scenes(Samples[Boxed]):
    """Scene `i` is always the same: one to `most` glyphs that do not touch, each with a box around its ink."""

    def __init__(
        self,
        glyphs: NDArray[np.floating],
        labels: list[int],
        count: int,
        *,
        seed: int,
        most: int,
        size: int,
        channels: int,
    ) -> None:
        self._glyphs = [_cropped_to_ink(glyph) for glyph in glyphs]
        self._labels = labels
        self._count = count
        self._seed = seed
        self._most = most
        self._size = size
        self._channels = channels

    def __len__(self) -> int:
        return self._count

    def __getitem__(self, index: int) -> Boxed:
        rng = random.Random(self._seed << 40 | range(self._count)[index])
        size = self._size
        canvas = np.full((self._channels, size, size), -1, dtype=np.float32)
        boxes = []
        for choice, (left, top, width, height) in self._layout(rng):
            glyph = self._glyphs[choice].resize((width, height), Image.Resampling.BILINEAR)
            canvas[:, top : top + height, left : left + width] = np.asarray(glyph)
            centre = (left + width / 2) / size, (top + height / 2) / size
            boxes.append((self._labels[choice], *centre, width / size, height / size))
        return torch.from_numpy(canvas), torch.from_numpy(np.array(boxes, dtype=np.float32))

    def _layout(self, rng: random.Random) -> list[tuple[int, _Rectangle]]:
        placed: list[tuple[int, _Rectangle]] = []
        for _ in range(rng.randint(1, self._most)):
            choice = rng.randrange(len(self._glyphs))
            for _ in range(PLACING_TRIES):
                place = self._propose(self._glyphs[choice], rng)
                if not any(_touch(place, other) for _, other in placed):
                    placed.append((choice, place))
                    break
        return placed

    def _propose(self, glyph: Image.Image, rng: random.Random) -> _Rectangle:
        height = round(rng.uniform(*HEIGHTS) * self._size)
        width = max(2, round(height * rng.uniform(*STRETCH) * glyph.width / glyph.height))
        return rng.randint(0, self._size - width), rng.randint(0, self._size - height), width, height


def _cropped_to_ink(glyph: NDArray[np.floating]) -> Image.Image:
    # Faint edge pixels do not count, or a box's edge would be one that no model can see.
    rows, columns = np.nonzero(glyph > 0.2)
    ink = glyph[rows.min() : rows.max() + 1, columns.min() : columns.max() + 1]
    return Image.fromarray((ink * 2 - 1).astype(np.float32))


def _touch(a: _Rectangle, b: _Rectangle) -> bool:
    return all(a[axis] <= b[axis] + b[axis + 2] and b[axis] <= a[axis] + a[axis + 2] for axis in (0, 1))
