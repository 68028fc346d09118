"""One YOLO label file: a line of `class cx cy w h` per box."""

from __future__ import annotations

import re
from pathlib import Path

from ..errors import DataError, counted, quoted
from ..scan import Scan
from ..source import MAX_CLASSES
from ..text import MAX_ANNOTATION_BYTES, number, read_lines
from .boxes import Corners, clipped

# Exporters overshoot 0 and 1 a little. Much more is not a fraction at all.
SLACK = 0.05


def read_labels(path: Path, classes: list[str] | None, scan: Scan, *, keypoints: bool) -> list[tuple[int, Corners]]:
    """With `keypoints`, the numbers after a box are a pose; without, a long line is an outline."""
    objects = []
    for line, text in read_lines(path, MAX_ANNOTATION_BYTES):
        where = f"{path}, line {line}"
        if fields := _fields(text.partition("#")[0]):
            label = _class(fields[0], classes, where)
            values = [number(field, where) for field in fields[1 : 5 if keypoints else None]]
            box = _corners(values, text, where, scan)
            objects.append((label, clipped(box, where, scan, rounding=1e-3)))
    return objects


def _fields(text: str) -> list[str]:
    # A comma is a decimal one only where something else already separates the fields.
    fields = [field for part in re.split(r"[\s;]+", text) if (field := part.strip(","))]
    return fields if len(fields) >= 5 else [field for field in re.split(r"[\s;,]+", text) if field]


def _class(field: str, classes: list[str] | None, where: str) -> int:
    if not re.match(r"[-+.\d]", field):
        raise DataError(f"{where}: the class is {quoted(field)}, but must be its number, counted from 0.")
    value = number(field, where)
    count = len(classes) if classes else MAX_CLASSES
    if value.is_integer() and 0 <= value < count:
        return int(value)
    fix = "Correct the line or add the class's name." if classes else "Correct the line."
    raise DataError(f"{where}: class {value:g} is out of range; classes are whole numbers from 0 to {count - 1}. {fix}")


def _corners(values: list[float], text: str, where: str, scan: Scan) -> Corners:
    if len(values) < 4 or len(values) % 2:
        count = counted(len(values) + 1, "value")
        extra = " Remove the confidence or track number." if len(values) == 5 else ""
        raise DataError(f"{where}: {quoted(text)} has {count}, not the 5 of 'class cx cy w h'.{extra}")
    if max(values) > 1 + SLACK:
        raise DataError(
            f"{where}: {max(values):g} looks like pixels, but coordinates must be fractions from 0 to 1. "
            "Divide them by the image's width and height."
        )
    if min(values) < -SLACK:
        raise DataError(f"{where}: {min(values):g} is negative, but coordinates must be fractions from 0 to 1.")
    if len(values) > 4:
        scan.note("Outlines replaced by the box around them", where)
        return min(values[::2]), min(values[1::2]), max(values[::2]), max(values[1::2])
    x, y, width, height = values
    return x - width / 2, y - height / 2, x + width / 2, y + height / 2
