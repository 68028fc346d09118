"""Text files, in the encodings and number formats that editors and spreadsheets write."""

from __future__ import annotations

import json
import math
import re
from pathlib import Path

from bs4 import UnicodeDammit

from .errors import DataError, log, quoted

MB = 2**20
MAX_ANNOTATION_BYTES = 4 * MB
MAX_LIST_BYTES = 128 * MB


def read_bytes(path: Path, limit: int) -> bytes:
    """The file's content, unless it is larger than `limit`."""
    try:
        if not path.is_file():
            raise DataError(f"{path}: this is not a file.")
        if path.stat().st_size > limit:
            raise DataError(f"{path}: the file is larger than {limit // MB} MB, the limit for its kind.")
        return path.read_bytes()
    except OSError as error:
        raise DataError(f"{path}: the file cannot be read ({error.strerror}).") from None


def read_text(path: Path, limit: int) -> str:
    """The file's text, without byte order marks and with plain newlines."""
    raw = read_bytes(path, limit)
    # In a fixed order: a statistical guess takes short UTF-8 files, such as a list of symbols, for something else.
    decoded = UnicodeDammit(raw, user_encodings=[json.detect_encoding(raw), "windows-1252"])
    text, encoding = decoded.unicode_markup or "", decoded.original_encoding or "utf-8"
    if "\0" in text:
        raise DataError(f"{path}: the file is not text in a known encoding. Save it as plain UTF-8.")
    if not encoding.startswith("utf"):
        log.warning("%s is not UTF-8, so it is read as %s. If names look wrong, save it as UTF-8.", path, encoding)
    # Files joined with `cat` or `copy` have marks in the middle and Ctrl-Z at the end.
    text = visible(text).rstrip("\x1a")
    return text.replace("\r\r\n", "\n").replace("\r\n", "\n").replace("\r", "\n")


def read_lines(path: Path, limit: int) -> list[tuple[int, str]]:
    """The lines that are neither blank nor `#` comments, stripped, each with its number."""
    lines = enumerate((line.strip() for line in read_text(path, limit).split("\n")), start=1)
    return [(number, line) for number, line in lines if line and not re.match(r"#(\s|$)", line)]


def visible(text: str) -> str:
    """Without the byte order marks and zero-width spaces that pasting leaves."""
    return text.replace("\ufeff", "").replace("\u200b", "")


def number(text: str, where: str) -> float:
    """A finite number, with a decimal point or a decimal comma."""
    try:
        value = float(text.replace(",", ".").replace("\u2212", "-"))
    except ValueError:
        value = math.nan
    if not math.isfinite(value) or "_" in text:
        raise DataError(f"{where}: {quoted(text)} is not a number.")
    return value
