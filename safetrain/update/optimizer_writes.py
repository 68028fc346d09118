"""Whether an optimizer's writes to half-precision weights and state arrive, in an audited update."""

from __future__ import annotations

import contextlib
import dataclasses
from collections import defaultdict
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
from torch import Tensor

from ..audits.stored import Named, Stall, StateWrites, Write, compensated, drift_in, is_plain
from ..optimizer_families import Adapter
from ..state.tensors import HALF
from .state_dtypes import float_entries
from .updater import Updater

_MOST_WEIGHTS = 32  # Of each optimizer, which treats them all alike.
WEIGHTS = ""
"""Stands for the weights themselves, among the keys of an optimizer's state."""


class Drift(NamedTuple):
    optimizer: int
    key: str
    stall: Stall


class OptimizerWrites:
    """Spans one update. Weights with masters and optimizers that compile their step are not watched."""

    def __init__(self, updater: Updater) -> None:
        self._updater = updater
        self._kinds: dict[str, tuple[int, str]] = {}
        self._weights = [_chosen_weights(adapter, updater) for adapter in updater.adapters]
        is_seen = any(self._named()) and not any(adapter.compiles for adapter in updater.adapters)
        self._writes = StateWrites({}, self._named) if is_seen else None

    def _named(self) -> Iterator[Named]:
        for at, adapter in enumerate(self._updater.adapters):
            for position, (weight, may_round_away) in enumerate(self._weights[at]):
                entries = [(str(key), state[key]) for state, key in float_entries(adapter, weight)]
                for key, tensor in [*entries, (WEIGHTS, weight)] if may_round_away else entries:
                    if tensor.dtype in HALF and is_plain(tensor):
                        name = f"{at} {position} {key}"
                        self._kinds[name] = at, key
                        yield name, tensor

    def watching(self) -> contextlib.AbstractContextManager[None]:
        return contextlib.nullcontext() if self._writes is None else self._writes.running()

    def judge(self, updates: int) -> tuple[list[Drift], set[int]]:
        """What drifts, and the optimizers that keep their rounding errors, or round at random."""
        drifts = []
        compensating = set()
        if self._writes is None:
            return [], set()
        with self._writes.keeping_failure(), np.errstate(all="ignore"):
            writes = self._writes.read()
            exempt = compensated(self._writes, writes)
            groups: dict[tuple[int, str], list[Write]] = defaultdict(list)
            for write in writes:
                groups[self._kinds[write.stored.name or ""]].append(write)
            for (at, key), group in groups.items():
                owner = type(self._updater.adapters[at].core).__name__
                what = f"{owner}'s {key!r}" if key else f"Each weight that {owner} decays"
                is_dithered = self._writes.draws_random_numbers and group[0].formula.site.op == "copy"
                if is_dithered or any(write.stored in exempt for write in group):
                    compensating.update([at] if key == WEIGHTS else [])
                elif (stall := drift_in(group, what, updates)) is not None:
                    incident = dataclasses.replace(stall.incident, tensor=key or None)
                    drifts.append(Drift(at, key, dataclasses.replace(stall, incident=incident)))
        return drifts, compensating


def _chosen_weights(adapter: Adapter, updater: Updater) -> list[tuple[Tensor, bool]]:
    """Each with whether its own updates may round away."""
    kept = adapter.compensated_weights
    weights = [each for each in adapter.own_weights if each.grad is not None and each not in updater.masters.of]
    return [(weight, weight not in kept) for weight in weights[:: len(weights) // _MOST_WEIGHTS + 1]]
