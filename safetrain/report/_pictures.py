"""Embeds some of a run's sample pictures, each within a byte budget."""

from __future__ import annotations

import base64
import io
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from PIL import Image

from ._text import clip, listing, plural

_LATEST_BYTES = 400_000
_EARLIER_BYTES = 70_000
_LONGEST_SIDE = 1600
_MAX_PIXELS = 50_000_000
_SMALL_SIDE = 320


@dataclass(frozen=True)
class Picture:
    name: str
    uri: str
    small: bool  # The page enlarges it, and should not blur its pixels.
    reduced: bool


@dataclass(frozen=True)
class Gallery:
    pictures: list[Picture]  # Oldest first.
    notes: list[str]


def gather(paths: list[Path], limit: int) -> Gallery:
    """At most `limit` pictures, spread over the run and ending with the latest."""
    chosen = np.linspace(len(paths) - 1, 0, min(limit, len(paths))).round().astype(int)
    pictures: list[Picture] = []
    broken = []
    for path in (paths[index] for index in chosen):
        try:
            pictures.append(_embed(path, _EARLIER_BYTES if pictures else _LATEST_BYTES))
        except (OSError, ValueError, SyntaxError, Image.DecompressionBombError):  # Pillow raises all of these.
            broken.append(clip(path.name, 80))
    notes = []
    if len(paths) > len(chosen):
        notes.append(f"{len(paths) - len(chosen):,} of {len(paths):,} pictures are left out; all are in samples/.")
    if broken:
        notes.append(f"{plural(len(broken), 'picture')} could not be read: {listing(broken)}.")
    if any(picture.reduced for picture in pictures):
        notes.append("Large pictures are shown at reduced quality.")
    return Gallery(pictures[::-1], notes)


def _embed(path: Path, budget: int) -> Picture:
    with Image.open(path, formats=["PNG"]) as image:
        if image.width * image.height > _MAX_PIXELS:
            raise ValueError("too large to decode")
        image.load()  # A picture that is still being written fails here, and not in the browser.
        reduced = path.stat().st_size > budget
        kind, data = ("jpeg", _shrink(image, budget)) if reduced else ("png", path.read_bytes())
        uri = f"data:image/{kind};base64,{base64.b64encode(data).decode()}"
        return Picture(clip(path.name, 80), uri, max(image.size) <= _SMALL_SIDE, reduced)


def _shrink(image: Image.Image, budget: int) -> bytes:
    if image.mode.startswith("I"):  # Pillow would clip 16-bit grey to white.
        image = Image.fromarray((np.asarray(image) >> 8).astype(np.uint8))
    flat = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA")).convert("RGB")
    side = min(max(flat.size), _LONGEST_SIDE)
    while True:
        flat.thumbnail((side, side))
        buffer = io.BytesIO()
        flat.save(buffer, "JPEG", quality=85)
        if buffer.tell() <= budget:
            return buffer.getvalue()
        side = side * 2 // 3
