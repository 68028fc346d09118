"""Lets a pass that holds collectives fail on one rank, without leaving the others waiting."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from typing import Any

from .. import torch_private
from ..state.collectives import is_collective
from .ranks import Ranks


class FailedElsewhere(Exception):
    """The pass raised on another rank."""


@contextlib.contextmanager
def failing_together(ranks: Ranks) -> Iterator[None]:
    """If the body raises on one rank, it raises on all. It costs a read from the device for each collective."""
    votes = _Votes(ranks)
    try:
        with votes:
            yield
    except Exception:
        if not votes.failed:
            ranks.highest(1)
        raise
    votes.go_on()


class _Votes(torch_private.DispatchMode):
    """Asks before each collective whether all ranks will come to it. One that has raised answers just once."""

    sees_sharding = True

    def __init__(self, ranks: Ranks) -> None:
        super().__init__()
        self._ranks = ranks
        self.failed = False

    def go_on(self) -> None:
        self.failed = self.failed or bool(self._ranks.highest(0))
        if self.failed:
            raise FailedElsewhere

    def on_op(self, op: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if is_collective(op):
            self.go_on()
        return op(*args, **kwargs)
