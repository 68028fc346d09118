"""What a script is told where its recording shows less than a whole step would."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from ...incidents import advice
from ...incidents.incident import Incident
from ...incidents.log import Note
from ...recovery.decider import SKIPPED
from ...replay.recording import Recording
from ...replay.script_lines import script_line
from ...replay.stats import StepStats

_DROPPED = "The micro-batch was left out, and the step goes on with the others."
_NOT_REDONE = "That was only a trial, since a part of the step could not be recorded: this one update was skipped."


def dropped(note: Note, position: int | None) -> Note:
    return replace(note, incident=replace(note.incident, micro_batch=position), action="dropped", outcome=_DROPPED)


def not_redone(notes: Sequence[Note], stats: StepStats) -> list[Note]:
    trials = [replace(note, outcome=f"{note.outcome} {_NOT_REDONE}") for note in notes]
    return trials or [without_a_cause(stats, "the part that was recorded is sound")]


def at_the_scripts_line(note: Note, recording: Recording) -> Note:
    """A bad input is first read by a wrapper such as Fabric's, which casts it, or by a distribution's validation."""
    incident = note.incident
    call = None
    if incident.file is None:
        call = next((entry for entry in recording.entries if entry.has_raised), None)
    elif "fabric" in Path(incident.file).parts:
        call = next((entry for entry in recording.entries if entry.module is not None), None)
    if call is None or incident.kind != "bad_input":
        return note
    file, line = call.place
    return replace(note, incident=replace(incident, file=file, line=line, source=None))


def of_the_rank_at_fault(by_rank: Sequence[Sequence[Note]]) -> Sequence[Note]:
    """The others only got its gradients."""
    vague = ("unexplained", "not_reproduced")
    ranks = [rank for rank, notes in enumerate(by_rank) if notes]
    rank = min(ranks, key=lambda rank: by_rank[rank][-1].incident.kind in vague, default=0)
    return [replace(note, incident=replace(note.incident, rank=rank)) for note in by_rank[rank]]


def without_a_cause(stats: StepStats, why: str) -> Note:
    what = "The gradients are not finite, or too large to square"
    if not stats.buffers_finite:
        what = "A buffer is not finite"
    if not math.isfinite(stats.loss):
        what = f"The loss is {stats.loss}"
    file, line = script_line()
    incident = Incident(
        kind="unexplained",
        phase="backward" if stats.forward_healthy else "forward",
        file=file,
        line=line,
        detail=f"{what}. The cause is not known, since {why}.",
        fix=advice.USE_A_GUARD,
    )
    return Note(incident, "skipped", SKIPPED)


def changed_after_backward() -> Note:
    detail = (
        "The gradients were not fit to apply at this step, though no backward() left them so. They were changed "
        "after it, set by hand, or averaged with those of a rank that failed."
    )
    file, line = script_line()
    return Note(
        Incident(kind="unexplained", phase="optimizer", detail=detail, file=file, line=line), "skipped", SKIPPED
    )
