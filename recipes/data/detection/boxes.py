"""Image files with boxes: what the YOLO and VOC readers have in common."""

from __future__ import annotations

from collections.abc import Iterable
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from ..errors import DataError, warn_about
from ..holdout import divide
from ..images import ImageFiles
from ..scan import Scan
from ..source import Boxed, Splits

Corners = tuple[float, float, float, float]
"""Left, top, right and bottom, as fractions of the image."""


class Annotated(NamedTuple):
    path: str
    boxes: NDArray[np.float32]


def clipped(box: Corners, where: str, scan: Scan, *, rounding: float) -> Corners:
    """The part of a box that is inside the image. An excess of up to `rounding` is not worth telling."""
    left, top, right, bottom = (min(max(edge, 0.0), 1.0) for edge in box)
    if right <= left or bottom <= top:
        raise DataError(f"{where}: the box has no area inside the image. Correct it or delete it.")
    if min(box) < -rounding or max(box) > 1 + rounding:
        scan.note("Boxes cut back to the edge of their image", where)
    return left, top, right, bottom


def annotated(path: object, objects: Iterable[tuple[int, Corners]], scan: Scan) -> Annotated:
    rows = [(label, (x0 + x1) / 2, (y0 + y1) / 2, x1 - x0, y1 - y0) for label, (x0, y0, x1, y1) in objects]
    distinct = list(dict.fromkeys(rows))
    if len(distinct) < len(rows):
        scan.note("Images with a repeated box, which counts once", path)
    return Annotated(str(path), np.array(distinct, dtype=np.float32).reshape(-1, 5))


def detection_splits(
    parts: list[list[Annotated]],
    classes: list[str],
    *,
    shape: tuple[int, int],
    fraction: float,
    skipped: int,
    hint: str,
) -> Splits[Boxed]:
    """`parts` are the training and validation files, and `hint` says where boxes were looked for."""
    if parts[0] and not any(len(file.boxes) for file in parts[0]):
        raise DataError(f"None of the training images, such as {parts[0][0].path}, has a box. {hint}")
    if parts[1] and not any(len(file.boxes) for file in parts[1]):
        warn_about((file.path for file in parts[1]), "Validation images not used, since not one of them has a box")
        parts = [parts[0], []]
    # Backgrounds are a group of their own, so that a small validation split does not consist of them.
    train, val = divide(parts[0], parts[1], fraction, group=lambda file: min(len(file.boxes), 1))
    seen = {int(label) for file in train for label in file.boxes[:, 0]}
    warn_about((name for label, name in enumerate(classes) if label not in seen), "Classes with no training box")
    return Splits(ImageFiles(train, *shape), ImageFiles(val, *shape), classes, *shape, skipped)
