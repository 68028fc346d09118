"""Follows each optimizer's loss from the first sign of trouble until it is back. It replays and changes nothing."""

from __future__ import annotations

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from ...monitors.divergence import Alarm, DivergenceMonitor, Sign
from ...session.engine import Engine

OVERFLOWS = ("forward_overflow", "gradient_overflow")
_MARGIN = 2  # Steps. The update that did the harm came before the step that showed it.

_HIGH = 3  # Times the loss of an untrained model, which a sound one rarely exceeds by so much on the same task.
_GROWTH = 4  # A loss that was high before is news again at this many times its record.
_WILD = 10
_NONSTATIONARY_WILD = 20  # Times the earlier sizes, after a jolt. No batch is that much harder than the others.
_CREEPING_WILD = 1000  # With no jolt. Bootstrapped targets and ramped weights raise a healthy loss, but never so far.
_SAME_EPISODE = 20  # A loss within this factor of a spike's is more of the same.
_LONGEST_EPISODE = 30  # Steps. A longer stretch of such batches is a phase of the data.
_PATIENCE = 5
_WILD_PATIENCE = 3  # Bad steps in a row. Noise does not last so long.
_CALM = 10  # Good steps that end a trouble.
_BAD_STEP_COST = 2  # In good steps, so that a rare hard task does not keep a trouble open.
_FOLLOWED = 100  # Steps without growth, after which the loss is taken to stay where it is.
_LONGEST_WAIT = 30  # Steps that a burst of the learning rate may take before it counts as lasting.
_WILD_RATE = 30  # Times the earlier rate. No sound schedule jumps so far.
_MOST_UNRESOLVED = 3  # Each holds a checkpoint on disk.

# Each stored key, and the attribute of `Trouble` that it holds.
_STORED = {
    "update": "name",
    "since": "since",
    "clean_until": "clean_until",
    "usual": "usual",
    "level": "level",
    "size": "size",
    "calm_lr": "calm_lr",
    "jolted": "jolted",
    "lr_burst": "lr_burst",
    "diverged": "diverged",
    "detail": "detail",
    "steps": "steps",
    "steps_without_growth": "steps_without_growth",
    "skipped": "skipped",
    "bad_in_a_row": "bad_in_a_row",
    "calm": "calm",
    "loss": "loss",
    "highest": "highest",
    "cleared": "cleared",
    "judged_at": "judged_at",
    "first_batch": "first_batch",
    "is_open": "is_open",
}


@dataclass
class Episode:
    """A first run of spikes in a row. If it ends and never comes back, it was a stretch of bad data."""

    loss: float
    steps: int = 0
    steps_since: int = 0


@dataclass(eq=False)
class Trouble:
    """One stretch in which an optimizer's loss is not as it was."""

    name: str
    since: int
    clean_until: int
    """The last step before which the state can be trusted."""
    usual: float
    level: float
    """The loss of a model that has lost half of what it had learnt. Inf where a higher loss need not be worse."""
    size: float
    """The largest magnitude of the loss before."""
    calm_lr: float
    jolted: bool = False
    """Whether there was a jump of the loss, the gradient or the learning rate."""
    lr_burst: bool = False
    diverged: bool = False
    """Whether the numbers alone speak against the weights."""
    detail: str | None = None
    """The words of its latest alarm."""
    steps: int = 0
    steps_without_growth: int = 0
    skipped: int = 0
    bad_in_a_row: int = 0
    calm: int = 0
    loss: float = 0.0
    """The latest, or Inf if that step failed."""
    highest: float = 0.0
    cleared: bool = False
    """Whether replays have shown that the weights are not at fault."""
    judged_at: int = 0
    """Its `steps` at the last replay."""
    first_batch: bool = False
    """Whether the run's very first update was a spike."""
    is_open: bool = True
    """Otherwise it is only remembered, until the loss comes back."""
    episode: Episode | None = None

    def is_wild(self, loss: float) -> bool:
        factor = _CREEPING_WILD if not self.jolted else _WILD if math.isfinite(self.level) else _NONSTATIONARY_WILD
        return not math.isfinite(loss) or abs(loss) > factor * self.size > 0

    def is_bad(self, loss: float) -> bool:
        return self.is_wild(loss) or (self.jolted and loss > self.level)

    @property
    def is_lasting(self) -> bool:
        return self.bad_in_a_row >= (_WILD_PATIENCE if self.is_wild(self.loss) else _PATIENCE)

    @property
    def episode_is_over(self) -> bool:
        # One capped step does no harm, but many in the same wrong direction may.
        return self.episode is not None and self.episode.steps > 1 and self.episode.steps_since >= _PATIENCE

    def needs_judging(self, *, last_step: bool) -> bool:
        """One hard batch can clear bad weights, so a loss that stays bad is judged again, ever more rarely."""
        if self.episode_is_over or (self.first_batch and not self.judged_at):
            return True
        is_bad = self.is_lasting or (last_step and self.bad_in_a_row > 0)
        return is_bad and self.steps >= 2 * self.judged_at

    def waits_for_the_rate(self, observer: DivergenceMonitor, *, can_lower_it: bool) -> bool:
        """Going back in the middle of a burst would only wreck the model again. A mild setback may be the plan."""
        is_wild = self.is_wild(self.loss) or observer.lr > _WILD_RATE * self.calm_lr
        return observer.is_a_burst(self.calm_lr) and (self.steps < _LONGEST_WAIT or not (is_wild or can_lower_it))

    def follow(self, loss: float, observer: DivergenceMonitor, *, applied: bool, is_high: bool) -> None:
        self.steps = self.steps + 1
        self.skipped = self.skipped + (not applied)
        self.loss = loss
        has_grown = math.isfinite(loss) and abs(loss) > _GROWTH * self.highest
        self.highest = abs(loss) if has_grown else self.highest
        self.steps_without_growth = 0 if has_grown else self.steps_without_growth + 1
        self.bad_in_a_row = self.bad_in_a_row + 1 if self.is_bad(loss) else 0
        is_back = not self.bad_in_a_row and (self.jolted or not is_high)
        is_back &= self.steps >= _LONGEST_WAIT or not observer.is_a_burst(self.calm_lr)  # Its harm may be yet to come.
        self.calm = self.calm + 1 if is_back else max(0, self.calm - _BAD_STEP_COST)
        self.diverged |= self.is_lasting and (self.lr_burst or (math.isinf(loss) and self.highest > _WILD * self.size))
        if (episode := self.episode) is None:
            return
        if abs(loss) * _SAME_EPISODE < episode.loss:
            episode.steps_since += 1
        elif episode.steps_since or episode.steps >= _LONGEST_EPISODE:
            self.episode = None
        else:
            episode.steps += 1


class Troubles:
    """Owns the troubles that have not ended. All that it looks at is shared by the ranks."""

    def __init__(self) -> None:
        self.all: list[Trouble] = []
        self._records: dict[str, float] = {}
        self._bursting: set[str] = set()

    def open(self) -> list[Trouble]:
        return [trouble for trouble in self.all if trouble.is_open]

    def unresolved(self) -> list[Trouble]:
        """Those in which the weights may have been harmed."""
        return [trouble for trouble in self.all if not trouble.cleared]

    def observe(self, name: str, engine: Engine, step: int, loss: float, *, applied: bool) -> Trouble | None:
        """Take in one update. Return the trouble that it begins, if any."""
        observer = engine.monitors.divergence
        alarm = engine.alarm
        is_high = not (observer.nonstationary or observer.signed) and loss > _HIGH * observer.opening_loss > 0
        is_quiet = (
            applied and alarm is None and not is_high and observer.shock_age is None and not observer.lr_is_bursting
        )
        if (is_quiet and not self.all and not self._bursting) or not observer.losses:
            return None
        trouble = next((each for each in self.open() if each.name == name), None)
        if not applied and alarm is None:
            kind = None if engine.log.latest is None else engine.log.latest.kind
            if kind not in OVERFLOWS and (trouble is None or kind == "bad_input"):
                return None
            loss = math.inf
        begun = self._take_signs(name, trouble, observer, alarm, step, loss, is_high=is_high)
        for each in self.all:
            if each.name == name:
                each.follow(loss, observer, applied=applied, is_high=is_high)
        self.all = [each for each in self.all if each.calm < _CALM]
        return begun

    def _take_signs(
        self,
        name: str,
        trouble: Trouble | None,
        observer: DivergenceMonitor,
        alarm: Alarm | None,
        step: int,
        loss: float,
        *,
        is_high: bool,
    ) -> Trouble | None:
        failed = math.isinf(loss)
        record = self._records.get(name, 0.0)
        burst = observer.lr_is_bursting and name not in self._bursting
        (self._bursting.add if observer.lr_is_bursting else self._bursting.discard)(name)
        shock = observer.shock_age == 0 and not failed
        if is_record := is_high and not failed and loss > _GROWTH * record:
            self._records[name] = loss
        if not (alarm or burst or shock or failed or is_record):
            return None
        accepted = not failed and not (alarm and alarm.sudden)
        begun = None
        is_news = burst or (not failed and trouble is not None and abs(loss) > _GROWTH * trouble.highest)
        if trouble is None or (trouble.cleared and is_news):
            self.all = [each for each in self.all if each is not trouble]
            trouble = begun = _begin(name, observer, alarm, step, loss, accepted=accepted, burst=burst, shock=shock)
            self.all.append(trouble)
        is_jump = abs(loss) > _WILD * max(_size(observer, without_last=accepted), observer.opening_loss)
        trouble.jolted |= burst or shock or is_jump or (alarm is not None and alarm.sign is not Sign.RUNAWAY)
        trouble.lr_burst |= burst
        if alarm is not None and not trouble.cleared:
            trouble.detail = alarm.detail
            trouble.diverged |= alarm.sign in (Sign.RUNAWAY, Sign.SETBACK)
            trouble.first_batch |= alarm.sign is Sign.FIRST_BATCH
        return begun

    def retire(self) -> None:
        """Stop judging the troubles whose loss has settled elsewhere."""
        for trouble in self.open():
            trouble.is_open = trouble.steps_without_growth <= _FOLLOWED
        unresolved = [trouble for trouble in self.unresolved() if not trouble.is_open]
        # A wrecked run keeps giving signs, so the first troubles matter most.
        kept = sorted(unresolved, key=lambda trouble: not trouble.diverged)[:_MOST_UNRESOLVED]
        self.all = [trouble for trouble in self.all if trouble.is_open or trouble in kept]

    def forget(self, *, after: int) -> None:
        """The weights are those from before step `after` again."""
        self.all = [trouble for trouble in self.all if not trouble.is_open and trouble.since < after]
        self._records.clear()
        self._bursting.clear()

    def state_dict(self) -> dict[str, Any]:
        troubles = [{key: getattr(trouble, name) for key, name in _STORED.items()} for trouble in self.all]
        return {"unresolved": troubles, "records": dict(self._records), "bursting": sorted(self._bursting)}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self.all = [Trouble(**{_STORED[key]: each[key] for key in each}) for each in state.get("unresolved", ())]
        self._records = dict(state.get("records", {}))
        self._bursting = set(state.get("bursting", ()))


def last_clean_step(alarm: Alarm | None, step: int) -> int:
    """The last step before which the state can be trusted, if a trouble shows at `step`."""
    if alarm is not None and alarm.sign in (Sign.FIRST_BATCH, Sign.GRADIENT_SPIKE):
        return step - alarm.age
    return step - _MARGIN


def _size(observer: DivergenceMonitor, *, without_last: bool) -> float:
    losses = list(observer.losses)
    return max(map(abs, losses[:-1] if without_last else losses), default=0.0)


def _begin(
    name: str,
    observer: DivergenceMonitor,
    alarm: Alarm | None,
    step: int,
    loss: float,
    *,
    accepted: bool,
    burst: bool,
    shock: bool,
) -> Trouble:
    sign = None if alarm is None else alarm.sign
    usual, level = observer.levels(without_last=accepted)
    if sign is Sign.SETBACK or (shock and accepted):
        level = observer.setback_level
    elif observer.nonstationary or (observer.signed and not burst):
        level = math.inf
    since = step - (0 if alarm is None else alarm.age)
    size = max(_size(observer, without_last=accepted), observer.opening_loss)
    trouble = Trouble(
        name, since, step if burst else last_clean_step(alarm, step), usual, level, size, observer.highest_lr
    )
    if sign is Sign.LOSS_SPIKE and not burst:
        trouble.episode = Episode(abs(loss))
    return trouble
