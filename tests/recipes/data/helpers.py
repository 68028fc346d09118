"""Small data sets, written the way their tools write them."""

from pathlib import Path

import numpy as np
from PIL import Image


def write(path: Path, content: str | bytes) -> Path:
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(content.encode() if isinstance(content, str) else content)
    return path


def picture(size=(40, 20)) -> Image.Image:
    """Four greys in four quarters, so that every turn and mirror looks different."""
    quarters = Image.fromarray(np.array([[0, 85], [170, 255]], dtype=np.uint8))
    return quarters.resize(size, Image.Resampling.NEAREST).convert("RGB")


def save(path: Path, image: Image.Image | None = None, *, turn: int | None = None, **options) -> Path:
    path.parent.mkdir(parents=True, exist_ok=True)
    if turn:
        options["exif"] = Image.Exif()
        options["exif"][0x0112] = turn
    (image or picture()).save(path, **options)
    return path


def stems(samples) -> list[str]:
    return [Path(file.path).stem for file in samples.files]


def boxes_by_stem(splits) -> dict[str, list[list[float]]]:
    return {
        stem: boxes.double().round(decimals=4).tolist()
        for part in (splits.train, splits.val)
        for stem, (_, boxes) in zip(stems(part), part, strict=True)
    }
