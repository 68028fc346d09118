"""Runs copies of the schedulers ahead, to refuse a resume that would train at a learning rate of 0."""

from __future__ import annotations

import contextlib
import copy
import itertools
import math
import warnings
from collections.abc import Iterator
from typing import Any

from torch import Tensor

from ...errors import ConfigurationError
from ...state.snapshots.random_state import random_state_kept
from ..early_stopping import has_stopped, stoppers_in
from ..models.guarded_models import GuardedModels, is_plateau
from ..run import TrainerRun

_LONGEST_FORECAST = 200_000  # Steps, which take a second or two.
_SHORTEST_LOOK_BEYOND = 1000  # Steps past the run's end, in which a rate that only pauses comes back.
_ROUNDING = 1e-9  # Of the highest rate. A schedule that ends at 0 may miss it by a rounding error.
_HARMLESS_TAIL = 0.02  # Of the run's steps. A schedule's length is often rounded another way than the run's.


def warn_of_short_schedules(run: TrainerRun) -> None:
    """A schedule that states its length may go anywhere after it. A cosine rises again."""
    total = run.total_steps(run.feed.position)
    skipped = run.totals.skipped
    for scheduler in run.guarded.all_schedulers():
        length = getattr(scheduler, "T_max", None) or getattr(scheduler, "total_steps", None)
        is_per_step = getattr(scheduler, "last_epoch", -1) >= run.unit.step - skipped > 0
        if is_per_step and length and total and length < total - skipped:
            run.processes.warn(
                f"{type(scheduler).__name__} ends after {length} updates, but this run goes on to step {total}. "
                "Give the scheduler the new length too."
            )


def require_learning_rate(run: TrainerRun, position: int, *, is_extended: bool) -> None:
    """Raise if the schedule ends before the run does. Nothing is changed.

    The run is `position` batches into its epoch, and `is_extended` says whether this resume moves its end.
    """
    guarded = run.guarded
    step = run.unit.step
    total = run.total_steps(position) or step
    left = total - step
    is_over = run.settings.is_over(step, run.unit.epoch) or any(map(has_stopped, stoppers_in(run.unit.callbacks)))
    if is_over or left <= 0 or not guarded.all_schedulers():
        return
    per_epoch = run.steps_per_epoch(position)
    in_this_epoch = run.settings.steps_for(position)
    with random_state_kept(run.unit.device), _rates_kept(guarded), warnings.catch_warnings():
        warnings.simplefilter("ignore")
        ends = _ends(run, _coming_rates(run, per_epoch, in_this_epoch), min(left, _LONGEST_FORECAST))
    if len(ends) < len(guarded.guards):
        # While others train on, one model may be frozen by design, unless only the new end of the run does it.
        was_training = [name for name in ends if guarded.session.status(name).learning_rate > 0]
        ends = {name: ends[name] for name in was_training if is_extended}
    if not ends:
        return
    useful = max(ends.values())
    gains_nothing = is_extended and useful <= 1
    if not gains_nothing and left - useful <= max(1, _HARMLESS_TAIL * total):
        return
    whose = f" of {', '.join(map(repr, ends))}" if guarded.is_named else ""
    in_epochs = f" ({math.ceil(total / per_epoch)} epochs)" if per_epoch else ""
    raise ConfigurationError(
        f"The learning-rate schedule{whose} ends at step {step + useful}, but this resume goes on to step {total}, so "
        f"{left - useful} step(s) would train at a rate of 0. The run's folder is unchanged. Build the "
        f"scheduler for {total} steps{in_epochs}, and it goes on from step {step} as if it had always been so long. "
        f"Or set max_steps={step + useful}, or start a new run from these weights with init_from."
    )


def _ends(run: TrainerRun, coming_rates: Iterator[dict[str, float]], count: int) -> dict[str, int]:
    """For each Guard whose rate falls to 0 for good within `count` steps, how many steps it has until then."""
    guarded = run.guarded
    highest = {name: guarded.session.status(name).highest_learning_rate for name in guarded.guards}
    previous: dict[str, float] = {}
    useful = dict.fromkeys(guarded.guards, 0)
    horizon = count + min(max(run.unit.step + count, _SHORTEST_LOOK_BEYOND), _LONGEST_FORECAST)
    for taken, rates in enumerate(itertools.islice(coming_rates, horizon), 1):
        for name, rate in rates.items():
            highest[name] = max(highest[name], rate)
            has_settled = rate == previous.get(name, rate) and rate <= _ROUNDING * highest[name]
            if rate > 0 and not has_settled:
                useful[name] = taken
        previous = rates
        if min(useful.values()) >= count:
            break
    # A rate that has never been above 0 is still before its warm-up.
    return {name: steps for name, steps in useful.items() if steps < count and highest[name] > 0}


def _coming_rates(run: TrainerRun, per_epoch: int | None, in_this_epoch: int) -> Iterator[dict[str, float]]:
    """Each Guard's highest rate in each coming step. It ends where a scheduler refuses to go on.

    Copies of the schedulers drive the real parameter groups, so use it inside `_rates_kept`.
    """
    guarded = run.guarded
    optimizers = guarded.all_optimizers() + [adapter.core for adapter in guarded.adapters]
    shared: list[Any] = [run.unit, *optimizers, *guarded.whole.modules(), *guarded.whole.parameters()]
    for optimizer in optimizers:
        shared += [optimizer.param_groups, *optimizer.param_groups]
    originals = guarded.schedulers, [each for each in guarded.epoch_schedulers if not is_plateau(each)]
    try:
        by_update, by_epoch = copy.deepcopy(originals, {id(each): each for each in shared})
    except Exception:  # A scheduler holds something that cannot be copied, so its rate is taken to last.
        yield from itertools.repeat(dict.fromkeys(guarded.guards, 1.0))
        return
    # A generator may be updated in only one step of five, and its scheduler advances only then.
    pace = {name: guard.steps / max(run.unit.step, 1) for name, guard in guarded.guards.items()}
    for taken in itertools.count(1):
        rates = {name: _highest_rate(each) for name, each in guarded.optimizers.items()}
        due = []
        for name, schedulers in by_update.items():
            due += schedulers * (int(taken * pace[name]) - int((taken - 1) * pace[name]))
        if per_epoch and (in_this_epoch + taken) % per_epoch == 0:
            due += by_epoch
        try:
            for scheduler in due:
                scheduler.step()
        except (ValueError, LookupError, ArithmeticError):
            return
        yield rates


def _highest_rate(optimizers: list[Any]) -> float:
    """An optimizer that has no rate chooses its own step sizes."""
    rates = (group.get("lr") for optimizer in optimizers for group in optimizer.param_groups)
    return max((1.0 if rate is None else float(rate) for rate in rates), default=1.0)


@contextlib.contextmanager
def _rates_kept(guarded: GuardedModels) -> Iterator[None]:
    """Whatever is set in the parameter groups inside is undone. Rates that are tensors are copies on the host."""
    groups = guarded.all_groups()
    before = [dict(group) for group in groups]
    for group in groups:
        group.update({key: value.to("cpu", copy=True) for key, value in group.items() if isinstance(value, Tensor)})
    try:
        yield
    finally:
        for group, settings in zip(groups, before, strict=True):
            group.clear()
            group.update(settings)
