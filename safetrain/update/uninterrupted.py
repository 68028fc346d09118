"""Holds back signals for the length of an update."""

from __future__ import annotations

import contextlib
import signal
import threading
from collections.abc import Iterator
from types import FrameType

# Those whose handlers raise: Ctrl-C, a scheduler's stop, a time limit, and the death of a loader's worker.
_SIGNALS = [getattr(signal, name) for name in ("SIGINT", "SIGTERM", "SIGALRM", "SIGCHLD") if hasattr(signal, name)]


@contextlib.contextmanager
def uninterrupted() -> Iterator[None]:
    """Signal handlers run after the block and not inside it. A second Ctrl-C gets through, in case it hangs."""
    if threading.current_thread() is not threading.main_thread():  # Handlers run only there.
        yield
        return
    handlers = {number: handler for number in _SIGNALS if callable(handler := signal.getsignal(number))}
    held: dict[int, FrameType | None] = {}

    def hold(number: int, frame: FrameType | None) -> None:
        if number == signal.SIGINT and number in held:
            handlers[number](number, held.pop(number))
        held[number] = frame

    try:
        for number in handlers:
            signal.signal(number, hold)
        yield
    finally:
        for number, handler in handlers.items():
            signal.signal(number, handler)
        for number, frame in held.items():
            handlers[number](number, frame)
