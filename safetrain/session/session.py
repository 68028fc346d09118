"""The one interface between the core and whatever owns a training loop."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import logging
import math
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import torch
from torch import nn

from .. import own_use
from ..incidents.incident import Incident, SampleRecord
from ..incidents.log import IncidentLog, Note
from ..parallel.ranks import all_ranks
from ..parallel.strategies import refuse_unsupported
from ..precision.exported import write_promotions
from ..precision.promotion import EVERYTHING, PrecisionPlan
from ..recovery.decision import Decision
from ..replay.loss_function import LossFunction, Weights, add_batches
from ..replay.step import BatchSpoiled, Step, StepOptions
from ..settings import Settings
from ..state.snapshots.model_snapshot import Stateful
from . import saved_state
from .endings import Ending, ending_by
from .engine import Engine
from .evaluation.mending import Evaluation
from .evaluation.validation import Explain, FindSamples, Validation
from .evaluation.whole_model import WholeModel
from .guarded_step import take_step
from .host_logs import HostLogs, write_summary_alone
from .hosted_step import HostedStep, HostOptions
from .recorded.loaded_state import LoadedState
from .recorded.models import RecordedModels
from .recorded.optimizer import RecordedOptimizer
from .recorded.run import RecordedRun
from .result import StepResult
from .rotation import CheckpointRotation
from .status import Status

logger = logging.getLogger("safetrain")

SOLE_NAME = "model"
"""That of an optimizer which was given no name."""


class Session:
    """One run of `model`, with one or several optimizers: its steps, evaluation, saved state, export and log.

    All ranks make the same calls in the same order, unless a method says otherwise. The `listeners` are told of
    each new incident. A loop takes its steps through `step`, `begin_step` or `add_recorded`, by how much of them it
    hands over. One that is only recorded may pass no `model`, so that the session keeps none alive.
    """

    def __init__(
        self, model: nn.Module | None, settings: Settings, listeners: Sequence[Callable[[Incident], None]] = ()
    ) -> None:
        if model is None:
            model = nn.Module()
        elif isinstance(model, nn.Module):  # Any other refusal waits for `add`, since evaluation needs none.
            own_use.announce()
        else:
            refuse_unsupported(model)
        self._settings = settings
        self._engines: dict[str, Engine] = {}
        self._saved: dict[str, Mapping[str, Any]] = {}
        """The states that were loaded before their optimizers were added."""
        self._rotations: dict[str, CheckpointRotation] = {}
        self._whole = WholeModel(model, settings, self._engines, self._saved)
        self._evaluation = Evaluation(self._whole, self._tell, may_mend=settings.may_mend)
        folder = None if settings.output_dir is None else Path(settings.output_dir)
        self._log = IncidentLog(folder, is_main=all_ranks(torch.device("cpu")).rank == 0)
        """For what is found while there is no optimizer."""
        self._log.listeners += listeners
        self._recorded = RecordedRun(settings)
        self._recorded.log.listeners += listeners
        self._files: HostLogs | None = None
        self._began = time.perf_counter()
        self._has_stepped = False

    def add(self, model: nn.Module, optimizer: Any, name: str = SOLE_NAME, *, label: bool = False, **own: Any) -> None:
        """Train `model` with `optimizer`, or with a list of them that share a loss.

        `model` is the run's model or a part of it, in any wrapper. `own` are settings for this optimizer alone. With
        `label`, its incidents bear its name. It goes on from the state of an earlier optimizer of that name.
        """
        earlier = self._engines.get(name)
        if earlier is not None and earlier.torn is None:
            self._saved[name] = saved_state.state_dict(earlier)
        engine = Engine(model, optimizer, dataclasses.replace(self._settings, **own))
        engine.log.update = name if label else None
        engine.log.listeners += self._log.listeners
        if name in self._saved:
            saved_state.load_state_dict(engine, self._saved.pop(name))
        self._engines[name] = engine
        self._rotations[name] = CheckpointRotation(engine)

    def rewrap(self, model: nn.Module, name: str = SOLE_NAME) -> None:
        """The named optimizer's model is now in this wrapper, or in none."""
        self._engines[name].trained.rewrap(model)

    def status(self, name: str | None = None) -> Status:
        """How the named optimizer is doing, or else the whole run. It stays up to date."""
        return Status(self._whole, self._engines, self._saved, self._recorded, self._log, name)

    # Steps

    def step(
        self,
        loss_fn: LossFunction,
        batches: Sequence[Any],
        weights: Weights | None = None,
        name: str = SOLE_NAME,
        *,
        number: int | None = None,
        find_samples: Callable[[Incident, str], list[SampleRecord]] | None = None,
    ) -> StepResult:
        """A whole step, for a loop that hands over its loss function. Incidents call it `number`, if one is given."""
        engine = self._engines[name]
        engine.step_number = engine.counters.steps if number is None else number
        engine.log.find_samples = find_samples
        try:
            return take_step(engine, loss_fn, batches, weights)
        finally:
            engine.step_number = number
            engine.log.find_samples = None

    def begin_step(self, options: HostOptions, name: str = SOLE_NAME) -> HostedStep:
        """A step whose first pass and update the loop runs itself."""
        return HostedStep(self._engines[name], options, functools.partial(self._log_step, name))

    @contextlib.contextmanager
    def autocast(self, *, with_loss_function: bool = True) -> Iterator[None]:
        """The precision and promotions of training, for training code that runs outside any step."""
        plan = self._whole.precision_plan(with_loss_function=with_loss_function)
        with plan.installed(), plan.forward():
            yield

    # A loop that runs all of its steps itself, and is only recorded

    def begin_recording(self, settings: Settings) -> None:
        """Take up the cures that an earlier run has left in the output folder."""
        self._recorded.begin(settings)

    def follow(self, models: Sequence[nn.Module], objects: Sequence[Stateful]) -> RecordedModels:
        """What the loop's calls of `models` go through. The state of the `objects` is put back with theirs."""
        return RecordedModels(self._recorded, models, objects)

    def add_recorded(self, models: RecordedModels, optimizer: Any, loaded: LoadedState) -> RecordedOptimizer:
        """Its counts and incidents stay in the session when the loop lets go of it."""
        return RecordedOptimizer(models, optimizer, loaded)

    # Evaluation

    def evaluation_plan(self) -> PrecisionPlan:
        """That of training, with what evaluation has promoted for itself."""
        return self._evaluation.precision_plan()

    @contextlib.contextmanager
    def evaluating(self, *, in_fp32: bool = False, through: Sequence[nn.Module] | None = None) -> Iterator[None]:
        """The precision for evaluation. In one process, a call of the model that overflows fp16 inside is mended.

        A host that names the modules `through` which the model is called gets `mending` for them, on any rank.
        """
        plan = self.evaluation_plan()
        if through is None:
            through = self._whole.entry_points() if self._whole.ranks.size == 1 else []
        if in_fp32:
            plan = plan.promoting(EVERYTHING)
            through = []
        with plan.installed(), plan.forward(), self._evaluation.mending(through, entered=plan):
            yield

    def mending(
        self, modules: Sequence[nn.Module], around_call: Callable[[], Any] = contextlib.nullcontext
    ) -> contextlib.AbstractContextManager[None]:
        """Mend the calls of `modules` that overflow fp16, in a host's evaluation. Each rank does so by itself.

        Such a call runs in the context `around_call()`. The host must end the evaluation with `end_evaluation`.
        """
        return self._evaluation.mending(modules, around_call=around_call)

    def end_evaluation(self) -> None:
        """Give every rank the cures that single ranks have found, and log them."""
        self._evaluation.share_cures()

    def validation(self, explain: Explain, find_samples: FindSamples) -> Validation:
        """For a loop that can run its validation again, and so have the loss code in it mended too."""
        return Validation(self._evaluation, self._whole, self._tell, explain, find_samples)

    @contextlib.contextmanager
    def averaged(self, name: str | None = None, *, saved: Mapping[str, Any] | None = None) -> Iterator[None]:
        """Inside, the model holds the averaged weights of the named optimizer, or of all, where there are any.

        With a `saved` state dict they are that one's, and the caller must put the weights back.
        """
        with contextlib.ExitStack() as stack:
            for engine in self._engines.values() if name is None else [self._engines[name]]:
                stack.enter_context(engine.ema_weights() if saved is None else engine.saved_ema_weights(saved["ema"]))
            yield

    # Going back to an earlier state

    def has_sound_weights(self) -> bool:
        """Whether the present weights are worth a copy to go back to. It reads the device."""
        return all(engine.checks.bad_weight() is None for engine in self._engines.values())

    def trial_loss(
        self, loss_fn: LossFunction, batches: Sequence[Any], weights: Weights | None, name: str, *, is_last: bool
    ) -> float | None:
        """The loss of a step that is then undone: Inf if it fails, and None if it raises or cannot be run again.

        The last trial before the next step must say so, since it leaves the ranks ready for that.
        """
        engine = self._engines[name]
        step = Step(engine.trained, StepOptions(copy_batches=True))
        try:
            add_batches(step, loss_fn, batches, weights)
            stats = step.trial(engine.precision_plan, 1.0)
            if is_last:
                step.abandon(engine.precision_plan)
        except BatchSpoiled:
            return None
        finally:
            step.rewind()
        if stats.raised:
            return None
        return stats.loss if stats.healthy else math.inf

    def clear_episode(self, name: str = SOLE_NAME) -> None:
        """Trials have shown that the weights are not behind the named optimizer's `DivergenceEpisode`."""
        self.status(name).episodes[name].clear()

    def go_back(self, state: Mapping[str, Any], name: str, *, after_step: int, precision_plan: PrecisionPlan) -> None:
        """As `load_state_dict`, for a run that goes on counting: its incidents and counters stay as they are."""
        engine = self._engines[name]
        incidents = engine.log.incidents
        counters = engine.counters
        monitor = engine.monitors.divergence
        self.load_state_dict(state, name)
        engine.log.incidents = incidents
        engine.counters = counters
        engine.precision_plan = precision_plan
        engine.monitors.divergence.take_over_from(monitor, after_step)

    # Saving

    def require_sound_state(self, outcome: str) -> None:
        """Halt, with this outcome, if the state is not fit to save."""
        for engine in self._engines.values():
            if (incident := engine.unhealthy()) is not None:
                engine.halt(incident, outcome)

    def before_checkpoint(self, keeps: int | None) -> bool:
        """Halt if a host's checkpoint would lose the run. Say whether it may delete all but its last `keeps`."""
        self.require_sound_state("Training halted before the checkpoint, so the earlier ones are kept.")
        answers = [rotation.may_rotate(keeps) for rotation in self._rotations.values()]
        if self._files is not None:
            self._files.save_point()
        return all(answers)

    def state_dict(self, name: str = SOLE_NAME, *, of_all_ranks: bool = False) -> dict[str, Any]:
        """A Guard's state dict. With `of_all_ranks`, it has the master weights that ZeRO keeps on other ranks too."""
        if name in self._saved:
            return dict(self._saved[name]) | self._evaluation.state_dict()
        return saved_state.state_dict(self._engines[name], of_all_ranks=of_all_ranks) | self._evaluation.state_dict()

    def load_state_dict(self, state: Mapping[str, Any] | None, name: str = SOLE_NAME) -> None:
        """Call it after loading the model and optimizer, or before `add`. None says that they came without a state."""
        if state is None:
            self._engines[name].start_afresh()
            return
        if name in self._engines:
            saved_state.load_state_dict(self._engines[name], state)
        else:
            self._saved[name] = state
        self._evaluation.load_state_dict(state)

    def export(self, folder: Path, model_names: Sequence[str] = ()) -> None:
        """Write promotions.json beside a saved model, with those of training and of evaluation. One rank calls it.

        `model_names` are the keys of a model that is a dict of several.
        """
        promotions = self._whole.in_the_saved_model(self.evaluation_plan())
        exchanges = self._whole.exchanges(in_the_saved_model=True)
        write_promotions(folder, self.status().precision, promotions, exchanges, model_names)

    # The log

    def report(self, note: Note, step: int | None = None, name: str | None = None) -> Incident:
        """Log what was found outside any step, for the named optimizer or else the first. Return its entry."""
        engines = [engine for each, engine in self._engines.items() if name in (None, each)]
        log = engines[0].log if engines else self._log
        latest = max((engine.number for engine in engines), default=0)
        return log.add(note, latest if step is None else step)

    @contextlib.contextmanager
    def subscribe(
        self,
        on_incident: Callable[[Incident], None],
        can_go_back: Callable[[str, Incident], bool],
        postscript: Callable[[str, Incident], str],
    ) -> Iterator[None]:
        """Inside, a loop is told of each new incident, may add to its outcome, and is asked before a halt.

        If `can_go_back(name, incident)`, the halt is raised without being logged, for the loop to catch.
        """
        for name, engine in self._engines.items():
            engine.log.listeners.append(on_incident)
            engine.log.postscript = functools.partial(postscript, name)
            engine.can_go_back = functools.partial(can_go_back, name)
        try:
            yield
        finally:
            for engine in self._engines.values():
                engine.log.listeners.remove(on_incident)
                engine.log.postscript = None
                engine.can_go_back = None
                engine.step_number = None

    def open_logs(self, step: int) -> None:
        """Begin a host's metrics and summary. Training is about to take `step`, so later lines are dropped."""
        for rotation in self._rotations.values():
            rotation.has_a_sound_checkpoint |= step > 0  # The one that it resumes from.
        if self._log.folder is not None and self.status().is_main:
            self._files = HostLogs(self.status(), self._log.folder, step)
            self._recorded.log.holds_an_earlier_run = False

    def close(self, error: BaseException | None = None) -> Ending:
        """A host's training is over, because of `error` if there is one. It may begin again with `open_logs`."""
        status = self.status()
        recorded = self._recorded
        error = recorded.halt or error
        ending = status.ending() if error is None else ending_by(error)
        files = self._files
        self._files = None
        if files is not None:
            files.end(ending)
        elif recorded.is_open and status.folder and status.is_main and (status.incidents or ending.last_line):
            write_summary_alone(status, status.folder, ending, time.perf_counter() - self._began)
        if self._has_stepped and ending.last_line and status.is_main:
            logger.warning("%s", ending.last_line)
        self._has_stepped = False
        recorded.is_open = False
        return ending

    def drop_masters(self) -> None:
        """The optimizers go on without this session, so their state must have the weights' dtype again."""
        for engine in self._engines.values():
            engine.updater.masters.remove(list(engine.updater.masters.of))

    def _log_step(self, name: str, number: int, decision: Decision) -> None:
        self._has_stepped = True
        if self._files is not None and name == next(iter(self._engines)):
            self._files.add(number, decision)

    def _tell(self, note: Note, step: int | None = None) -> None:
        self.report(note, step)
