"""Going back to a state from before the loss rose, while the steps, the data and the schedule go on."""

from __future__ import annotations

import dataclasses
from collections import deque
from collections.abc import Iterator
from typing import NoReturn

from ...errors import TrainingHalted
from ...guard import StepResult
from ...incidents import advice
from ...incidents.incident import Incident
from ...incidents.log import UNTOUCHED, Note
from ...precision.promotion import PrecisionPlan
from ...session import OVERFLOWS, DivergenceEpisode
from ..models import model_state
from ..models.guarded_models import RecordedUpdate
from ..models.model_state import KeptState
from ..resume.checkpointer import Checkpointer
from ..run import TrainerRun
from ..settings import Rollback
from . import kept_states
from .check import SavedBatch, favours

_KEPT_STATES = 3  # The newest may be from the episode, and the one before it may lead straight back into it.
_LONGEST_WAIT = 30  # Steps that a burst of the learning rate may take before it counts as lasting.
_WILD_RATE = 30  # Times the earlier rate. No sound schedule jumps so far.
_BROKEN_WEIGHTS = ("bad_parameter", "optimizer_state")


class RollbackController:
    """Keeps states in memory, and decides when to go back to one. Without `rollback` only broken weights count."""

    def __init__(self, run: TrainerRun, checkpointer: Checkpointer) -> None:
        self._run = run
        self._checkpointer = checkpointer
        self._guarded = run.guarded
        self._session = run.guarded.session
        self._enabled = run.settings.rollback is not None
        self._settings = run.settings.rollback or Rollback()
        self._latest: dict[str, RecordedUpdate] = {}
        self._halting = next(iter(run.guarded.guards))
        self._states: deque[KeptState] = deque(maxlen=_KEPT_STATES)
        self._first_updates: dict[str, SavedBatch] = {}
        """For each optimizer, the update that began its episode."""
        self._calm_updates: dict[str, SavedBatch] = {}
        self._wants_calm_update: set[str] = set()
        self._calm_plans = self._precision_plans()
        self._returned_at: int | None = None

    def _precision_plans(self) -> dict[str, PrecisionPlan]:
        return {name: self._session.status(name).precision_plan for name in self._guarded.guards}

    def _suspects(self) -> dict[str, DivergenceEpisode]:
        return {name: episode for name, episode in self._run.status.episodes.items() if episode.is_suspect}

    def before_step(self) -> None:
        """Keep a copy of the state if one is due."""
        self._latest.clear()
        if not self._enabled:
            return
        if self._states and not model_state.has_same_optimizers(self._guarded, self._states[-1].rest):
            self._states.clear()  # They are from before a parameter group was added.
        step = self._run.unit.step
        suspects = self._suspects()
        every = self._settings.every
        if not suspects:
            self._calm_plans = self._precision_plans()
        if self._states and step - self._states[-1].step < every:
            return
        # An episode that drags on without a bad loss must not leave the copies ever older.
        if any(episode.steps < every or episode.steps_bad for episode in suspects.values()):
            return
        if self._session.has_sound_weights():
            self._states.append(kept_states.keep(self._guarded, step))
            self._wants_calm_update = set(self._guarded.guards)

    def before_update(self, update: RecordedUpdate) -> None:
        """It is noted now, since it may end in a halt."""
        if self._enabled:
            self._latest[update.name] = update

    def after_update(self, update: RecordedUpdate, result: StepResult) -> None:
        """Keep the batches that a later check will replay."""
        if not self._enabled:
            return
        name = update.name
        episode = self._run.status.episodes.get(name)
        if episode is not None and episode.since == update.step:
            self._first_updates[name] = SavedBatch.of(update)
        elif name in self._wants_calm_update and result.applied and not self._suspects():
            self._wants_calm_update.remove(name)
            self._calm_updates[name] = SavedBatch.of(update)

    def review(self, *, last_step: bool) -> None:
        """After a step: go back if replays show that the weights have got worse."""
        if not self._enabled:
            return
        for name, episode in self._run.status.episodes.items():
            state = self._better_state(name, episode) if self._is_due(episode, last_step=last_step) else None
            if state is not None:
                self._go_back(name, state, _divergence(episode), self._calm_plans)
                return

    def _is_due(self, episode: DivergenceEpisode, *, last_step: bool) -> bool:
        """One hard batch can clear bad weights, so a loss that stays bad is checked again, ever more rarely."""
        if episode.has_settled or (self._waits_for_the_rate(episode) and not last_step):
            return False
        if episode.is_first_batch:  # It is not worth a halt.
            return not self._is_out_of_tries or episode.is_lasting
        is_bad = episode.is_lasting or (last_step and episode.steps_bad > 0)
        return is_bad and episode.steps >= 2 * (episode.cleared_at or 0)

    def _waits_for_the_rate(self, episode: DivergenceEpisode) -> bool:
        """Going back in the middle of a burst would only wreck the model again. A mild setback may be the plan."""
        if not episode.lr_is_bursting:
            return False
        is_wild = episode.is_wild(episode.loss) or episode.lr > _WILD_RATE * episode.calm_lr
        return episode.steps < _LONGEST_WAIT or not (is_wild or self._settings.lr_factor < 1)

    def can_go_back(self, name: str, incident: Incident) -> bool:
        """Whether the named Guard's halt is for `recover_from` to judge."""
        self._halting = name
        if not (self._states or self._checkpointer.has_checkpoint):
            return False
        if incident.kind in _BROKEN_WEIGHTS:
            return True
        return self._enabled and incident.kind in (*OVERFLOWS, "divergence") and bool(self._suspects())

    def make_healthy(self) -> None:
        """Nothing unhealthy is saved: go back to an earlier state, or halt."""
        try:
            self._session.require_sound_state("Training halted, since there is no healthy state to go back to.")
        except TrainingHalted as halt:
            self.recover_from(halt)

    def recover_from(self, halt: TrainingHalted) -> None:
        """A Guard cannot go on. Go back if the weights are the cause, and otherwise halt with them kept."""
        incident = halt.incident
        if incident.action == "halted":  # `can_go_back` has said no.
            raise halt
        suspects = self._suspects()
        name = min(suspects, key=lambda each: suspects[each].sound_until, default=None)
        plans = self._calm_plans if self._enabled and suspects else self._precision_plans()
        if incident.kind in _BROKEN_WEIGHTS:
            state = next(self._candidates(self._run.unit.step if name is None else suspects[name].sound_until), None)
            if state is None:
                self._halt(self._halting, incident, "there is no healthy state to go back to.")
            self._go_back(self._halting, state, incident, plans)
            return
        state = None if name is None else self._better_state(name, suspects[name])
        if name is None or state is None:
            why = f"its steps keep being skipped, and earlier weights do no better. {UNTOUCHED}"
            self._halt(self._halting, incident, why)
        self._go_back(name, state, _divergence(suspects[name]), plans)

    def _candidates(self, sound_until: int) -> Iterator[KeptState]:
        """The states to go back to, the best first."""
        sound = [state for state in reversed(self._states) if state.step <= sound_until]
        came_straight_back = self._returned_at is not None and sound_until - self._returned_at < self._settings.every
        yield from [*sound[1:], *sound[:1]] if came_straight_back else sound
        if sound:
            return
        # After a resume, the oldest state in memory may itself be from the episode.
        store = self._run.store if self._checkpointer.has_checkpoint else None
        path = None if store is None else self._run.processes.on_main(lambda: store.newest_whole(sound_until))
        saved = None if path is None else kept_states.read(self._guarded, path)
        if saved is not None:
            yield saved
        elif self._states:
            yield self._states[0]

    def _better_state(self, name: str, episode: DivergenceEpisode) -> KeptState | None:
        """A state whose weights do better than the present ones, if there is one."""
        if name not in self._latest:  # That optimizer rested in this step.
            return None
        updates = self._latest[name], self._first_updates.get(name), self._calm_updates.get(name)
        for state in self._candidates(episode.sound_until):
            # A first batch does its harm in the optimizer's moments, where no replay shows it.
            if episode.is_first_batch or favours(self._run, state, episode, *updates):
                return state
            self._session.clear_episode(name)
        return None

    @property
    def _is_out_of_tries(self) -> bool:
        return self._run.totals.rollbacks >= self._settings.tries

    def _go_back(self, name: str, state: KeptState, incident: Incident, plans: dict[str, PrecisionPlan]) -> None:
        """Out of tries, the run halts in the earlier state, so that what is saved and left in the model is sound."""
        step = self._run.unit.step - 1
        totals = self._run.totals
        halts = self._is_out_of_tries
        lr_factor = 1.0 if halts else self._settings.lr_factor
        present = self._precision_plans()
        self._restore(state, plans, lr_factor, step)
        totals.rollbacks += not halts
        totals.validated_at = None
        self._checkpointer.note_gone_back(state.step)
        if halts:
            held = f"The model holds the weights from before step {state.step}."
            self._halt(name, incident, f"{totals.rollbacks} rollbacks did not cure it. {held}")
        outcome = f"Went back to the state before step {state.step}, and passed over the batches up to step {step}."
        if any(plans[each].promotions != present[each].promotions for each in plans):
            outcome += " The promotions that the bad weights had needed were taken back."
        if lr_factor != 1:
            outcome += f" The learning rate was multiplied by {lr_factor:g}."
        note = Note(dataclasses.replace(incident, count=1), "rolled_back", outcome, counted=False)
        self._session.report(note, step, name)

    def _restore(self, state: KeptState, plans: dict[str, PrecisionPlan], lr_factor: float, step: int) -> None:
        # Skipped updates hold a scheduler still, perhaps inside the very burst that is to be passed over.
        for name, episode in self._run.status.episodes.items():
            if not episode.has_settled:
                for scheduler in self._guarded.schedulers[name] * episode.skipped:
                    scheduler.step()
        kept_states.restore(self._guarded, state, plans, lr_factor, step)
        older = (each for each in self._states if each.step < state.step)
        self._states = deque([*older, state] if self._enabled else [], _KEPT_STATES)
        self._first_updates.clear()
        self._returned_at = step

    def _halt(self, name: str, incident: Incident, why: str) -> NoReturn:
        note = Note(incident, "halted", f"Training halted, since {why}")
        raise TrainingHalted(self._session.report(note, self._run.unit.step - 1, name))


def _divergence(episode: DivergenceEpisode) -> Incident:
    detail = episode.detail or f"The loss was near {episode.usual:.4g} until step {episode.since}."
    if not episode.is_first_batch:
        detail += " Replays show that earlier weights do better on the same batches."
    return Incident(kind="divergence", detail=detail, fix=advice.CHECK_THESE_STEPS)
