"""What a plain loop is told: its incidents, its halt and its summary."""

from __future__ import annotations

import contextlib
import dataclasses
import logging
import os
import shlex
import sys
from pathlib import Path
from typing import NoReturn

import torch

from ...errors import TrainingHalted
from ...incidents.incident import Incident
from ...incidents.log import IncidentLog, Note
from ...monitors.divergence import DivergenceMonitor
from ...parallel.ranks import all_ranks
from ...report import HOSTED_LOGS
from ...session import Status
from ...session.counters import Counters
from ...session.endings import Ending, ending_by, ending_of
from ...session.run_folder import RunLogs, set_earlier_incidents_aside, summary_of
from ...settings import Settings

logger = logging.getLogger("safetrain")

_LISTED = 5  # The summary is short. The log has them all.


class ScriptLog:
    """Owns the log and the counts of one loop. It holds no tensor."""

    def __init__(self, settings: Settings) -> None:
        self._policy = settings.policy
        self._folder = None if settings.output_dir is None else Path(settings.output_dir).absolute()
        self.log = IncidentLog(None, is_main=False)
        self.steps = self.skipped = self.overflows = 0
        self.promoted: list[str] = []
        self.trend = DivergenceMonitor()
        self._halt: str | None = None
        self._rank = int(os.environ.get("RANK", "0"))

    def note_rank(self) -> None:
        """A script may join its process group after `protect`, and leaves it before the summary."""
        if (ranks := all_ranks(torch.device("cpu"))).size > 1:
            self._rank = ranks.rank

    def tell(self, note: Note, step: int, *, shared: bool, may_halt: bool = True) -> Incident:
        """Log it. Rank 0 speaks for all of what is `shared`. Under the policy "raise", stop."""
        if self._policy == "raise" and may_halt and note.action != "halted":
            self.halt(note.incident, "Training stopped at its first incident, as policy='raise' asks.", step, shared)
        self.note_rank()
        if not self.log.incidents and self._rank == 0:
            self.log = IncidentLog(self._folder, is_main=True)
            if self._folder is not None:
                set_earlier_incidents_aside(self._folder)
        incident = self.log.add(note, step)
        if self._rank and not shared and incident.count == 1:
            logger.warning("%s", dataclasses.replace(incident, rank=self._rank))
        return incident

    def halt(self, incident: Incident, outcome: str, step: int, shared: bool) -> NoReturn:
        halted = self.tell(Note(dataclasses.replace(incident, count=1), "halted", outcome), step, shared=shared)
        self._halt = str(halted)
        raise TrainingHalted(halted)

    def conclude(self, error: BaseException | None) -> None:
        """Print the summary, and store it for the report if there is an incident to draw."""
        if self._rank:
            return
        ending = self._ending(error)
        if self._folder is not None and (self.log.incidents or ending.last_line):
            with contextlib.suppress(OSError):  # RunLogs tells of a folder that cannot be written.
                (self._folder / HOSTED_LOGS).mkdir(parents=True, exist_ok=True)
            summary = summary_of(
                ending,
                steps=self.steps,
                skipped=self.skipped,
                share_left_out=self._counters().share_left_out,
                promoted=self.promoted,
                incidents=len(self.log.incidents),
            )
            RunLogs(self._folder / HOSTED_LOGS, self._folder / "incidents.jsonl").write_summary(summary)
        print("\n  ".join(filter(None, [self.summary(), ending.last_line])), file=sys.stderr)

    def _counters(self) -> Counters:
        return Counters(None, steps=self.steps, skipped=self.skipped)

    def _ending(self, error: BaseException | None) -> Ending:
        if self._halt is not None:
            return Ending("halted", self._halt)
        return ending_of([self._counters()], self.trend.diverged_at) if error is None else ending_by(error)

    def summary(self) -> str:
        if not self.steps and not self.log.incidents:
            return never_trained()
        lines = summary_lines(self.steps, self.skipped, self.log.incidents, self.promoted, self._folder)
        if self.overflows:
            lines.insert(1, f"GradScaler left out {self.overflows} while it looked for its scale, which does no harm.")
        return "\n  ".join(lines)


def never_trained() -> str:
    return (
        "safetrain: saw no training step, so nothing was protected. It watches optimizer.step() in this process, and "
        "not in processes that the script starts."
    )


def summary_lines(
    steps: int, skipped: int, incidents: list[Incident], promoted: list[str], folder: Path | None
) -> list[str]:
    found = f"{len(incidents)} incident{'s' * (len(incidents) > 1)}" if incidents else "no incidents"
    lines = [f"safetrain: {steps} optimizer step{'s' * (steps != 1)}, {skipped} skipped, {found}."]
    for incident in incidents[:_LISTED]:
        place = f" at {os.path.basename(incident.file)}:{incident.line}" if incident.file else ""
        times = f", {incident.count} times" if incident.count > 1 else ""
        lines.append(f"{str(incident).splitlines()[0]}{place} ({incident.action}{times})")
    if promoted:
        lines.append(f"In fp32 until this process ended: {', '.join(promoted)}.")
    if incidents and folder is not None:
        lines.append(f"Details: python -m safetrain.report {shlex.quote(str(folder))}")
    return lines


def summary_of_trainer(status: Status | None) -> str | None:
    """The same summary, for a Trainer's run. Only rank 0 has one."""
    if status is None or not (status.steps or status.incidents):
        return never_trained()
    lines = summary_lines(status.steps, status.skipped, status.incidents, status.promoted, status.folder)
    lines += filter(None, [status.ending().last_line])
    return "\n  ".join(lines) if status.is_main else None
