"""Text files, in the encodings and number formats that editors and spreadsheets write."""

from __future__ import annotations

import codecs
import math
import re
from pathlib import Path

from .errors import DataError, log, quoted

MB = 2**20
MAX_ANNOTATION_BYTES = 4 * MB
MAX_LIST_BYTES = 128 * MB

# UTF-32 comes first, since its mark begins with UTF-16's.
_MARKS = (
    (codecs.BOM_UTF32_LE, "utf-32"),
    (codecs.BOM_UTF32_BE, "utf-32"),
    (codecs.BOM_UTF16_LE, "utf-16"),
    (codecs.BOM_UTF16_BE, "utf-16"),
)
_DECLARED = re.compile(rb"""\s*<\?xml[^>]{0,80}encoding\s*=\s*["']([\w-]+)""")


def read_text(path: Path, limit: int) -> str:
    """The file's text, without byte order marks and with plain newlines."""
    try:
        if not path.is_file():
            raise DataError(f"{path}: this is not a file.")
        if path.stat().st_size > limit:
            raise DataError(f"{path}: the file is larger than {limit // MB} MB, the limit for its kind.")
        text = _decode(path.read_bytes(), path)
    except OSError as error:
        raise DataError(f"{path}: the file cannot be read ({error.strerror}).") from None
    except (UnicodeError, LookupError):
        text = "\0"
    if "\0" in text:
        raise DataError(f"{path}: the file is not text in a known encoding. Save it as plain UTF-8.")
    # Files joined with `cat` or `copy` have marks in the middle and Ctrl-Z at the end.
    text = text.replace("\ufeff", "").replace("\u200b", "").rstrip("\x1a")
    return text.replace("\r\r\n", "\n").replace("\r\n", "\n").replace("\r", "\n")


def read_lines(path: Path, limit: int) -> list[tuple[int, str]]:
    """The lines that are neither blank nor `#` comments, stripped, each with its number."""
    lines = enumerate((line.strip() for line in read_text(path, limit).split("\n")), start=1)
    return [(number, line) for number, line in lines if line and not re.match(r"#(\s|$)", line)]


def _decode(raw: bytes, path: Path) -> str:
    for mark, encoding in _MARKS:
        if raw.startswith(mark):
            return raw.decode(encoding)
    if raw[:2].count(0) == 1:
        return raw.decode("utf-16-be" if raw[0] == 0 else "utf-16-le")
    try:
        return raw.decode("utf-8")
    except UnicodeDecodeError:
        if (declared := _DECLARED.match(raw)) and not declared[1].lower().startswith(b"utf"):
            return raw.decode(declared[1].decode())
    text = raw.decode("cp1252", errors="replace")
    if "\0" not in text:
        log.warning("%s is not UTF-8, so it is read as Windows-1252. If names look wrong, save it as UTF-8.", path)
    return text


def number(text: str, where: str) -> float:
    """A finite number, with a decimal point or a decimal comma."""
    try:
        value = float(text.replace(",", ".").replace("\u2212", "-"))
    except ValueError:
        value = math.nan
    if not math.isfinite(value) or "_" in text:
        raise DataError(f"{where}: {quoted(text)} is not a number.")
    return value
