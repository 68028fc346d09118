"""Runs copies of the schedulers ahead, to refuse a resume that would train at a learning rate of 0."""

from __future__ import annotations

import contextlib
import copy
import itertools
import math
import warnings
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from torch import Tensor
from torch.optim.lr_scheduler import ReduceLROnPlateau

from ...errors import ConfigurationError
from ...state.random_state import random_state_kept
from ..context import RunContext
from ..models.guarded_models import GuardedModels

_LONGEST_FORECAST = 200_000  # Steps, which take a second or two.
_SHORTEST_LOOK_BEYOND = 1000  # Steps past the run's end, in which a rate that only pauses comes back.
_ROUNDING = 1e-9  # Of the highest rate. A schedule that ends at 0 may miss it by a rounding error.
_HARMLESS_TAIL = 0.02  # Of the run's steps. A schedule's length is often rounded another way than the run's.


@dataclass(frozen=True)
class StepsAhead:
    """What is left of a run."""

    count: int
    per_epoch: int | None
    in_this_epoch: int
    """How many steps of the present epoch have been taken."""
    is_extended: bool
    """Whether this resume moves the run's end."""


def require_learning_rate(context: RunContext, ahead: StepsAhead) -> None:
    """Raise if the schedule ends before the run does. Nothing is changed."""
    guarded = context.guarded
    step = context.unit.step
    if ahead.count <= 0 or not guarded.all_schedulers():
        return
    count = min(ahead.count, _LONGEST_FORECAST)
    with random_state_kept(context.unit.device), _rates_kept(guarded), warnings.catch_warnings():
        warnings.simplefilter("ignore")
        ends = _ends(context, ahead, count)
    if len(ends) < len(guarded.guards):
        # While others train on, one model may be frozen by design, unless only the new end of the run does it.
        was_training = [name for name in ends if guarded.session.status(name).learning_rate > 0]
        ends = {name: ends[name] for name in was_training if ahead.is_extended}
    if not ends:
        return
    useful = max(ends.values())
    total = step + ahead.count
    gains_nothing = ahead.is_extended and useful <= 1
    if not gains_nothing and ahead.count - useful <= max(1, _HARMLESS_TAIL * total):
        return
    whose = f" of {', '.join(map(repr, ends))}" if guarded.is_named else ""
    in_epochs = f" ({math.ceil(total / ahead.per_epoch)} epochs)" if ahead.per_epoch else ""
    raise ConfigurationError(
        f"The learning-rate schedule{whose} ends at step {step + useful}, but this resume goes on to step {total}, so "
        f"{ahead.count - useful} step(s) would train at a rate of 0. The run's folder is unchanged. Build the "
        f"scheduler for {total} steps{in_epochs}, and it goes on from step {step} as if it had always been so long. "
        f"Or set max_steps={step + useful}, or start a new run from these weights with init_from."
    )


def _ends(context: RunContext, ahead: StepsAhead, count: int) -> dict[str, int]:
    """For each Guard whose rate falls to 0 for good within `count` steps, how many steps it has until then."""
    guarded = context.guarded
    step = context.unit.step
    highest = {name: guarded.session.status(name).highest_learning_rate for name in guarded.guards}
    previous: dict[str, float] = {}
    useful = dict.fromkeys(guarded.guards, 0)
    horizon = count + min(max(step + count, _SHORTEST_LOOK_BEYOND), _LONGEST_FORECAST)
    try:
        forecast = _Forecast(context)
    except Exception:  # A scheduler holds something that cannot be copied, so nothing can be known.
        return {}
    for taken, rates in enumerate(itertools.islice(forecast.rates(step, ahead), horizon), 1):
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


class _Forecast:
    """Copies of the schedulers. They drive the real parameter groups, so use them inside `_rates_kept`."""

    def __init__(self, context: RunContext) -> None:
        guarded = context.guarded
        self._guarded = guarded
        optimizers = guarded.all_optimizers()
        optimizers += [adapter.core for adapter in guarded.adapters]
        shared: list[Any] = [context.unit, *optimizers, *guarded.whole.modules(), *guarded.whole.parameters()]
        for optimizer in optimizers:
            shared += [optimizer.param_groups, *optimizer.param_groups]
        per_update = guarded.schedulers
        per_epoch = [each for each in guarded.epoch_schedulers if not isinstance(each, ReduceLROnPlateau)]
        self._per_update, self._per_epoch = copy.deepcopy((per_update, per_epoch), {id(each): each for each in shared})

    def rates(self, step: int, ahead: StepsAhead) -> Iterator[dict[str, float]]:
        """Each Guard's highest rate in each coming step. It ends where a scheduler refuses to go on."""
        # A generator may be updated in only one step of five, and its scheduler advances only then.
        pace = {name: guard.steps / max(step, 1) for name, guard in self._guarded.guards.items()}
        for taken in itertools.count(1):
            rates = {name: _highest_rate(optimizers) for name, optimizers in self._guarded.optimizers.items()}
            due = []
            for name, schedulers in self._per_update.items():
                due += schedulers * (int(taken * pace[name]) - int((taken - 1) * pace[name]))
            if ahead.per_epoch and (ahead.in_this_epoch + taken) % ahead.per_epoch == 0:
                due += self._per_epoch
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
    groups = [group for optimizer in guarded.all_optimizers() for group in optimizer.param_groups]
    before = [dict(group) for group in groups]
    for group in groups:
        group.update({key: value.to("cpu", copy=True) for key, value in group.items() if isinstance(value, Tensor)})
    try:
        yield
    finally:
        for group, settings in zip(groups, before, strict=True):
            group.clear()
            group.update(settings)
