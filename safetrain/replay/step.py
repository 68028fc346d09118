"""A step as a function: it can be run again, from the same state and random numbers."""

from __future__ import annotations

import contextlib
import functools
import logging
import math
import traceback
from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import dataclass, field
from operator import attrgetter
from typing import Any

import torch
from torch import Tensor

from ..parallel.collective_abort import FailedElsewhere
from ..parallel.own_gradients import OwnGradients
from ..parallel.ranks import ALONE, Ranks
from ..precision.autocasting import NOTHING
from ..precision.promotion import PrecisionPlan
from ..state import nests
from ..state.devices import is_lost
from ..state.observer import Observer, needs_the_compiler, uncompiled
from ..state.snapshots.copies import BatchSnapshot
from ..state.snapshots.model_snapshot import ModuleCounters
from ..state.snapshots.outside_state import OutsideState
from ..state.snapshots.random_state import RandomState
from .backward import StartOver
from .errors import may_be_numerical
from .passes import Pass
from .protocol import PassValues, Replay
from .stats import LocalStats, StepStats, combined
from .trained_models import TrainedModels

logger = logging.getLogger("safetrain")

Run = Callable[[Pass, Any], Any]
"""Runs one micro-batch in a pass: its loss inside `Pass.forward`, then `Pass.backward`."""

Reweigh = Callable[[Sequence[Sequence[int]]], float | None]
"""From each rank's positions of the micro-batches to keep, the factor for their losses. None if they weigh nothing."""


_BATCH_CHANGED = attrgetter("snapshot.changed")
_GRADIENT = attrgetter("grad")


class BatchSpoiled(Exception):
    """A pass is needed again, but the loss function changed a batch of which there is no copy."""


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
    local_stats: LocalStats = field(default_factory=LocalStats)
    penalty_scales: Sequence[float] = ()
    """What the loss's gradient penalties chose in an earlier step. They choose anew if that fails."""
    can_make_room: bool = False
    """Whether a mend holds memory that can be given back if a pass runs out of it."""


class Step(Replay):
    """The replay of a training step's micro-batches, on all ranks. It changes only gradients and what it puts back."""

    expects_own_autocast = False

    def __init__(self, trained: TrainedModels, options: StepOptions | None = None) -> None:
        self.trained = trained
        self.model_index = trained.model_index
        self.ranks = trained.ranks
        self.options = options or StepOptions()
        trained.clear_gradients()
        trained.snapshot.capture(thorough=self.options.thorough)
        self.random_state = RandomState.capture(self.model_index.device)
        self.outside_state: OutsideState | None = None
        """Noted only where a healthy step is run again, since that takes a walk through the user's code."""
        self._micro_batches: list[_MicroBatch] = []
        self._dirty = False
        self._had_trials = False
        self._rewinds_counters = False
        self.leave_out_empty: Callable[[], bool] = lambda: False
        """Asked after a failure: whether micro-batches of weight 0 were found, and are left out from now on."""
        self.reweigh: Reweigh | None = None
        """Set by a loop that knows how its micro-batches are weighted. Without it none is dropped."""
        self.shares: Callable[[], list[float] | None] = lambda: None
        """Asked after a failure: the factor of each micro-batch's loss. None for a plain mean, or if not known."""
        self.kept: list[int] = []
        """The positions of the micro-batches that this rank runs."""
        self.dropped = 0.0
        """The share of all ranks' micro-batches that is left out."""
        self._gain = 1.0
        self.runs_eagerly = False
        """Whether even the passes that are to be applied do without the compiler."""
        self.unrestorable: list[str] = []
        """Tensors that forward changed and that could not be put back."""
        self.current: StepStats | None = None
        """The stats of the gradients that the weights hold now, if they are fit to apply."""
        self.first_pass: Pass | None = None
        self.last_pass: Pass | None = None
        self._own_gradients = OwnGradients(self.model_index)
        """This rank's own, from the last trial that was observed."""

    def add(self, data: Any, run: Run, *, own_random_state: bool = False) -> None:
        """Record a micro-batch before it first runs. A loader may draw random numbers between two of them."""
        snapshot = BatchSnapshot(data, copy=self.options.copy_batches)
        later = own_random_state and self._micro_batches
        random_state = RandomState.capture(self.model_index.device) if later else None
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
        self.trained.strategy.forget_trials()
        return True

    @contextlib.contextmanager
    def on_a_quarter(self) -> Iterator[bool]:
        wholes = self.batches
        counts = list(map(nests.sample_count, wholes))
        try:
            for each, count in zip(self._micro_batches, counts, strict=True):
                each.data = nests.map_tensors(functools.partial(_first_quarter, count), each.data)
            yield not self.ranks.any(min(counts, default=1) == 1)
        finally:
            for each, whole in zip(self._micro_batches, wholes, strict=True):
                each.data = whole

    @contextlib.contextmanager
    def counting_once(self) -> Iterator[None]:
        """Spans the replays of a healthy pass. A module that counts its calls, as for a warm-up, does not see them."""
        after_one_pass = ModuleCounters(self.model_index.modules)
        self._rewinds_counters = True
        try:
            yield
        finally:
            self._rewinds_counters = False
            after_one_pass.restore()

    @property
    def batches(self) -> list[Any]:
        return [each.data for each in self._micro_batches]

    @property
    def inputs(self) -> dict[str, Any]:
        batches = self.batches
        if len(batches) == 1:
            return {"batch": batches[0]} if self.kept else {}
        return {f"micro_batches[{position}]": batches[position] for position in self.kept}

    @property
    def micro_batch_positions(self) -> Sequence[int]:
        return self.kept if len(self._micro_batches) > 1 else ()

    @property
    def written_weights(self) -> Collection[str]:
        return self.trained.snapshot.written

    @property
    def batch_changed(self) -> bool:
        return any(map(_BATCH_CHANGED, self._micro_batches))

    def new_pass(self, precision_plan: PrecisionPlan, scale: float, *observers: Observer | None) -> Pass:
        """Go back to the start, for a pass that the caller runs and then gives to `check`."""
        if self.outside_state is not None and self.first_pass is not None:
            self.outside_state.restore()
        if self._dirty:
            if self.ranks.any(any(each.snapshot.spoiled for each in self._micro_batches)):
                raise BatchSpoiled
            self.rewind()
            if not self.options.thorough and not self.unrestorable:
                self.trained.snapshot.probe()
        self._dirty = True
        present = list(filter(None, observers))
        self.last_pass = Pass(precision_plan, scale, self.trained.strategy, present, self.options.penalty_scales)
        self.last_pass.gain = self._gain
        if self.trained.derivatives.ops:
            self.last_pass.sound_derivatives = self.trained.derivatives
        if self.trained.exchanges.made:
            self.last_pass.exchanges = self.trained.exchanges
        self.last_pass.weights = self.model_index.weights
        self.last_pass.is_eager = self.runs_eagerly
        self.first_pass = self.first_pass or self.last_pass
        return self.last_pass

    def run(self, precision_plan: PrecisionPlan, scale: float, *observers: Observer | None) -> StepStats:
        """A pass whose gradients can be applied."""
        pass_ = self.new_pass(precision_plan, scale, *observers if self.trained.can_be_observed else ())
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
        strategy = self.trained.strategy
        is_mended = self.options.can_make_room or bool(pass_.precision_plan.promotions)
        needs_room = is_mended and isinstance(error, torch.OutOfMemoryError)
        if self.ranks.size == 1:
            ours = needs_room or isinstance(error, StartOver) or _is_unobservable(pass_, error)
        else:  # Otherwise all ranks must have raised, and they are unlikely to for these reasons.
            ours = needs_room and strategy.can_stand_in
        if not (ours or may_be_numerical(error)) or is_lost(self.model_index.device):
            return False
        stands_in = strategy.can_stand_in
        if not (stands_in or strategy.regroup()):
            return False
        traceback.clear_frames(error.__traceback__)  # They hold the whole graph.
        pass_.error = pass_.error or error
        pass_.was_given_up |= not stands_in
        if stands_in:  # The other ranks go on, and learn of the error from this NaN.
            strategy.stand_in()
            pass_.losses.append(torch.full((), math.nan, device=self.model_index.device))
        return True

    def check(self, pass_: Pass) -> StepStats:
        """The health of a pass that has run, with its gradients averaged over the ranks.

        A pass whose failure was no fault, as with an empty micro-batch, is run again, and these are that one's stats.
        """
        error = pass_.error
        if not pass_.was_given_up:
            stats = self._read(pass_, self.ranks)
            if not stats.buffers_finite and self.ranks.any(self.trained.snapshot.excuse_masks()):
                stats = self._read(pass_, self.ranks)
            if not stats.forward_healthy:
                stats.error = self._error_of_any_rank(error)
                stats.raised = stats.error is not None
            self.current = stats
        elif self.ranks.size == 1 and error is not None and _is_unobservable(pass_, error):
            unobserved = self.run(pass_.precision_plan, pass_.scale)
            if not isinstance(unobserved.error, torch.OutOfMemoryError):
                name = type(error).__name__
                logger.warning("The step cannot run eagerly (%s), so audits will not see inside it.", name)
                self.trained.can_be_observed = False
            return unobserved
        else:
            stats = StepStats(pass_.scale, raised=True, error=error)
        self.unrestorable += self.trained.snapshot.unrestorable()
        was_refused = self._was_refused(pass_.precision_plan, stats, pass_.precision_plan.learns_from(error))
        if was_refused or isinstance(error, StartOver) or (not stats.healthy and self._may_work_now(stats)):
            return self.run(pass_.precision_plan, pass_.scale, *pass_.observers)
        return stats

    def _was_refused(self, precision_plan: PrecisionPlan, stats: StepStats, here: bool) -> bool:
        """Whether any rank has met a kernel that may have refused fp32, and will run it otherwise next time."""
        return stats.raised and bool(precision_plan.promotions) and self.ranks.any(here)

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

    def _may_work_now(self, failed: StepStats) -> bool:
        """Drop what may have failed the pass and is no fault. Return whether there was any."""
        scale_may_be_stale = bool(self.options.penalty_scales) and not failed.forward_healthy
        if scale_may_be_stale:
            self.options.penalty_scales = ()
        return self.ranks.any(self.leave_out_empty()) or scale_may_be_stale

    def trial(
        self, precision_plan: PrecisionPlan, scale: float, observer: Observer | None = None, only: int | None = None
    ) -> StepStats:
        """A pass to learn from, whose errors only make it unhealthy. If it can, it averages nothing.

        With `only`, just the micro-batch at that position runs.
        """
        strategy = self.trained.strategy
        pass_ = self._new_trial(precision_plan, scale, observer)
        refused = False
        try:
            with uncompiled(), strategy.trying():
                self._run_all(pass_, averaged=False, only=only)
            stats = self._read(pass_, self.ranks if strategy.trials_are_averaged else ALONE)
        except Exception as error:
            if is_lost(self.model_index.device):
                raise
            logger.debug("A trial pass failed.", exc_info=True)
            refused = precision_plan.learns_from(error)
            stats = StepStats(scale, raised=True, error=error.with_traceback(None))
            strategy.discard_pass()
        self.unrestorable += self.trained.snapshot.unrestorable()
        stats = stats if strategy.trials_are_averaged else combined(stats, self.ranks)
        if self._was_refused(precision_plan, stats, refused):
            return self.trial(precision_plan, scale, observer, only)
        return stats

    def _new_trial(self, precision_plan: PrecisionPlan, scale: float, observer: Observer | None) -> Pass:
        observers = []
        if observer is not None:
            self._own_gradients = self.trained.strategy.own_gradients(self.model_index, observer)
            observers = [self._own_gradients, observer]
        pass_ = self.new_pass(precision_plan, scale, *observers)
        self._had_trials = True
        return pass_

    def values(self) -> PassValues:
        losses = [] if self.last_pass is None else self.last_pass.losses
        return PassValues(losses, self._own_gradients.by_name(), self.trained.snapshot.checked_buffers())

    def weight_gradients(self) -> Sequence[Tensor | None]:
        return list(map(_GRADIENT, self.model_index.weights))

    def run_uncaught(self, precision_plan: PrecisionPlan, scale: float, observer: Observer | None = None) -> None:
        """A trial whose error goes to the caller, with the frames that a debugger needs."""
        self._run_all(self._new_trial(precision_plan, scale, observer), averaged=False)

    def rewind(self) -> None:
        """Put back all that a pass changes."""
        self.trained.clear_gradients()
        self.current = None
        if self._dirty:
            self.trained.strategy.discard_pass()
            self.trained.snapshot.restore()
            if self._rewinds_counters:
                self.trained.snapshot.restore_counters()
            self.random_state.restore(self.model_index.device)
            for each in self._micro_batches:
                each.snapshot.restore()
            self._dirty = False

    def commit(self) -> None:
        """The update has begun, so there is no going back."""
        self._dirty = False

    def abandon(self, precision_plan: PrecisionPlan) -> None:
        """Rewind for good, and leave the ranks ready for the next step."""
        if self._had_trials and self.trained.strategy.trials_need_closing:
            with contextlib.suppress(BatchSpoiled):
                self.run(precision_plan, 1.0)
        self.rewind()

    def _run_all(self, pass_: Pass, *, averaged: bool, only: int | None = None) -> None:
        strategy = self.trained.strategy
        positions = self.kept if only is None else [position for position in self.kept if position == only]
        with NOTHING if torch.is_grad_enabled() else torch.enable_grad(), pass_.running():
            for position in positions:
                each = self._micro_batches[position]
                if each.random_state is not None:
                    each.random_state.restore(self.model_index.device)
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

    def _read(self, pass_: Pass, ranks: Ranks) -> StepStats:
        trained = self.trained
        device = self.model_index.device
        nonstationary = trained.backward.reaches_other_weights or self.model_index.has_rival
        self.options.local_stats.nonstationary |= nonstationary
        first, *later = pass_.losses or [torch.zeros((), device=device)]
        stats = trained.read(
            self.weight_gradients(),
            ranks,
            sum(later, first),
            scale=pass_.scale,
            metrics=pass_.metrics,
            local_stats=self.options.local_stats,
        )
        stats.outputs = pass_.outputs
        return stats


def _first_quarter(count: int, tensor: Tensor) -> Tensor:
    return tensor[: math.ceil(count / 4)] if tensor.shape[:1] == (count,) else tensor


def _is_unobservable(pass_: Pass, error: Exception) -> bool:
    return bool(pass_.observers) and needs_the_compiler(error)
