"""Gives half-precision weights fp32 masters, as far as memory allows, and says so."""

from __future__ import annotations

import contextlib
import dataclasses
from collections import Counter

import torch
from torch import Tensor

from ..diagnosis.incident import Incident
from ..diagnosis.log import Note
from ..parallel.ranks import Ranks
from ..state.shards import local
from .updater import Updater

KEEP_IN_FP32 = "keep the model in fp32 and let precision= do the casting."
_WITHOUT_MEMORY = "use an optimizer with stochastic rounding or Kahan summation, or smaller micro-batches."
_UPDATE_BYTES = 8  # For each element: its fp32 gradient, and one fp32 temporary of the optimizer's.


def master_fp16_weights(updater: Updater, ranks: Ranks, *, may_mend: bool) -> list[Note]:
    """fp16 weights get masters before their first update, which with Adam would be NaN."""
    inventory, own = updater.inventory, {weight for adapter in updater.adapters for weight in adapter.own_weights}
    halves = [at for at, weight in enumerate(inventory.weights) if weight.dtype == torch.float16]
    bare = [at for at in halves if inventory.weights[at] in own and inventory.weights[at] not in updater.masters.of]
    if not halves or not (bare := sorted(set().union(*ranks.gather(bare)))):
        return []
    detail = (
        f"Weights such as {inventory.names[bare[0]]!r} are stored in fp16, where small updates round away, and Adam's "
        "eps and second moment round to 0."
    )
    incident = Incident(kind="update_underflow", phase="optimizer", detail=detail, fix=KEEP_IN_FP32)
    weights = [inventory.weights[at] for at in bare]
    if may_mend and _added(updater, ranks, weights):
        return [Note(incident, "master_weights", _outcome(updater, weights))]
    why = "there is no memory for master weights" if may_mend else "policy='skip' adds no master weights"
    if may_mend:
        incident.fix = f"store the weights in bf16, and {_WITHOUT_MEMORY}"
    if any(adapter.divides_by_eps for adapter in updater.adapters):
        return [Note(incident, "halted", f"Training halted before the update, since {why}.")]
    return [Note(incident, outcome=f"Training goes on as it was, since {why}.")]


def master_what_fits(updater: Updater, ranks: Ranks, incident: Incident, weights: list[Tensor]) -> list[Note]:
    """Give masters to the weights, or else to as many of the smallest as fit. Norms and biases suffer most."""
    chosen = sorted(weights, key=Tensor.numel)
    while chosen and not _added(updater, ranks, chosen):
        half, kept = sum(map(Tensor.numel, chosen)) / 2, 0
        chosen = [weight for weight in chosen if (kept := kept + weight.numel()) <= half]
    notes = [Note(incident, "master_weights", _outcome(updater, chosen), counted=False)] if chosen else []
    if left := len(weights) - len(chosen):
        outcome = f"There is no memory for the master weights of {left} tensor(s), so their updates still round away."
        notes.append(
            Note(dataclasses.replace(incident, module=None, tensor=None, fix=_WITHOUT_MEMORY), outcome=outcome)
        )
    return notes


def make_room(updater: Updater, ranks: Ranks) -> list[Note]:
    """Give back memory after a pass ran out of it. No note means that there is none left to give."""
    if not ranks.any(bool(updater.masters.of)):
        return []
    updater.masters.remove()
    updater.track_weights()
    detail = "With master weights, the step ran out of memory."
    incident = Incident(kind="update_underflow", phase="optimizer", detail=detail, fix=_WITHOUT_MEMORY)
    outcome = "The master weights were taken back, so small updates round away again. The batch was redone."
    return [Note(incident, outcome=outcome)]


def _added(updater: Updater, ranks: Ranks, weights: list[Tensor]) -> bool:
    """Whether every rank had room for the masters, beside what the coming steps will need."""
    elements: Counter[torch.device] = Counter()
    for weight in (*weights, *updater.masters.of):
        elements[weight.device] += local(weight).numel()
    spare = {device: max(_UPDATE_BYTES * n, _passes_need(device)) for device, n in elements.items()}
    before, fits = set(updater.masters.of), False
    with contextlib.suppress(torch.OutOfMemoryError):
        updater.masters.add(weights, spare_bytes={device: n for device, n in spare.items() if device.type != "cpu"})
        fits = True
    if ranks.any(not fits):
        updater.masters.remove(keeping=before)
        return False
    updater.track_weights()
    return True


def _passes_need(device: torch.device) -> int:
    """How far this process has gone above the memory that it holds now."""
    if device.type != "cuda":
        return 0
    return int(torch.cuda.max_memory_allocated(device) - torch.cuda.memory_allocated(device))


def _outcome(updater: Updater, weights: list[Tensor]) -> str:
    megabytes, trained = 4 * sum(map(Tensor.numel, weights)) / 1e6, len(updater.inventory.weights)
    return (
        f"The optimizer now updates fp32 master weights for {len(weights)} of the {trained} tensors. They take "
        f"{megabytes:.3g} MB, and their gradients and optimizer state are fp32 too."
    )
