"""Random crops and flips that say where they looked, so that boxes can follow."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np
import torch.nn.functional as F
from torch import Tensor


class Window(NamedTuple):
    """The part of the old image that fills the new one, in fractions. In a mirror image `left` exceeds `right`."""

    left: float
    top: float
    right: float
    bottom: float


def random_view(image: Tensor, rng: np.random.Generator, *, jitter: float, flip: bool) -> tuple[Tensor, Window]:
    """Move each edge in or out by up to `jitter` of the size, which shifts, zooms and stretches at once."""
    size = image.shape[-1]
    most = (size - 1) // 2  # Opposite edges must not meet.
    left, right, top, bottom = (min(round(move * size), most) for move in rng.uniform(-jitter, jitter, 4).tolist())
    if left or right or top or bottom:
        image = F.pad(image, (-left, -right, -top, -bottom), value=-1.0)
        image = F.interpolate(image[None], size=size, mode="bilinear")[0]
    window = Window(left / size, top / size, 1 - right / size, 1 - bottom / size)
    if flip and rng.random() < 0.5:
        return image.flip(-1), window._replace(left=window.right, right=window.left)
    return image, window
