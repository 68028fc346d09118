"""A step of a loop that is not ours, which runs the first pass itself, and keeps its clipping and optimizer step."""

from __future__ import annotations

import contextlib
import math
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from ..incidents.incident import Incident
from ..incidents.log import Note
from ..parallel.ranks import Ranks
from ..precision.promotion import PrecisionPlan
from ..recovery.decision import Decision
from ..replay.passes import Pass
from ..replay.stats import StepStats, measure
from ..replay.step import Reweigh, Run
from ..state.snapshots.random_state import RandomState
from .engine import Engine
from .guarded_step import GuardedStep


@dataclass(frozen=True, kw_only=True)
class HostOptions:
    """What a host knows of the step that it is about to take."""

    number: int
    max_grad_norm: float | None = None
    """The norm to which the host clips."""
    nonstationary: bool = False
    """Whether the loss has no level to keep, as a GAN's has none."""
    reweigh: Reweigh | None = None
    """Gives the factor for the loss when only some micro-batches are kept. Without it none is dropped."""
    leave_out_empty: Callable[[], bool] | None = None
    """Asked after a pass fails: whether micro-batches of weight 0 were found, and are left out from now on."""


class HostedStep:
    """The host's side of one step. As a context, it puts everything back if what is inside raises.

    A host's code goes like this, where `run(pass_, batch)` does the same as the inner block again::

        step = session.begin_step(HostOptions(number=global_step))
        for batch in micro_batches:
            first = step.record(batch, run)
            with step, step.catching(first):
                with first.forward():
                    loss = ...
                first.backward(loss)
        with step:
            if step.decide().applies:
                step.unscale()
                ...  # clip
                step.update(optimizer.step)
    """

    def __init__(self, engine: Engine, options: HostOptions, on_decision: Callable[[int, Decision], None]) -> None:
        engine.step_number = options.number
        self._engine = engine
        self._on_decision = on_decision
        self._guarded = GuardedStep(engine, hosted=True)
        self._plan = self._guarded.plan
        self._plan.max_grad_norm = options.max_grad_norm
        self._step = self._guarded.step
        self._step.options.local_stats.nonstationary = options.nonstationary
        self._step.reweigh = options.reweigh
        if options.leave_out_empty is not None:
            self._step.leave_out_empty = options.leave_out_empty
        self.first: Pass | None = None
        """The pass that the host runs itself, once a micro-batch is recorded."""

    def __enter__(self) -> HostedStep:
        return self

    def __exit__(self, kind: Any, error: BaseException | None, traceback: Any) -> None:
        self._guarded.__exit__(kind, error, traceback)

    def record(self, batch: Any, run: Run, *, was_generated: bool = False) -> Pass:
        """Note a micro-batch that the host is about to run, and return the pass to run it in.

        One that `was_generated` since the step began has drawn random numbers, which a replay does not draw.
        """
        if was_generated and self.first is None:
            self._step.random_state = RandomState.capture(self.device)
        plan = self._plan
        trained = self._engine.trained
        self._step.add(batch, run, own_random_state=True)
        if self.first is None:
            observers = (plan.observer, plan.scale_observer) if trained.can_be_observed else ()
            self.first = self._step.new_pass(plan.precision_plan, plan.scale, *observers)
        trained.strategy.before_forward()
        return self.first

    def catching(self, pass_: Pass) -> contextlib.AbstractContextManager[None]:
        """Keeps an error of the first pass in `pass_.error`, if a replay may cure or explain it. Others are raised."""
        return self._step.catching(pass_) if pass_ is self.first else contextlib.nullcontext()

    def decide(
        self,
        known_cause: Callable[[StepStats], Incident | None] | None = None,
        hooks: Callable[[], None] | None = None,
    ) -> Decision:
        """Check the first pass, mend what can be mended, and log it. A skipped step is put back and counted.

        `known_cause` may find in the first pass a reason to skip that takes no replay. All ranks must agree.
        The host's `hooks` run on the unscaled gradients, which are then checked again.
        """
        engine = self._engine
        device = engine.model_index.device
        # The host's loader has drawn random numbers since the step began, and must not draw them again.
        random_state = RandomState.capture(device)
        decision = self._guarded.decide(self.first, known_cause, hooks)
        if self.was_replayed or not decision.applies:
            random_state.restore(device)
        self._guarded.settle(decision)
        self._on_decision(engine.number, decision)
        return decision

    def unscale(self) -> None:
        """Leave the true gradients in the weights' `.grad`, for the host to clip or log."""
        self._guarded.unscale()
        self._engine.updater.masters.lend_gradients()

    def unscale_for_clipping(self) -> Callable[[Iterable[Tensor]], list[Tensor]] | None:
        """As `unscale`, but master weights keep the gradients that would underflow in fp16.

        If any do, it returns a function from weights to the tensors that hold their gradients.
        """
        masters = self._engine.updater.masters
        if not (self._engine.precision_plan.uses_fp16 and masters.of):
            self.unscale()
            return None
        self._guarded.unscale()
        return lambda weights: list(map(masters.gradient_holder, weights))

    def update(self, step_optimizers: Callable[[], Any]) -> None:
        """Apply the gradients through the host's own call. Once begun, the update is finished and counted."""
        self._guarded.update(step_optimizers)

    def report(self, note: Note) -> None:
        """Log a fault that the host has dealt with itself."""
        self._engine.tell([note])

    def put_back_bad_buffers(self) -> None:
        """For a host that evaluates or saves in mid-step. If buffers were spoiled, the step still fails."""
        snapshot = self._engine.trained.snapshot
        if self.first is None or not (buffers := snapshot.checked_buffers()):
            return
        peaks = measure(buffers, math.inf, self.device)[1]
        total = float(torch.stack(peaks).sum())
        if not math.isfinite(total):
            snapshot.buffers.restore()
            self.first.losses.append(peaks[0].new_full((), total))

    def weightless(self, loss: Tensor) -> Tensor:
        """A loss that adds nothing to the gradients, and whose backward still keeps this rank in step."""
        return self._engine.trained.strategy.weightless(loss)

    @property
    def precision_plan(self) -> PrecisionPlan:
        """That of the first pass."""
        return self._plan.precision_plan

    @property
    def device(self) -> torch.device:
        return self._engine.model_index.device

    @property
    def ranks(self) -> Ranks:
        return self._step.ranks

    @property
    def batches(self) -> list[Any]:
        return self._step.batches

    @property
    def kept(self) -> Sequence[int]:
        """The positions of the micro-batches that were not dropped."""
        return self._step.kept

    @property
    def has_gradients(self) -> bool:
        return any(weight.grad is not None for weight in self._engine.model_index.weights)

    @property
    def was_replayed(self) -> bool:
        return self._step.last_pass is not self.first
