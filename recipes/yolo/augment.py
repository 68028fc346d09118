"""The paper's augmentation, with boxes that follow the image."""

from __future__ import annotations

import numpy as np
import torch
from torch import Tensor

from ..common.augment import Window, random_view
from ..data import Boxed

LEAST_VISIBLE = 0.4


def augment(sample: Boxed, rng: np.random.Generator, *, jitter: float, flip: bool, exposure: float) -> Boxed:
    """Shift, zoom and flip; then change exposure and saturation by a factor of up to `exposure`."""
    image, boxes = sample
    image, window = random_view(image, rng, jitter=jitter, flip=flip)
    if exposure != 1:
        gain, saturation = (exposure ** rng.uniform(-1, 1, 2)).tolist()
        if len(image) > 1:
            image = torch.lerp(image.mean(0, keepdim=True), image, saturation)
        image = ((image + 1) * gain - 1).clamp(-1, 1)
    return image, seen_through(window, boxes)


def seen_through(window: Window, boxes: Tensor) -> Tensor:
    """The boxes in the window's coordinates and cut to it, without those that lie mostly outside."""
    rows = []
    for label, x, y, width, height in boxes.tolist():
        x, width, seen_across = _project(x, width, window.left, window.right)
        y, height, seen_down = _project(y, height, window.top, window.bottom)
        if seen_across * seen_down >= LEAST_VISIBLE:
            rows.append((label, x, y, width, height))
    return torch.tensor(rows, dtype=torch.float32).view(-1, 5)


def _project(centre: float, length: float, start: float, end: float) -> tuple[float, float, float]:
    """Along one axis: the new centre and length, and the share that is still visible."""
    centre = (centre - start) / (end - start)
    length = length / abs(end - start)
    low = max(centre - length / 2, 0.0)
    high = min(centre + length / 2, 1.0)
    return (low + high) / 2, high - low, (high - low) / length if high > low else 0.0
