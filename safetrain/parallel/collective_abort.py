"""Lets a pass that holds collectives fail on one rank, without leaving the others waiting."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from typing import Any

from ..state.collectives import before_collectives
from .ranks import Ranks


class FailedElsewhere(Exception):
    """The pass raised on another rank."""


@contextlib.contextmanager
def raising_on_all_ranks(ranks: Ranks) -> Iterator[None]:
    """If the body raises on one rank, it raises on all. It costs a read from the device for each collective."""
    has_failed = False

    def check(*_: Any) -> None:
        """Ask whether all ranks will come to the next collective. One that has raised answers just once."""
        nonlocal has_failed
        has_failed = has_failed or bool(ranks.highest(0))
        if has_failed:
            raise FailedElsewhere

    try:
        with before_collectives(check, including_fsdp=True):
            yield
    except Exception:
        if not has_failed:
            ranks.highest(1)
        raise
    check()
