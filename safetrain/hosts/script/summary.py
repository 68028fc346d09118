"""What a script is told when it ends."""

from __future__ import annotations

import os
import shlex
from pathlib import Path

from ...incidents.incident import Incident
from ...session import Ending, RecordedRun, Status

_LISTED = 5  # The summary is short. The log has them all.


def summary_of_script(run: RecordedRun, ending: Ending) -> str:
    if not run.steps and not run.incidents:
        return never_trained()
    lines = summary_lines(run.steps, run.skipped, run.incidents, run.promoted, run.folder)
    if run.overflows:
        lines.insert(1, f"GradScaler left out {run.overflows} while it looked for its scale, which does no harm.")
    return "\n  ".join(filter(None, [*lines, ending.last_line]))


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
        lines.append(f"Details: safetrain report {shlex.quote(str(folder))}")
    return lines


def summary_of_trainer(status: Status | RecordedRun | None) -> str | None:
    """The same summary, for a Trainer's run. Only rank 0 has one."""
    if status is None or not (status.steps or status.incidents):
        return never_trained()
    lines = summary_lines(status.steps, status.skipped, status.incidents, status.promoted, status.folder)
    lines += filter(None, [status.ending().last_line])
    return "\n  ".join(lines) if status.is_main else None
