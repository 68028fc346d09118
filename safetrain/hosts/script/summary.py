"""What a script is told when it ends."""

from __future__ import annotations

import os
import shlex

from ...session import Ending, Status

_LISTED = 5  # The summary is short. The log has them all.
_NEVER_TRAINED = (
    "safetrain: saw no training step, so nothing was protected. It watches optimizer.step() in this process, and "
    "not in processes that the script starts."
)


def summary_of_run(status: Status, ending: Ending) -> str:
    steps = status.steps
    incidents = status.incidents
    if not (steps or incidents):
        return _NEVER_TRAINED
    found = f"{len(incidents)} incident{'s' * (len(incidents) > 1)}" if incidents else "no incidents"
    lines = [f"safetrain: {steps} optimizer step{'s' * (steps != 1)}, {status.skipped} skipped, {found}."]
    if status.overflows:
        lines.append(f"GradScaler left out {status.overflows} while it looked for its scale, which does no harm.")
    for incident in incidents[:_LISTED]:
        place = f" at {os.path.basename(incident.file)}:{incident.line}" if incident.file else ""
        times = f", {incident.count} times" if incident.count > 1 else ""
        lines.append(f"{str(incident).splitlines()[0]}{place} ({incident.action}{times})")
    if status.promoted:
        lines.append(f"In fp32 until this process ended: {', '.join(status.promoted)}.")
    if incidents and status.folder is not None:
        lines.append(f"Details: safetrain report {shlex.quote(str(status.folder))}")
    return "\n  ".join(filter(None, [*lines, ending.last_line]))


def summary_of_trainer(status: Status | None) -> str | None:
    """The same summary, for a Trainer's run. Only rank 0 has one."""
    if status is None:
        return _NEVER_TRAINED
    return summary_of_run(status, status.ending()) if status.is_main else None
