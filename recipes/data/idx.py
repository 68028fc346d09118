"""IDX, the file format of MNIST and its relatives."""

from __future__ import annotations

import gzip
import math
import struct
import zlib
from io import BufferedIOBase
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from .errors import DataError

MAX_IDX_BYTES = 2**30

_UNSIGNED_BYTES = 0x08
_BLANK_IMAGES = 16  # No data set ends in so many black images.


def open_unpacked(path: Path) -> BufferedIOBase:
    # By content, since browsers unpack a download and leave the .gz in its name.
    with path.open("rb") as file:
        packed = file.read(2) == b"\x1f\x8b"
    return gzip.open(path) if packed else path.open("rb")


def read_idx(path: Path, dimensions: int) -> NDArray[np.uint8]:
    """An array of unsigned bytes, from a plain or gzipped file."""
    try:
        with open_unpacked(path) as file:
            shape = _shape(file, dimensions, path)
            body = file.read(math.prod(shape))
            if len(body) != math.prod(shape) or file.read(1):
                raise EOFError("its length is not what its header says")
            # Unpacked files have no checksum. Labels may well end in a run of class 0, so only images are judged.
            if dimensions == 3 and body.endswith(bytes(min(_BLANK_IMAGES * math.prod(shape[1:]), len(body) + 1))):
                raise EOFError("it ends in zeros, as an unfinished download does")
    except (OSError, EOFError, zlib.error) as error:
        raise DataError(f"{path}: the file is damaged or cannot be read ({error}). Replace it.") from None
    return np.frombuffer(body, dtype=np.uint8).reshape(shape)


def _shape(file: BufferedIOBase, dimensions: int, path: Path) -> tuple[int, ...]:
    header = file.read(4 + 4 * dimensions)
    if len(header) < 4 + 4 * dimensions or header[:4] != bytes((0, 0, _UNSIGNED_BYTES, dimensions)):
        raise DataError(f"{path}: this is not an IDX file of {'images' if dimensions == 3 else 'labels'}. Replace it.")
    shape = struct.unpack(f">{dimensions}I", header[4:])
    if not 0 < math.prod(shape) <= MAX_IDX_BYTES:
        raise DataError(f"{path}: its header promises {math.prod(shape):,} bytes; from 1 byte to 1 GB can be read.")
    return shape
