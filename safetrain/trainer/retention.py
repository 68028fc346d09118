"""Which checkpoints must stay, as those from before the loss rose do, and which give way on a full disk."""

from __future__ import annotations

import math
from collections.abc import Callable, Collection
from pathlib import Path

from ..checkpoint.checkpoints import Checkpoints
from ..checkpoint.disk_space import DiskFull
from ..incidents.incident import Incident
from ..session import OVERFLOWS, Status
from .distributed.processes import Processes


class Retention:
    """Chooses the checkpoints that pruning must spare, and words the advice that names them."""

    def __init__(self, store: Checkpoints | None, status: Status, processes: Processes) -> None:
        self._store = store
        self._status = status
        self._processes = processes
        self._gave_way_in_vain = False

    def with_room(self, what: str, write: Callable[[], None], spared: Collection[str | None]) -> None:
        """Call `write` again and again while the disk is full and a checkpoint that is not `spared` can give way."""
        while True:
            try:
                write()
            except DiskFull:
                name = self._processes.on_main(lambda: self._give_way(spared))
                if name is None:
                    raise
                self._processes.warn(f"The disk is full, so the checkpoint {name} was deleted to make room for {what}.")
                self._gave_way_in_vain = True
            else:
                self._gave_way_in_vain = False
                return

    def _give_way(self, spared: Collection[str | None]) -> str | None:
        # If one has gone and the write still fails, something else takes the space, and the newest would be lost.
        even_the_newest = not self._gave_way_in_vain
        return None if self._store is None else self._store.give_up_one(spared, even_the_newest=even_the_newest)

    def _steps_to_keep(self) -> list[int]:
        """For each episode that may have harmed the weights, the last step that can be trusted."""
        return [each.sound_until for each in self._status.episodes.values() if each.may_have_harmed]

    def sound_until(self) -> int:
        """The last step that can be trusted in a run that has diverged, and otherwise -1."""
        return min((each.sound_until for each in self._status.episodes.values() if each.has_diverged), default=-1)

    def names(self) -> list[str]:
        return [path.name for path in map(self._newest, self._steps_to_keep()) if path is not None]

    def before_divergence(self) -> Path | None:
        """The last checkpoint from before a divergence that is not resolved."""
        return self._newest(self.sound_until())

    def postscript(self, name: str, incident: Incident) -> str:
        """Name the checkpoint in an incident that leaves the weights in doubt."""
        if incident.action != "halted" and (incident.kind, incident.action) != ("divergence", "reported"):
            return ""
        steps = [each.sound_until for each in self._status.episodes.values() if each.is_suspect or each.has_diverged]
        return _named(self._newest(min(steps, default=-1)))

    def way_back(self) -> str:
        """Where a run that has diverged can go on from."""
        if self._store is None:
            return ""
        return _named(self.before_divergence()) or "No checkpoint is from before it, so start a new run."

    def how_to_go_on(self, halt: Incident | None = None) -> str:
        """Advice for a run that ends early, by `halt` if given. It never leads to weights that are in doubt."""
        step = self._status.diverged_at
        if step is not None:
            return f"The loss diverged at step {step}. {self.way_back()}".rstrip()
        newest = self._newest()
        if newest is None:
            return "There is no checkpoint."
        steps = self._steps_to_keep()
        if halt is not None and halt.kind in (*OVERFLOWS, "divergence") and steps:
            earlier = _named(self._newest(min(steps)))
            return earlier or f"{newest} holds the weights that led to this, and no checkpoint is from before."
        return f"To go on from {newest}, run again with resume=True."

    def make_another_pointless(self, halt: Incident) -> bool:
        """Whether a checkpoint taken at this halt would only lead `resume=True` past a better one."""
        if halt.kind == "optimizer_state":
            return self._newest() is not None
        return halt.kind in (*OVERFLOWS, "divergence") and self.before_divergence() is not None

    def _newest(self, up_to: float = math.inf) -> Path | None:
        saved = {} if self._store is None else self._store.listed()
        return next((path for path in reversed(saved) if saved[path] <= up_to), None)


def _named(path: Path | None) -> str:
    if path is None:
        return ""
    return f"The last checkpoint from before the loss rose is kept until the loss is back: resume={str(path)!r}."
