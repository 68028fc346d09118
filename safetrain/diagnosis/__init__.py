"""Replay, blame, causes, `Incident`. Leaves training state as it found it."""

from .explaining import explain, reproduce
from .incident import Incident

__all__ = ["Incident", "explain", "reproduce"]
