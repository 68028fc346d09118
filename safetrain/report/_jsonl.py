"""Reads a JSON Lines log that may be huge, damaged or still being written."""

from __future__ import annotations

import json
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from ._text import listing, plural

Row = dict[str, Any]

_CHUNK_BYTES = 1 << 19
_NAMED_LINES = 10


def parse(data: bytes) -> Any:
    """The JSON value, or None if there is none."""
    try:
        return json.loads(data.decode())
    except (ValueError, RecursionError):
        return None


def unreadable(path: Path, error: OSError) -> str:
    return f"{path.name} could not be read: {error.strerror}."


class Log:
    """The rows that `accept` passes, a chunk at a time. Afterwards, `notes` says what was passed over."""

    def __init__(self, path: Path, accept: Callable[[Row], bool]) -> None:
        self.path = path
        self.whole = True  # False once anything is passed over.
        self._damaged = 0
        self._accept = accept
        self._first_damaged: list[str] = []
        self._remarks: list[str] = []

    def chunks(self) -> Iterator[list[Row]]:
        try:
            with self.path.open("rb") as file:
                first = 1
                while lines := file.readlines(_CHUNK_BYTES):
                    if rows := self._rows(lines, first):
                        yield rows
                    if not lines[-1].endswith(b"\n"):
                        return  # What a live run writes next is the rest of this line.
                    first += len(lines)
        except FileNotFoundError:
            return
        except OSError as error:
            self._remarks.append(unreadable(self.path, error))
            self.whole = False

    @property
    def notes(self) -> list[str]:
        if not self._first_damaged:
            return self._remarks
        where = listing(self._first_damaged, _NAMED_LINES, self._damaged)
        lines = "line" if self._damaged == 1 else "lines"
        return [
            f"{self.path.name}: {plural(self._damaged, 'damaged line')} left out ({lines} {where}).",
            *self._remarks,
        ]

    def _rows(self, lines: list[bytes], first: int) -> list[Row]:
        # The decoder's cost per call outweighs a short row, so try the whole chunk as one array.
        rows = parse(b"[" + b",".join(lines) + b"]")
        if isinstance(rows, list) and len(rows) == len(lines) and all(map(self._is_row, rows)):
            return rows
        rows = []
        for number, line in enumerate(lines, first):
            row = parse(line)
            if self._is_row(row):
                rows.append(row)
            elif line.strip():
                self._pass_over(line, number)
        return rows

    def _is_row(self, row: Any) -> bool:
        return type(row) is dict and self._accept(row)

    def _pass_over(self, line: bytes, number: int) -> None:
        self.whole = False
        if not line.endswith(b"\n"):
            self._remarks.append(
                f"{self.path.name}: the last line ({number}) is cut short, as in a live or killed run."
            )
            return
        self._damaged += 1
        if len(self._first_damaged) < _NAMED_LINES:
            self._first_damaged.append(str(number))
