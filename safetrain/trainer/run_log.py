"""Everything that a run tells: its folder's logs, the progress display, the trackers and the callbacks."""

from __future__ import annotations

import contextlib
import logging
import time
from collections.abc import Iterator, Mapping
from typing import Any

import yaml

from ..checkpoint import checkpoints
from ..incidents.incident import Incident
from ..report import write_report
from ..session import REACHED_THE_END, Ending, Export, RunFolder, earlier_export
from .logs.progress import ProgressDisplay
from .logs.rows import Rows
from .logs.trackers import Trackers
from .run import TrainerRun

logger = logging.getLogger("safetrain")


class RunLog:
    """Adds up a run's totals on every rank. On rank 0 it writes the folder, the progress display and the trackers."""

    def __init__(self, run: TrainerRun) -> None:
        self._run = run
        prefixes = {name: f"{name}/" if run.guarded.is_named else "" for name in run.unit.guards}
        self.rows = Rows(prefixes, run.processes.warn)
        self.has_ended = False
        self._display: ProgressDisplay | None = None
        self._trackers = Trackers()
        self._clock = time.perf_counter()

    @contextlib.contextmanager
    def opened(self) -> Iterator[None]:
        """Inside, the run holds its folder's lock."""
        run = self._run
        path = run.unit.output_dir

        def open_folder() -> Export | None:
            run.folder = None if path is None else RunFolder(path, resume=run.continues_its_folder())
            return None if path is None else earlier_export(path)

        run.export = run.processes.on_main(open_folder)
        try:
            yield
        finally:
            self._close_outputs()
            if run.folder is not None:
                run.folder.close()

    def start(self) -> None:
        run = self._run
        unit = run.unit
        first_unwritten = unit.step - (run.totals.last_row is not None)
        if run.folder is not None:
            run.folder.rewind_logs(first_unwritten, unit.incidents)
        self.save_point()
        if unit.is_main:
            self._trackers.start(run.settings.trackers, unit.output_dir, first_unwritten)
            if run.settings.progress:
                self._display = ProgressDisplay(unit.step, run.total_steps(run.feed.position))
        self._clock = time.perf_counter()

    def tell_trackers(self) -> None:
        """Give the trackers the Trainer's settings, and the run folder's config.yaml if the program wrote one."""
        run = self._run
        if not (run.settings.trackers and run.unit.is_main):
            return
        config = {}
        with contextlib.suppress(OSError, TypeError, ValueError, yaml.YAMLError):
            config = dict(yaml.safe_load((run.folder.path / "config.yaml").read_bytes())) if run.folder else {}
        config |= run.settings.stored() | {"precision": run.unit.precision, "world_size": run.processes.size}
        for index, optimizer in enumerate(run.guarded.all_optimizers()):
            groups = run.declared.groups[index]
            settings = groups[0] if len(groups) == 1 else {f"group_{at}": group for at, group in enumerate(groups)}
            config[f"optimizer_{index}" if index else "optimizer"] = {"kind": type(optimizer).__name__, **settings}
        self._trackers.store_config(config)

    def add_incident(self, incident: Incident) -> None:
        self._trackers.add_incident(incident)
        self._run.tell("on_incident", incident)

    def add_step(self, row: dict[str, Any], samples: int) -> None:
        totals = self._run.totals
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

    def end_step(self, row: dict[str, Any]) -> None:
        """Show the callbacks the step's line, and log what they add to it."""
        self.rows.settle(row)
        if self._run.unit.callbacks:
            edited = dict(row)
            self._run.tell("on_step_end", edited)
            self.rows.take_edits(row, edited)

    def add_validation(self, metrics: Mapping[str, float], seconds: float) -> None:
        totals = self._run.totals
        totals.metrics = dict(metrics)
        totals.validated_at = self._run.unit.step
        totals.seconds += seconds
        self._clock += seconds  # Not the next step's time.
        if totals.last_row is not None:
            self.rows.add_validation(totals.last_row, metrics)
        if self._display is not None and metrics:
            values = "  ".join(f"{name} {value:.4g}" for name, value in metrics.items())
            self._display.say(f"validation after step {totals.validated_at}: {values}")

    def save_point(self) -> None:
        """Bring the folder up to date, so that it holds all that a checkpoint taken now relies on."""
        folder = self._run.folder
        if folder is not None:
            folder.flush(to_disk=True)
            folder.write_summary(self._summary("running", None))

    def end(self, status: str, reason: str | None) -> dict[str, Any]:
        """Close the log, and return the summary."""
        run = self._run
        self.has_ended = True
        self._write_last_row()
        self._close_outputs()
        summary = self._summary(status, reason)
        if run.folder is not None:
            run.folder.flush()
            run.folder.write_summary(summary)
            try:
                write_report(run.folder.path)
            except Exception as error:  # It must not hide how the run ended.
                logger.warning("report.html was not written: %s", error)
        run.tell("on_fit_end", summary)
        run.declared.note_end()
        if status in REACHED_THE_END:
            self.rows.warn_of_unlogged()
        return summary

    def _write_last_row(self) -> None:
        row = self._run.totals.last_row
        if row is not None:
            self._trackers.log(row)
            if self._run.folder is not None:
                self._run.folder.log(row)

    def _close_outputs(self) -> None:
        if self._display is not None:
            self._display.close()
        self._display = None
        self._trackers.close()

    def _summary(self, status: str, reason: str | None) -> dict[str, Any]:
        run = self._run
        unit = run.unit
        totals = run.totals
        best = run.settings.best
        sign = -1 if best is not None and best.startswith("max") else 1
        prefixes = {name: f"{name}: " if len(unit.guards) > 1 else "" for name in unit.guards}
        return run.status.summary(Ending(status, reason), steps=unit.step, seconds=totals.seconds) | {
            "device": str(unit.device),
            "skipped": totals.skipped,
            "metrics": totals.metrics,
            "start_step": run.start_step,
            "started_from": run.started_from and str(run.started_from),
            "best": best,
            "best_step": totals.best_step,
            "best_score": None if totals.best_score is None or best is None else sign * totals.best_score,
            "best_checkpoint": totals.best_checkpoint and f"{checkpoints.FOLDER}/{totals.best_checkpoint}",
            "exported_step": run.export and run.export.step,
            "exported_at": run.export and run.export.at,
            "exported_files": run.export and run.export.files,
            "promoted": [prefixes[name] + part for name, guard in unit.guards.items() for part in guard.promoted],
            "rollbacks": totals.rollbacks,
        }
