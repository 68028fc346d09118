"""Text files, in the encodings and number formats that editors and spreadsheets write."""

from __future__ import annotations

import math
import re
from pathlib import Path

import chardet

from .errors import DataError, quoted

MB = 2**20
MAX_ANNOTATION_BYTES = 4 * MB
MAX_LIST_BYTES = 128 * MB
# One single-byte encoding only: a short list of names is too little to tell them apart by.
_ENCODINGS = ("ascii", "utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32", "cp1252")
_END_OF_FILE = b"\x1a"  # Windows' `copy` adds it when it joins files.


def read_bytes(path: Path, limit: int) -> bytes:
    """The file's content, unless it is larger than `limit`."""
    try:
        if not path.is_file():
            raise DataError(f"{path}: this is {'a link to no file' if path.is_symlink() else 'not a file'}.")
        if path.stat().st_size > limit:
            raise DataError(f"{path}: the file is larger than {limit // MB} MB, the limit for its kind.")
        return path.read_bytes().removesuffix(_END_OF_FILE)
    except OSError as error:
        raise DataError(f"{path}: the file cannot be read ({error.strerror}).") from None


def read_text(path: Path, limit: int) -> str:
    """The file's text, with plain newlines and without invisible characters."""
    raw = read_bytes(path, limit)
    encoding = chardet.detect(raw, include_encodings=_ENCODINGS, max_bytes=limit, compat_names=False)["encoding"]
    try:
        text = raw.decode(encoding) if encoding else None
    except UnicodeDecodeError:
        text = None
    # No text has zero bytes. A crash or an unfinished download leaves them in place of what was lost.
    if text is None or "\0" in text:
        raise DataError(
            f"{path}: the file is damaged, or is not text in a known encoding. Restore it, or save it as plain UTF-8."
        )
    return re.sub(r"\r{1,2}\n|\r", "\n", visible(text))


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
