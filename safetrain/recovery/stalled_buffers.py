"""Keeps a buffer in fp32 once an audit has seen its updates round away."""

from __future__ import annotations

from collections.abc import Callable, Sequence

from torch import nn

from ..audits.precision_losses import STAYS_AS_STORED
from ..incidents.incident import Incident
from ..incidents.log import Note
from ..precision import wide_buffers
from ..replay.step import Step
from ..state.tensors import HALF


def widen_stalled(step: Step, incidents: Sequence[Incident], runs: Callable[[], bool]) -> list[Note]:
    """Widen the buffers that the incidents name, if the step still `runs` with them. Others are only reported."""
    notes = []
    for incident in incidents:
        path, _, name = (incident.tensor or "").rpartition(".")
        layer = step.model_index.paths.get(path)
        if layer is not None and getattr(layer, name).dtype not in HALF:  # It was widened with another of its layer.
            continue
        if layer is None or not _can_widen(layer, name):
            notes.append(Note(incident, outcome=STAYS_AS_STORED))
            continue
        half = layer.get_buffer(name).dtype
        step.rewind()
        wide_buffers.widen(layer, half)
        step.trained.snapshot.buffers.capture()
        if runs():
            outcome = f"From now on the buffers of {path or '<model>'!r} are kept in fp32, and the batch was redone."
            notes.append(Note(incident, "promoted", outcome, counted=False))
            continue
        step.rewind()
        wide_buffers.narrow(layer, half)
        step.trained.snapshot.buffers.capture()
        notes.append(Note(incident, outcome=STAYS_AS_STORED))
    return notes


def _can_widen(layer: nn.Module, name: str) -> bool:
    """Outside a step, a half-precision layer within it would refuse fp32. A forward set on it would be lost."""
    inner = (tensor for child in layer.children() for tensor in (*child.parameters(), *child.buffers()))
    is_buffer = name in dict(layer.named_buffers(recurse=False))
    return is_buffer and "forward" not in vars(layer) and not any(tensor.dtype in HALF for tensor in inner)
