"""What `python -m safetrain.report` needs in a host's output folder, beside incidents.jsonl."""

from __future__ import annotations

import contextlib
import time
from pathlib import Path

from ..recovery.decision import Decision
from ..report import HOSTED_LOGS
from ..session.endings import Ending
from ..session.engine import Engine
from ..session.run_folder import SUMMARY_FORMAT, RunLogs


class HostLogs:
    """Owns the summary and the metrics of a protected run, in the formats of a Trainer's. Only rank 0 has them."""

    def __init__(self, engine: Engine, folder: Path, first_step: int) -> None:
        self._engine = engine
        self._steps = first_step
        self._began = time.perf_counter()
        own = folder / HOSTED_LOGS
        incidents = folder / "incidents.jsonl"
        with contextlib.suppress(OSError):  # RunLogs tells of a folder that cannot be written.
            own.mkdir(parents=True, exist_ok=True)
            # Hosts reuse their folder, and the incidents of the run before may be why this one was started.
            if incidents.is_file() and incidents.stat().st_size:
                incidents.replace(own / "earlier-incidents.jsonl")
        self._files = RunLogs(own, incidents)
        self._files.rewind_logs(first_step, engine.log.incidents)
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
        self._write("running", None)

    def end(self, ending: Ending) -> None:
        self._write(ending.status, ending.reason)

    def _write(self, status: str, reason: str | None) -> None:
        engine = self._engine
        self._files.flush()
        self._files.write_summary(
            {
                "format": SUMMARY_FORMAT,
                "status": status,
                "reason": reason,
                "precision": engine.precision_plan.name,
                "device": str(engine.model_index.device),
                "world_size": engine.trained.ranks.size,
                "steps": max(self._steps, engine.counters.steps),
                "skipped": engine.counters.skipped,
                "share_left_out": engine.counters.share_left_out,
                "seconds": round(time.perf_counter() - self._began, 3),
                "promoted": [promotion.name for promotion in engine.precision_plan.promotions],
                "incidents": len(engine.log.incidents),
            }
        )
