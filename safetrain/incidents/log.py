"""The one log of a run's incidents."""

from __future__ import annotations

import logging
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from pathlib import Path

from .incident import Action, Incident, SampleRecord, add_samples, site_of, write_records

logger = logging.getLogger("safetrain")

UNTOUCHED = "Weights, optimizer and buffers are untouched."
NOTED: Action = "noted"
"""The action for what is worth knowing and does no harm. It stops no run, and leaves its verdict as it is."""
_LEVELS = {"halted": logging.ERROR, NOTED: logging.INFO}


@dataclass(frozen=True)
class Note:
    """A fault and what is done about it, on its way to the log. The action "halted" ends the run."""

    incident: Incident
    action: Action = "reported"
    outcome: str = "Nothing was changed, and training goes on."
    counted: bool = True
    """Whether a repeat is counted in the first entry. Otherwise it gets its own."""


def find(incidents: Iterable[Incident], incident: Incident, action: Action) -> Incident | None:
    """The entry for the same fault and action, if there is one."""
    site = site_of(incident)
    return next((known for known in incidents if known.action == action and site_of(known) == site), None)


class IncidentLog:
    """A run's incidents. Each is logged, written to `folder` and shown to the listeners once, then counted."""

    def __init__(self, folder: Path | None, *, is_main: bool) -> None:
        self.folder = folder
        self.is_main = is_main
        self.incidents: list[Incident] = []
        self.latest: Incident | None = None
        self.update: str | None = None
        """The optimizer's name, where there are several."""
        self.postscript: Callable[[Incident], str] | None = None
        """What the loop has to add to a new incident's outcome."""
        self.find_samples: Callable[[Incident, str], list[SampleRecord]] | None = None
        """The samples behind an incident and its action, where the loop knows its data set."""
        self.listeners: list[Callable[[Incident], None]] = []

    def add(self, note: Note, step: int) -> Incident:
        incident = note.incident
        known = find(self.incidents, incident, note.action) if note.counted else None
        records = self._samples_behind(note)
        if known is not None:
            known.count += 1
            known.last_step = step
            add_samples(known, records, step)
        else:
            incident.samples = None
            add_samples(incident, records, step)
            incident.step = step
            incident.last_step = step
            incident.action = note.action
            incident.outcome = note.outcome
            incident.update = self.update
            if self.postscript is not None:
                incident.outcome = f"{note.outcome} {self.postscript(incident)}".rstrip()
            self.incidents.append(incident)
            if self.is_main:
                logger.log(_LEVELS.get(note.action, logging.WARNING), "%s", incident, extra={"incident": incident})
        self.latest = known or incident
        self._write(self.latest)
        for listener in self.listeners if known is None else ():
            listener(incident)
        return self.latest

    def _samples_behind(self, note: Note) -> list[SampleRecord]:
        # A halt after many skips repeats the logged incident, with the samples of all of them.
        is_summary = note.action == "halted" and note.incident.step is not None
        if self.find_samples is None or is_summary:
            return note.incident.samples or []
        return self.find_samples(note.incident, note.action)

    def _write(self, incident: Incident) -> None:
        if self.folder is None or not self.is_main:
            return
        try:
            write_records(self.folder / "incidents.jsonl", [incident], keep_others=True)
        except OSError as error:
            if incident.count == 1:
                logger.warning("Could not write the incident to %s: %s", self.folder, error)
