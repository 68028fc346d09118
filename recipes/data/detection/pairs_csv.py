"""A CSV file that pairs each image with its label file."""

from __future__ import annotations

import csv
import io
from collections.abc import Iterator
from itertools import islice
from pathlib import Path
from typing import NamedTuple

from ..errors import DataError, quoted
from ..files import IMAGE_SUFFIXES
from ..scan import Scan
from ..text import MAX_LIST_BYTES, read_text

_DELIMITERS = ",;\t| "
_SAMPLE_ROWS = 50


class Row(NamedTuple):
    where: str
    image: str
    label: str | None


def lists_images(path: Path) -> bool:
    return _delimiter(read_text(path, MAX_LIST_BYTES)) is not None


def read_pairs(path: Path, scan: Scan) -> list[Row]:
    """Cells are known by their suffix, so the header, the order of columns and other columns do not matter."""
    text = read_text(path, MAX_LIST_BYTES)
    if (delimiter := _delimiter(text)) is None:
        raise DataError(f"{path}: no row names an image. Each row must be like '0001.jpg,0001.txt'.")
    rows: list[Row] = []
    headings: list[list[str]] = []
    for where, cells in _numbered_rows(text, delimiter, path):
        images, labels = _named_files(cells)
        if len(images) == 1 and len(labels) <= 1:
            rows.append(Row(where, images[0], labels[0] if labels else None))
        elif images or labels:
            scan.reject(f"{where}: {quoted(delimiter.join(cells))} must name one image and one .txt label file.")
        elif cells not in headings:
            if rows or headings:
                scan.note("Rows passed over because they name no file", where)
            if not rows and len(headings) < _SAMPLE_ROWS:
                headings.append(cells)
    return rows


def _numbered_rows(text: str, delimiter: str, path: Path) -> Iterator[tuple[str, list[str]]]:
    reader = csv.reader(io.StringIO(text), delimiter=delimiter, skipinitialspace=True)
    line = 1
    try:
        for row in reader:
            if any("\n" in cell and any(_named_files(cell.replace(delimiter, "\n").split("\n")[:-1])) for cell in row):
                raise csv.Error("a quote is not closed")
            cells = [_bare(cell) for cell in row]
            if any(cells) and not cells[0].startswith(("# ", "sep=")):
                yield f"{path}, line {line}", cells
            line = reader.line_num + 1
    except csv.Error as error:
        raise DataError(f"{path}, line {line}: this is not valid CSV ({error}).") from None


def _delimiter(text: str) -> str | None:
    """The one that finds the most file names. `csv.Sniffer` is misled by title rows and by spaces in names."""
    sample = list(islice(filter(str.strip, io.StringIO(text)), _SAMPLE_ROWS))

    def score(delimiter: str) -> tuple[int, int]:
        rows = csv.reader((line[:4096] for line in sample), delimiter=delimiter, skipinitialspace=True)
        named = [_named_files([_bare(cell) for cell in row]) for row in rows]
        return sum(bool(images and labels) for images, labels in named), sum(bool(images) for images, _ in named)

    try:
        best = max(_DELIMITERS, key=score)
    except csv.Error:
        return _DELIMITERS[0]  # reading it will name the line
    return best if any(score(best)) else None


def _named_files(cells: list[str]) -> tuple[list[str], list[str]]:
    images = [cell for cell in cells if cell.lower().endswith(IMAGE_SUFFIXES)]
    return images, [cell for cell in cells if cell.lower().endswith(".txt")]


def _bare(cell: str) -> str:
    cell = cell.strip()
    return cell[1:-1] if cell[:1] + cell[-1:] in ("''", "\u201c\u201d", "\u2018\u2019") else cell
