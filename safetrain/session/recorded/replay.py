"""Runs a script's recorded passes again in the middle of its step, and leaves the script as it found it."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from ...parallel.ranks import all_ranks
from ...replay.recording import RecordedStep, Recording, leaves_of
from ...replay.stats import LocalStats
from ...replay.step import StepOptions
from ...replay.trained_models import TrainedModels
from ...state import nests
from ...state.snapshots.copies import BatchSnapshot
from ...state.snapshots.model_snapshot import ModuleCounters
from ...state.snapshots.outside_state import OutsideState
from ...state.snapshots.random_state import random_state_kept
from ...state.tensors import values_of
from .models import RecordedModels
from .variables import variable_names


class Interlude:
    """A time in which the engine has the models. The script gets its own gradients and buffers back afterwards."""

    def __init__(self, step: RecordedStep) -> None:
        self.step = step
        self.handed_over: dict[int, Tensor | None] | None = None

    def hand_over(self, weights: Sequence[Tensor], factor: float) -> None:
        """The script is to go on from the last pass: its buffers, its loss, and these weights' gradients."""
        self.handed_over = {id(weight): weight.grad for weight in weights}
        with torch.no_grad():
            for gradient in self.handed_over.values() if factor != 1 else ():
                if gradient is not None:
                    gradient.mul_(factor)
            for position, recording in enumerate(self.step.recordings):
                recording.is_dropped = position not in self.step.kept
                if not recording.is_dropped:
                    recording.raised = False
                    recording.loss.data.copy_(self.step.losses[recording])


@contextlib.contextmanager
def interlude(
    trained: TrainedModels, models: RecordedModels, recordings: Sequence[Recording], *, scale: float
) -> Iterator[Interlude]:
    """`scale` is the script's loss scale."""
    index = trained.model_index
    alone = trained.ranks.size == 1 < all_ranks(index.device).size
    leaves = leaves_of(trained, recordings)
    gradients = [leaf.grad for leaf in leaves]
    trained.snapshot.written = models.written
    present = models.as_they_are()
    calls = [entry for recording in recordings for entry in recording.entries if entry.module is not None]
    arguments = BatchSnapshot([call.arguments for call in calls], copy=False)  # A model may add to a cache in them.
    called = list(dict.fromkeys(call.module for call in calls if call.module is not None))
    counters = ModuleCounters([*index.modules, *(module for each in called for module in each.modules())])
    kept = [recording for recording in recordings if not recording.is_dropped]
    handed_over = None
    outside_state = None
    models.restore()
    try:
        outside_state = OutsideState(index.modules)
        outside_state.add(*called, *(call.arguments for call in calls))
        with random_state_kept(index.device), torch.autocast(index.device.type, enabled=False):
            options = StepOptions(thorough=True, local_stats=LocalStats())
            step = RecordedStep(trained, options, recordings, _named(kept), script_scale=scale, alone=alone)
            step.outside_state = outside_state
            time = Interlude(step)
            try:
                yield time
                handed_over = time.handed_over
            finally:
                if handed_over is None:
                    step.rewind()
                step.close()
    finally:
        if handed_over is None:
            if outside_state is not None:
                outside_state.restore(with_logs=True)
            models.go_to(present)
            counters.restore()
        arguments.restore()
        for leaf, gradient in zip(leaves, gradients, strict=True):
            leaf.grad = (handed_over or {}).get(id(leaf), gradient)
        torch.clear_autocast_cache()


def _named(recordings: Sequence[Recording]) -> dict[str, Any]:
    """The tensors that the script gave to its calls, by its own names for them where it still has any."""
    given = {id(tensor): tensor for recording in recordings for tensor in recording.constants()}
    data = [tensor for tensor in given.values() if not isinstance(tensor, nn.Parameter)]
    names: dict[int, str] = {}
    for entry in (entry for recording in recordings for entry in recording.entries if entry.module is not None):
        args, kwargs = entry.arguments
        for keyword, value in {"args": args, **kwargs}.items():
            names.update((id(tensor), name) for name, tensor in nests.named_tensors(value, keyword))
    names.update(variable_names(data))
    named: dict[str, Any] = {}
    for tensor in sorted(data, key=lambda tensor: not tensor.dim()):  # The first is taken for the batch.
        name = names.get(id(tensor), "an argument")
        if name in named:
            name = f"{name} ({len(named) + 1})"
        named[name] = tensor
    return named


@torch.no_grad()
def clear_spoiled_gradients(tensors: Sequence[Tensor], *, wholly: bool) -> None:
    """Zeros and not None, since a script may clip or log them, and a GradScaler insists on some."""
    for tensor in tensors:
        if tensor.grad is not None and wholly:
            tensor.grad.zero_()
        elif (values := values_of(tensor.grad)) is not None and values.is_floating_point():
            values.nan_to_num_(0.0, 0.0, 0.0)
