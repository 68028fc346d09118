"""Recognises the ops that talk to other ranks."""

from __future__ import annotations

from typing import Any

_COLLECTIVES = {"c10d", "_c10d_functional", "_c10d_functional_autograd", "c10d_functional"}


def is_collective(op: Any) -> bool:
    return op.namespace in _COLLECTIVES
