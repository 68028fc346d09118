"""Memory, and the price of explaining a failure."""

from __future__ import annotations

import itertools
from collections.abc import Iterator
from typing import Any

import psutil
import torch

import safetrain
from safetrain.compare.meters import peak_bytes, seconds_for

from .contestants import adamw, enter, hand_written, with_guard, with_trainer
from .racing import print_header, print_row, spread
from .speed import Plan
from .workloads import Workload, mlp

LONG_RUN = 50_000


def memory(plan: Plan) -> None:
    """From building the model through its first six steps, so that copies, the scale search and audits count."""
    print_header("Peak tensor memory, Guard / hand-written loop", "Workload", "fp32, MB", "fp32", "fp16, MB", "fp16")
    for name, work in plan.workloads():
        cells = []
        for precision in ("fp32", "fp16"):
            hand, guarded = (
                _peak(contestant, work, precision, plan.device) for contestant in (hand_written, with_guard)
            )
            cells += [f"{hand / 1e6:.1f}", f"{guarded / hand:.3f}"]
        print_row(name, *cells)


def _peak(contestant: Any, work: Workload, precision: str, device: torch.device) -> int:
    return peak_bytes(lambda: enter(contestant, work, precision)([work.batch] * 6), device)


def long_run(plan: Plan) -> None:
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


def explaining(plan: Plan) -> None:
    """A singular gradient is the dearest fault: the Guard tries lower scales, then the trace, then fp32."""
    print_header("A failed fp16 step / a healthy one", "Workload", "Time, first", "Time, recurring", "Tracer's memory")
    for name, work in plan.workloads():
        first, recurring, held = zip(*(_explain_once(work, plan.device) for _ in range(2)), strict=True)
        print_row(name, spread(first, 1), spread(recurring, 1), f"{held[0]:.2f}")


def _explain_once(work: Workload, device: torch.device) -> tuple[float, float, float]:
    def warm_guard(**options: Any) -> safetrain.Guard:
        model = work.fresh_model()
        guard = safetrain.Guard(model, adamw(model), precision="fp16", also_restore=work.others, **options)
        for _ in range(4):
            guard.step(work.loss, work.batch)
        return guard

    def singular(model: Any, batch: Any) -> Any:
        return (0 * work.loss(model, batch)).sqrt()

    guard, tracing = warm_guard(), warm_guard(policy="skip")
    healthy = min(seconds_for(lambda: guard.step(work.loss, work.batch), device) for _ in range(3))
    first, recurring = (seconds_for(lambda: guard.step(singular, work.batch), device) / healthy for _ in range(2))
    usual, traced = (peak_bytes(lambda fn=fn: tracing.step(fn, work.batch), device) for fn in (work.loss, singular))
    return first, recurring, traced / usual
