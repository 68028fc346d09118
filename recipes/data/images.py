"""Decoding an image file into what a person sees in a viewer."""

from __future__ import annotations

import os
import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from PIL import ExifTags, Image, ImageOps, UnidentifiedImageError
from PIL.JpegImagePlugin import JpegImageFile
from torch import Tensor

from .errors import DataError
from .files import IMAGE_FORMATS
from .scan import Scan
from .source import Samples, T, check_shape

MAX_PIXELS = 80_000_000

_START_OF_SCAN = b"\xff\xda"
_END_OF_IMAGE = b"\xff\xd9"
# A JPEG's data may end in a zero byte or two by chance.
_BLANK_END = bytes(8)
# A WebP of one flat colour ends in a zero byte for each 10,000 pixels. Ten times that is suspect.
_PIXELS_PER_ZERO = 1000
_FEWEST_ZEROS = 256


def read_image(path: str | os.PathLike[str], size: int, channels: int) -> Tensor:
    """The image upright and stretched to `size` x `size`, as a float32 CHW tensor in [-1, 1]."""
    check_shape(size, channels)
    with _opened(Path(path)) as file:
        # A JPEG can be decoded at a fraction of its size, which is most of the cost of a photo.
        file.draft(None, (4 * size, 4 * size))
        image = _decoded(file)
        if image.mode != "F":
            image = image.convert("L" if channels == 1 else "RGB")
        image = _upright(image, _orientation(file))
    pixels = np.asarray(image.resize((size, size), Image.Resampling.BILINEAR), dtype=np.float32)
    planes = np.broadcast_to(pixels.reshape(size, size, -1).transpose(2, 0, 1), (channels, size, size)).copy()
    return torch.from_numpy(planes / np.float32(127.5) - np.float32(1))


@dataclass
class ImageFiles(Samples[tuple[Tensor, T]]):
    """Each file's `path` with its class or boxes. The pixels are read when a sample is asked for."""

    files: Sequence[tuple[str, Any]]
    size: int
    channels: int

    def __len__(self) -> int:
        return len(self.files)

    def __getitem__(self, index: int) -> tuple[Tensor, Any]:
        path, target = self.files[index]
        return read_image(path, self.size, self.channels), target if isinstance(target, int) else torch.tensor(target)

    def file_of(self, index: int) -> str:
        """The Trainer names it in an incident."""
        return self.files[index][0]


class Frame(NamedTuple):
    """An image's upright size, and the EXIF orientation that makes it upright."""

    width: int
    height: int
    turn: int


def check_image(path: Path, scan: Scan) -> Frame:
    """Decode the image, since a header says nothing of a file that is cut off."""
    with _opened(path) as file:
        width, height = file.size
        file.draft(None, (1, 1))
        _note_losses(file, _decoded(file), path, scan)
        if file.format == "TIFF":  # Pillow turns these itself while it loads them
            width, height = file.size
        turn = _orientation(file)
    return Frame(height, width, turn) if turn >= 5 else Frame(width, height, turn)


def _note_losses(file: Image.Image, decoded: Image.Image, path: Path, scan: Scan) -> None:
    if file.format != "MPO" and getattr(file, "is_animated", False):  # an MPO's other frames are previews
        scan.note("Images with several frames, of which only the first is used", path)
    if file.has_transparency_data and np.asarray(file.convert("RGBA").getchannel("A")).min() < 255:
        scan.note("Images whose transparent parts are shown as white", path)
    if file.mode.startswith("I") and np.asarray(decoded).max() <= 16:
        scan.note("16-bit images that are nearly black, since 65535 counts as white", path)
    # These formats have no end marker that would settle it.
    zeros = bytes(max(_FEWEST_ZEROS, file.width * file.height // _PIXELS_PER_ZERO))
    if file.format in ("WEBP", "AVIF") and _ends_in(path, zeros):
        raise ValueError("it ends in zeros, as an unfinished download does; if it looks whole, save it as PNG")


def _ends_in(path: Path, ending: bytes) -> bool:
    with path.open("rb") as file:
        file.seek(max(0, path.stat().st_size - len(ending)))
        return file.read() == ending


def _is_unfinished(file: JpegImageFile, path: Path) -> bool:
    """The decoder takes zeros for pixels. Cameras pad whole files with zeros too, but after the end marker."""
    if not _ends_in(path, _BLANK_END):
        return False
    raw = path.read_bytes()
    start = 0
    for _, metadata in file.applist:  # A thumbnail in there has markers of its own.
        start = raw.find(metadata, start) + len(metadata)
    return raw.find(_END_OF_IMAGE, raw.find(_START_OF_SCAN, start)) < 0


@contextmanager
def _opened(path: Path) -> Iterator[Image.Image]:
    if not os.path.isfile(path):
        raise DataError(f"{path}: there is no such image file.")
    try:
        with warnings.catch_warnings():
            # Pillow warns of damaged metadata, which is harmless here, and of sizes that we refuse anyway.
            warnings.simplefilter("ignore")
            with Image.open(path, formats=[name for name in IMAGE_FORMATS if name in Image.OPEN]) as file:
                if file.width * file.height > MAX_PIXELS:
                    raise Image.DecompressionBombError
                if isinstance(file, JpegImageFile) and _is_unfinished(file, path):
                    raise ValueError("it ends in zeros, as an unfinished download does")
                yield file
    except Image.DecompressionBombError:
        raise DataError(f"{path}: the image has more than {MAX_PIXELS:,} pixels. Scale it down.") from None
    except UnidentifiedImageError:
        cause = "not an image of a supported type, or a corrupt one" if path.stat().st_size else "empty"
        raise DataError(f"{path}: the file is {cause}. Save it again as PNG or JPEG.") from None
    except Exception as error:  # damaged files make the decoders raise nearly every built-in error
        raise DataError(f"{path}: the image cannot be read ({error}). Replace the file.") from None


def _orientation(file: Image.Image) -> int:
    try:
        turn = file.getexif().get(ExifTags.Base.Orientation)
    except Exception:  # viewers show an image with broken EXIF as it is stored
        return 1
    return int(turn) if turn and turn in range(2, 9) else 1


def _upright(image: Image.Image, turn: int) -> Image.Image:
    image.info.clear()  # exif_transpose rewrites the metadata, which fails on the odd tags of some cameras.
    image.getexif()[ExifTags.Base.Orientation] = turn
    ImageOps.exif_transpose(image, in_place=True)
    return image


def _decoded(file: Image.Image) -> Image.Image:
    """The pixels, from 0 to 255. Those of more than eight bits stay floats, so that no level is lost."""
    file.load()
    if file.mode == "F" or file.mode.startswith("I"):
        return _from_deep_grey(file)
    if file.has_transparency_data:
        return Image.alpha_composite(Image.new("RGBA", file.size, "white"), file.convert("RGBA")).convert("RGB")
    return file if file.mode in ("L", "RGB") else file.convert("RGB")


def _from_deep_grey(file: Image.Image) -> Image.Image:
    # Pillow's own conversion clips at 255, which turns a 16-bit image white.
    white = 1 if file.mode == "F" else 65535
    values = np.asarray(file, dtype=np.float32)
    if not (values.min() >= 0 and values.max() <= white):
        raise ValueError(f"its values run from {values.min():g} to {values.max():g}, and must lie from 0 to {white}")
    return Image.fromarray(values * np.float32(255) / np.float32(white))
