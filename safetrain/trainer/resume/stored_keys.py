"""The keys under which checkpoints store objects. A stored key never changes; the attribute beside it may."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

TOTALS = {
    "skipped": "skipped",
    "rollbacks": "rollbacks",
    "seconds": "seconds",
    "metrics": "metrics",
    "validated_at": "validated_at",
    "best_score": "best_score",
    "best_step": "best_step",
    "best_checkpoint": "best_checkpoint",  # Since format 2.
    "last_row": "last_row",
}
LOSS_TREND = {
    "seen": "seen",
    "opening": "opening",
    "usual": "usual",
    "signed": "signed",
    "since": "since",
    "level": "level",
    "peak": "peak",
    "peak_step": "peak_step",
    "leaps": "leaps",
    "far_in_a_row": "far_in_a_row",
    "calm": "calm",
    "has_diverged": "has_diverged",
}
RANDOM_STATE = {"cpu": "cpu", "python": "python", "numpy": "numpy", "accelerator": "accelerator", "gpus": "gpus"}


def stored(value: object, keys: Mapping[str, str]) -> dict[str, Any]:
    """The attributes of `value`, under their stored keys."""
    return {key: getattr(value, attribute) for key, attribute in keys.items()}


def attributes(state: Mapping[str, Any], keys: Mapping[str, str]) -> dict[str, Any]:
    """The inverse of `stored`. Keys that an older format lacks are left to their defaults."""
    return {attribute: state[key] for key, attribute in keys.items() if key in state}
