"""Lets what watches a script learn that the script uses safetrain itself."""

from __future__ import annotations

from collections.abc import Callable

LISTENERS: list[Callable[[], None]] = []
BEFORE_A_GUARDED_STEP: list[Callable[[], None]] = []


def announce() -> None:
    """A Guard or a Trainer is being built, or `protect` is called."""
    for listener in LISTENERS:
        listener()
