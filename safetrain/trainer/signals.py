"""Turns SIGTERM and Ctrl-C into a request to stop after the step."""

from __future__ import annotations

import signal
import threading
import time
from types import FrameType
from typing import Any

_ECHO_SECONDS = 1.0  # A launcher passes on the Ctrl-C that its workers already got from the terminal.


class StopSignals:
    """Catches the stop signals while a run lasts. `received` is the first signal's number, or 0."""

    def __init__(self) -> None:
        self.received = 0
        self._received_at = 0.0
        self._previous: dict[int, Any] = {}

    def __enter__(self) -> StopSignals:
        if threading.current_thread() is threading.main_thread():
            self._previous = {number: signal.signal(number, self._note) for number in (signal.SIGINT, signal.SIGTERM)}
        return self

    def __exit__(self, *exception: object) -> None:
        for number, handler in self._previous.items():
            signal.signal(number, signal.SIG_DFL if handler is None else handler)

    def _note(self, number: int, frame: FrameType | None) -> None:
        if self.received:
            if number == signal.SIGINT and time.monotonic() - self._received_at > _ECHO_SECONDS:
                raise KeyboardInterrupt
            return
        self.received = number
        self._received_at = time.monotonic()
        # A scheduler signals loader workers too, and torch's handler for their death raises in mid-update.
        if hasattr(signal, "SIGCHLD"):
            self._previous[signal.SIGCHLD] = signal.signal(signal.SIGCHLD, signal.SIG_DFL)
