"""Healthy, mended, faulty, diverged or halted, and why."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass

from ._incidents import CURES, NOTED, IncidentEntry
from ._metrics import role
from ._run import Run
from ._text import clip, listing, plural

_UNCURED = {
    "skipped": "Skipped, not cured: {}. The weights were kept safe, but the cause is still there.",
    "dropped": "Dropped, not cured: {}. Only the bad micro-batches were left out, but the cause is still there.",
    "capped": "Capped, not cured: {}. Each spike was scaled down to an ordinary size, but its cause is still there.",
    "reported": "Reported, not cured: {}. Training went on with the fault.",
    "rolled_back": "Rolled back, not cured: {}. Training went back to an earlier state, and the fault may return.",
    "halted": "Halted earlier and resumed since: {}.",
}
_STATES = {
    "finished": "",
    "halted": "",
    "diverged": "The run diverged",
    "data_left_out": "The run left out a large share of its data",
    "failed": "The run failed on an exception",
    "interrupted": "The run was interrupted before its end",
    "running": "The run is still live, or was killed before it could say otherwise",
}
_MAX_ACTIONS = 12


@dataclass(frozen=True)
class Verdict:
    word: str  # "healthy", "mended", "faulty", "diverged" or "halted"
    caveat: str  # Stands beside the word, where the word alone would promise too much.
    tone: str
    why: list[str]
    cause: IncidentEntry | None = None


def judge(run: Run) -> Verdict:
    halt = _final_halt(run)
    if halt or run.status in ("halted", "failed"):
        caveat = "by an exception" if run.status == "failed" else ""
        return Verdict("halted", caveat, "halt", [*_stop(run, halt), *_faults(run, ignore="halted")], halt)
    doubts = list(_doubts(run))
    why = [*_state(run), *_faults(run), *doubts]
    if run.status == "diverged":
        return Verdict("diverged", "", "halt", why)
    if run.status == "data_left_out":
        return Verdict("faulty", f"with {run.share_left_out:.0%} of the data left out", "uncured", why)
    until = {"finished": "", "interrupted": "until interrupted"}.get(run.status, "so far")
    if _faults_remain(run):
        if run.promoted or any(action in CURES for _, action in run.incidents.tally):
            return Verdict("mended", "but faults remain", "uncured", why)
        return Verdict("faulty", until, "uncured", why)
    if run.incident_count > run.incidents.harmless or run.promoted:
        return Verdict("mended", "with doubts" if doubts else until, "unsure" if doubts else "cured", why)
    if not run.steps:
        return Verdict("healthy", "but no steps are logged", "unsure", why or ["There is nothing to judge."])
    if doubts:
        return Verdict("healthy", "with doubts", "unsure", why)
    clean = f"{plural(run.steps, 'step')}, none skipped, and no {'fault' if run.incident_count else 'incident'}."
    return Verdict("healthy", until, "healthy", [*why, clean])


def _final_halt(run: Run) -> IncidentEntry | None:
    """The halt that ended the run. One that a resumed run got past does not count."""
    halt = run.incidents.halt
    steps = run.metrics.steps
    if halt is None or run.status == "halted":
        return halt
    passed = len(steps) > 0 and steps[-1] > max(halt.step or 0, halt.last_step or 0)
    return None if run.ended or passed else halt


def _faults_remain(run: Run) -> bool:
    actions = {action for _, action in run.incidents.tally}
    unexplained = run.incident_count and not actions
    return bool(actions - {*CURES, NOTED} or run.skipped or run.rollbacks or unexplained)


def _stop(run: Run, halt: IncidentEntry | None) -> Iterator[str]:
    if run.status == "failed":
        yield from _state(run)
        return
    reason = clip(run.summary.get("reason"), 1000)
    if halt is None:
        yield f"Training was halted: {reason}" if reason else "Training was halted, and no reason was recorded."
        return
    step = halt.last_step if halt.last_step is not None else halt.step
    at = "" if step is None else f" at step {step:,}"
    module = f" in {halt.facts['module']}" if "module" in halt.facts else ""
    yield f"Training was halted{at} by {halt.kind}{module}. {halt.detail}".strip()
    # The reason is often the incident's own message, which the page shows below.
    if reason and not (halt.detail and halt.detail in reason):
        yield reason


def _state(run: Run) -> Iterator[str]:
    state = _STATES.get(run.status, "The run folder does not say whether the run has ended")
    reason = clip(run.summary.get("reason"), 1000)
    if state:
        yield f"{state}: {reason}" if reason else f"{state}."


def _faults(run: Run, ignore: str = "") -> Iterator[str]:
    kinds: dict[str, Counter[str]] = {}
    for (kind, action), count in run.incidents.tally.items():
        if action != ignore:
            # A spike that was capped has the kind of a divergence, and is none.
            name = "spike" if (kind, action) == ("divergence", "capped") else kind
            kinds.setdefault(action, Counter())[name] = count
    for action in sorted(kinds, key=lambda action: (action not in _UNCURED, action not in CURES))[:_MAX_ACTIONS]:
        yield _sentence(action, kinds[action])
    if run.skipped:
        yield f"{run.skipped:,} of {plural(run.steps, 'step')} {'was' if run.skipped == 1 else 'were'} skipped."
    if "dropped" in kinds and run.share_left_out:
        yield f"In all, {run.share_left_out:.1%} of the data was left out."
    if run.rollbacks and "rolled_back" not in kinds:
        yield f"The run had {plural(run.rollbacks, 'rollback')}."
    if run.promoted:
        yield f"In fp32: {listing(run.promoted, 3)}."
    if run.incident_count and not run.incidents.total:
        yield f"The summary counts {plural(run.incident_count, 'incident')}, but incidents.jsonl has none to show."


def _sentence(action: str, kinds: Counter[str]) -> str:
    names = listing([kind if count == 1 else f"{kind} ({count:,} incidents)" for kind, count in kinds.most_common()])
    if action in CURES:
        return f"Cured by {CURES[action]}: {names}."
    if action == NOTED:
        return f"Noted, and harmless: {names}."
    if action in _UNCURED:
        return _UNCURED[action].format(names)
    return f"Not known to be cured (action: {action}): {names}."


def _doubts(run: Run) -> Iterator[str]:
    if not run.incidents.whole:
        yield "Part of incidents.jsonl is unreadable, and may hold incidents that this page does not show."
    watched = ("val",) if run.skipped else ("loss", "val")  # A skipped step explains a gap in the loss.
    holed = [clip(s.name) for s in run.metrics.series if role(s.name) in watched and s.has_gaps]
    holed += [name for name, value in run.results if value is None and name not in holed]
    if holed:
        yield f"Some values of {listing(holed)} are not finite."
    reason = clip(run.summary.get("reason"), 1000)
    if run.status == "finished" and reason:
        yield reason
