"""A step as a function: it can be run again, from the same state and random numbers."""

from __future__ import annotations

import contextlib
import logging
import math
import traceback
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from operator import attrgetter
from typing import Any, NoReturn

import torch
from torch import Tensor, nn

from ..diagnosis.blame import may_be_numerical
from ..diagnosis.watch import Watch, needs_the_compiler, uncompiled
from ..parallel.choosing import strategy_for
from ..parallel.failing_together import FailedElsewhere
from ..parallel.hook_states import HookStates
from ..parallel.own_gradients import OwnGradients
from ..parallel.ranks import ALONE, Ranks
from ..parallel.strategies import ddp_of
from ..precision.autocasting import NOTHING
from ..precision.derivatives import SoundDerivatives
from ..precision.promotion import Arithmetic
from ..state.devices import is_lost
from ..state.inventory import Inventory
from ..state.model_snapshot import ModelSnapshot, Stateful
from ..state.random_state import RandomState
from ..state.snapshot import BatchSnapshot
from .backward import Backward, StartOver
from .passes import Pass
from .reading import Facts, Reading, combined, read

logger = logging.getLogger("safetrain")

Run = Callable[[Pass, Any], Any]
"""Runs one micro-batch in a pass: its loss inside `Pass.forward`, then `Pass.backward`."""

Reweigh = Callable[[Sequence[Sequence[int]]], float | None]
"""From each rank's positions of the micro-batches to keep, the factor for their losses. None if they weigh nothing."""


_BATCH_CHANGED, _GRADIENT = attrgetter("snapshot.changed"), attrgetter("grad")


class BatchSpoiled(Exception):
    """A pass is needed again, but the loss function changed a batch of which there is no copy."""


class Subject:
    """What steps are run on. It owns what lasts from one to the next: the inventory, snapshot and strategy."""

    def __init__(
        self, models: Sequence[nn.Module], parameters: Callable[[], Any], objects: Sequence[Stateful] = ()
    ) -> None:
        self.strategy = strategy_for(models)
        self.inventory = Inventory(models, parameters)
        if ddp_of(models[0]) is not None:
            objects = [*objects, HookStates(lambda: self.inventory.models[0])]
        self.snapshot = ModelSnapshot(self.inventory, objects)
        self.backward = self._new_backward()
        self.can_be_watched = True
        self.derivatives = SoundDerivatives()

    @property
    def ranks(self) -> Ranks:
        return self.strategy.ranks

    def refresh(self) -> None:
        """Follow changes to the model's modules and weights."""
        self.strategy.refresh()
        self.inventory.refresh()
        self.snapshot.refresh()
        self.backward = self._new_backward()

    def rewrap(self, model: nn.Module) -> None:
        """The same model in another wrapper."""
        self.inventory.models[0] = model
        self.strategy = strategy_for(self.inventory.models)

    def _new_backward(self) -> Backward:
        weights = self.strategy.differentiated(self.inventory.weights)
        return Backward(weights, self.inventory.models[1:], self.strategy)

    def clear_gradients(self) -> None:
        for weight in self.backward.weights:
            weight.grad = None


@dataclass(slots=True)
class _MicroBatch:
    data: Any
    run: Run
    snapshot: BatchSnapshot
    random_state: RandomState | None


@dataclass(slots=True)
class StepOptions:
    copy_batches: bool = False
    """Copy the batches' tensors, in case the loss function changes them in place."""
    thorough: bool = False
    """Look for state that forward changes and the snapshot does not know of."""
    facts: Facts = field(default_factory=Facts)
    penalty_scales: Sequence[float] = ()
    """What the loss's gradient penalties chose in an earlier step. They choose anew if that fails."""
    can_make_room: bool = False
    """Whether a mend holds memory that can be given back if a pass runs out of it."""


class Step:
    """Owns one step's micro-batches and the state from before them. It changes only gradients and what it puts back."""

    def __init__(self, subject: Subject, options: StepOptions | None = None) -> None:
        self.subject, self.inventory, self.ranks = subject, subject.inventory, subject.ranks
        self.options = options or StepOptions()
        subject.clear_gradients()
        subject.snapshot.capture(thorough=self.options.thorough)
        self.random_state = RandomState.capture(self.inventory.device)
        self._micro_batches: list[_MicroBatch] = []
        self._dirty = self._had_trials = False
        self.leave_out_empty: Callable[[], bool] = lambda: False
        """Asked after a failure: whether micro-batches of weight 0 were found, and are left out from now on."""
        self.reweigh: Reweigh | None = None
        """Set by a loop that knows how its micro-batches are weighted. Without it none is dropped."""
        self.kept: list[int] = []
        """The positions of the micro-batches that this rank runs."""
        self.dropped = 0.0
        """The share of all ranks' micro-batches that is left out."""
        self._gain = 1.0
        self.unrestorable: list[str] = []
        """Tensors that forward changed and that could not be put back."""
        self.current: Reading | None = None
        """The reading of the gradients that the weights hold now, if they are fit to apply."""
        self.first_pass: Pass | None = None
        self.last_pass: Pass | None = None
        self.own_gradients = OwnGradients(self.inventory)
        """This rank's own, from the last trial that was watched."""

    def add(self, data: Any, run: Run, *, own_random_state: bool = False) -> None:
        """Record a micro-batch before it first runs. A loader may draw random numbers between two of them."""
        snapshot = BatchSnapshot(data, copy=self.options.copy_batches)
        later = own_random_state and self._micro_batches
        random_state = RandomState.capture(self.inventory.device) if later else None
        self.kept.append(len(self._micro_batches))
        self._micro_batches.append(_MicroBatch(data, run, snapshot, random_state))

    def keep_only(self, kept: Sequence[Sequence[int]]) -> bool:
        """From now on each rank runs only the micro-batches at its positions. False if that cannot be."""
        self.rewind()
        gain = None if self.reweigh is None else self.reweigh(kept)
        if gain is None:
            return False
        self._gain = gain
        self.kept = list(kept[self.ranks.rank])
        self.dropped = 1 - sum(map(len, kept)) / sum(self.ranks.gather(len(self._micro_batches)))
        self.subject.strategy.forget_trials()
        return True

    @property
    def batches(self) -> list[Any]:
        return [each.data for each in self._micro_batches]

    @property
    def batch_changed(self) -> bool:
        return any(map(_BATCH_CHANGED, self._micro_batches))

    def new_pass(self, arithmetic: Arithmetic, scale: float, *watches: Watch | None) -> Pass:
        """Go back to the start, for a pass that the caller runs and then gives to `check`."""
        if self._dirty:
            if self.ranks.any(any(each.snapshot.spoiled for each in self._micro_batches)):
                raise BatchSpoiled
            self.rewind()
            if not self.options.thorough and not self.unrestorable:
                self.subject.snapshot.probe()
        self._dirty = True
        present = list(filter(None, watches))
        self.last_pass = Pass(arithmetic, scale, self.subject.strategy, present, self.options.penalty_scales)
        self.last_pass.gain = self._gain
        if self.subject.derivatives.ops:
            self.last_pass.sound_derivatives = self.subject.derivatives
        self.first_pass = self.first_pass or self.last_pass
        return self.last_pass

    def run(self, arithmetic: Arithmetic, scale: float, *watches: Watch | None) -> Reading:
        """A pass whose gradients can be applied."""
        pass_ = self.new_pass(arithmetic, scale, *watches if self.subject.can_be_watched else ())
        try:
            self._run_all(pass_, averaged=True)
        except Exception as error:
            if not self._keep(error, pass_):
                raise
        return self.check(pass_)

    @contextlib.contextmanager
    def catching(self, pass_: Pass) -> Iterator[None]:
        """Keeps an error in `pass_.error` if another pass may cure or explain it. Any other goes on its way."""
        try:
            yield
        except Exception as error:
            if not self._keep(error, pass_):
                raise

    def _keep(self, error: Exception, pass_: Pass) -> bool:
        strategy = self.subject.strategy
        is_mended = self.options.can_make_room or bool(pass_.arithmetic.promotions)
        needs_room = is_mended and isinstance(error, torch.OutOfMemoryError)
        if self.ranks.size == 1:
            ours = needs_room or isinstance(error, StartOver) or _is_unwatchable(pass_, error)
        else:  # Otherwise all ranks must have raised, and they are unlikely to for these reasons.
            ours = needs_room and strategy.can_stand_in
        if not (ours or may_be_numerical(error)) or is_lost(self.inventory.device):
            return False
        stands_in = strategy.can_stand_in
        if not (stands_in or strategy.regroup()):
            return False
        traceback.clear_frames(error.__traceback__)  # They hold the whole graph.
        pass_.error = pass_.error or error
        pass_.was_given_up |= not stands_in
        if stands_in:  # The other ranks go on, and learn of the error from this NaN.
            strategy.stand_in()
            pass_.losses.append(torch.full((), math.nan, device=self.inventory.device))
        return True

    def check(self, pass_: Pass) -> Reading:
        """The health of a pass that has run, with its gradients averaged over the ranks."""
        error = pass_.error
        if not pass_.was_given_up:
            reading = self._read(pass_, self.ranks)
            if not reading.buffers_finite and self.ranks.any(self.subject.snapshot.excuse_masks()):
                reading = self._read(pass_, self.ranks)
            if not reading.forward_healthy:
                reading.error = self._error_of_any_rank(error)
                reading.raised = reading.error is not None
            self.current = reading
        elif self.ranks.size == 1 and error is not None and _is_unwatchable(pass_, error):
            unwatched = self.run(pass_.arithmetic, pass_.scale)
            if not isinstance(unwatched.error, torch.OutOfMemoryError):
                name = type(error).__name__
                logger.warning("The step cannot run eagerly (%s), so audits will not see inside it.", name)
                self.subject.can_be_watched = False
            return unwatched
        else:
            reading = Reading(pass_.scale, raised=True, error=error)
        self.unrestorable += self.subject.snapshot.unrestorable()
        if isinstance(error, StartOver) or (not reading.healthy and self._may_work_now(reading)):
            return self.run(pass_.arithmetic, pass_.scale, *pass_.watches)
        return reading

    def _error_of_any_rank(self, own: Exception | None) -> Exception | None:
        """This rank's error, or one in place of another's. If memory ran out anywhere, it says so on every rank."""
        shared = None if own is None else (isinstance(own, torch.OutOfMemoryError), repr(own))
        errors = [(*each, rank) for rank, each in enumerate(self.ranks.gather(shared)) if each is not None]
        if not errors:
            return None
        is_out_of_memory, text, rank = max(errors)
        if own is not None and isinstance(own, torch.OutOfMemoryError) == is_out_of_memory:
            return own
        kind = torch.OutOfMemoryError if is_out_of_memory else FailedElsewhere
        return kind(f"The step raised on rank {rank}: {text}")

    def _may_work_now(self, failed: Reading) -> bool:
        """Drop what may have failed the pass and is no fault. Return whether there was any."""
        if scale_may_be_stale := bool(self.options.penalty_scales) and not failed.forward_healthy:
            self.options.penalty_scales = ()
        return self.ranks.any(self.leave_out_empty()) or scale_may_be_stale

    def trial(
        self, arithmetic: Arithmetic, scale: float, watch: Watch | None = None, only: int | None = None
    ) -> Reading:
        """A pass to learn from, whose errors only make the reading unhealthy. If it can, it averages nothing.

        With `only`, just the micro-batch at that position runs.
        """
        strategy, watches = self.subject.strategy, []
        if watch is not None:
            self.own_gradients = strategy.own_gradients(self.inventory, watch)
            watches = [self.own_gradients, watch]
        pass_, self._had_trials = self.new_pass(arithmetic, scale, *watches), True
        try:
            with uncompiled(), strategy.trying():
                self._run_all(pass_, averaged=False, only=only)
            reading = self._read(pass_, self.ranks if strategy.trials_are_averaged else ALONE)
        except Exception as error:
            if is_lost(self.inventory.device):
                raise
            logger.debug("A trial pass failed.", exc_info=True)
            reading = Reading(scale, raised=True, error=error.with_traceback(None))
            strategy.discard_pass()
        self.unrestorable += self.subject.snapshot.unrestorable()
        return reading if strategy.trials_are_averaged else combined(reading, self.ranks)

    def raise_again(self, arithmetic: Arithmetic, scale: float, error: Exception) -> NoReturn:
        """Raise a bug from a pass of its own. The frames of `error` were emptied, and a debugger needs them."""
        self._run_all(self.new_pass(arithmetic, scale), averaged=False)
        raise error

    def check_gradients(self, gradients: Sequence[Tensor | None]) -> Reading:
        """The health of unscaled gradients that were changed after their pass."""
        device, facts = self.inventory.device, Facts()
        zero = torch.zeros((), device=device)
        return read(
            scale=1.0,
            loss=zero,
            gradients=gradients,
            buffers=[],
            metrics={},
            facts=facts,
            ranks=self.ranks,
            device=device,
            shards=self.subject.strategy.shards,
        )

    def rewind(self) -> None:
        """Put back all that a pass changes."""
        self.subject.clear_gradients()
        self.current = None
        if self._dirty:
            self.subject.strategy.discard_pass()
            self.subject.snapshot.restore()
            self.random_state.restore(self.inventory.device)
            for each in self._micro_batches:
                each.snapshot.restore()
            self._dirty = False

    def commit(self) -> None:
        """The update has begun, so there is no going back."""
        self._dirty = False

    def abandon(self, arithmetic: Arithmetic) -> None:
        """Rewind for good, and leave the ranks ready for the next step."""
        if self._had_trials and self.subject.strategy.trials_need_closing:
            with contextlib.suppress(BatchSpoiled):
                self.run(arithmetic, 1.0)
        self.rewind()

    def _run_all(self, pass_: Pass, *, averaged: bool, only: int | None = None) -> None:
        strategy = self.subject.strategy
        positions = self.kept if only is None else [position for position in self.kept if position == only]
        with NOTHING if torch.is_grad_enabled() else torch.enable_grad(), pass_.running():
            for position in positions:
                each = self._micro_batches[position]
                if each.random_state is not None:
                    each.random_state.restore(self.inventory.device)
                with strategy.averaging(averaged and position == positions[-1]):
                    strategy.before_forward()
                    try:
                        each.run(pass_, each.data)
                    except Exception as error:
                        if not (averaged and strategy.can_stand_in and self._keep(error, pass_)):
                            raise
            if averaged and not positions:
                strategy.before_forward()
                strategy.stand_in()

    def _read(self, pass_: Pass, ranks: Ranks) -> Reading:
        subject, device = self.subject, self.inventory.device
        restless = subject.backward.reaches_other_weights or self.inventory.has_rival
        self.options.facts.restless |= restless
        first, *later = pass_.losses or [torch.zeros((), device=device)]
        reading = read(
            scale=pass_.scale,
            loss=sum(later, first),
            gradients=list(map(_GRADIENT, self.inventory.weights)),
            buffers=subject.snapshot.checked_buffers(),
            metrics=pass_.metrics,
            facts=self.options.facts,
            ranks=ranks,
            device=device,
            shards=subject.strategy.shards,
        )
        reading.outputs = pass_.outputs
        return reading


def _is_unwatchable(pass_: Pass, error: Exception) -> bool:
    return bool(pass_.watches) and needs_the_compiler(error)
