"""The health of what a script's backward passes have left, in one read from the device."""

from __future__ import annotations

import math
import operator

import torch
from torch import Tensor

from ...parallel.ranks import Ranks
from ...replay.stats import LocalStats, StepStats
from ..engine import Engine
from .accumulation import Accumulation

_HUGE_SCALE = 2.0**32  # Under bf16 a GradScaler's grows without bound, until sound gradients are too large to square.
_GRADIENT = operator.attrgetter("grad")


def read_passes(engine: Engine, passes: Accumulation, *, nonstationary: bool) -> StepStats:
    device = engine.model_index.device
    kept = passes.kept
    losses = list(passes.forgotten_loss)
    samples = 0
    for recording in kept:
        losses.append(recording.loss + math.nan if recording.raised else recording.loss)  # So that all ranks know.
        samples += recording.samples
    if len(losses) == 1:
        loss = losses[0].to(device)
    else:
        loss = torch.stack([each.to(device) for each in losses]).sum() if losses else torch.zeros((), device=device)
    if loss.element_size() < 4:
        loss = loss.float()
    if 0 < len(kept) < len(passes.recordings):  # The monitors compare it with the losses of whole steps.
        loss = loss * (len(passes.recordings) / len(kept))
    local_stats = LocalStats(engine.checks.flags(), engine.updater.learning_rates(), nonstationary, samples)
    return read_gradients(engine, passes.scale, engine.trained.ranks, loss, local_stats)


def read_gradients(
    engine: Engine,
    scale: Tensor | None,
    ranks: Ranks,
    loss: Tensor | None = None,
    local_stats: LocalStats | None = None,
) -> StepStats:
    """The script's loss `scale` comes from the device in the same read."""
    gradients = list(map(_GRADIENT, engine.model_index.weights))
    metrics = None if scale is None else {"scale": scale}
    stats = engine.trained.read(gradients, ranks, loss, metrics=metrics, local_stats=local_stats)
    if scale is None:
        return stats
    value = stats.metrics["scale"] or 1.0
    if value > _HUGE_SCALE and not stats.healthy:
        unscaled = [None if each is None else each / value for each in gradients]
        stats = engine.trained.read(unscaled, ranks, loss, local_stats=local_stats)
        stats.scaled_norms = [norm * value for norm in stats.scaled_norms]
    else:
        stats.grad_norm /= value
    stats.scale = value
    stats.metrics = {}
    return stats
