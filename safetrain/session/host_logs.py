"""What `safetrain report` needs in a host's output folder, beside incidents.jsonl."""

from __future__ import annotations

import contextlib
import time
from pathlib import Path

from ..recovery.decision import Decision
from ..report import HOSTED_LOGS
from .endings import RUNNING, Ending
from .run_folder import RunLogs, set_earlier_incidents_aside
from .status import Status


def write_summary_alone(status: Status, folder: Path, ending: Ending, seconds: float) -> None:
    """For a recorded loop, which has no metrics."""
    with contextlib.suppress(OSError):  # RunLogs tells of a folder that cannot be written.
        (folder / HOSTED_LOGS).mkdir(parents=True, exist_ok=True)
    files = RunLogs(folder / HOSTED_LOGS, folder / "incidents.jsonl")
    files.write_summary(status.summary(ending, steps=status.steps, seconds=seconds))


class HostLogs:
    """Writes the summary and the metrics of a protected run, in the formats of a Trainer's. Only rank 0 has one."""

    def __init__(self, status: Status, folder: Path, first_step: int) -> None:
        self._status = status
        self._steps = first_step
        self._began = time.perf_counter()
        set_earlier_incidents_aside(folder)
        self._files = RunLogs(folder / HOSTED_LOGS, folder / "incidents.jsonl")
        self._files.rewind_logs(first_step, status.incidents)
        self.save_point()

    def add(self, step: int, decision: Decision) -> None:
        stats = decision.stats
        applies = decision.applies
        self._steps = step + 1
        row = {
            "step": step,
            "skipped": not applies,
            "loss": stats.loss if applies else None,
            "grad_norm": stats.grad_norm if applies else None,
            "lr": stats.learning_rate if applies else None,
        }
        self._files.log(row | {"scale": stats.scale} if decision.precision_plan.uses_fp16 else row)

    def save_point(self) -> None:
        self.end(Ending(RUNNING))

    def end(self, ending: Ending) -> None:
        steps = max(self._steps, self._status.steps)
        self._files.flush()
        self._files.write_summary(self._status.summary(ending, steps=steps, seconds=time.perf_counter() - self._began))
