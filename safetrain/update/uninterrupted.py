"""Holds back signals for the length of an update."""

from __future__ import annotations

import _signal  # type: ignore[import-not-found]  # `signal` wraps it in enums, which costs ten times the calls.
import signal
import threading
from types import FrameType
from typing import Any

# Those whose handlers raise: Ctrl-C, a scheduler's stop, a time limit, and the death of a loader's worker.
_SIGNALS = [int(getattr(signal, name)) for name in ("SIGINT", "SIGTERM", "SIGALRM", "SIGCHLD") if hasattr(signal, name)]


class Uninterrupted:
    """Signal handlers run after the block and not inside it. A second Ctrl-C gets through, in case it hangs."""

    def __init__(self) -> None:
        self._handlers: dict[int, Any] = {}
        self._held: dict[int, FrameType | None] = {}

    def __enter__(self) -> None:
        if threading.get_ident() != threading.main_thread().ident:  # Handlers run only there.
            return
        try:
            for number in _SIGNALS:
                handler = _signal.getsignal(number)
                if callable(handler):
                    self._handlers[number] = handler
                    _signal.signal(number, self._hold)
        except BaseException:  # One came before its handler was replaced.
            self.__exit__()
            raise

    def __exit__(self, *_: object) -> None:
        for number, handler in self._handlers.items():
            _signal.signal(number, handler)
        for number, frame in self._held.items():
            self._handlers[number](number, frame)

    def _hold(self, number: int, frame: FrameType | None) -> None:
        if number == signal.SIGINT and number in self._held:
            self._handlers[number](number, self._held.pop(number))
        self._held[number] = frame
