"""Puts our hooks into torch while a plain loop is protected."""

from __future__ import annotations

import atexit
import contextlib
import threading
from typing import Any

from ... import own_use
from .calls import CallHooks
from .loop import ScriptLoop
from .steps import StepHooks
from .threads import OwnWork, ThreadState, Watched


class Patches(Watched):
    """Changes torch while any loop is protected, and puts it back after the last."""

    def __init__(self) -> None:
        super().__init__()
        self._state: Any = None
        self._lock = threading.RLock()
        self._undo = contextlib.ExitStack()

    def add(self, loop: ScriptLoop) -> None:
        with self._lock:
            if not self.loops:
                self._install()
            if loop not in self.loops:
                self.loops = [*self.loops, loop]
        self._state.loop = loop

    def remove(self, loop: ScriptLoop, *, quietly: bool = False) -> None:
        """End a loop's protection, with its summary."""
        if loop in self.loops:
            loop.end(quietly=quietly)

    def forget(self, loop: ScriptLoop) -> None:
        with self._lock:
            self.loops = [each for each in self.loops if each is not loop]
            if self._state.loop is loop:
                self._state.loop = None
                self._state.tape.end_step(others_may_follow=False)
            if not self.loops:
                self._undo.close()

    def end(self, error: BaseException | None = None) -> None:
        """The program is over. It may have ended at the sight of a NaN, before any backward."""
        for loop in self.loops:
            state = self._state
            state.tape.stop()
            if loop is state.loop and loop.is_on and isinstance(error, Exception | SystemExit | None):
                with OwnWork(state, loop):
                    rollout = state.tape.calls_without_gradient() if isinstance(error, Exception) else []
                    loop.explain_unused_calls(
                        state.tape.of_unused_calls(*rollout), "The script ended before its backward."
                    )
            loop.conclude(error)
            loop.end()

    def guard_step(self, loop: ScriptLoop, optimizer: Any) -> None:
        """Put `loop` in front of the optimizer's `step`."""
        self._steps.guard_step(loop, optimizer)

    def _look_away(self) -> None:
        """Until a protected model is called again. A Guard's model would be taken for the loop's teacher."""
        if not self._state.is_inside:
            self._state.tape.stop()
            self._state.loop = None

    def _install(self) -> None:
        self._state = self._state or ThreadState()
        self._steps = StepHooks(self, self._state)
        CallHooks(self, self._state).install(self._undo)
        self._steps.install(self._undo)
        own_use.BEFORE_A_GUARDED_STEP.append(self._look_away)
        self._undo.callback(own_use.BEFORE_A_GUARDED_STEP.remove, self._look_away)
        atexit.register(self.end)
        self._undo.callback(atexit.unregister, self.end)


PATCHES = Patches()
