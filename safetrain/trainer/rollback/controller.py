"""Going back to a state from before the trouble, while the steps, the data and the schedule go on."""

from __future__ import annotations

import dataclasses
from collections import deque
from collections.abc import Callable, Iterator
from dataclasses import KW_ONLY, dataclass
from typing import NoReturn

from ...errors import TrainingHalted, require_positive
from ...guard import StepResult
from ...incidents.incident import Incident
from ...incidents.log import UNTOUCHED, Note
from ...session.engine import Engine
from ..guarded_models import GuardedModels, RecordedUpdate
from ..resume import model_state
from ..resume.model_state import State
from ..unit import TrainingUnit
from . import kept_states
from .check import RollbackCheck, SavedBatch
from .kept_states import KeptState
from .trouble import OVERFLOWS, Trouble, Troubles

_KEPT_STATES = 3  # The newest may be from the trouble, and the one before it may lead straight back into it.
_BROKEN_WEIGHTS = ("bad_parameter", "optimizer_state")
_FIX = "lower the learning rate or set max_grad_norm, and check the batches of these steps."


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


class RollbackController:
    """Owns the states kept in memory, and decides when to go back. Without `settings` only broken weights count."""

    def __init__(
        self,
        unit: TrainingUnit,
        guarded: GuardedModels,
        settings: Rollback | None,
        troubles: Troubles,
        last_checkpoint: Callable[[float], State | None],
        on_return: Callable[[int], None],
    ) -> None:
        self._guarded = guarded
        self._engines = guarded.engines
        self._evidence = RollbackCheck(unit, guarded)
        self._enabled = settings is not None
        self._settings = settings or Rollback()
        self._troubles = troubles
        self._last_checkpoint = last_checkpoint
        self._on_return = on_return
        self._latest: dict[str, RecordedUpdate] = {}
        guarded.latest_updates = self._latest if self._enabled else None
        self._halting = next(iter(self._engines))
        self._states: deque[KeptState] = deque(maxlen=_KEPT_STATES)
        self._first_updates: dict[str, SavedBatch] = {}
        """For each optimizer, the update that began its trouble."""
        self._calm_updates: dict[str, SavedBatch] = {}
        self._wants_calm_update: set[str] = set()
        self._calm_precision_plans = {name: engine.precision_plan for name, engine in self._engines.items()}
        self._returned_at: int | None = None
        self.has_checkpoint = False
        self.count = 0

    def _suspected(self) -> list[Trouble]:
        return [trouble for trouble in self._troubles.all if trouble.is_open and not trouble.cleared]

    def before_step(self, step: int) -> None:
        """Keep a copy of the state if one is due."""
        self._latest.clear()
        if not self._enabled:
            return
        if self._states and not model_state.has_same_optimizers(self._guarded, self._states[-1].rest):
            self._states.clear()  # They are from before a parameter group was added.
        suspected = self._suspected()
        every = self._settings.every
        if not suspected:
            self._calm_precision_plans = {name: engine.precision_plan for name, engine in self._engines.items()}
        if self._states and step - self._states[-1].step < every:
            return
        # A trouble that drags on without a bad loss must not leave the copies ever older.
        if any(trouble.steps < every or trouble.bad_in_a_row for trouble in suspected):
            return
        if all(engine.checks.bad_weight() is None for engine in self._engines.values()):
            self._states.append(kept_states.keep(self._guarded, step))
            self._wants_calm_update = set(self._engines)

    def after_update(self, name: str, step: int, result: StepResult) -> None:
        """Follow the loss, with or without rollback: checkpoints from before a trouble are kept in any case."""
        begun = self._troubles.observe(name, self._engines[name], step, result.loss, applied=result.applied)
        if begun is not None and self._returned_at is not None:
            begun.clean_until = max(begun.clean_until, self._returned_at + 1)  # What came before that was undone.
        if not self._enabled:
            return
        if begun is not None:
            self._first_updates[name] = SavedBatch.of(self._latest[name])
        elif name in self._wants_calm_update and result.applied and not self._suspected():
            self._wants_calm_update.remove(name)
            self._calm_updates[name] = SavedBatch.of(self._latest[name])

    def review(self, step: int, *, last_step: bool) -> None:
        """After `step`: go back if replays show that the weights have got worse."""
        if not self._troubles.all:
            return
        for trouble in self._troubles.open() if self._enabled else ():
            engine = self._engines[trouble.name]
            can_lower_rate = self._settings.lr_factor < 1
            waits = trouble.waits_for_the_rate(engine.monitors.divergence, can_lower_it=can_lower_rate)
            is_due = trouble.needs_judging(last_step=last_step) and (last_step or not waits)
            if is_due and (state := self._better_state(trouble)) is not None:
                self._go_back(engine, state, _divergence(trouble), step, trouble)
                return
        self._troubles.retire()

    def can_go_back(self, name: str, incident: Incident) -> bool:
        """Whether the named Guard's halt is for `recover_from` to judge."""
        self._halting = name
        if not (self._states or self.has_checkpoint):
            return False
        if incident.kind in _BROKEN_WEIGHTS:
            return True
        return self._enabled and incident.kind in (*OVERFLOWS, "divergence") and bool(self._suspected())

    def recover_from(self, incident: Incident, step: int) -> None:
        """A Guard cannot go on. Go back if the weights are the cause, and otherwise halt with them kept."""
        engine = self._engines[self._halting]
        trouble = min(self._suspected(), key=lambda trouble: trouble.clean_until, default=None)
        if incident.kind in _BROKEN_WEIGHTS:
            states = self._candidates(step + 1 if trouble is None else trouble.clean_until)
            if (state := next(states, None)) is None:
                _halt(engine, incident, "Training halted, since there is no healthy state to go back to.", step)
        elif trouble is None or (state := self._better_state(trouble)) is None:
            why = "its steps keep being skipped, and earlier weights do no better"
            _halt(engine, incident, f"Training halted, since {why}. {UNTOUCHED}", step)
        else:
            engine = self._engines[trouble.name]
            incident = _divergence(trouble)
        self._go_back(engine, state, incident, step, trouble)

    def _candidates(self, clean_until: int) -> Iterator[KeptState]:
        """The states to go back to, the best first."""
        clean = [state for state in reversed(self._states) if state.step <= clean_until]
        came_straight_back = self._returned_at is not None and clean_until - self._returned_at < self._settings.every
        yield from [*clean[1:], *clean[:1]] if came_straight_back else clean
        if clean:
            return
        # After a resume, the oldest state in memory may itself be from the trouble.
        saved = self._last_checkpoint(clean_until) if self.has_checkpoint else None
        if saved is not None and model_state.has_same_optimizers(self._guarded, saved[2]):
            yield KeptState(*saved)
        elif self._states:
            yield self._states[0]

    def _better_state(self, trouble: Trouble) -> KeptState | None:
        """A state whose weights do better than the present ones, if there is one."""
        name = trouble.name
        if name not in self._latest:  # That optimizer rested in this step.
            return None
        trouble.judged_at = trouble.steps
        updates = self._latest[name], self._first_updates.get(name), self._calm_updates.get(name)
        is_optional = trouble.first_batch or trouble.episode_is_over  # Not worth a halt.
        for state in () if is_optional and self._is_out_of_tries else self._candidates(trouble.clean_until):
            if trouble.first_batch:  # The harm is in the optimizer's moments, where no replay shows it.
                return state
            if self._evidence.favours(state, trouble, *updates):
                return state
            trouble.cleared = True
        trouble.episode = None
        return None

    @property
    def _is_out_of_tries(self) -> bool:
        return self.count >= self._settings.tries

    def _go_back(
        self, engine: Engine, state: KeptState, incident: Incident, step: int, trouble: Trouble | None
    ) -> None:
        """Out of tries, the run halts in the earlier state, so that what is saved and left in the model is sound."""
        lr_factor = 1.0 if self._is_out_of_tries else self._settings.lr_factor
        took_back = self._restore(state, trouble, lr_factor)
        self._returned_at = step
        halts = self._is_out_of_tries
        self.count += not halts
        self._on_return(state.step)
        if halts:
            why = f"Training halted, since {self.count} rollbacks did not cure it."
            _halt(engine, incident, f"{why} The model holds the weights from before step {state.step}.", step)
        outcome = f"Went back to the state before step {state.step}, and passed over the batches up to step {step}."
        if took_back:
            outcome += " The promotions that the bad weights had needed were taken back."
        if lr_factor != 1:
            outcome += f" The learning rate was multiplied by {lr_factor:g}."
        engine.log.add(Note(dataclasses.replace(incident, count=1), "rolled_back", outcome, counted=False), step)

    def _restore(self, state: KeptState, trouble: Trouble | None, lr_factor: float) -> bool:
        """Return whether promotions were taken back."""
        engines = self._engines
        # Skipped updates hold a scheduler still, perhaps inside the very burst that is to be passed over.
        for each in self._troubles.open():
            for scheduler in engines[each.name].updater.schedulers * each.skipped:
                scheduler.step()
        present = {name: engine.precision_plan for name, engine in engines.items()}
        wanted = self._calm_precision_plans if self._enabled and trouble is not None else present
        sightings = {name: engine.monitors.divergence.spikes.sightings for name, engine in engines.items()}
        kept_states.restore(self._guarded, state, wanted, lr_factor)
        if trouble is not None and trouble.episode_is_over:  # If such batches do come again, they are the data.
            engines[trouble.name].monitors.divergence.spikes.sightings = sightings[trouble.name]
        older = (each for each in self._states if each.step < state.step)
        self._states = deque([*older, state] if self._enabled else [], _KEPT_STATES)
        self._troubles.forget(after=state.step)
        self._first_updates.clear()
        return any(wanted[name].promotions != present[name].promotions for name in engines)


def _divergence(trouble: Trouble) -> Incident:
    detail = trouble.detail or f"The loss was near {trouble.usual:.4g} until step {trouble.since}."
    if not trouble.first_batch:
        detail += " Replays show that earlier weights do better on the same batches."
    return Incident(kind="divergence", detail=detail, fix=_FIX)


def _halt(engine: Engine, incident: Incident, outcome: str, step: int) -> NoReturn:
    raise TrainingHalted(engine.log.add(Note(incident, "halted", outcome), step))
