"""Tensors as pictures."""

from __future__ import annotations

from collections.abc import Sequence

import torch
from PIL import Image, ImageDraw, ImageFont
from torch import Tensor

BACKGROUND = (64, 64, 64)
GAP = 2


def to_picture(image: Tensor, at_least: int = 1) -> Image.Image:
    """A CHW image in [-1, 1], enlarged by a whole factor to `at_least` pixels."""
    pixels = ((image.float().cpu().clamp(-1, 1) + 1) * 127.5).round().to(torch.uint8)
    picture = Image.fromarray(pixels.permute(1, 2, 0).squeeze(2).numpy())
    factor = -(-at_least // picture.width)
    return picture.resize((picture.width * factor, picture.height * factor), Image.Resampling.NEAREST)


def caption(picture: Image.Image, text: str, colour: str, corner: tuple[float, float] = (0, 0)) -> None:
    """Write on a patch of `colour` that stands on `corner`, or as near to it as fits into the RGB picture."""
    font = ImageFont.load_default(max(11, picture.width // 40))
    _, _, width, height = font.getbbox(text)
    left = max(0, min(corner[0], picture.width - width - 4))
    top = max(0, corner[1] - height - 1)
    draw = ImageDraw.Draw(picture)
    draw.rectangle((left, top, left + width + 3, top + height + 1), fill=colour)
    draw.text((left + 2, top), text, fill="black", font=font)


def labelled(image: Tensor, text: str, colour: str = "white") -> Image.Image:
    """The image below a line of text."""
    picture = to_picture(image, at_least=80)
    tile = Image.new("RGB", (picture.width, picture.height + 16), BACKGROUND)
    tile.paste(picture, (0, 16))
    caption(tile, text, colour)
    return tile


def grid(pictures: Sequence[Image.Image], columns: int = 10) -> Image.Image:
    """Pictures of one size, row by row."""
    columns = min(columns, len(pictures))
    width = pictures[0].width + GAP
    height = pictures[0].height + GAP
    sheet = Image.new("RGB", (columns * width + GAP, -(-len(pictures) // columns) * height + GAP), BACKGROUND)
    for index, picture in enumerate(pictures):
        row, column = divmod(index, columns)
        sheet.paste(picture, (column * width + GAP, row * height + GAP))
    return sheet


def sample_grid(images: Tensor, columns: int = 10) -> Image.Image:
    """The first six rows of generated images."""
    return grid([to_picture(image, at_least=56) for image in images[: 6 * columns]], columns)
