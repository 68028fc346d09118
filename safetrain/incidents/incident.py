"""One fault, as a record and as a message."""

from __future__ import annotations

import dataclasses
import json
import linecache
import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, Literal, TypedDict

from ..state.files import write_atomically

Kind = Literal[
    "bad_input",
    "no_labels",
    "bad_parameter",
    "forward_overflow",
    "precision_loss",
    "invalid_operation",
    "singular_gradient",
    "gradient_overflow",
    "gradient_underflow",
    "no_gradient",
    "update_underflow",
    "optimizer_state",
    "divergence",
    "faulty_kernel",
    "not_reproduced",
    "unexplained",
]
Action = Literal[
    "promoted",
    "replaced",
    "capped",
    "dropped",
    "master_weights",
    "repaired",
    "raised_scale",
    "redrawn",
    "skipped",
    "reported",
    "noted",
    "rolled_back",
    "halted",
]

_CONTEXT_LINES = 3
# An incident is written again at each repeat, and is part of every checkpoint.
_MOST_RECORDS = 100
_MOST_INDICES = 4096
_SHOWN_RECORDS = 4
_SHOWN_INDICES = 64
_SHOWN_FILES = 8


class SampleRecord(TypedDict):
    """The samples of one batch in which a fault showed."""

    step: int | None
    rank: int | None
    dataset: str
    """What to index, such as "train_loader.dataset". Each Subset adds a ".dataset"."""
    indices: list[int | str]
    files: list[str] | None
    """The file of each index, if the data set has a `file_of` method."""
    exact: bool
    """True if each of these is at fault. False if they are the whole batch."""


@dataclasses.dataclass(kw_only=True)
class Incident:
    """What went wrong, where, and what was done about it. `str()` is the message for a person.

    Fields that do not apply are None. Kinds and actions may be added, and the wording may change.
    """

    kind: Kind
    """Such as "forward_overflow". docs/incidents.md lists them."""
    step: int | None = None
    """The step of the first occurrence, from 0."""
    phase: str | None = None
    """One of "input", "forward", "backward" or "optimizer"."""
    op: str | None = None
    module: str | None = None
    """The module's path, as in `named_modules`."""
    file: str | None = None
    line: int | None = None
    source: str | None = None
    """The text of that line."""
    tensor: str | None = None
    """The batch entry, weight or buffer at fault."""
    micro_batch: int | None = None
    """The position in the step, from 0, of the micro-batch in which the fault was first seen, if there are several."""
    rows: list[int] | None = None
    """The samples of that batch in which an op failed, from 0. None unless they could be followed to the op."""
    detail: str | None = None
    """The values."""
    fix: str | None = None
    action: Action | None = None
    """Such as "skipped", "promoted", "reported" or "halted". docs/how-it-works.md lists them."""
    outcome: str | None = None
    """The action, in words."""
    rank: int | None = None
    """The process where the fault was born, if there are several."""
    update: str | None = None
    """The optimizer's name, in a Trainer with several."""
    count: int = 1
    last_step: int | None = None
    saved_to: str | None = None
    """The file to give to `safetrain.reproduce`."""
    samples: list[SampleRecord] | None = None
    """Where to find the samples in a Trainer's data set, for the first occurrence and for repeats on other samples."""

    def __post_init__(self) -> None:
        if self.source is None and self.file and self.line:
            self.source = linecache.getline(self.file, self.line).strip() or None

    def __str__(self) -> str:
        location = f"{_short_path(self.file)}:{self.line}   {self.source or ''}".rstrip() if self.file else None
        saved = f"Saved for safetrain.reproduce: {self.saved_to}" if self.saved_to else None
        repeats = f"Seen {self.count} times, last at step {self.last_step}." if self.count > 1 else None
        samples = _describe_samples(self.samples or [], self.step)
        lines = (location, self.detail, *samples, self.fix and f"Fix: {self.fix}", self.outcome, saved, repeats)
        return "\n  ".join([self._headline(), *(line for line in lines if line)])

    def _headline(self) -> str:
        headline = self.kind.replace("_", " ")
        if self.op:
            headline += f" in {self.op}" + (" (backward)" if self.phase == "backward" else "")
        if self.module:
            headline += f", in module {self.module!r}"
        if self.update:
            headline += f", updating {self.update!r}"
        if self.rank is not None:
            headline += f", on rank {self.rank}"
        return headline if self.step is None else f"step {self.step}: {headline}"


def add_samples(incident: Incident, records: list[SampleRecord], step: int) -> None:
    """Add the records that name other samples than those so far, while there is room."""
    kept = list(incident.samples or [])
    for record in records:
        if len(kept) >= _MOST_RECORDS or sum(len(each["indices"]) for each in kept) >= _MOST_INDICES:
            break
        # Each epoch brings the same samples again.
        same_data = [each for each in kept if each["dataset"] == record["dataset"]]
        at_fault = {index for each in same_data if each["exact"] for index in each["indices"]}
        is_known = at_fault.issuperset(record["indices"])
        if not is_known and not any(each["indices"] == record["indices"] for each in same_data):
            kept.append(record if record["step"] is not None else {**record, "step": step})
    incident.samples = kept or None


def _describe_samples(records: list[SampleRecord], first_step: int | None) -> list[str]:
    lines = []
    for record in records[:_SHOWN_RECORDS]:
        indices = record["indices"]
        subject = "At fault" if record["exact"] else "The batch held"
        if record["step"] != first_step:
            subject += f", at step {record['step']}"
        if record["rank"] is not None:
            subject += f", on rank {record['rank']}"
        noun = "index" if len(indices) == 1 else "indices"
        line = f"{subject}: {noun} {_first_of(indices, _SHOWN_INDICES)} of {record['dataset']}"
        if record["files"]:
            line += f" ({_first_of(record['files'], _SHOWN_FILES)})"
        lines.append(f"{line}.")
    if len(records) > _SHOWN_RECORDS:
        lines.append(f"The incident's `samples` lists those of {len(records) - _SHOWN_RECORDS} more batches.")
    return lines


def _first_of(items: Sequence[int | str], most: int) -> str:
    shown = ", ".join(map(repr, items[:most]))
    return shown if len(items) <= most else f"{shown} and {len(items) - most} more"


def site_of(incident: Incident) -> tuple[Any, ...]:
    """What two occurrences of one fault have in common."""
    return incident.kind, incident.phase, incident.op, incident.module, incident.file, incident.line, incident.tensor


def from_record(record: Mapping[str, Any]) -> Incident:
    return Incident(**{f.name: record[f.name] for f in dataclasses.fields(Incident) if f.name in record})


def write_records(path: Path, incidents: list[Incident], *, keep_others: bool) -> None:
    """Write incidents.jsonl. An incident that is there already gets its line replaced, with its new count."""
    lines = {}
    if keep_others and path.exists():
        lines = {_identity(line): line for line in path.read_text(encoding="utf-8", errors="replace").splitlines()}
    for incident in incidents:
        line = json.dumps(dataclasses.asdict(incident) | {"context": _context(incident), "message": str(incident)})
        lines[_identity(line)] = line
    path.parent.mkdir(parents=True, exist_ok=True)
    write_atomically(path, "".join(f"{line}\n" for line in lines.values()))


def _identity(line: str) -> Any:
    try:
        incident = from_record(json.loads(line))
    except (ValueError, TypeError):
        return line
    return incident.step, incident.update, incident.action, site_of(incident)


def _context(incident: Incident) -> list[tuple[int, str]] | None:
    if not incident.file or not incident.line:
        return None
    numbers = range(max(1, incident.line - _CONTEXT_LINES), incident.line + _CONTEXT_LINES + 1)
    return [(number, text.rstrip()) for number in numbers if (text := linecache.getline(incident.file, number))]


def _short_path(file: str) -> str:
    if (library_path := file.rpartition(f"site-packages{os.sep}")[2]) != file:
        return library_path
    try:
        return str(Path(file).relative_to(os.getcwd()))
    except ValueError:
        return file
