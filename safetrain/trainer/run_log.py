"""Everything that a run tells: its folder's logs, the progress display and the trackers."""

from __future__ import annotations

import contextlib
import logging
import time
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import yaml

from ..checkpoint import checkpoints
from ..incidents.incident import Incident
from ..report import write_report
from ..session import Ending, Export, RunFolder, earlier_export
from .context import RunContext
from .logs.progress import ProgressDisplay
from .logs.rows import Rows
from .logs.trackers import Trackers

logger = logging.getLogger("safetrain")


@dataclass
class Totals:
    """What a run has added up so far. Checkpoints keep it."""

    skipped: int = 0
    rollbacks: int = 0
    seconds: float = 0.0
    metrics: dict[str, float] = field(default_factory=dict)
    validated_at: int | None = None
    best_score: float | None = None
    """Lower is better: a metric to maximise is negated."""
    best_step: int | None = None
    best_checkpoint: str | None = None
    last_row: dict[str, Any] | None = None
    """Held back until the next step, since a validation may still join it."""


class RunLog:
    """Adds up a run's totals on every rank. On rank 0 it writes the folder, the progress display and the trackers."""

    def __init__(self, context: RunContext) -> None:
        self._context = context
        self._unit = context.unit
        self._processes = context.processes
        self._settings = context.settings
        prefixes = [f"{name}/" for name in context.unit.guards] if context.guarded.is_named else [""]
        self.rows = Rows(prefixes, is_main=context.unit.is_main)
        self.began: tuple[int, Path | None] = 0, None
        """The step at which this call of `fit` began, and the checkpoint or weights that it began from."""
        self.totals = Totals()
        self.folder: RunFolder | None = None
        self.export: Export | None = None
        self.has_ended = False
        self._display: ProgressDisplay | None = None
        self._trackers = Trackers([], None, 0)
        self._clock = time.perf_counter()

    @contextlib.contextmanager
    def opened(self, resume: bool) -> Iterator[None]:
        path = self._unit.output_dir

        def open_folder() -> Export | None:
            self.folder = None if path is None else RunFolder(path, resume=resume)
            return None if path is None else earlier_export(path)

        self.export = self._processes.on_main(open_folder)
        try:
            yield
        finally:
            self._close_outputs()
            if self.folder is not None:
                self.folder.close()

    def start(self, total_steps: int | None) -> None:
        unit = self._unit
        first_unwritten = unit.step - (self.totals.last_row is not None)
        if self.folder is not None:
            self.folder.rewind_logs(first_unwritten, unit.incidents)
        self.save_point()
        if unit.is_main:
            self._trackers = Trackers(self._settings.trackers, unit.output_dir, first_unwritten)
            self._display = ProgressDisplay(unit.step, total_steps) if self._settings.progress else None
        self._clock = time.perf_counter()

    def tell_trackers(self) -> None:
        """Give the trackers the Trainer's settings, and the run folder's config.yaml if the program wrote one."""
        if not (self._settings.trackers and self._unit.is_main):
            return
        guarded = self._context.guarded
        config = {}
        with contextlib.suppress(OSError, TypeError, ValueError, yaml.YAMLError):
            config = dict(yaml.safe_load((self.folder.path / "config.yaml").read_bytes())) if self.folder else {}
        config |= self._settings.stored() | {"precision": self._unit.precision, "world_size": self._processes.size}
        for index, (optimizer, groups) in enumerate(
            zip(guarded.all_optimizers(), self._context.declared.groups, strict=True)
        ):
            settings = groups[0] if len(groups) == 1 else {f"group_{at}": group for at, group in enumerate(groups)}
            config[f"optimizer_{index}" if index else "optimizer"] = {"kind": type(optimizer).__name__, **settings}
        self._trackers.store_config(config)

    def add(self, row: dict[str, Any], samples: int) -> None:
        totals = self.totals
        now = time.perf_counter()
        elapsed = now - self._clock
        self._clock = now
        totals.seconds += elapsed
        totals.skipped += row["skipped"]
        row["seconds"] = round(totals.seconds, 4)
        row["samples_per_second"] = round(samples / max(elapsed, 1e-9), 2)
        self._write_last_row()
        totals.last_row = row
        if self._display is not None:
            self._display.update(row, totals.skipped)

    def add_validation(self, metrics: Mapping[str, float], seconds: float) -> None:
        totals = self.totals
        totals.metrics = dict(metrics)
        totals.validated_at = self._unit.step
        totals.seconds += seconds
        self._clock += seconds  # Not the next step's time.
        if totals.last_row is not None:
            self.rows.add_validation(totals.last_row, metrics)
        if self._display is not None and metrics:
            values = "  ".join(f"{name} {value:.4g}" for name, value in metrics.items())
            self._display.say(f"validation after step {self._unit.step}: {values}")

    def add_incident(self, incident: Incident) -> None:
        self._trackers.add_incident(incident)

    def _write_last_row(self) -> None:
        row = self.totals.last_row
        if row is not None:
            self._trackers.log(row)
            if self.folder is not None:
                self.folder.log(row)

    def save_point(self) -> None:
        """Bring the folder up to date, so that it holds all that a checkpoint taken now relies on."""
        if self.folder is not None:
            self.folder.flush(to_disk=True)
            self.folder.write_summary(self._summary("running", None))

    def end(self, status: str, reason: str | None) -> dict[str, Any]:
        self.has_ended = True
        self._write_last_row()
        self._close_outputs()
        summary = self._summary(status, reason)
        if self.folder is not None:
            self.folder.flush()
            self.folder.write_summary(summary)
            try:
                write_report(self.folder.path)
            except Exception as error:  # It must not hide how the run ended.
                logger.warning("report.html was not written: %s", error)
        return summary

    def _close_outputs(self) -> None:
        if self._display is not None:
            self._display.close()
        self._trackers.close()
        self._display = None
        self._trackers = Trackers([], None, 0)

    def _summary(self, status: str, reason: str | None) -> dict[str, Any]:
        unit = self._unit
        totals = self.totals
        best = self._settings.best
        sign = -1 if best is not None and best.startswith("max") else 1
        prefixes = {name: f"{name}: " if len(unit.guards) > 1 else "" for name in unit.guards}
        common = self._context.guarded.session.status().summary(
            Ending(status, reason), steps=unit.step, seconds=totals.seconds
        )
        return common | {
            "device": str(unit.device),
            "skipped": totals.skipped,
            "metrics": totals.metrics,
            "start_step": self.began[0],
            "started_from": self.began[1] and str(self.began[1]),
            "best": best,
            "best_step": totals.best_step,
            "best_score": None if totals.best_score is None or best is None else sign * totals.best_score,
            "best_checkpoint": totals.best_checkpoint and f"{checkpoints.FOLDER}/{totals.best_checkpoint}",
            "exported_step": self.export and self.export.step,
            "exported_at": self.export and self.export.at,
            "exported_files": self.export and self.export.files,
            "promoted": [prefixes[name] + part for name, guard in unit.guards.items() for part in guard.promoted],
            "rollbacks": totals.rollbacks,
        }
