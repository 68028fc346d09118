"""Audits, explains and mends a script's step, by running its recordings again. It logs nothing."""

from __future__ import annotations

import contextlib
import logging
from collections.abc import Sequence
from dataclasses import dataclass, replace

from torch import Tensor

from ...errors import TrainingHalted
from ...incidents.incident import Incident
from ...incidents.log import Note
from ...parallel.choosing import strategy_for
from ...precision.loss_scale import LossScale, LossScaler
from ...precision.quantised import float8_layers
from ...recovery.decider import audit, decide
from ...recovery.decision import Decision, StepPlan
from ...replay.errors import never_failing
from ...replay.recording import Recording
from ...replay.stats import LocalStats, StepStats
from ...search.faults import FaultSearch
from ...state.devices import is_lost
from ...state.functions import custom_nodes
from ..engine import Engine
from .accumulation import Accumulation, Gradients
from .models import RecordedModels
from .notes import at_the_scripts_line, not_redone, without_a_cause
from .replay import Interlude, interlude

logger = logging.getLogger("safetrain")

Verdict = tuple[Gradients, Sequence[Note]]


@dataclass
class Mender:
    """For one optimizer. Passes that are redone give new gradients to its weights, and to the `others`."""

    engine: Engine
    models: RecordedModels
    is_alone: bool = False
    """Whether there are other ranks, and they take no part in this one's checks and replays."""
    is_averaged_unseen: bool = False
    """Whether the gradients are averaged in a way that a replay cannot repeat."""
    wanted_scale: float | None = None
    """A higher loss scale that an audit asks of the script's GradScaler."""

    def audit(
        self, passes: Accumulation, stats: StepStats, plan: StepPlan, loss: Tensor, others: Sequence[Tensor]
    ) -> Verdict:
        """It observes a replay, so that the script's own pass keeps its bits. A step gets one audit."""
        engine = self.engine
        observer = plan.observer
        assert observer is not None
        needs_a_pass = any((observer.ranges, observer.writes, observer.values, observer.precedes_an_audit))
        has_kernels = any(custom_nodes(loss)) or bool(float8_layers(engine.model_index.paths))
        is_exact = self._is_exact(passes)
        if needs_a_pass and not is_exact:
            return Gradients.SOUND, ()
        if not (observer.functions is not None and is_exact and engine.trained.ranks.any(has_kernels)):
            observer.functions = None
        needs_a_pass |= observer.functions is not None
        audited = replace(plan)
        plan.observer = None
        decision = None
        with self._giving_up(), self._interlude(passes.recordings, stats.scale) as time:
            scale = stats.scale if plan.precision_plan.uses_fp16 else 1.0
            observed = stats
            if needs_a_pass:
                observed = time.step.trial(plan.precision_plan, scale, observer)
            elif observer.reach is not None:
                observer.reach.before_backward(loss)
            if observed.healthy:
                decision = audit(time.step, observed, audited, engine.settings, _scaler(passes, scale), engine.monitors)
            if decision is not None and decision.applies and time.step.current is decision.stats:
                time.hand_over([*engine.model_index.weights, *others], stats.scale / decision.stats.scale)
            elif needs_a_pass:
                engine.trained.strategy.forget_trials()
        if decision is None or not decision.applies:
            return Gradients.SOUND, ()
        if any(note.action == "raised_scale" for note in decision.notes):
            self.wanted_scale = decision.stats.scale
        self._keep(decision)
        return Gradients.SOUND if time.handed_over is None else Gradients.REDONE, decision.notes

    def recover(self, passes: Accumulation, stats: StepStats, plan: StepPlan, others: Sequence[Tensor]) -> Verdict:
        """Find why the passes failed, and redo them with the cure or without the micro-batches at fault."""
        engine = self.engine
        ranks = engine.trained.ranks
        recordings = [recording for recording in passes.recordings if recording.can_run]
        for recording in recordings:
            recording.cut_at_a_spoiled_gap()
        is_exact = self._is_exact(passes)
        may_be_the_scale = passes.scale is not None and stats.forward_healthy
        # Where a replay cannot prove the scale guilty, it is believed to be so only down to 1.
        may_be_the_scale &= stats.scale > (LossScale().minimum if is_exact else 1)
        if len(set(ranks.gather(len(recordings)))) > 1 or not recordings:
            if may_be_the_scale:
                return Gradients.OVERFLOWED, ()
            return Gradients.FAILED, [without_a_cause(stats, "backward reached no call that can be run again")]
        plan = replace(plan, observer=None, scale_observer=None)
        scale = stats.scale if plan.precision_plan.uses_fp16 else 1.0
        scaler = _scaler(passes, scale)
        try:
            with self._interlude(recordings, stats.scale) as time:
                step = time.step
                step.options.local_stats = LocalStats(nonstationary=stats.nonstationary, samples=stats.samples)
                if is_exact and not self.is_alone and not ranks.any(not passes.are_micro_batches):
                    step.reweigh = lambda _: 1.0  # Those that are still to come will have the script's own weight.
                if may_be_the_scale:
                    lowest = step.trial(plan.precision_plan, scaler.floor)
                    if lowest.healthy or lowest.raised:
                        engine.trained.strategy.forget_trials()
                        return Gradients.OVERFLOWED, ()
                first = replace(stats, scale=scale)
                if ranks.any(any(recording.raised for recording in passes.kept)):
                    first = step.run(plan.precision_plan, scale)
                decision = decide(step, first, plan, engine.settings, scaler, engine.monitors)
                if decision.applies and is_exact:
                    redone = step.current or step.run(decision.precision_plan, decision.stats.scale)
                    time.hand_over([*engine.model_index.weights, *others], stats.scale / redone.scale)
                else:
                    engine.trained.strategy.forget_trials()
        except Exception as error:  # The update must be held back whatever happens here.
            if isinstance(error, TrainingHalted) or is_lost(engine.model_index.device):
                raise
            logger.debug("Running the step again failed.", exc_info=True)
            return Gradients.FAILED, [without_a_cause(stats, f"running it again raised {error!r}")]
        self._keep(decision)
        obstacle = ranks.first(step.obstacle)[1]
        if not decision.applies and obstacle is not None:
            return Gradients.FAILED, [without_a_cause(stats, f"running it again raised {obstacle}")]
        notes = [at_the_scripts_line(note, recordings[-1]) for note in decision.notes]
        if not decision.applies:
            return Gradients.FAILED, notes
        if not is_exact:
            return Gradients.FAILED, not_redone(notes, stats)
        # A spike is judged again once the step is whole.
        return Gradients.REDONE, [note for note in notes if note.incident.kind != "divergence"]

    def explain(self, recording: Recording) -> Incident | None:
        """The fault of calls that no backward followed, if they have one."""
        engine = self.engine
        strategy = engine.trained.strategy
        if not recording.can_run or strategy.trials_are_averaged:
            return None
        engine.trained.strategy = strategy_for(self.models.models)  # The other ranks may be anywhere.
        try:
            with never_failing(), self._interlude([recording], 1.0) as time:
                plan = engine.precision_plan
                search = FaultSearch(time.step)
                stats = time.step.trial(plan, 1.0)
                finding = None if stats.healthy else search.why_failed(plan, 1.0)
                if finding is not None and stats.raised:
                    is_bug = finding.is_guess and not plan.half_dtypes
                    finding = None if is_bug else search.behind_error(finding, plan, will_cure=False)
                elif finding is not None and not finding.has_culprit:
                    finding = None
                return None if finding is None else finding.incident
            return None
        finally:
            engine.trained.strategy = strategy

    def _interlude(self, recordings: Sequence[Recording], scale: float) -> contextlib.AbstractContextManager[Interlude]:
        return interlude(self.engine.trained, self.models, recordings, scale=scale)

    def _is_exact(self, passes: Accumulation) -> bool:
        """Whether a replay gives the gradients that the script would have had, on every rank."""
        is_exact = passes.is_all_recorded and all(recording.is_exact for recording in passes.kept)
        is_exact &= all(recording.can_run for recording in passes.recordings)
        return not self.engine.trained.ranks.any(not is_exact or self.is_averaged_unseen)

    def _giving_up(self) -> contextlib.AbstractContextManager[None]:
        """Spans an audit, which training can do without."""
        if self.engine.trained.ranks.size > 1:
            return contextlib.nullcontext()
        number = self.engine.number
        return never_failing(lambda error: logger.warning("The audit at step %d was given up: %r", number, error))

    def _keep(self, decision: Decision) -> None:
        engine = self.engine
        run = self.models.run
        before = replace(run.cures, promotions=engine.precision_plan.promotions)
        engine.precision_plan = decision.precision_plan
        if engine.cures != before:
            run.keep_cures(engine.cures)
            self.models.follow(self.models.models)


def _scaler(passes: Accumulation, scale: float) -> LossScaler:
    """Replays may try other loss scales only if the script has one."""
    if passes.scale is None:
        return LossScaler(LossScale(initial=1.0, fixed=True))
    usual = LossScale()
    return LossScaler(LossScale(initial=scale, minimum=usual.minimum, maximum=max(usual.maximum, scale)))
