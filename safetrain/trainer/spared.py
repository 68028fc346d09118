"""The checkpoints from before a trouble, which outlast `keep_checkpoints` until the loss is back."""

from __future__ import annotations

from pathlib import Path

from ..diagnosis.incident import Incident
from ..guard.engine import Engine
from ..runs.checkpoints import Checkpoints
from .trouble import OVERFLOWS, Troubles, last_clean_step


class SparedCheckpoints:
    """Says which they are, to the pruning and to the user. It only reads the folder."""

    def __init__(self, store: Checkpoints | None, troubles: Troubles) -> None:
        self._store, self._troubles = store, troubles

    def names(self) -> list[str]:
        paths = (self._newest(trouble.clean_until) for trouble in self._troubles.unresolved())
        return [path.name for path in paths if path is not None]

    def before_divergence(self) -> Path | None:
        """The last checkpoint from before a divergence that is not resolved."""
        return self._newest(min((t.clean_until for t in self._troubles.unresolved() if t.diverged), default=-1))

    def postscript(self, engine: Engine, incident: Incident) -> str:
        """Name the checkpoint in an incident that leaves the weights in doubt."""
        steps = [trouble.clean_until for trouble in self._troubles.unresolved() if trouble.is_open or trouble.diverged]
        if (incident.kind, incident.action) == ("divergence", "reported"):
            steps.append(last_clean_step(engine.alarm, incident.step or 0))
        elif incident.action != "halted":
            return ""
        return _named(self._newest(min(steps, default=-1)))

    def unresolved_divergence(self) -> str | None:
        """What to say at the end of a run that diverged and did not recover."""
        since = min((trouble.since for trouble in self._troubles.unresolved() if trouble.diverged), default=None)
        if since is None:
            return None
        return f"The loss diverged at step {since}, and has not come back. {_named(self.before_divergence())}".rstrip()

    def make_another_pointless(self, halt: Incident) -> bool:
        """Whether a checkpoint taken at this halt would only lead `resume=True` past a better one."""
        if halt.kind == "optimizer_state":
            return self._store is not None and bool(self._store.listed())
        return halt.kind in (*OVERFLOWS, "divergence") and self.before_divergence() is not None

    def _newest(self, up_to: int) -> Path | None:
        saved = [] if self._store is None else self._store.listed()
        return next((path for step, _, path in reversed(saved) if step <= up_to), None)


def _named(path: Path | None) -> str:
    if path is None:
        return ""
    return f"The last checkpoint from before the trouble is kept until the loss is back: resume={str(path)!r}."
