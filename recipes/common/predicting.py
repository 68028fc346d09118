"""Where `mode=predict` gets its images, and where it leaves its results."""

from __future__ import annotations

import csv
import logging
from collections.abc import Callable, Iterable, Iterator, Sequence
from itertools import islice
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..data import Splits, find_images, read_image
from .card import ModelCard
from .pictures import sample_grid, to_picture
from .subsets import Spread

log = logging.getLogger("safetrain.recipes")


class Input(NamedTuple):
    name: str
    image: Tensor
    path: Path | None


def read_inputs(
    inputs: str | None, held_out: Callable[[int, int], Splits[Any]], card: ModelCard, count: int
) -> Iterator[Input]:
    """The images of the file or folder `inputs`, one at a time; without it, `count` held-out images."""
    if inputs is not None:
        paths = find_images(inputs)
        return (Input(str(path), read_image(path, card.size, card.channels), path) for path in paths)
    samples = Spread(held_out(card.size, card.channels).val, count)
    return (Input(f"held_out_{index}", image, None) for index, (image, _) in enumerate(samples))


def batches(inputs: Iterator[Input], size: int) -> Iterator[tuple[list[Input], Tensor]]:
    while batch := list(islice(inputs, size)):
        yield batch, torch.stack([item.image for item in batch])


def fresh_folder(run_dir: Path) -> Path:
    """The folder for results, without the numbered pictures of an earlier prediction."""
    folder = run_dir / "predictions"
    folder.mkdir(exist_ok=True)
    for stale in folder.glob("[0-9][0-9][0-9][0-9][0-9]*.png"):
        stale.unlink()
    return folder


def picture_name(index: int, label: str = "") -> str:
    """Numbered, so that equal names do not clash, and without characters that mean something in a path."""
    label = "".join(letter if letter.isalnum() or letter == "-" else "_" for letter in label[:50])
    return f"{index:05d}_{label}.png" if label else f"{index:05d}.png"


def write_table(path: Path, header: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    with path.open("w", newline="", encoding="utf-8", errors="surrogateescape") as file:
        csv.writer(file).writerows([header, *rows])


def write_samples(run_dir: Path, images: Tensor, labels: Sequence[str], columns: int = 10) -> None:
    folder = fresh_folder(run_dir)
    for index, (image, label) in enumerate(zip(images, labels, strict=True)):
        to_picture(image).save(folder / picture_name(index, label))
    sample_grid(images, columns).save(folder / "grid.png")
    log.info("Wrote %d samples and grid.png to %s", len(images), folder)
