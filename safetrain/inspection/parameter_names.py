"""Works out which weight an optimizer's state belongs to. Its state dict only numbers them."""

from __future__ import annotations

import bisect
import re
from collections import defaultdict
from typing import Any

from .contents import SavedCheckpoint

_NO_PARAMETER = re.compile(r"(^|[._])(ema|masters)[._]|\.(running_mean|running_var|num_batches_tracked)$")


def candidates(saved: SavedCheckpoint) -> list[list[str]]:
    """For each slot, the names that it may have.

    A parameter group keeps the model's order. So its third slot of some shape belongs to a weight of that shape which
    can have two others before it, and enough after it for the rest.
    """
    by_shape: dict[Any, dict[Any, str]] = defaultdict(dict)
    for name, weight in saved.weights.items():
        if not _NO_PARAMETER.search(name):
            by_shape[weight.shape].setdefault(weight.place or name, name)
    room = {shape: _room_around(list(names.values()), saved) for shape, names in by_shape.items()}
    alike: dict[Any, list[int]] = defaultdict(list)
    for at, slot in enumerate(saved.slots):
        alike[id(slot.group), slot.moment and slot.moment.shape].append(at)
    found: list[list[str]] = [[] for _ in saved.slots]
    for (_, shape), slots in alike.items():
        for earlier, at in enumerate(slots):
            later = len(slots) - 1 - earlier
            fitting = [name for name, before, after in room.get(shape, ()) if before >= earlier and after >= later]
            stored_name = saved.slots[at].name
            found[at] = [stored_name] if stored_name else fitting
    return found


def _room_around(names: list[str], saved: SavedCheckpoint) -> list[tuple[str, int, int]]:
    """Each name, with how many of the others can come before it in the model, and how many after it."""
    ranks = {name: [("", at)] if saved.weights[name].place else _ranks_in(name) for at, name in enumerate(names)}
    siblings: dict[str, list[int]] = defaultdict(list)
    for parent, rank in sorted(pair for pairs in ranks.values() for pair in pairs):
        siblings[parent].append(rank)
    room = []
    for name, pairs in ranks.items():
        surely_before = sum(bisect.bisect_left(siblings[parent], rank) for parent, rank in pairs)
        surely_after = sum(
            len(siblings[parent]) - bisect.bisect_right(siblings[parent], rank) for parent, rank in pairs
        )
        room.append((name, len(names) - 1 - surely_after, len(names) - 1 - surely_before))
    return room


def _ranks_in(name: str) -> list[tuple[str, int]]:
    """safetensors sorts the names. Still, numbered layers were in order, and a weight came before its bias."""
    parts = name.split(".")
    ranks = [(".".join(parts[:at]), int(part)) for at, part in enumerate(parts) if part.isdecimal()]
    if parts[-1] in ("weight", "bias"):
        ranks.append((".".join([*parts[:-1], "parameters"]), int(parts[-1] == "bias")))
    return ranks
