"""What the hooks into torch share: the protected loops, and what each thread is in the middle of."""

from __future__ import annotations

import threading
from typing import Any

from torch.amp.grad_scaler import GradScaler

from ...replay.tape import Tape
from ...session import RecordedModels
from ...weak_table import WeakTable
from .loop import ScriptLoop


class Watched:
    def __init__(self) -> None:
        self.loops: list[ScriptLoop] = []
        self.paused = False
        """While set, everything passes straight through."""


class ThreadState(threading.local):
    def __init__(self) -> None:
        self.tape = Tape()
        self.loop: ScriptLoop | None = None
        """The one that this thread last worked for."""
        self.is_inside = False
        """Whether a call, a backward or our own work is running, so that further calls pass straight through."""
        self.looks_inside: RecordedModels | None = None
        self.in_step = False
        self.scaled: WeakTable[Any] = WeakTable()
        """The loss behind each tensor that a GradScaler has made."""
        self.scaler: GradScaler | None = None
        """The one that has scaled a loss since the last step."""


class OwnWork:
    """Spans what we do between the script's lines: it is not recorded, and its failure is not the script's."""

    def __init__(self, state: ThreadState, loop: ScriptLoop) -> None:
        self._state = state
        self._loop = loop

    def __enter__(self) -> None:
        self._was_inside = self._state.is_inside
        self._state.is_inside = True

    def __exit__(self, kind: Any, error: BaseException | None, traceback: Any) -> bool:
        self._state.is_inside = self._was_inside
        if not isinstance(error, Exception):
            return False
        self._state.tape.stop()
        self._loop.turn_off(error)
        return True
