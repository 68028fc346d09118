"""Batches in which every label is masked. The mean of no losses is NaN, and no line of the model is at fault."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from ...incidents import advice
from ...incidents.incident import Incident

_IGNORED = -100


def has_no_labels(batch: Any, *, shifted: bool) -> bool:
    """It reads from the device. With `shifted`, each row's first label is never predicted."""
    if not isinstance(batch, Mapping):
        return False
    labels = batch.get("shift_labels", batch.get("labels"))
    if not isinstance(labels, Tensor) or not labels.dim():
        return False
    return bool((labels[..., 1:] if shifted and "shift_labels" not in batch else labels).eq(_IGNORED).all())


def masked(batch: Mapping[str, Any]) -> dict[str, Any]:
    """Stands for a batch that is left out, when the Trainer counts a step's labels."""
    return {key: torch.full_like(batch[key], _IGNORED) for key in ("labels", "shift_labels") if key in batch}


def no_labels(*, in_whole_step: bool) -> Incident:
    part = "this step" if in_whole_step else "one of this step's batches"
    detail = f"There are no labels in {part}: all are {_IGNORED}, so there is nothing to learn from it."
    return Incident(
        kind="no_labels", phase="input", tensor="batch['labels']", detail=detail, fix=advice.DROP_UNLABELLED
    )
