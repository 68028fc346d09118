"""Gives half-precision weights fp32 masters, as far as memory allows, and says so."""

from __future__ import annotations

import contextlib
import dataclasses
import itertools
import logging
from collections import Counter
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from ..incidents import advice
from ..incidents.incident import Incident
from ..incidents.log import Note
from ..parallel.ranks import Ranks
from ..state.devices import gpus_of, peak_without_audits
from ..state.shards import local
from .master_store import Level
from .masters import MasterWeights
from .updater import Updater

logger = logging.getLogger("safetrain")

_NOW_COUNT = (
    "Updates that used to round away now count, so a learning rate that was tuned without masters may be too high."
)


def underflow(detail: str, fix: str, **where: Any) -> Incident:
    return Incident(kind="update_underflow", phase="optimizer", detail=detail, fix=fix, **where)


def master_fp16_weights(updater: Updater, ranks: Ranks, *, may_mend: bool) -> list[Note]:
    """fp16 weights get masters before their first update, which with Adam would be NaN."""
    model_index = updater.model_index
    own = {weight for adapter in updater.adapters for weight in adapter.own_weights}
    halves = [at for at, weight in enumerate(model_index.weights) if weight.dtype == torch.float16]
    bare = [at for at in halves if model_index.weights[at] in own and model_index.weights[at] not in updater.masters.of]
    if halves:
        bare = sorted(set().union(*ranks.gather(bare)))
    if not bare:
        return []
    detail = (
        f"Weights such as {model_index.names[bare[0]]!r} are stored in fp16, where small updates round away, and "
        "Adam's eps and second moment round to 0."
    )
    incident = underflow(detail, advice.KEEP_MODEL_IN_FP32)
    weights = [model_index.weights[at] for at in bare]
    if may_mend and _added(updater, ranks, weights, passes_need(updater)):
        return [Note(incident, "master_weights", _outcome(updater, weights))]
    why = "there is no memory for master weights" if may_mend else "policy='skip' adds no master weights"
    if may_mend:
        incident.fix = advice.BF16_WITHOUT_MASTERS
    if any(adapter.divides_by_eps for adapter in updater.adapters):
        return [Note(incident, "halted", f"Training halted before the update, since {why}.")]
    return [Note(incident, outcome=f"Training goes on as it was, since {why}.")]


def master_what_fits(
    updater: Updater, ranks: Ranks, incident: Incident, weights: list[Tensor], for_passes: Mapping[torch.device, int]
) -> list[Note]:
    """Give masters to the weights, or else to as many of the smallest as fit. Norms and biases suffer most."""
    chosen = sorted(weights, key=Tensor.numel)
    while chosen and not _added(updater, ranks, chosen, for_passes):
        totals = list(itertools.accumulate(map(Tensor.numel, chosen)))
        chosen = [weight for weight, total in zip(chosen, totals, strict=True) if total <= totals[-1] / 2]
    notes = [Note(incident, "master_weights", _outcome(updater, chosen), counted=False)] if chosen else []
    if len(chosen) < len(weights):
        notes.append(without_room(incident, len(weights) - len(chosen)))
    return notes


def without_room(incident: Incident, tensors: int) -> Note:
    outcome = f"There is no memory for the master weights of {tensors} tensor(s), so their updates still round away."
    return Note(dataclasses.replace(incident, module=None, tensor=None, fix=advice.DO_WITHOUT_MASTERS), outcome=outcome)


def make_room(updater: Updater, ranks: Ranks) -> list[Note]:
    """Give back memory after a pass ran out of it, on all ranks. No note means that there is none left to give.

    What is given back is not taken again.
    """
    masters = updater.masters
    for level in (Level.BF16_STATE, Level.NO_REMAINDERS):
        if level < masters.level and ranks.any(masters.frees_memory_at(level)):
            masters.lower_to(level)
            updater.track_weights()
            return [_gave_way(level, some_remain=ranks.any(bool(masters.of)))]
    return []


def make_room_for_update(updater: Updater, ranks: Ranks, *, shows_gradients: bool) -> list[Note]:
    """Give back memory until the update fits, before its gradients are unscaled. Once begun, it cannot be undone.

    `shows_gradients` says whether a host or a hook will be shown the unscaled gradients.
    """
    masters = updater.masters
    notes: list[Note] = []
    while masters.of and not _has_room(masters.update_bytes(shows_gradients=shows_gradients)):
        if ranks.size > 1:  # To agree on another cure would take a collective in every step.
            if masters.move_remainders_to_host():
                logger.warning(
                    "The update did not fit on rank %d, so its master weights now wait in host memory. The results "
                    "are the same, and steps are slower.",
                    ranks.rank,
                )
            break
        given = make_room(updater, ranks)
        if not given:
            break
        notes += given
    return notes


def _gave_way(level: Level, *, some_remain: bool) -> Note:
    if level is Level.BF16_STATE:
        detail = "With master weights and fp32 optimizer state, the step ran out of memory."
        outcome = "The optimizer's state is now stored in bf16. The masters stay, and small updates still count."
    else:
        detail = "With master weights, the step ran out of memory."
        outcome = "The master weights were taken back, so small updates round away again."
        if some_remain:
            outcome += " Where the optimizer needs it, each update is still computed in fp32."
    # By `op`, the log tells these apart from each other and from the incident that brought the masters.
    op = "optimizer state" if level is Level.BF16_STATE else "master weights"
    incident = underflow(detail, advice.DO_WITHOUT_MASTERS, op=op)
    return Note(incident, outcome=f"{outcome} Training goes on with the same batch.")


def _added(updater: Updater, ranks: Ranks, weights: list[Tensor], for_passes: Mapping[torch.device, int]) -> bool:
    """Whether every rank had room for the masters, beside what the coming steps will need."""
    masters = updater.masters
    new = [weight for weight in weights if weight not in masters.of]
    fits = False
    with contextlib.suppress(torch.OutOfMemoryError):
        masters.add(new)
        fits = _has_room((masters.update_bytes() | Counter(for_passes)) + _coming_state(masters))
    if ranks.any(not fits):
        masters.remove(new)
        return False
    updater.track_weights()
    return True


def _coming_state(masters: MasterWeights) -> Counter[torch.device]:
    """An estimate of the fp32 state that the optimizers have yet to make: two moments with an eps, else a momentum."""
    sizes: Counter[torch.device] = Counter()
    for adapter, weight in masters.members():
        if adapter.core.state.get(weight):
            continue
        moments = 2 if adapter.divides_by_eps else int(bool(adapter.core.defaults.get("momentum", True)))
        sizes[weight.device] += 4 * moments * local(weight).numel()
    return sizes


def _has_room(sizes: Mapping[torch.device, int]) -> bool:
    """Asks the allocator, which answers from its cache and launches nothing. The CPU's promises what it lacks."""
    try:
        for device, size in sizes.items():
            if device.type != "cpu":
                torch.empty(size, dtype=torch.uint8, device=device)
    except torch.OutOfMemoryError:
        return False
    return True


def passes_need(updater: Updater) -> dict[torch.device, int]:
    """How far this process has gone above the memory that it holds now, on each GPU with weights."""
    gpus = gpus_of(updater.model_index.weights)
    return {gpu: max(peak_without_audits(gpu) - torch.cuda.memory_allocated(gpu), 0) for gpu in gpus}


def _outcome(updater: Updater, weights: list[Tensor]) -> str:
    masters = updater.masters
    remainders = masters.remainder_bytes()
    state = masters.state_bytes() + _coming_state(masters).total() // 2
    return (
        f"The optimizer now updates fp32 master weights for {len(weights)} of the {len(updater.model_index.weights)} "
        f"tensors. In all, masters add {_size(remainders + state)} to this process: {_size(remainders)} for their "
        f"extra digits and {_size(state)} for optimizer state in fp32. An update takes about "
        f"{_size(masters.update_bytes().total())} more for a moment. {_NOW_COUNT}"
    )


def _size(count: int) -> str:
    return f"{count / 1e6:.3g} MB" if count < 999e6 else f"{count / 1e9:.3g} GB"
