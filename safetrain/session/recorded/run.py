"""What the optimizers of a loop that is only recorded have in common: its log, its cures and its models."""

from __future__ import annotations

import contextlib
import json
import logging
import os
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import torch
from torch import nn

from ... import torch_private
from ...audits.stored import between_steps
from ...incidents.incident import Incident
from ...incidents.log import IncidentLog
from ...parallel.ranks import all_ranks
from ...precision.autocasting import NAMES, NOTHING
from ...precision.derivatives import SoundDerivatives
from ...precision.exchanges import COMPILER, Exchange, KernelExchanges, from_stored, runs_float8, stored
from ...precision.promotion import EVERYTHING, LOSS_FUNCTION, PrecisionPlan, Promotion
from ...replay.recording import in_precision
from ...report import HOSTED_LOGS
from ...settings import Settings
from ...state.files import write_atomically
from ...state.model_index import ModelIndex
from ...state.model_snapshot import ModelSnapshot, Stateful
from ..counters import Counters
from ..endings import Ending, ending_by, ending_of, share_left_out
from ..run_folder import RunLogs, set_earlier_incidents_aside, summary_of
from ..status import Status

logger = logging.getLogger("safetrain")

_CURES_FILE = "cures.json"
_CURES_FORMAT = 1


class _LazyLog(IncidentLog):
    """Touches its folder only at the first incident, so that a healthy script leaves nothing behind."""

    def _write(self, incident: Incident) -> None:
        if self.folder is not None and self._is_main and len(self.incidents) == incident.count == 1:
            set_earlier_incidents_aside(self.folder)
        super()._write(incident)

    def speak(self, is_main: bool) -> None:
        self._is_main = is_main


class RecordedRun:
    """A script's incidents, counts and cures. It holds no model, and outlives the optimizers."""

    def __init__(self, settings: Settings) -> None:
        self.settings = settings
        self.folder = None if settings.output_dir is None else Path(settings.output_dir).absolute()
        self.is_main = not int(os.environ.get("RANK", "0"))
        self.log = _LazyLog(self.folder, is_main=self.is_main)
        self.counters: list[Counters] = []
        self.overflows = 0
        """The steps that the script's GradScaler left out while it looked for its scale."""
        self.autocast = torch.float32
        """The half precision of the script's autocast, once one was seen."""
        self.collects_own_data = False
        """Whether a model in training mode is called without gradients, as a policy is in its rollouts."""
        self.promotions: tuple[Promotion, ...] = ()
        self.derivatives: dict[str, frozenset[str]] = {}
        self.exchanges: frozenset[Exchange] = frozenset()
        self.diverged_at: dict[int, int | None] = {}
        """By the position of each optimizer's counters."""
        self._take_up_cures()

    def go_on_from(self, earlier: Status) -> None:
        """Count the steps and incidents of a session that has trained the same models so far."""
        self.counters.append(Counters(None, earlier.steps, earlier.skipped))
        self.log.incidents += earlier.incidents

    def note_rank(self) -> None:
        """A script may join its process group after `protect`, and leaves it before the summary."""
        ranks = all_ranks(torch.device("cpu"))
        if ranks.size > 1:
            self.is_main = ranks.rank == 0
            self.log.speak(self.is_main)

    @property
    def incidents(self) -> list[Incident]:
        return list(self.log.incidents)

    @property
    def promoted(self) -> list[str]:
        return [promotion.name for promotion in self.promotions]

    @property
    def steps(self) -> int:
        return sum(each.steps for each in self.counters) + self.overflows

    @property
    def skipped(self) -> int:
        return sum(each.skipped for each in self.counters)

    @property
    def has_cures(self) -> bool:
        return bool(self.promotions or self.derivatives or self.exchanges)

    @property
    def has_cured_own_lines(self) -> bool:
        exchanged = (each.part for each in self.exchanges if each.kernel != COMPILER)
        return LOSS_FUNCTION in (*self.derivatives, *exchanged, *(each.path for each in self.promotions))

    def keep_cures(
        self, promotions: tuple[Promotion, ...], derivatives: dict[str, frozenset[str]], exchanges: frozenset[Exchange]
    ) -> None:
        """They hold for all optimizers, and for a restart into the same folder."""
        self.promotions = promotions
        self.derivatives = derivatives
        self.exchanges = exchanges
        if self.folder is None or not self.is_main:
            return
        record = {
            "format": _CURES_FORMAT,
            "promotions": [{"path": each.path, "spared": each.spared} for each in promotions],
            "sound_derivatives": {path: sorted(ops) for path, ops in derivatives.items()},
            "kernel_exchanges": stored(exchanges),
        }
        try:
            (self.folder / HOSTED_LOGS).mkdir(parents=True, exist_ok=True)
            write_atomically(self.folder / HOSTED_LOGS / _CURES_FILE, json.dumps(record, indent=2) + "\n")
        except OSError as error:
            logger.warning("Could not write the cures to %s, so a restart will lack them: %s", self.folder, error)

    def _take_up_cures(self) -> None:
        path = None if self.folder is None else self.folder / HOSTED_LOGS / _CURES_FILE
        if path is None or not path.is_file():
            return
        try:
            record = json.loads(path.read_bytes())
            if record["format"] > _CURES_FORMAT:
                raise ValueError("a later version of safetrain wrote it")
            promotions = tuple(Promotion(str(each["path"]), tuple(each["spared"])) for each in record["promotions"])
            derivatives = {name: frozenset(ops) for name, ops in record["sound_derivatives"].items()}
            exchanges = from_stored(record["kernel_exchanges"])
        except (OSError, ValueError, KeyError, TypeError, AttributeError) as error:
            logger.warning("%s cannot be read (%s), so the run starts without its cures.", path, error)
            return
        self.promotions = promotions
        self.derivatives = derivatives
        self.exchanges = exchanges
        if self.is_main:
            logger.warning("The cures of an earlier run are taken up from %s. Delete it to start without them.", path)

    def ending(self, error: BaseException | None = None) -> Ending:
        halts = [incident for incident in self.log.incidents if incident.action == "halted"]
        if halts:
            return Ending("halted", str(halts[-1]))
        diverged_at = min((step for step in self.diverged_at.values() if step is not None), default=None)
        return ending_of(self.counters, diverged_at) if error is None else ending_by(error)

    def write_summary(self, ending: Ending) -> None:
        """For the report, if there is anything to draw."""
        if self.folder is None or not (self.log.incidents or ending.last_line):
            return
        with contextlib.suppress(OSError):  # RunLogs tells of a folder that cannot be written.
            (self.folder / HOSTED_LOGS).mkdir(parents=True, exist_ok=True)
        summary = summary_of(
            ending,
            steps=self.steps,
            skipped=self.skipped,
            share_left_out=share_left_out(self.counters),
            promoted=self.promoted,
            incidents=len(self.log.incidents),
        )
        RunLogs(self.folder / HOSTED_LOGS, self.folder / "incidents.jsonl").write_summary(summary)


class RecordedModels:
    """A script's models, as they were at the start of its step, and with the run's cures around their calls."""

    def __init__(self, run: RecordedRun, models: Sequence[nn.Module], objects: Sequence[Stateful]) -> None:
        self.run = run
        self.objects = objects
        self.is_captured = False
        self._derivatives = SoundDerivatives()
        self._exchanges = KernelExchanges()
        self._earlier: list[ModelSnapshot] = []
        """Of the same step, from before it was known to call further models."""
        self.follow(models)

    def follow(self, models: Sequence[nn.Module]) -> None:
        """These are the models now, or their modules have changed."""
        if self.is_captured:
            self._earlier.append(self._snapshot)
        self.models = list(models) or [nn.Module()]  # An optimizer may train bare tensors.
        tables = (torch_private.own_parameters(module) for model in self.models for module in model.modules())
        places = ((table, name) for table in tables for name, weight in table.items() if weight is not None)
        self._first_table, self._first_name = next(places, ({}, ""))
        self._placement = self._current_placement()
        self.device: torch.device = self._placement[0]
        anchor = [torch.empty(0, device=self.device)]
        self._index = ModelIndex(self.models, lambda: anchor)
        self._snapshot: ModelSnapshot = ModelSnapshot(self._index, self.objects)
        self._plan: PrecisionPlan | None = None
        self._plan_is_for: Any = None
        if self.is_captured:
            self._snapshot.capture()

    def _current_placement(self) -> tuple[torch.device, torch.dtype]:
        first = self._first_table.get(self._first_name)
        return (torch.device("cpu"), torch.float32) if first is None else (first.device, first.dtype)

    def capture(self) -> None:
        self.is_captured = False
        self._earlier = []
        if self._current_placement() != self._placement:
            self.follow(self.models)
        self._snapshot.capture()
        self.is_captured = True

    def before_training_call(self, module: nn.Module) -> None:
        if between_steps.marked:
            between_steps.unmark_if_held_by(module)

    def restore(self) -> None:
        """Put back the buffers and all else that the step's calls have changed."""
        if self.is_captured and self._current_placement()[0] == self.device:
            for snapshot in (self._snapshot, *reversed(self._earlier)):
                snapshot.restore()

    @contextlib.contextmanager
    def at_the_start(self) -> Iterator[None]:
        """Inside, the models are as at the start of the step. Afterwards they are as the script had left them."""
        present = ModelSnapshot(self._index, self.objects)
        present.capture()
        self.restore()
        try:
            yield
        finally:
            present.restore()

    def plan_for(self, paths: dict[str, nn.Module], device: torch.device) -> PrecisionPlan:
        """The script's precision, with the promotions of those modules that exist."""
        known = {*paths, LOSS_FUNCTION}
        promotions = [each for each in self.run.promotions if known.issuperset((each.path, *each.spared))]
        return PrecisionPlan(self.run.autocast, device, paths, promotions)

    @property
    def plan(self) -> PrecisionPlan:
        """It is kept for as long as it holds, or a compiled model would compile anew."""
        key = self.run.promotions, self.run.autocast
        if self._plan is None or key != self._plan_is_for:
            self._plan = self.plan_for(self._index.paths, self.device)
            self._plan_is_for = key
        return self._plan

    @property
    def precision(self) -> str:
        """In words for the user."""
        name = NAMES[self.plan.half_dtypes[0]] if self.plan.half_dtypes else NAMES.get(self._placement[1], "fp32")
        if self.run.autocast != torch.float32:
            name = f"{NAMES[self.run.autocast]} autocast"
        return f"{name} with float8 layers" if runs_float8(self.plan, self.run.exchanges) else name

    @contextlib.contextmanager
    def cured(self) -> Iterator[None]:
        """Spans a call of a model, or a backward, which may run a part of it again."""
        self._derivatives.ops = self.run.derivatives
        plan = self.plan
        self._exchanges.made = self.run.exchanges
        with (
            plan.installed() if plan.promotions else NOTHING,
            self._exchanges.installed(plan.paths),
            self._derivatives.installed(plan.paths),
        ):
            yield

    @contextlib.contextmanager
    def around_call(self) -> Iterator[None]:
        kind = self.device.type
        autocast = torch.get_autocast_dtype(kind) if torch.is_autocast_enabled(kind) else torch.float32
        with self.cured(), in_precision(self.plan, autocast):
            yield

    def around_op(self, autocast: torch.dtype) -> contextlib.AbstractContextManager[Any] | None:
        if not self.run.has_cures:
            return None
        needs_casts = self.run.promotions and self.run.autocast == torch.float32
        return self._around_op(autocast) if needs_casts or self.run.has_cured_own_lines else None

    @contextlib.contextmanager
    def _around_op(self, autocast: torch.dtype) -> Iterator[None]:
        self._derivatives.ops = self.run.derivatives
        self._exchanges.made = frozenset(each for each in self.run.exchanges if each.kernel != COMPILER)
        with self._exchanges.installed({}), self._derivatives.installed({}), in_precision(self.plan, autocast):
            yield

    def in_fp32(self, autocast: torch.dtype) -> contextlib.AbstractContextManager[Any] | None:
        is_half = autocast != torch.float32 or self.plan.half_dtypes
        return self._in_fp32() if is_half and self.run.settings.may_mend else None

    @contextlib.contextmanager
    def _in_fp32(self) -> Iterator[None]:
        widest = self.plan.promoting(EVERYTHING)
        with widest.installed(), widest.forward():
            yield
