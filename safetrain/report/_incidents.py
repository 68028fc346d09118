"""incidents.jsonl: a tally of all rows, and the most telling ones in full."""

from __future__ import annotations

from collections import Counter
from dataclasses import dataclass, field
from itertools import chain
from pathlib import Path

from ._jsonl import Log, Row
from ._text import as_count, clip

# The actions that remove a fault's cause, as the verdict words them. Any other action leaves the fault in place.
CURES = {
    "promoted": "moving layers to fp32",
    "master_weights": "keeping fp32 master weights",
    "repaired": "repairing the damaged state",
    "raised_scale": "raising the loss scale",
    "replaced": "exchanging an op or kernel for a sound twin",
}

NOTED = "noted"  # Worth knowing, and no fault.

_MAX_KEPT = 200
_MAX_MARKS = 100_000
_MAX_CONTEXT = 15


@dataclass(frozen=True)
class IncidentEntry:
    """One incident, with every field safe to format and of bounded size."""

    number: int
    step: int | None
    last_step: int | None
    count: int
    kind: str
    action: str
    facts: dict[str, str]
    place: str
    line: int | None
    context: list[tuple[int | None, str]]
    detail: str
    fix: str
    outcome: str
    message: str

    @property
    def tone(self) -> str:
        return tone(self.action)


@dataclass
class Incidents:
    kept: list[IncidentEntry] = field(default_factory=list)  # The most telling first.
    tally: Counter[tuple[str, str]] = field(default_factory=Counter)  # Rows by kind and action.
    marks: set[tuple[int, str]] = field(default_factory=set)  # Step and tone.
    halt: IncidentEntry | None = None  # The latest.
    rollbacks: int = 0
    whole: bool = True
    notes: list[str] = field(default_factory=list)

    @property
    def total(self) -> int:
        return sum(self.tally.values())

    @property
    def harmless(self) -> int:
        return sum(count for (_, action), count in self.tally.items() if action == NOTED)


def tone(action: str) -> str:
    others = {"halted": "halt", "rolled_back": "rollback", NOTED: "healthy"}
    return "cured" if action in CURES else others.get(action, "uncured")


def read_incidents(path: Path) -> Incidents:
    log = Log(path, lambda row: not row.keys().isdisjoint(("step", "kind", "action", "message")))
    found = Incidents()
    novel: list[IncidentEntry] = []
    repeats: list[IncidentEntry] = []
    for number, row in enumerate(chain.from_iterable(log.chunks()), 1):
        kind, action = _sort_of(row)
        shelf = repeats if (kind, action) in found.tally else novel
        found.tally[kind, action] += 1
        _mark(found, row, action)
        if action == "halted":
            found.halt = _entry(number, row)
        if len(shelf) < _MAX_KEPT:
            shelf.append(_entry(number, row))
    ranked = [*filter(None, [found.halt]), *novel, *repeats]
    found.kept = list({entry.number: entry for entry in ranked}.values())
    found.whole = log.whole
    found.notes = log.notes
    if len(found.marks) >= _MAX_MARKS:
        found.notes.append(f"incidents.jsonl: after {_MAX_MARKS:,} marks, the charts mark only rollbacks and halts.")
    return found


def _sort_of(row: Row) -> tuple[str, str]:
    return clip(row.get("kind") or "unknown", 60), clip(row.get("action") or "unknown", 60)


def _mark(found: Incidents, row: Row, action: str) -> None:
    if action == "rolled_back":
        found.rollbacks += as_count(row.get("count")) or 1
    if (len(found.marks) < _MAX_MARKS and action != NOTED) or action in ("halted", "rolled_back"):
        steps = (as_count(row.get("step")), as_count(row.get("last_step")))
        found.marks.update((step, tone(action)) for step in steps if step is not None)


def _entry(number: int, row: Row) -> IncidentEntry:
    kind, action = _sort_of(row)
    line = as_count(row.get("line"))
    return IncidentEntry(
        number=number,
        step=as_count(row.get("step")),
        last_step=as_count(row.get("last_step")),
        count=as_count(row.get("count")) or 1,
        kind=kind,
        action=action,
        facts={key: text for key in ("phase", "op", "module", "update", "rank") if (text := clip(row.get(key)))},
        place=clip(row.get("file"), 400) + (f":{line}" if row.get("file") and line else ""),
        line=line,
        context=_context(row, line),
        detail=clip(row.get("detail"), 1500),
        fix=clip(row.get("fix"), 1500),
        outcome=clip(row.get("outcome"), 1500),
        message=clip(row.get("message"), 4000),
    )


def _context(row: Row, line: int | None) -> list[tuple[int | None, str]]:
    given = row.get("context")
    pairs = [pair for pair in given if isinstance(pair, list) and len(pair) == 2] if isinstance(given, list) else []
    if not pairs and row.get("source"):
        pairs = [[line, row["source"]]]
    blamed = next((index for index, pair in enumerate(pairs) if pair[0] == line), 0)
    start = max(0, min(blamed - _MAX_CONTEXT // 2, len(pairs) - _MAX_CONTEXT))
    lines = [(as_count(at), clip(text, 300).rstrip()) for at, text in pairs[start : start + _MAX_CONTEXT]]
    # Shared indentation would push the code out of a narrow window.
    indent = min((len(text) - len(text.lstrip()) for _, text in lines if text), default=0)
    return [(at, text[indent:]) for at, text in lines]
