"""Peak tensor memory, from copying the model through its first steps, so that the scale search and audits count."""

from __future__ import annotations

import copy
import functools
from collections.abc import Iterator

import torch

from safetrain.compare.meters import peak_bytes

from .contestants import Contestant, adamw, hand_written, with_guard
from .processes import result_of
from .tables import Figure, Row, Setup, Table
from .workloads import WORKLOADS, Workload

_STEPS = 6


def _train(contestant: Contestant, work: Workload, precision: str) -> None:
    model = copy.deepcopy(work.model)
    contestant(work, model, adamw(model), precision)(work.batches[:1] * _STEPS)


def _cells(workload: str, device: torch.device) -> dict[str, Figure]:
    work = WORKLOADS[workload](device)
    cells = {}
    for precision in ("fp32", "fp16"):
        plain = peak_bytes(functools.partial(_train, hand_written, work, precision), device)
        guarded = peak_bytes(functools.partial(_train, with_guard, work, precision), device)
        cells[f"Plain {precision}, MB"] = Figure(plain / 1e6, 1)
        cells[f"Guard / plain, {precision}"] = Figure(guarded / plain, 3)
    return cells


def _one_round(setup: Setup) -> Iterator[Row]:
    for name in setup.workloads("wide_mlp", "transformer", "conv_net"):
        yield name, result_of(functools.partial(_cells, name, setup.device), setup)


TABLE = Table("Peak memory", "Workload", _one_round, seconds=30, is_timed=False)
