"""Detections drawn on their image."""

from __future__ import annotations

from collections.abc import Sequence

from PIL import Image, ImageDraw

from ..common.pictures import caption
from .boxes import Detections


def draw(picture: Image.Image, found: Detections, classes: Sequence[str], min_score: float = 0.0) -> Image.Image:
    picture = picture.convert("RGB")
    line = max(2, picture.width // 300)
    # Worst first, so that the best caption ends on top.
    for corners, score, label in reversed(list(zip(*(part.tolist() for part in found), strict=True))):
        if score >= min_score:
            left, top, right, bottom = (edge * side for edge, side in zip(corners, 2 * picture.size, strict=True))
            colour = f"hsl({label * 137 % 360}, 90%, 65%)"  # Steps of the golden angle keep classes apart.
            ImageDraw.Draw(picture).rectangle((left, top, right, bottom), outline=colour, width=line)
            caption(picture, f"{classes[label]} ({score:.0%})", colour, (left, top))
    return picture
