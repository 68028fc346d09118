"""Whether a run has diverged, and the checkpoints from before a trouble, which are kept until the loss is back."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from ...checkpoint.checkpoints import Checkpoints
from ...incidents.incident import Incident
from ...session.engine import Engine
from ...session.loss_trend import LossTrend
from ..rollback.trouble import OVERFLOWS, Troubles, last_clean_step


class SparedCheckpoints:
    """Says which they are, to the pruning and to the user. It only reads the folder."""

    def __init__(self, store: Checkpoints | None, troubles: Troubles) -> None:
        self._store = store
        self._troubles = troubles
        self.trends: dict[str, LossTrend] = defaultdict(LossTrend)
        """Each Guard's loss, by its name."""

    def state_dict(self) -> dict[str, Any]:
        return {name: dict(vars(trend)) for name, trend in self.trends.items()}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self.trends.update({name: LossTrend(**each) for name, each in state.items()})

    def _divergences(self) -> list[tuple[int, int]]:
        """For each that is not resolved, the step at which it showed and the last that can be trusted."""
        troubles = self._troubles.unresolved()
        found = [(trouble.since, trouble.clean_until) for trouble in troubles if trouble.diverged]
        cleared = {trouble.name for trouble in self._troubles.all if trouble.cleared}  # Replays know better.
        for name, trend in self.trends.items():
            if (since := trend.diverged_at) is not None and name not in cleared:
                earlier_signs = [each.clean_until for each in troubles if each.name == name and each.is_open]
                found.append((since, min([last_clean_step(None, since), *earlier_signs])))
        return found

    def diverged_at(self) -> int | None:
        """The step at which the loss diverged, if it has not come back."""
        return min((since for since, _ in self._divergences()), default=None)

    def sound_until(self) -> int:
        """The last step that can be trusted in a run that has diverged, and otherwise -1."""
        return min((step for _, step in self._divergences()), default=-1)

    def names(self) -> list[str]:
        paths = [self._newest(trouble.clean_until) for trouble in self._troubles.unresolved()]
        return [path.name for path in (*paths, self.before_divergence()) if path is not None]

    def before_divergence(self) -> Path | None:
        """The last checkpoint from before a divergence that is not resolved."""
        return self._newest(self.sound_until())

    def postscript(self, engine: Engine, incident: Incident) -> str:
        """Name the checkpoint in an incident that leaves the weights in doubt."""
        steps = [trouble.clean_until for trouble in self._troubles.unresolved() if trouble.is_open or trouble.diverged]
        steps += [step for _, step in self._divergences()]
        if (incident.kind, incident.action) == ("divergence", "reported"):
            steps.append(last_clean_step(engine.alarm, incident.step or 0))
        elif incident.action != "halted":
            return ""
        return _named(self._newest(min(steps, default=-1)))

    def way_back(self) -> str:
        """Where a run that has diverged can go on from."""
        if self._store is None:
            return ""
        return _named(self.before_divergence()) or "No checkpoint is from before it, so start a new run."

    def how_to_go_on(self, halt: Incident | None = None) -> str:
        """Advice for a run that ends early, by `halt` if given. It never leads to weights that are in doubt."""
        if (step := self.diverged_at()) is not None:
            return f"The loss diverged at step {step}. {self.way_back()}".rstrip()
        saved = [] if self._store is None else self._store.listed()
        if not saved:
            return "There is no checkpoint."
        troubles = self._troubles.unresolved()
        if halt is not None and halt.kind in (*OVERFLOWS, "divergence") and troubles:
            earlier = _named(self._newest(min(trouble.clean_until for trouble in troubles)))
            return earlier or f"{saved[-1][2]} holds the weights that led to this, and no checkpoint is from before."
        return f"To go on from {saved[-1][2]}, run again with resume=True."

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
