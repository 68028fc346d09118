"""Going back to a state from before the trouble, while the steps, the data and the schedule go on."""

from __future__ import annotations

import copy
import dataclasses
from collections import deque
from collections.abc import Callable
from dataclasses import KW_ONLY, dataclass
from typing import Any

from torch import Tensor

from ..diagnosis.incident import Incident
from ..diagnosis.log import Note
from ..errors import require_positive
from ..state import nests
from . import model_state
from .guarded_models import GuardedModels
from .model_state import State

_KEPT_STATES = 3
_MARGIN = 2  # The update that did the harm came before the step that showed it.
_PATIENCE = 10
_LONGEST_WAIT = 30
_BROKEN_WEIGHTS = ("bad_parameter", "optimizer_state")
_RUNNING_AWAY = ("divergence", "forward_overflow", "gradient_overflow")


@dataclass(frozen=True)
class Rollback:
    """How a Trainer recovers from divergence. `rollback=True` takes the defaults.

    Args:
        every: Steps between the copies of the state that are held in host memory. The last three are kept.
        tries: How often to go back before halting.
        lr_factor: Multiplies the learning rate at each rollback.
    """

    _: KW_ONLY
    every: int = 50
    tries: int = 5
    lr_factor: float = 1.0

    def __post_init__(self) -> None:
        require_positive(every=self.every, tries=self.tries, lr_factor=self.lr_factor)


@dataclass
class _Trouble:
    since: int
    steps: int = 0
    skipped: int = 0
    confirmed: Incident | None = None


class RollbackController:
    """Owns the states kept in memory, and decides when to go back. Without `settings` only broken weights count."""

    def __init__(
        self, guarded: GuardedModels, settings: Rollback | None, last_checkpoint: Callable[[float], State | None]
    ):
        self._guarded, self._engines = guarded, guarded.engines
        self._enabled, self._settings = settings is not None, settings or Rollback()
        self._last_checkpoint = last_checkpoint
        self._states: deque[State] = deque(maxlen=_KEPT_STATES)
        self._troubles: dict[str, _Trouble] = {}
        self._returned_at: int | None = None
        self.has_checkpoint = False
        self.count = 0

    @property
    def in_trouble(self) -> bool:
        ages = [engine.monitors.divergence.shock_age for engine in self._engines.values()]
        return bool(self._troubles) or (self._enabled and any(age is not None and age < _PATIENCE for age in ages))

    def can_go_back(self, incident: Incident) -> bool:
        if self.count >= self._settings.tries or not (self._states or self.has_checkpoint):
            return False
        return incident.kind in _BROKEN_WEIGHTS or (self._enabled and incident.kind in _RUNNING_AWAY)

    def before_step(self, step: int) -> None:
        if not self._enabled:
            return
        if self._states and not model_state.has_same_optimizers(self._guarded, self._states[-1][2]):
            self._states.clear()  # They are from before a parameter group was added.
        if self._troubles or (self._states and step - self._states[-1][0] < self._settings.every):
            return
        watches = [engine.monitors.divergence for engine in self._engines.values()]
        calm = all(watch.shock_age is None and not watch.alarms_in_a_row for watch in watches)
        if calm and all(engine.checks.bad_weight() is None for engine in self._engines.values()):
            live = model_state.weights_of(self._guarded), model_state.state_dict(self._guarded)
            state = nests.map_tensors(_on_host, live)
            self._states.append((step, state[0], _copied_containers(state[1])))

    def after_update(self, name: str, step: int, applied: bool) -> None:
        if not self._enabled:
            return
        engine, trouble = self._engines[name], self._troubles.get(name)
        latest, shock_age = engine.log.latest, engine.monitors.divergence.shock_age
        failing = not applied and latest is not None and (latest.kind in _RUNNING_AWAY or shock_age is not None)
        if engine.alarm is None and not failing and not (trouble and trouble.confirmed):
            self._troubles.pop(name, None)
            return
        age = max(
            shock_age or 0, engine.monitors.divergence.alarms_in_a_row - 1, engine.alarm.age if engine.alarm else 0
        )
        trouble = self._troubles.setdefault(name, _Trouble(since=step - age))
        trouble.steps += 1
        trouble.skipped += not applied
        if trouble.confirmed is None and (applied or trouble.steps >= _PATIENCE):
            detail = engine.alarm.detail if engine.alarm else f"{trouble.steps} steps in a row overflowed."
            fix = "lower the learning rate or set max_grad_norm, and check the batches of these steps."
            trouble.confirmed = Incident(kind="divergence", detail=detail, fix=fix)

    def due(self, *, last_step: bool) -> Incident | None:
        """The divergence to go back from now, if any."""
        for name, trouble in self._troubles.items():
            # Going back in the middle of a burst of the learning rate would only wreck the model again.
            waiting = self._engines[name].monitors.divergence.lr_is_bursting and trouble.steps < _LONGEST_WAIT
            if trouble.confirmed is not None and (last_step or not waiting):
                return trouble.confirmed
        return None

    def go_back(self, incident: Incident, step: int) -> None:
        first = next(iter(self._engines.values()))
        state = self._state_before(step) if self.can_go_back(incident) else None
        if state is None:
            self.has_checkpoint = False
            self._states.clear()
            why = f"{self.count} rollbacks did not cure it" if self.count else "there is no healthy state to go back to"
            first.halt(incident, f"Training halted, since {why}.", step)
        for name, engine in self._engines.items():
            # Skipped updates hold a scheduler still, perhaps inside the very burst that is to be passed over.
            for _ in range(self._troubles[name].skipped if name in self._troubles else 0):
                for scheduler in engine.updater.schedulers:
                    scheduler.step()
        self._restore(state)
        self.count, self._troubles, self._returned_at = self.count + 1, {}, step
        outcome = f"Went back to the state before step {state[0]}, and passed over the batches up to step {step}."
        if (factor := self._settings.lr_factor) != 1:
            outcome += f" The learning rate was multiplied by {factor:g}."
        first.log.add(Note(dataclasses.replace(incident, count=1), "rolled_back", outcome, counted=False), step)

    def _state_before(self, step: int) -> State | None:
        onset = min((trouble.since for trouble in self._troubles.values()), default=step)
        came_straight_back = self._returned_at is not None and onset - self._returned_at < self._settings.every
        while len(self._states) > 1 and self._states[-1][0] > onset - _MARGIN:
            self._states.pop()
        if came_straight_back and len(self._states) > 1:
            self._states.pop()
        if self._states and self._states[-1][0] <= onset - _MARGIN:
            return self._states[-1]
        # After a resume, the oldest state in memory may itself be from the trouble.
        saved = self._last_checkpoint(onset - _MARGIN if self._troubles else step + 1) if self.has_checkpoint else None
        if saved is not None and model_state.has_same_optimizers(self._guarded, saved[2]):
            self._states.clear()
            return saved
        return self._states[-1] if self._states else None

    def _restore(self, state: State) -> None:
        history = {name: (engine.log.incidents, engine.counters) for name, engine in self._engines.items()}
        watches = {name: copy.copy(engine.monitors.divergence) for name, engine in self._engines.items()}
        model_state.load(self._guarded, state[1], state[2], keep_schedule=True)
        for name, engine in self._engines.items():
            engine.log.incidents, engine.counters = history[name]
            if not engine.monitors.divergence.seen:  # With no history, a burst that goes on would pass for normal.
                engine.monitors.divergence = watches[name]
                engine.monitors.divergence.return_to_start()
        _scale_learning_rate(self._guarded, self._settings.lr_factor)


def _on_host(tensor: Tensor) -> Tensor:
    return tensor.detach().to("cpu", copy=True)


def _copied_containers(state: Any) -> Any:
    return copy.deepcopy(state, {id(tensor): tensor for tensor in nests.tensors_in(state)})


def _scale_learning_rate(guarded: GuardedModels, factor: float) -> None:
    if factor == 1:
        return
    for optimizer in guarded.all_optimizers():
        for group in optimizer.param_groups:
            group.update({key: group[key] * factor for key in ("lr", "initial_lr", "max_lr", "min_lr") if key in group})
    schedulers = guarded.all_schedulers()
    for scheduler in schedulers:
        schedulers += vars(scheduler).get("_schedulers", [])
        if hasattr(scheduler, "base_lrs"):
            scheduler.base_lrs = [rate * factor for rate in scheduler.base_lrs]
