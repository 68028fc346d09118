"""One window of gradient accumulation: the Trainer runs its first pass, and the core any other."""

from __future__ import annotations

import contextlib
import copy
import functools
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from ...errors import ConfigurationError
from ...incidents.incident import Incident
from ...incidents.log import Note
from ...precision.promotion import PrecisionPlan
from ...replay.passes import Pass
from ...replay.stats import StepStats
from ...session import Decision, HostOptions, Session
from ...wrapping import wrap
from ..fallback import Hook
from . import labels, private_api
from .bookkeeping import Bookkeeping
from .casting import Casting
from .logs import Logs


@dataclass(eq=False)
class _TrainingStepCall:
    """One call of `training_step`."""

    training_step: Callable[[Any, Any], Any]
    """Takes the inputs and `num_items_in_batch`."""
    inputs: Any
    prepared: Any = None
    """What the Trainer's own preparation made of the inputs, if it does more than move them."""
    is_left_out: bool = False
    loss: Any = None


class AccumulationWindow:
    """The calls of `training_step` that make one update. It knows in which pass the Trainer's code is running.

    A Trainer that prepares its inputs itself does that once, and the part that is replayed begins after it.
    `inner` is `Fallback.inner`.
    """

    def __init__(
        self, trainer: Any, session: Session, casting: Casting, bookkeeping: Bookkeeping, inner: Hook, num_items: Any
    ) -> None:
        self._trainer = trainer
        self._casting = casting
        self._bookkeeping = bookkeeping
        self._inner = inner
        self._num_items = num_items
        self._prepares = private_api.prepares_inputs_itself(trainer)
        options = HostOptions(
            number=trainer.state.global_step,
            max_grad_norm=trainer.args.max_grad_norm or None,
            reweigh=None if self._prepares else self._reweigh,  # GRPO normalises its loss over all it has generated.
            leave_out_empty=self._leave_out_unlabelled,
        )
        self.step = session.begin_step(options)
        self._calls: list[_TrainingStepCall] = []
        self._pass: Pass | None = None
        """That of the running call, once it is recorded."""
        self._awaits_preparation = False
        self._failed = False
        self._made_backward = False
        self._calls_backward_itself = False
        self.is_running = False
        self.decision: Decision | None = None
        self.gradient_holders: Callable[[Any], list[Tensor]] | None = None
        """Leads from weights to their masters, if those keep gradients that would underflow in the weights."""
        bookkeeping.open_window()

    @property
    def is_replaying(self) -> bool:
        return self.is_running and self._pass is not None and self._pass is not self.step.first

    def run_first(self, training_step: Callable[[Any, Any], Any], inputs: Any) -> Any:
        """The Trainer's own call of `training_step`, as a part of the step's first pass."""
        call = _TrainingStepCall(training_step, copy.copy(inputs) if self._prepares else inputs)
        self._calls.append(call)
        self._pass = None if self._prepares else self._record(inputs)
        self._awaits_preparation = self._prepares
        try:
            self._run(call, inputs, self.step.precision_plan)
        except Exception:
            if self._pass is None:
                raise
            with self.step.catching(self._pass):
                raise
            call.loss = self._nan()
        return call.loss

    def _run_again(self, call: _TrainingStepCall, pass_: Pass, _: Any) -> None:
        accelerator = self._trainer.accelerator
        self._pass = pass_
        self._awaits_preparation = call.prepared is not None
        accelerator.sync_gradients = call is self._calls[self.step.kept[-1]]
        self._bookkeeping.begin()
        try:
            self._run(call, call.inputs if call.prepared is None else copy.copy(call.inputs), pass_.precision_plan)
        finally:
            accelerator.sync_gradients = True

    def _run(self, call: _TrainingStepCall, inputs: Any, precision_plan: PrecisionPlan) -> None:
        """Call `training_step`, with hooks on the methods that it calls."""
        self._made_backward = False
        self.is_running = True
        try:
            with contextlib.ExitStack() as hooks, self._casting.running(precision_plan):
                for owner, name, around in (
                    (self._trainer, private_api.PREPARE_INPUTS, functools.partial(self._prepare_inputs, call)),
                    (self._trainer, "compute_loss", self._compute_loss),
                    (self._trainer.accelerator, "backward", functools.partial(self._backward, call)),
                ):
                    hooks.callback(wrap(owner, name, self._inner(around)))
                call.loss = call.training_step(inputs, self._num_items)
            self._require_backward(self._current_pass(), call)
        finally:
            self.is_running = False
            if self._pass is not None:
                self._bookkeeping.end()

    def _record(self, batch: Any) -> Pass:
        run = functools.partial(self._run_again, self._calls[-1])
        first = self.step.record(batch, run, was_generated=self._prepares)
        self._bookkeeping.begin()
        return first

    def _current_pass(self) -> Pass:
        """A subclass may not prepare its inputs at all."""
        self._pass = self._pass or self._record(self._calls[-1].inputs)
        return self._pass

    def _prepare_inputs(self, call: _TrainingStepCall, prepare: Callable[[Any], Any], inputs: Any) -> Any:
        is_awaited = self._awaits_preparation
        self._awaits_preparation = False
        if is_awaited and self._pass is None:
            call.prepared = prepare(inputs)
            self._pass = self._record(call.prepared)
            return call.prepared
        return call.prepared if is_awaited and self.is_replaying else prepare(inputs)

    def _compute_loss(self, compute: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        """A first pass that raises for its values goes on with a NaN, so that a subclass still counts the batch."""
        pass_ = self._current_pass()
        returns_outputs = kwargs.get("return_outputs") or any(each is True for each in args)
        caught = contextlib.nullcontext() if returns_outputs else self.step.catching(pass_)
        with caught, pass_.running(), self._casting.promoted_loss():
            return compute(*args, **kwargs)
        return self._nan()

    def _backward(self, call: _TrainingStepCall, _: Any, loss: Tensor, **options: Any) -> None:
        """In place of accelerate's, which would scale the loss too."""
        pass_ = self._current_pass()
        self._made_backward = True
        if (parts := self._trainer.accelerator.gradient_accumulation_steps) != 1:
            loss = loss / parts
        if call.is_left_out:
            loss = self.step.weightless(loss.nan_to_num(0.0))
        with self.step.catching(pass_):
            pass_.backward(loss, functools.partial(Tensor.backward, **options))

    def _require_backward(self, pass_: Pass, call: _TrainingStepCall) -> None:
        """A subclass may leave a batch out. It may also call `loss.backward()` itself, if no loss scale is needed."""
        if self._made_backward or pass_.error is not None:
            return
        self._calls_backward_itself = True
        unscaled = not any(loss.any() for loss in pass_.losses) and pass_.precision_plan.uses_fp16
        if unscaled and self.step.has_gradients:
            raise ConfigurationError(
                f"{type(self._trainer).__name__}.training_step makes gradients without a loss scale, which fp16 needs. "
                "Call self.accelerator.backward(loss) in place of loss.backward()."
            )
        pass_.backward(torch.as_tensor(call.loss, device=self.step.device).detach().mean())

    def _nan(self) -> Tensor:
        return torch.full((), math.nan, device=self._trainer.args.device)

    def decide(self, logs: Logs) -> bool:
        """Whether the update is to be applied."""
        step = self.step
        decision = step.decide(self._without_labels)
        self.decision = decision
        # An audit's replay changes none of the losses that the Trainer was given.
        is_unchanged = not self._failed and decision.precision_plan is step.precision_plan
        logs.add(decision, first_pass_stands=decision.applies and is_unchanged)
        if decision.dropped or not decision.applies:
            self._bookkeeping.count_the_first_pass()
        if not decision.applies:
            return False
        self.gradient_holders = step.unscale_for_clipping()
        if self._failed and step.ranks.any(any(call.is_left_out for call in self._calls)):
            outcome = "Its loss, the mean of nothing, was left out, and the step's other batches were applied."
            step.report(Note(labels.no_labels(in_whole_step=False), outcome=outcome))
        return True

    def _reweigh(self, kept: Sequence[Sequence[int]]) -> float | None:
        """The Trainer takes the mean over the batches, or else over their labels, which it then counts again."""
        trainer = self._trainer
        step = self.step
        if self._calls_backward_itself or not private_api.counts_labels_as_usual(trainer):
            return None
        if self._num_items is None or not private_api.divides_by_the_labels(trainer):
            return len(self._calls) * len(kept) / sum(map(len, kept))
        own = kept[step.ranks.rank]
        batches = [batch if at in own else labels.masked(batch) for at, batch in enumerate(step.batches)]
        _, num_items = trainer.get_batch_samples(iter(batches), len(batches), trainer.args.device)
        ranks_with_labels = sum(step.ranks.gather(bool(num_items > 0)))
        if not ranks_with_labels:
            return None
        self._num_items = num_items
        return len(kept) / ranks_with_labels

    def _unlabelled(self) -> tuple[list[_TrainingStepCall], bool]:
        """This rank's calls that have no labels, and whether no call of any rank has."""
        step = self.step
        shifted = private_api.shifts_labels(self._trainer)
        batches = zip(self._calls, step.batches, strict=True)
        found = [call for call, batch in batches if labels.has_no_labels(batch, shifted=shifted)]
        return found, not step.ranks.any(len(found) < len(self._calls))

    def _without_labels(self, first: StepStats) -> Incident | None:
        # TRL divides by at least 1, so its loss and gradient are 0 instead.
        if first.raised or (first.healthy and first.grad_norm > 0) or not self._unlabelled()[1]:
            return None
        return labels.no_labels(in_whole_step=True)

    def _leave_out_unlabelled(self) -> bool:
        """The stock Trainer learns from a window's other batches, and so must we."""
        calls, is_all = self._unlabelled()
        self._failed = True  # The core asks this after each pass that fails, on all ranks.
        found = [] if is_all else [call for call in calls if not call.is_left_out and math.isnan(call.loss)]
        for call in found:
            call.is_left_out = True
        return bool(found)
