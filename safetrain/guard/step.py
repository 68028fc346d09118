"""The decisions of a step: redo, mend, apply, skip or halt."""

from __future__ import annotations

import dataclasses
import itertools
from collections import deque
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from .. import torch_private
from ..diagnosis.incident import Incident
from ..diagnosis.watch import RangeWatch, Watch
from ..health.backward import Backward
from ..health.divergence import Alarm, DivergenceWatch
from ..health.passes import BatchSpoiled, LossFunction, Passes, Weights
from ..health.reading import Reading
from ..health.scaling import settle
from ..precision.loss_scale import LossScale
from ..precision.promotion import Arithmetic
from ..recovery.audit import Audit
from ..recovery.cases import Cases
from ..recovery.replays import Replays, describe_promotion
from ..state import nests
from ..state.random_state import RandomState
from ..update.half_weights import RoundingCheck, master_fp16_weights
from ..update.state_checks import StateChecks
from ..update.updater import Updater
from .learner import Learner
from .ledger import UNTOUCHED, Ledger
from .result import StepResult

_SKIPPED = f"The batch was skipped. {UNTOUCHED}"


@dataclass
class Counters:
    steps: int = 0
    skipped: int = 0
    redone: int = 0
    skipped_in_a_row: int = 0
    loss_fn_changes_batch: bool = False


@dataclass(kw_only=True)
class Stepper:
    learner: Learner
    ledger: Ledger
    updater: Updater
    audit: Audit
    cases: Cases
    arithmetic: Arithmetic
    loss_scale: LossScale
    before_update: Callable[[dict[str, Tensor]], None] | None
    max_skips: int | None
    skip_spikes: bool

    def __post_init__(self) -> None:
        self.counters = Counters()
        self.checks = StateChecks(self.learner, self.ledger)
        self.divergence = DivergenceWatch()
        self.alarm: Alarm | None = None
        self.recent_skips: deque[bool] = deque(maxlen=2 * (self.max_skips or 1))
        self.needs_inspection = True
        self.step_number: int | None = None
        """What to call this step in incidents, if not by the Guard's own count."""
        self._backward = Backward()
        self._untried_random_state: RandomState | None = None

    def step(self, loss_fn: LossFunction, batches: Sequence[Any], weights: Weights | None) -> StepResult:
        counters, self.alarm = self.counters, None
        self.ledger.step = counters.steps if self.step_number is None else self.step_number
        updates = counters.steps - counters.skipped
        due = self.audit.is_due(updates)
        self._inspect(due)
        watch = self.audit.watch(due, self.arithmetic)
        searching = self.arithmetic.uses_fp16 and not self.loss_scale._found
        copy = counters.loss_fn_changes_batch or counters.steps == 0 or searching or watch is not None
        passes = Passes(self.learner, self._backward, loss_fn, batches, weights, copy_batches=copy)
        passes.state_flags = self.checks.flags()
        try:
            result = self._decide(passes, watch, due)
        except BatchSpoiled:
            result = self._skip(passes, _spoiled_batch())
        except BaseException:
            passes.rewind()
            raise
        finally:
            counters.loss_fn_changes_batch |= passes.batch_changed
            self.learner.clear_gradients()
        counters.steps += 1
        counters.skipped += not result.applied
        counters.skipped_in_a_row = 0 if result.applied else counters.skipped_in_a_row + 1
        self.recent_skips.append(not result.applied)
        if result.applied:
            self._untried_random_state = None
        else:
            self._halt_if_stuck()
        return result

    def take_inventory(self) -> None:
        learner = self.learner
        learner.take_inventory()
        self.arithmetic = Arithmetic(self.arithmetic.dtype, learner.device, learner.paths, self.arithmetic.promotions)
        self._backward.survey_again()

    def _inspect(self, due: bool) -> None:
        """The checks that are too dear for every step."""
        learner, checks = self.learner, self.checks
        fresh, loaded = self.needs_inspection or learner.has_changed(), checks.state_was_loaded()
        if fresh or (due and learner.modules_changed()):
            self.take_inventory()
        if fresh or loaded:
            if (incident := checks.bad_weight()) is not None:
                self.ledger.halt(incident, "Training halted before the step.")
            master_fp16_weights(learner, self.ledger)
            learner.masters.widen_state(learner.optimizers)
            self.updater.track_weights()
        elif due:
            self._backward.survey_again()
            if (incident := checks.bad_weight()) is not None:
                self.ledger.record(incident, "reported", "Training will halt if it reaches the loss.")
        if fresh or loaded or due or checks.moments_were_written():
            checks.check_optimizers()
        self.needs_inspection = False

    def _decide(self, passes: Passes, watch: RangeWatch | None, due: bool) -> StepResult:
        reading = self._attempt(passes, watch)
        if not reading.healthy:
            recovered = self._recover(passes, reading, watch)
            if isinstance(recovered, Incident):
                return self._skip(passes, recovered, reading.scale)
            reading = recovered
        if not reading.measured:
            return self._skip(passes, _disconnected_loss())
        if watch is not None and not (reading := self._audited(passes, reading, watch)).healthy:
            return self._skip(passes, self._replays(passes).why_failed(self.arithmetic, reading.scale).incident)
        return self._apply(passes, reading, due)

    def _attempt(self, passes: Passes, watch: RangeWatch | None = None, scale: float | None = None) -> Reading:
        if not self.arithmetic.uses_fp16:
            return passes.run(self.arithmetic, 1.0, watch)

        def attempt(scale: float, measuring: Watch | None) -> Reading:
            return passes.run(self.arithmetic, scale, watch, measuring)

        search = scale is None and not self.loss_scale._found
        return settle(attempt, self.loss_scale, self.learner.ranks, scale or self.loss_scale.value, search=search)

    def _replays(self, passes: Passes) -> Replays:
        return Replays(passes, self.loss_scale)

    def _recover(self, passes: Passes, failed: Reading, watch: RangeWatch | None) -> Reading | Incident:
        """A healthy reading if the step can be mended, or else why it must be skipped."""
        ledger, replays = self.ledger, self._replays(passes)
        known = [incident for incident in ledger.incidents if incident.action == "skipped"]
        if known and (incident := replays.recurrence(known, self.arithmetic, failed.scale)):
            redrawn = self._with_new_random_numbers(passes, incident)
            # The same line can fail for want of precision this time.
            if redrawn or not (ledger.may_mend and replays.fp32_would_cure(self.arithmetic)):
                return redrawn or incident
        finding = replays.why_failed(self.arithmetic, failed.scale)
        if finding.incident.kind == "bad_parameter":
            passes.rewind()
            self.checks.attribute(finding.incident)
            self.cases.save(finding.incident, "halted", passes, self.arithmetic, failed.scale)
            ledger.halt(finding.incident, "Training halted, since every step would fail. Go back to a checkpoint.")
        cured = replays.cure(self.arithmetic, finding, replays.failure_in) if ledger.may_mend else None
        if cured is None:
            if passes.error is not None and (finding.is_guess or not finding.incident.phase):
                raise passes.error
            return finding.incident
        self.cases.save(finding.incident, "promoted", passes, self.arithmetic, failed.scale)
        before, self.arithmetic = self.arithmetic, cured
        if not (reading := self._attempt(passes, watch)).healthy:
            self.arithmetic = before
            return finding.incident
        ledger.enter(finding.incident, "promoted", describe_promotion(before, cured), merge=False)
        return reading

    def _with_new_random_numbers(self, passes: Passes, incident: Incident) -> Reading | None:
        # A skip puts the random state back, so an unlucky draw would return with every batch, for ever.
        if not (self.counters.skipped_in_a_row and incident.op and self.ledger.may_mend):
            return None
        original = passes.random_state
        advanced = self._untried_random_state or RandomState.capture(self.learner.device)
        if not self.learner.ranks.any(not advanced.equals(original)):
            return None
        passes.random_state = advanced
        try:
            reading = self._attempt(passes)
        finally:
            passes.random_state = original
        if not reading.healthy:
            self._untried_random_state = RandomState.capture(self.learner.device)
            return None
        self.ledger.record(incident, "redrawn", "The same random numbers failed twice, so new ones were drawn.")
        return reading

    def _audited(self, passes: Passes, reading: Reading, watch: RangeWatch) -> Reading:
        updates = self.counters.steps - self.counters.skipped
        remedy = self.audit.examine(self._replays(passes), self.arithmetic, reading, watch, updates)
        if remedy is not None:
            self.arithmetic = remedy.arithmetic
            return self._attempt(passes, scale=remedy.scale)
        return reading if passes.current is reading else self._attempt(passes, scale=reading.scale)

    def _apply(self, passes: Passes, reading: Reading, due: bool) -> StepResult:
        learner, learning_rate = self.learner, self.learner.learning_rate()
        if (spike := self._judge_divergence(passes, reading, learning_rate)) is not None:
            return self._skip(passes, spike)
        if reading.state_suspect:
            self.checks.check_optimizers()
        checked = reading
        if self.before_update is not None and not (checked := self._call_hook(passes, reading)).healthy:
            return self._skip(passes, _spoiled_by_hook())
        rounding = RoundingCheck(learner) if due else None
        self.updater.apply(checked, scale=reading.scale if self.before_update is None else 1.0)
        passes.commit()
        self.checks.note_update()
        self.audit.silence.observe(reading, learner, learning_rate)
        if self.arithmetic.uses_fp16:
            self.counters.redone += self.loss_scale._found and reading.scale < self.loss_scale.value
            self.loss_scale._record(reading.scale)
        if rounding is not None and rounding.conclude(self.ledger):
            self.updater.track_weights()
        return StepResult(True, reading)

    def _call_hook(self, passes: Passes, reading: Reading) -> Reading:
        """Show the unscaled gradients to `before_update`, and check them again if it changed any."""
        assert self.before_update is not None
        learner = self.learner
        if reading.scale != 1:
            self.updater.multiply_gradients(1 / reading.scale)

        def present() -> dict[str, Tensor]:
            named = zip(learner.names, learner.gradients(), strict=True)
            return {name: gradient for name, gradient in named if gradient is not None}

        before = list(present().values())
        versions = torch_private.versions(before)
        self.before_update(present())
        after = list(present().values())
        if list(map(id, after)) == list(map(id, before)) and torch_private.versions(after) == versions:
            return reading
        return passes.read(1.0, torch.zeros((), device=learner.device), {}, learner.ranks)

    def _judge_divergence(self, passes: Passes, reading: Reading, learning_rate: float) -> Incident | None:
        """Report a divergence, or return it if its update is to be skipped."""
        if not self.audit.enabled:
            return None
        adversarial = self._backward.reaches_other_weights or self.learner.has_rival
        # The loss of a sample or two says nothing about the next until there is some history.
        erratic = self.divergence.seen < 10 and nests.sample_count(passes.batches) < 4
        self.alarm = self.divergence.observe(
            reading.loss, reading.grad_norm, learning_rate, restless=adversarial or erratic
        )
        if self.alarm is None:
            return None
        batch = "that" if self.alarm.age else "this"
        fix = f"lower the learning rate or set max_grad_norm, and check {batch} batch's targets."
        rank = reading.outlying_rank if self.alarm.sudden else None
        incident = Incident(kind="divergence", detail=self.alarm.detail, fix=fix, rank=rank)
        if self.skip_spikes and self.alarm.sudden:
            return incident
        options = (
            ""
            if self.skip_spikes
            else " Trainer(rollback=True) undoes such damage; Guard(skip_spikes=True) skips spikes."
        )
        self.ledger.record(incident, "reported", f"The update was applied.{options}")
        return None

    def _skip(self, passes: Passes, incident: Incident, scale: float = 1.0) -> StepResult:
        assert passes.first is not None
        passes.abandon(self.arithmetic)
        self.cases.save(
            incident, "halted" if self.ledger.policy == "raise" else "skipped", passes, self.arithmetic, scale
        )
        self.ledger.record(incident, "skipped", _SKIPPED)
        return StepResult(False, passes.first)

    def _halt_if_stuck(self) -> None:
        if self.max_skips is None or self.ledger.latest is None:
            return
        in_a_row = sum(1 for _ in itertools.takewhile(bool, reversed(self.recent_skips)))
        skipped, seen = sum(self.recent_skips), len(self.recent_skips)
        if in_a_row >= self.max_skips or skipped >= 0.9 * 2 * self.max_skips:
            self.recent_skips.clear()
            incident = dataclasses.replace(self.ledger.latest, count=1)
            self.ledger.halt(
                incident, f"Training halted, since {skipped} of the last {seen} steps were skipped. {UNTOUCHED}"
            )


def _spoiled_batch() -> Incident:
    detail = "The step had to be run again, but the loss function had changed the batch in place."
    fix = "write x = x / 255 and not x /= 255. From now on the Guard keeps a copy of each batch."
    return Incident(kind="not_reproduced", phase="input", detail=detail, fix=fix)


def _spoiled_by_hook() -> Incident:
    detail = "The gradients were healthy until before_update changed them."
    return Incident(
        kind="invalid_operation", phase="optimizer", op="before_update", detail=detail, fix="check the hook."
    )


def _disconnected_loss() -> Incident:
    detail = "The loss depends on none of the optimizer's parameters."
    fix = "look for detach(), no_grad() or torch.tensor(loss), and check that the optimizer is this model's."
    return Incident(kind="no_gradient", phase="backward", detail=detail, fix=fix)
