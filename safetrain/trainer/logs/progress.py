"""A progress bar on a terminal or in a notebook, and plain lines elsewhere."""

from __future__ import annotations

import contextlib
import datetime
import importlib.util
import logging
import sys
import time
from collections.abc import Iterator, Mapping
from typing import Any

from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn
from rich.table import Column

logger = logging.getLogger("safetrain")

_BAR_SECONDS = 0.2
_LINE_SECONDS = 10.0


def printable(text: object) -> str:
    """The text with control characters written out, so that a terminal does not obey them."""
    return "".join(character if character.isprintable() else repr(character)[1:-1] for character in str(text))


def announce(message: str, *, always: bool) -> None:
    """Log news that is no warning. Python hides such messages by default, so with `always` they are then printed."""
    logger.info("%s", printable(message))
    if always and not (logger.isEnabledFor(logging.INFO) and logger.hasHandlers()):
        with contextlib.suppress(OSError):  # The progress display warns of that.
            print(printable(message), file=sys.stderr)


class ProgressDisplay:
    """Shows a bar, or plain lines, on standard error."""

    def __init__(self, first_step: int, total: int | None) -> None:
        self._console = Console(stderr=True)
        self._first_step = first_step
        self._total = total
        self._started = time.monotonic()
        self._shown_at = -float("inf")
        self._shown_step = first_step
        self._latest: dict[str, Any] = {}
        self._skipped = 0
        self._bar: Progress | None = None
        self._has_warned = False
        # In a notebook, rich draws the bar with ipywidgets.
        if importlib.util.find_spec("ipywidgets") if self._console.is_jupyter else self._console.is_terminal:
            # On a narrow terminal the text wraps, and the bar and the count keep their width.
            columns = (
                BarColumn(bar_width=12, table_column=Column(no_wrap=True)),
                MofNCompleteColumn(table_column=Column(no_wrap=True)),
                TextColumn("{task.description}", markup=False, table_column=Column()),
            )
            self._bar = Progress(*columns, console=self._console, auto_refresh=False)
            self._task = self._bar.add_task("", total=total, completed=first_step)
            self._bar.start()

    def update(self, row: Mapping[str, Any], skipped: int) -> None:
        if not self._latest:  # The first step is slow, and says little about the time left.
            self._started = time.monotonic()
        self._latest.update(row)
        self._skipped = skipped
        if time.monotonic() - self._shown_at >= (_BAR_SECONDS if self._bar else _LINE_SECONDS):
            self._show()

    def say(self, text: str) -> None:
        with self._writing():
            self._console.print(printable(text), markup=False, highlight=False, emoji=False, soft_wrap=True)

    @contextlib.contextmanager
    def _writing(self) -> Iterator[None]:
        """Standard error may be a file on a full disk, or a terminal that has been closed."""
        try:
            yield
        except OSError as error:
            if not self._has_warned:
                self._has_warned = True
                logger.warning("Progress could not be written to standard error (%s). Training goes on.", error)

    def close(self) -> None:
        if self._latest and self._latest["step"] + 1 != self._shown_step:
            self._show()
        if self._bar:
            with self._writing():
                self._bar.stop()

    def _show(self) -> None:
        self._shown_at = time.monotonic()
        self._shown_step = self._latest["step"] + 1
        if self._bar:
            with self._writing():
                self._bar.update(self._task, completed=self._shown_step, description=self._status(), refresh=True)
        else:
            self.say(f"step {self._shown_step}/{self._total or '?'}  {self._status()}")

    def _status(self) -> str:
        def joined(name: str) -> str:
            values = [value for key, value in self._latest.items() if key.rpartition("/")[2] == name]
            values = [value for value in values if value is None or isinstance(value, (int, float))]
            digits = 4 if name == "loss" else 8
            return "/".join("skipped" if value is None else f"{value:.{digits}g}" for value in values)

        parts = [f"loss {joined('loss') or '-'}", f"scale {joined('scale') or '-'}", f"skips {self._skipped}"]
        parts.append(f"{self._latest['samples_per_second']:,.0f} samples/s")
        if self._total and self._shown_step > self._first_step + 1:
            pace = (self._shown_at - self._started) / (self._shown_step - self._first_step - 1)
            parts.append(f"{datetime.timedelta(seconds=round(pace * max(self._total - self._shown_step, 0)))} left")
        return "  ".join(parts)
