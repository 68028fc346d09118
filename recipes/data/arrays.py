"""Small grey images that come as one array of bytes."""

from __future__ import annotations

import numpy as np
import torch
from numpy.typing import NDArray
from PIL import Image

from .source import Labelled, Samples


class ArrayImages(Samples[Labelled]):
    """Keeps the bytes, and scales and resizes one image at a time. `white` is the value of a full pixel."""

    def __init__(self, pixels: NDArray[np.uint8], labels: list[int], *, white: int, size: int, channels: int) -> None:
        self._pixels = pixels
        self._labels = labels
        self._levels = np.linspace(-1, 1, white + 1, dtype=np.float32)
        self._size = size
        self._channels = channels

    def __len__(self) -> int:
        return len(self._labels)

    def __getitem__(self, index: int) -> Labelled:
        plane = self._levels[self._pixels[index]]
        if plane.shape != (self._size, self._size):
            plane = np.asarray(Image.fromarray(plane).resize((self._size, self._size), Image.Resampling.BILINEAR))
        return torch.from_numpy(plane[None].repeat(self._channels, axis=0)), self._labels[index]
