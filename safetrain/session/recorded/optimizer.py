"""Takes an engine through the steps of a loop that runs everything itself, and of which there is only a recording."""

from __future__ import annotations

import contextlib
import functools
import math
import sys
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn

from ... import torch_private
from ...errors import ConfigurationError
from ...incidents.log import UNTOUCHED, Note
from ...optimizer_families import adapt
from ...parallel.choosing import strategy_for
from ...parallel.ranks import ALONE, Ranks, all_ranks
from ...recovery import spikes
from ...recovery.decision import Decision, StepPlan
from ...replay.recording import Recording, leaves_of
from ...replay.stats import StepStats
from ...settings import Settings
from ...state.tensors import is_finite
from ..engine import Engine
from .accumulation import Accumulation, Gradients
from .loaded_state import LoadedState
from .mending import Mender
from .models import RecordedModels
from .notes import changed_after_backward, dropped, of_the_rank_at_fault
from .reading import read_gradients, read_passes
from .replay import clear_spoiled_gradients

_PATIENCE_WITH_DATA = 1000  # Skips in a row. One bad rollout may feed hundreds of updates.
_SECONDS_FOR_ALL_TO_STEP = 120.0
_NOT_TRAINED = "The script did not train on that call."
_ENVIRONMENTS = ("gymnasium", "gym", "dm_env", "torchrl")


class RecordedOptimizer:
    """One optimizer of a script. Call `check` after a backward, and `begin_update` and `end_step` around its step."""

    def __init__(self, models: RecordedModels, optimizer: Any, loaded: LoadedState) -> None:
        run = models.run
        run.note_setup(models.precision_name, models.device)
        self._run = run
        first, *others = models.models
        # The precision is a placeholder: `set_up` installs the script's own autocast.
        settings = replace(run.settings, precision="fp32", output_dir=None, also_restore=[*others, *models.objects])
        self._engine = Engine(first, _fit_for_an_engine(optimizer), settings)
        self._engine.log = run.log
        self._engine.step_number = 0
        self._engine.after_widening_state = functools.partial(loaded.put_back, optimizer)
        run.counters.append(self._engine.counters)
        run.monitors.append(self._engine.monitors.divergence)
        self.mender = Mender(self._engine, models)
        self._is_set_for: Any = None
        self._modules: list[nn.Module] = []
        self._all_ranks: Ranks | None = None
        self._last_window: tuple[Any, int] = None, 0
        """The lines of the last step's micro-batches, if it had any, and their number."""
        self._updating = contextlib.ExitStack()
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

        `ddp` averages all of this optimizer's gradients.
        """
        engine = self._engine
        run = self._run
        trained = engine.trained
        followed = [*models.models, ddp]
        if followed != self._is_set_for:
            self._is_set_for = followed
            engine.model_index.models[:] = models.models
            inside = set() if ddp is None else set(ddp.modules())
            others = [each for each in models.models if inside.isdisjoint(each.modules())]
            trained.strategy = strategy_for(models.models if ddp is None else [ddp, *others])
            engine.start_afresh()
            engine.precision_plan = models.plan_for(engine.model_index.paths, engine.model_index.device)
        if (engine.precision_plan.dtype, engine.precision_plan.promotions) != (run.autocast, models.plan.promotions):
            engine.precision_plan = models.plan_for(engine.model_index.paths, engine.model_index.device)
        trained.derivatives.ops = run.cures.derivatives
        trained.exchanges.made = run.cures.exchanges
        self.mender.models = models
        self.mender.is_averaged_unseen = is_averaged_unseen
        self.mender.is_alone = trained.ranks.size == 1 < all_ranks(engine.model_index.device).size

    @property
    def is_sharded(self) -> bool:
        return self._engine.trained.strategy.trials_are_averaged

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
        if self._plan is None and not stats.forward_healthy:
            with self.mender.models.at_the_start():  # Or a weight that this forward has spoiled would halt the run.
                self._planned()
        plan = self._planned()
        self._stats = stats
        self.has_failed = not stats.healthy
        if not self.has_failed and plan.observer is None:
            return Gradients.SOUND
        kept_before = passes.kept
        if not self.has_failed:
            state, notes = self.mender.audit(passes, stats, plan, loss, others)
        elif passes.state is Gradients.OVERFLOWED and stats.forward_healthy:
            return Gradients.OVERFLOWED
        elif self._only_buffers_failed(stats) and self.explain(unused_calls(), _NOT_TRAINED):
            state = Gradients.SOUND
            notes = ()
        else:
            state, notes = self.mender.recover(passes, stats, plan, others)
        if state is Gradients.FAILED:
            self._fail(stats, self._starting_over(passes, notes))
        else:
            positions = [passes.recordings.index(each) for each in kept_before if each.is_dropped]
            position = positions[0] if len(positions) == 1 == engine.trained.ranks.size else None
            engine.tell([dropped(note, position) if note.action == "dropped" else note for note in notes])
        if state is Gradients.REDONE:
            self._stats = self._read(passes)
        if self.has_failed and state is not Gradients.OVERFLOWED:
            clear_spoiled_gradients(leaves_of(engine.trained, passes.recordings), wholly=False)
            if passes.recordings[-1].raised:
                passes.recordings[-1].loss.data.fill_(math.nan)  # It was computed from a stand-in.
        return state

    def _only_buffers_failed(self, stats: StepStats) -> bool:
        return self._engine.trained.ranks.size == 1 and replace(stats, buffers_finite=True).healthy

    def _starting_over(self, passes: Accumulation, notes: Sequence[Note]) -> Sequence[Note]:
        """The first micro-batch of a step is dropped, if the last step shows that more will follow."""
        engine = self._engine
        lines, count = self._last_window
        latest = passes.recordings[-1]
        is_first = passes.kept == [latest] and len(passes.recordings) < count and latest.lines == lines
        may_drop = engine.settings.may_mend and all(note.action == "skipped" for note in notes)
        if self.mender.is_alone or engine.trained.ranks.any(not (is_first and may_drop)):
            return notes
        latest.is_dropped = True
        passes.starts_over = True
        return [dropped(note, len(passes.recordings) - 1) for note in notes]

    def _planned(self) -> StepPlan:
        if self._plan is None:
            self._plan = self._engine.plan(rewinds_random_state=False)
            if self._engine.model_index.modules is not self._modules:  # The engine has had a reason to look.
                self._modules = self._engine.model_index.modules
                self.mender.models.follow_new_modules()
        self._plan.precision_plan = self._engine.precision_plan
        return self._plan

    def _read(self, passes: Accumulation) -> StepStats:
        # A loss that depends on another network, or on data that the model itself collects, has no level to keep.
        collects = self._run.collects_own_data or any(map(sys.modules.get, _ENVIRONMENTS))
        return read_passes(self._engine, passes, nonstationary=collects or self._engine.model_index.has_rival)

    def _excuse_buffers(self) -> None:
        """Tell the buffers that this step spoiled from masks, and from damage that was there before it."""
        trained = self._engine.trained
        with self.mender.models.at_the_start():
            self._planned()
            trained.snapshot.buffers.capture()
            for module in trained.model_index.modules:
                buffers = torch_private.own_buffers(module).items()
                trained.snapshot.excused.update((id(module), name) for name, each in buffers if not is_finite(each))
        trained.snapshot.excuse_masks()

    def _fail(self, stats: StepStats, notes: Sequence[Note]) -> None:
        engine = self._engine
        self._decision = Decision(False, stats, engine.precision_plan, notes)
        self.discard_gradients()
        for note in notes:
            if note.incident.kind == "bad_parameter":
                engine.checks.attribute(note.incident)
        if self.mender.is_alone:
            self._untold += notes
        else:
            engine.tell(notes)

    def discard_gradients(self, *, with_buffers: bool = True) -> None:
        """Leave nothing of a failed backward that a GradScaler or a clipping call would act on."""
        if with_buffers:
            self.mender.models.restore()
        clear_spoiled_gradients(self._engine.model_index.weights, wholly=True)

    def explain(self, recording: Recording, outcome: str) -> bool:
        """Report the fault of calls that no backward followed, and undo them. Return whether there was one."""
        incident = self.mender.explain(recording)
        if incident is not None:
            self.mender.models.restore()
            self._engine.log.add(Note(incident, "reported", f"{outcome} {UNTOUCHED}"), self._engine.number)
        return incident is not None

    # The optimizer's step

    def is_fit_to_apply(self, passes: Accumulation, *, scale: Tensor | None, together: bool) -> bool:
        """Check the gradients again, since the script has had its hands on them. They may still hold a `scale`.

        With `together`, ranks that have checked alone now agree.
        """
        engine = self._engine
        self._final = None
        is_fit = False
        if passes.state is not Gradients.FAILED:
            if self._plan is None and engine.model_index.has_changed():
                engine.start_afresh()
            ranks = engine.trained.ranks if self.is_sharded else ALONE
            self._final = read_gradients(engine, scale, ranks)
            is_fit = self._final.healthy
            if not is_fit:
                self._fail(self._stats or self._final, [changed_after_backward()])
        return self.agree(is_fit, together=together)

    def agree(self, is_fit: bool, *, together: bool) -> bool:
        """Where the script averages its gradients itself, one rank's skip is that of all, and so are the monitors."""
        if not self.mender.is_alone:
            return is_fit
        device = self._engine.model_index.device
        if together and self._all_ranks is None:  # Some scripts train a model on one rank only.
            everyone = all_ranks(device)
            self._all_ranks = everyone if everyone.all_arrive_within(_SECONDS_FOR_ALL_TO_STEP, "a step") else ALONE
        ranks = self._all_ranks if together and self._all_ranks is not None else ALONE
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
        elif self.mender.is_averaged_unseen:
            self._stats = None  # The losses differ, and a cap on one rank alone would part their weights.
        self._engine.tell(notes)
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
                engine.check_optimizers()
        engine.take_gradients(will_be_shown=False)
        if cap is not None:
            updater.clip(final, scale=1.0, limit=cap)
        self._is_watched = (plan.audited or engine.movement.wants_the_next) and final.scale == 1
        if self._is_watched:
            self._updating.enter_context(engine.watch_update(None))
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
        if decision is None or decision.applies != applied or (self.mender.is_alone and not applied):
            return
        engine.observe(decision)

    def finish_update(self) -> None:
        """The optimizer's step has returned or raised."""
        self._updating.close()

    def drop_masters(self) -> None:
        """The optimizer goes on unprotected, so its state must have the weights' dtype again."""
        self.finish_update()
        masters = self._engine.updater.masters
        masters.remove(list(masters.of))

    def end_step(self, passes: Accumulation, *, applied: bool | None) -> None:
        """Count the step, and undo it if it was not applied. None says that the GradScaler left it out. It may halt."""
        engine = self._engine
        number = engine.number
        share_dropped = 0.0
        self._last_window = None, 0
        if passes.are_micro_batches:
            self._last_window = passes.recordings[0].lines, len(passes.recordings)
            share_dropped = 1 - len(passes.kept) / len(passes.recordings)
        try:
            if applied is not None:
                self._observe(applied=applied)
            if applied is None:
                self._run.overflows += 1
            elif applied:
                engine.count_update(self._stats, dropped=share_dropped)
                if self._is_watched:
                    engine.judge_update()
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
        is_bad_data = latest is not None and latest.kind == "bad_input" and counters.updates
        if reason is not None and is_bad_data and (counters.max_skips or 0) >= (Settings.max_skips or 0):
            if counters.skipped_in_a_row < _PATIENCE_WITH_DATA:
                return
            reason = f"the last {counters.skipped_in_a_row} steps were skipped"
        engine.halt_if_stuck(reason, "To go on longer, raise --max-skips, or max_skips=.")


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
