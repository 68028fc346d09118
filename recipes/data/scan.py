"""The pass over a data set before training, which refuses bad samples or skips and counts them."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import TypeVar

from rich.console import Console
from rich.progress import track

from .errors import DataError, counted, examples, flag, log

MAX_SHOWN = 10

T = TypeVar("T")


class Scan:
    """Gathers problems, so that a user can mend them in one go, and notes, so that each kind is told once."""

    def __init__(self, *, skip_bad: bool) -> None:
        self._skip = flag("data.skip_bad", skip_bad)
        self._problems: list[str] = []
        self._bad = 0
        self._notes: Counter[str] = Counter()
        self._places: dict[str, list[str]] = {}

    @contextmanager
    def sample(self) -> Iterator[None]:
        """Count a `DataError` raised in this block as one bad sample."""
        try:
            yield
        except DataError as error:
            self.reject(str(error))

    def reject(self, problem: str) -> None:
        self._bad += 1
        if len(self._problems) < MAX_SHOWN:
            self._problems.append(problem)
        elif not self._skip:
            raise self._refusal(f"More than {MAX_SHOWN} samples") from None

    def note(self, what: str, where: object) -> None:
        """Record something that was changed or left out, but is no error."""
        self._notes[what] += 1
        if self._notes[what] <= MAX_SHOWN:
            self._places.setdefault(what, []).append(str(where))

    def finish(self) -> int:
        """Raise if anything was bad and may not be skipped. Else tell the user, and return the number skipped."""
        if self._bad and not self._skip:
            raise self._refusal(counted(self._bad, "sample"))
        for what, count in self._notes.items():
            log.warning("%s: %s (%s)", what, f"{count:,}", examples(self._places[what]))
        if self._bad:
            more = f"\n  and {self._bad - MAX_SHOWN:,} more" if self._bad > MAX_SHOWN else ""
            log.warning("Skipped %s:%s%s", counted(self._bad, "bad sample"), self._listing(), more)
        return self._bad

    def _listing(self) -> str:
        return "".join(f"\n  {problem}" for problem in self._problems)

    def _refusal(self, amount: str) -> DataError:
        return DataError(
            f"{amount} cannot be used:{self._listing()}\n"
            "Mend or remove what is listed, or set data.skip_bad=true to leave it out."
        )


def with_progress(items: Sequence[T]) -> Iterable[T]:
    console = Console(stderr=True)
    return track(items, "Checking images", console=console, transient=True) if console.is_terminal else items
