"""Text files, in the encodings and number formats that editors and spreadsheets write."""

from __future__ import annotations

import math
import re
from pathlib import Path

import chardet

from .errors import DataError, log, quoted

MB = 2**20
MAX_ANNOTATION_BYTES = 4 * MB
MAX_LIST_BYTES = 128 * MB
# One single-byte encoding only: a short list of names is too little to tell them apart by.
_ENCODINGS = ("ascii", "utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32", "cp1252")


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
    # Files joined with `cat` or `copy` have marks in the middle and Ctrl-Z at the end.
    found = chardet.detect(raw.rstrip(b"\x1a"), include_encodings=_ENCODINGS, max_bytes=limit, compat_names=False)
    text = visible(raw.decode(found["encoding"], errors="replace")).rstrip("\x1a") if found["encoding"] else None
    if text is None or "\0" in text:
        raise DataError(f"{path}: the file is not text in a known encoding. Save it as plain UTF-8.")
    if found["encoding"] == "cp1252":
        log.warning("%s is not UTF-8, so it is read as Windows-1252. If names look wrong, save it as UTF-8.", path)
    elif "\ufffd" in text:
        log.warning("%s, line %d has a damaged character.", path, text.count("\n", 0, text.index("\ufffd")) + 1)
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
