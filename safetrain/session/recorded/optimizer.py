"""Takes an engine through the steps of a loop that runs everything itself, and of which there is only a recording."""

from __future__ import annotations

import contextlib
import dataclasses
import enum
import logging
import math
import sys
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor, nn

from ... import torch_private
from ...errors import ConfigurationError, TrainingHalted
from ...incidents.log import UNTOUCHED, Note
from ...optimizer_families import adapt
from ...parallel.choosing import strategy_for
from ...parallel.ranks import ALONE, Ranks, all_ranks
from ...precision.float8 import float8_layers
from ...precision.loss_scale import LossScale
from ...precision.loss_scaler import LossScaler
from ...recovery import spikes
from ...recovery.decider import audit, decide
from ...recovery.decision import Decision, StepPlan
from ...replay.errors import never_failing
from ...replay.recording import Recording, leaves_of
from ...replay.stats import LocalStats, StepStats, read
from ...search.faults import FaultSearch
from ...settings import Settings
from ...state.devices import is_lost
from ...state.functions import custom_nodes
from ...state.tensors import is_finite
from ...update.half_weights import make_room_for_update
from ..engine import Engine
from .notes import at_the_scripts_line, changed_after_backward, of_the_rank_at_fault, without_a_cause
from .replay import Interlude, clear_spoiled_gradients, interlude
from .run import RecordedModels

logger = logging.getLogger("safetrain")

_HUGE_SCALE = 2.0**32  # Under bf16 a GradScaler's grows without bound, until sound gradients are too large to square.
_PATIENCE_WITH_DATA = 1000  # Skips in a row. One bad rollout may feed hundreds of updates.
_SECONDS_FOR_ALL_TO_STEP = 120.0
_ENVIRONMENTS = ("gymnasium", "gym", "dm_env", "torchrl")
_NOT_REDONE = "That was only a trial, since a part of the step could not be recorded: this one update was skipped."


class Gradients(enum.Enum):
    """What the check of a backward has made of an optimizer's gradients."""

    SOUND = enum.auto()
    OVERFLOWED = enum.auto()
    """Only the script's loss scale is too high, which its GradScaler will see."""
    REDONE = enum.auto()
    FAILED = enum.auto()


@dataclass(kw_only=True)
class Accumulation:
    """The backward passes that have added to an optimizer's gradients since they were cleared."""

    recordings: list[Recording] = dataclasses.field(default_factory=list)
    losses: list[Tensor] = dataclasses.field(default_factory=list)
    is_all_recorded: bool = True
    """False if the gradients hold more than the `recordings` gave them."""
    scale: Tensor | None = None
    """The GradScaler's, on the device."""
    state: Gradients = Gradients.SOUND


class RecordedOptimizer:
    """One optimizer of a script. Call `check` after a backward, and `begin_update` and `end_step` around its step."""

    def __init__(self, models: RecordedModels, optimizer: Any) -> None:
        run = models.run
        run.note_rank()
        self._run = run
        first, *others = models.models
        # The precision is a placeholder: `set_up` installs the script's own autocast.
        settings = replace(run.settings, precision="fp32", output_dir=None, also_restore=[*others, *models.objects])
        self._engine = Engine(first, _fit_for_an_engine(optimizer), settings)
        self._engine.log = run.log
        self._engine.step_number = 0
        self._position = len(run.counters)
        run.counters.append(self._engine.counters)
        self._models = models
        self._is_set_for: Any = None
        self._all_ranks: Ranks | None = None
        self._is_averaged_unseen = False
        self._updating = contextlib.ExitStack()
        self.wanted_scale: float | None = None
        """A higher loss scale that an audit asks of the script's GradScaler."""
        self.has_failed = False
        """Whether the script's own pass was unhealthy at the last check."""
        self._begin_step()

    def _begin_step(self) -> None:
        self._plan: StepPlan | None = None
        self._stats: StepStats | None = None
        self._final: StepStats | None = None
        """Of the gradients as the optimizer is about to see them."""
        self._decision: Decision | None = None
        self._untold: list[Note] = []
        self._is_watched = False

    def set_up(self, models: RecordedModels, ddp: nn.Module | None, *, is_averaged_unseen: bool = False) -> None:
        """Follow the script's models, its precision and the other optimizers' cures.

        `ddp` averages all of this optimizer's gradients. If they are averaged in a way that a replay cannot repeat,
        they are `is_averaged_unseen`.
        """
        engine = self._engine
        run = self._run
        self._models = models
        self._is_averaged_unseen = is_averaged_unseen
        if [*models.models, ddp] != self._is_set_for:
            self._is_set_for = [*models.models, ddp]
            engine.model_index.models[:] = models.models
            inside = set() if ddp is None else set(ddp.modules())
            others = [each for each in models.models if inside.isdisjoint(each.modules())]
            engine.trained.strategy = strategy_for(models.models if ddp is None else [ddp, *others])
            engine.start_afresh()
            engine.precision_plan = models.plan_for(engine.model_index.paths, engine.model_index.device)
        if (engine.precision_plan.dtype, engine.precision_plan.promotions) != (run.autocast, models.plan.promotions):
            engine.precision_plan = models.plan_for(engine.model_index.paths, engine.model_index.device)
        engine.trained.derivatives.ops = run.derivatives
        engine.trained.exchanges.made = run.exchanges

    @property
    def is_sharded(self) -> bool:
        return self._engine.trained.strategy.trials_are_averaged

    @property
    def _is_alone(self) -> bool:
        """Whether there are other ranks, and they take no part in this one's checks and replays."""
        return self._engine.trained.ranks.size == 1 < all_ranks(self._engine.model_index.device).size

    # After backward

    def check(
        self, passes: Accumulation, loss: Tensor, others: Sequence[Tensor], unused_calls: Callable[[], Recording]
    ) -> Gradients:
        """Check, audit or mend what the passes have left. The latest began at `loss`.

        If they are redone, the weights of `others` get their gradients anew too.
        """
        engine = self._engine
        if self._plan is None and engine.model_index.has_changed():
            engine.start_afresh()
        stats = self._read(passes)
        if not stats.buffers_finite:
            self._excuse_buffers()
            stats = self._read(passes)
        plan = self._planned()
        self._stats = stats
        self.has_failed = not stats.healthy
        if stats.healthy:
            return Gradients.SOUND if plan.observer is None else self._audited(passes, stats, loss, others)
        if passes.state is Gradients.OVERFLOWED and stats.forward_healthy:
            return Gradients.OVERFLOWED
        state = self._recovered(passes, stats, others, unused_calls)
        if state is Gradients.FAILED and passes.recordings[-1].raised:
            passes.recordings[-1].loss.data.fill_(math.nan)  # It was computed from a stand-in.
        if state is not Gradients.OVERFLOWED:
            clear_spoiled_gradients(leaves_of(engine.trained, passes.recordings), wholly=False)
        return state

    def _planned(self) -> StepPlan:
        if self._plan is None:
            self._plan = self._engine.plan(rewinds_random_state=False)
        self._plan.precision_plan = self._engine.precision_plan
        return self._plan

    def _read(self, passes: Accumulation) -> StepStats:
        engine = self._engine
        index = engine.model_index
        losses = [loss.to(index.device) for loss in passes.losses]
        loss = losses[0] if len(losses) == 1 else torch.stack(losses).sum()
        if any(recording.raised for recording in passes.recordings):  # So that all ranks know.
            loss = loss + math.nan
        # A loss that depends on another network, or on data that the model itself collects, has no level to keep.
        has_no_level = index.has_rival or self._run.collects_own_data or any(map(sys.modules.get, _ENVIRONMENTS))
        samples = sum(recording.samples for recording in passes.recordings)
        local_stats = LocalStats(engine.checks.flags(), engine.updater.learning_rates(), has_no_level, samples)
        loss = loss if loss.element_size() >= 4 else loss.float()
        buffers = engine.trained.snapshot.checked_buffers()
        return self._measured(loss, buffers, passes.scale, local_stats, engine.trained.ranks)

    def _measured(
        self, loss: Tensor, buffers: list[Tensor], scale: Tensor | None, local_stats: LocalStats, ranks: Ranks
    ) -> StepStats:
        """The script's loss scale comes from the device in the same read."""
        index = self._engine.model_index
        shards = self._engine.trained.strategy.shards

        def read_from(gradients: Sequence[Tensor | None]) -> StepStats:
            return read(
                scale=1.0,
                loss=loss,
                gradients=gradients,
                buffers=buffers,
                metrics={} if scale is None else {"scale": scale},
                local_stats=local_stats,
                ranks=ranks,
                device=index.device,
                shards=shards,
            )

        gradients = [weight.grad for weight in index.weights]
        stats = read_from(gradients)
        value = stats.metrics.get("scale") or 1.0
        if value > _HUGE_SCALE and not stats.healthy:
            stats = read_from([None if each is None else each / value for each in gradients])
            stats.scaled_norms = [norm * value for norm in stats.scaled_norms]
        else:
            stats.grad_norm /= value
        stats.scale = value
        stats.metrics = {}
        return stats

    def _excuse_buffers(self) -> None:
        """Tell the buffers that this step spoiled from masks, and from damage that was there before it."""
        trained = self._engine.trained
        with self._models.at_the_start():
            self._planned()
            trained.snapshot.buffers.capture()
            for module in trained.model_index.modules:
                buffers = torch_private.own_buffers(module).items()
                trained.snapshot.excused.update((id(module), name) for name, each in buffers if not is_finite(each))
        trained.snapshot.excuse_masks()

    def _interlude(self, recordings: Sequence[Recording], scale: float) -> contextlib.AbstractContextManager[Interlude]:
        return interlude(self._engine.trained, self._models, recordings, scale=scale, alone=self._is_alone)

    def _is_exact(self, passes: Accumulation) -> bool:
        """Whether a replay gives the gradients that the script would have had, on every rank."""
        is_exact = passes.is_all_recorded and all(recording.is_exact for recording in passes.recordings)
        return not self._engine.trained.ranks.any(not is_exact or self._is_averaged_unseen)

    def _scaler(self, passes: Accumulation, scale: float) -> LossScaler:
        """Replays may try other loss scales only if the script has one."""
        if passes.scale is None:
            return LossScaler(LossScale(initial=1.0, fixed=True))
        usual = LossScale()
        return LossScaler(LossScale(initial=scale, minimum=usual.minimum, maximum=max(usual.maximum, scale)))

    def _audited(self, passes: Accumulation, stats: StepStats, loss: Tensor, others: Sequence[Tensor]) -> Gradients:
        """The audit observes a replay, so that the script's own pass keeps its bits."""
        engine = self._engine
        plan = replace(self._planned())
        observer = plan.observer
        assert observer is not None
        needs_a_pass = observer.ranges is not None or observer.rounding is not None or observer.precedes_an_audit
        has_kernels = any(custom_nodes(loss)) or bool(float8_layers(engine.model_index.paths))
        is_exact = self._is_exact(passes)
        if needs_a_pass and not is_exact:
            return Gradients.SOUND
        if not (observer.functions is not None and is_exact and engine.trained.ranks.any(has_kernels)):
            observer.functions = None
        needs_a_pass |= observer.functions is not None
        self._planned().observer = None
        decision = None
        with self._giving_up(), self._interlude(passes.recordings, stats.scale) as time:
            scale = stats.scale if plan.precision_plan.uses_fp16 else 1.0
            observed = stats
            if needs_a_pass:
                observed = time.step.trial(plan.precision_plan, scale, observer)
            elif observer.reach is not None:
                observer.reach.before_backward(loss)
            if observed.healthy:
                decision = audit(
                    time.step, observed, plan, engine.settings, self._scaler(passes, scale), engine.monitors
                )
            if decision is not None and decision.applies and time.step.current is decision.stats:
                time.hand_over([*engine.model_index.weights, *others], stats.scale / decision.stats.scale)
            elif needs_a_pass:
                engine.trained.strategy.forget_trials()
        if decision is None or not decision.applies:
            return Gradients.SOUND
        if any(note.action == "raised_scale" for note in decision.notes):
            self.wanted_scale = decision.stats.scale
        self._keep(decision)
        engine.tell(decision.notes)
        if time.handed_over is None:
            return Gradients.SOUND
        self._stats = self._read(passes)
        return Gradients.REDONE

    def _giving_up(self) -> contextlib.AbstractContextManager[None]:
        """Spans an audit, which training can do without."""
        if self._engine.trained.ranks.size > 1:
            return contextlib.nullcontext()
        number = self._engine.number
        return never_failing(lambda error: logger.warning("The audit at step %d was given up: %r", number, error))

    def _recovered(
        self, passes: Accumulation, stats: StepStats, others: Sequence[Tensor], unused_calls: Callable[[], Recording]
    ) -> Gradients:
        engine = self._engine
        ranks = engine.trained.ranks
        recordings = [recording for recording in passes.recordings if recording.can_run]
        for recording in recordings:
            recording.cut_at_a_spoiled_gap()
        is_exact = self._is_exact(passes)
        may_be_the_scale = passes.scale is not None and stats.forward_healthy
        # Where a replay cannot prove the scale guilty, it is believed to be so only down to 1.
        may_be_the_scale &= stats.scale > (LossScale().minimum if is_exact else 1)
        only_buffers = not stats.buffers_finite and replace(stats, buffers_finite=True).healthy
        if only_buffers and ranks.size == 1 and self.explain(unused_calls(), "The script did not train on that call."):
            return Gradients.SOUND
        if len(set(ranks.gather(len(recordings)))) > 1 or not recordings:
            why = "backward reached no call that can be run again"
            return Gradients.OVERFLOWED if may_be_the_scale else self._failed(stats, [without_a_cause(stats, why)])
        plan = replace(self._planned(), observer=None, scale_observer=None)
        scale = stats.scale if plan.precision_plan.uses_fp16 else 1.0
        scaler = self._scaler(passes, scale)
        try:
            with self._interlude(recordings, stats.scale) as time:
                step = time.step
                step.options.local_stats = LocalStats(nonstationary=stats.nonstationary, samples=stats.samples)
                if may_be_the_scale:
                    lowest = step.trial(plan.precision_plan, scaler.floor)
                    if lowest.healthy or lowest.raised:
                        engine.trained.strategy.forget_trials()
                        return Gradients.OVERFLOWED
                first = replace(stats, scale=scale)
                if ranks.any(any(recording.raised for recording in recordings)):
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
            return self._failed(stats, [without_a_cause(stats, f"running it again raised {error!r}")])
        self._keep(decision)
        obstacle = ranks.first(step.obstacle)[1]
        if not decision.applies and obstacle is not None:
            return self._failed(stats, [without_a_cause(stats, f"running it again raised {obstacle}")])
        if not decision.applies:
            return self._failed(stats, [at_the_scripts_line(note, recordings[-1]) for note in decision.notes])
        if not is_exact:
            notes = [replace(note, outcome=f"{note.outcome} {_NOT_REDONE}") for note in decision.notes]
            return self._failed(stats, notes or [without_a_cause(stats, "the part that was recorded is sound")])
        for recording in recordings:
            recording.raised = False
        self._stats = self._read(passes)
        # A spike is judged again once the step is whole.
        engine.tell([note for note in decision.notes if note.incident.kind != "divergence"])
        return Gradients.REDONE

    def _keep(self, decision: Decision) -> None:
        engine = self._engine
        cures = decision.precision_plan.promotions, engine.trained.derivatives.ops, engine.trained.exchanges.made
        if cures != (engine.precision_plan.promotions, self._run.derivatives, self._run.exchanges):
            engine.precision_plan = decision.precision_plan
            self._run.keep_cures(*cures)
            self._models.follow(self._models.models)

    def _failed(self, stats: StepStats, notes: Sequence[Note]) -> Gradients:
        engine = self._engine
        self._decision = Decision(False, stats, engine.precision_plan, notes)
        self.discard_gradients()
        for note in notes:
            if note.incident.kind == "bad_parameter":
                engine.checks.attribute(note.incident)
        if self._is_alone:
            self._untold += notes
        else:
            engine.tell(notes)
        return Gradients.FAILED

    def discard_gradients(self, *, with_buffers: bool = True) -> None:
        """Leave nothing of a failed backward that a GradScaler or a clipping call would act on."""
        if with_buffers:
            self._models.restore()
        clear_spoiled_gradients(self._engine.model_index.weights, wholly=True)

    def explain(self, recording: Recording, outcome: str) -> bool:
        """Report the fault of calls that no backward followed, and undo them. Return whether there was one."""
        engine = self._engine
        if not recording.can_run or self.is_sharded:
            return False
        incident = None
        strategy = engine.trained.strategy
        engine.trained.strategy = strategy_for(self._models.models)  # The other ranks may be anywhere.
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
                incident = None if finding is None else finding.incident
        finally:
            engine.trained.strategy = strategy
        if incident is None:
            return False
        self._models.restore()
        engine.log.add(Note(incident, "reported", f"{outcome} {UNTOUCHED}"), engine.number)
        return True

    # The optimizer's step

    def is_fit_to_apply(self, passes: Accumulation, *, scale: Tensor | None, together: bool) -> bool:
        """Check the gradients again, since the script has had its hands on them. They may still hold a `scale`.

        With `together`, ranks that have checked alone now agree.
        """
        engine = self._engine
        self._final = None
        if passes.state is not Gradients.FAILED:
            if self._plan is None and engine.model_index.has_changed():
                engine.start_afresh()
            zero = torch.zeros((), device=engine.model_index.device)
            self._final = self._measured(
                zero, [], scale, LocalStats(), engine.trained.ranks if self.is_sharded else ALONE
            )
            if not self._final.healthy:
                self._failed(self._stats or self._final, [changed_after_backward()])
        is_fit = self._final is not None and self._final.healthy
        return self.agree(is_fit, together=together)

    def agree(self, is_fit: bool, *, together: bool) -> bool:
        """Where the script averages its gradients itself, one rank's skip is that of all, and so are the monitors."""
        engine = self._engine
        device = engine.model_index.device
        ranks = ALONE
        if together and self._is_alone:
            if self._all_ranks is None:  # Some scripts train a model on one rank only.
                everyone = all_ranks(device)
                self._all_ranks = everyone if everyone.all_arrive_within(_SECONDS_FOR_ALL_TO_STEP) else ALONE
            ranks = self._all_ranks
        notes: Sequence[Note] = self._untold
        self._untold = []
        if ranks.size > 1:
            stats = self._stats or StepStats(1.0)
            own = [is_fit and not notes, is_fit, stats.loss, stats.grad_norm, stats.samples, stats.nonstationary]
            totals = ranks.sum_on_device_(torch.tensor(own, device=device)).tolist()
            quiet, fit, loss, norm, samples, unsteady = (total / ranks.size for total in totals)
            self._stats = replace(stats, loss=loss, grad_norm=norm, samples=int(samples), nonstationary=unsteady > 0)
            is_fit = fit == 1
            notes = [] if quiet == 1 else of_the_rank_at_fault(ranks.gather(notes))
        elif self._is_alone and self._is_averaged_unseen:
            self._stats = None  # The losses differ, and a cap on one rank alone would part their weights.
        engine.tell(notes)
        return is_fit

    def begin_update(self) -> bool:
        """Judge the whole step, cap a spike, and give the optimizer its master weights. False skips the step."""
        engine = self._engine
        updater = engine.updater
        final = self._final
        assert final is not None
        plan = self._planned()
        stats = self._stats
        cap = None
        if stats is not None and stats.healthy:
            is_clipped = final.grad_norm < 0.999 * stats.grad_norm
            decision = self._judged(stats, final.grad_norm if is_clipped else None)
            if not decision.applies:
                return False
            cap = decision.cap
            if stats.state_suspect:
                engine.tell(engine.checks.check_optimizers(may_mend=engine.settings.may_mend))
        updater.take_gradients()
        if updater.masters.of:
            engine.tell(make_room_for_update(updater, engine.trained.ranks, shows_gradients=False))
        if cap is not None:
            updater.clip(final, scale=1.0, limit=cap)
        self._is_watched = (plan.audited or engine.movement.wants_the_next) and final.scale == 1
        if self._is_watched:
            with engine.giving_up_without_memory():
                engine.movement.before(None)
            self._updating.enter_context(engine.movement.watching())
        if updater.masters.of:
            self._updating.enter_context(updater.masters.updating())
        return True

    def _judged(self, stats: StepStats, max_grad_norm: float | None) -> Decision:
        engine = self._engine
        spike = spikes.spike_in(stats, engine.monitors.divergence, max_grad_norm)
        skipped = spike is not None and spikes.is_skipped(spike, engine.settings)
        notes = [] if spike is None else [spikes.spike_note(spike, stats, engine.model_index, skipped=skipped)]
        self._decision = Decision(not skipped, stats, engine.precision_plan, notes, spike)
        engine.tell(notes)
        return self._decision

    def _observe(self, *, applied: bool) -> None:
        engine = self._engine
        decision = self._decision
        if decision is None and applied and self._stats is not None:
            decision = Decision(True, self._stats, engine.precision_plan)
        if decision is None or decision.applies != applied or (self._is_alone and not applied):
            return
        monitor = engine.monitors.divergence
        harm = spikes.observe(monitor, engine.number, decision)
        self._run.diverged_at[self._position] = monitor.diverged_at
        if harm is not None and engine.settings.audit_every is not None:
            engine.tell([replace(harm, outcome="Training goes on.")])

    def finish_update(self) -> None:
        """The optimizer's step has returned or raised."""
        self._updating.close()

    def drop_masters(self) -> None:
        """The optimizer goes on unprotected, so its state must have the weights' dtype again."""
        self.finish_update()
        masters = self._engine.updater.masters
        masters.remove(list(masters.of))

    def end_step(self, *, applied: bool | None) -> None:
        """Count the step, and undo it if it was not applied. None says that the GradScaler left it out. It may halt."""
        engine = self._engine
        stats = self._stats
        number = engine.number
        try:
            if applied is not None:
                self._observe(applied=applied)
            if applied is None:
                self._run.overflows += 1
            elif applied:
                engine.counters.count(applied=True)
                engine.checks.note_update()
                if stats is not None and stats.healthy:
                    engine.monitors.audits.observe(
                        stats, engine.model_index, engine.precision_plan, engine.counters.updates
                    )
                if self._is_watched:
                    with engine.giving_up_without_memory():
                        ranks = engine.trained.ranks
                        may_mend = engine.settings.may_mend
                        engine.tell(engine.movement.after(ranks, engine.counters.updates, may_mend=may_mend))
            else:
                self.discard_gradients()
                engine.counters.count(applied=False)
                self._halt_if_stuck()
        finally:
            engine.step_number = number + 1
            self._begin_step()

    def _halt_if_stuck(self) -> None:
        engine = self._engine
        counters = engine.counters
        reason = counters.why_stuck()
        latest = engine.log.latest
        if reason is None or latest is None:
            return
        limit = counters.max_skips or 0
        if limit >= (Settings.max_skips or 0) and latest.kind == "bad_input" and counters.updates:
            if counters.skipped_in_a_row < _PATIENCE_WITH_DATA:
                return
            reason = f"the last {counters.skipped_in_a_row} steps were skipped"
        outcome = f"Training halted, since {reason}. {UNTOUCHED} To go on longer, raise --max-skips, or max_skips=."
        engine.halt(replace(latest, count=1), outcome)


def _fit_for_an_engine(optimizer: Any) -> Any:
    """An engine steps no optimizer that needs a closure. The script does that here, so one with its state will do."""
    try:
        adapt([optimizer])
    except ConfigurationError:
        weights = list(dict.fromkeys(weight for group in optimizer.param_groups for weight in group["params"]))
        twin = torch.optim.Optimizer(weights, {})
        twin.state = getattr(optimizer, "state", twin.state)
        if len(weights) == sum(len(group["params"]) for group in optimizer.param_groups):
            twin.param_groups = optimizer.param_groups
        return twin
    return optimizer
