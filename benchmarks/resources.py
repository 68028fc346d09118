"""Memory."""

from __future__ import annotations

import itertools
from collections.abc import Iterator
from typing import Any

import psutil
import torch

from safetrain.compare.meters import peak_bytes

from .contestants import enter, hand_written, with_guard, with_trainer
from .racing import StepPlan
from .tables import print_header, print_row
from .workloads import Workload, mlp

LONG_RUN = 50_000


def memory(plan: StepPlan) -> None:
    """From building the model through its first six steps, so that copies, the scale search and audits count."""
    print_header("Peak tensor memory, Guard / hand-written loop", "Workload", "fp32, MB", "fp32", "fp16, MB", "fp16")
    for name in plan.names():
        cells, work = [], plan.workload(name)
        for precision in ("fp32", "fp16"):
            hand, guarded = (
                _peak(contestant, work, precision, plan.device) for contestant in (hand_written, with_guard)
            )
            cells += [f"{hand / 1e6:.1f}", f"{guarded / hand:.3f}"]
        print_row(name, *cells)


def _peak(contestant: Any, work: Workload, precision: str, device: torch.device) -> int:
    return peak_bytes(lambda: enter(contestant, work, precision)([work.batch] * 6), device)


def long_run(plan: StepPlan) -> None:
    print_header("The process's memory during a Trainer's run", "Step", "Resident, MB")
    work, marks = mlp(plan.device, width=8, depth=1, rows=4), {}

    def batches() -> Iterator[Any]:
        for step, batch in enumerate(itertools.repeat(work.batch, LONG_RUN), 1):
            if step in (1000, LONG_RUN // 2, LONG_RUN):
                marks[step] = psutil.Process().memory_info().rss
            yield batch

    enter(with_trainer, work, "fp16")(batches())
    for step, resident in marks.items():
        print_row(step, f"{resident / 1e6:.1f}")
