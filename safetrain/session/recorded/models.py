"""A recorded loop's models: their state at the start of its step, and the run's cures around their calls."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import nn

from ... import torch_private
from ...audits.stored import between_steps
from ...precision import wide_buffers
from ...precision.autocasting import NAMES, NOTHING
from ...precision.derivatives import SoundDerivatives
from ...precision.exchanges import COMPILER, KernelExchanges, runs_float8
from ...precision.promotion import EVERYTHING, LOSS_FUNCTION, PrecisionPlan
from ...replay.recording import in_precision
from ...state.model_index import ModelIndex
from ...state.snapshots.model_snapshot import ModelSnapshot, Stateful
from .run import RecordedRun


class RecordedModels:
    """`Session.follow` makes it. Unlike the session, it keeps the models alive."""

    def __init__(self, run: RecordedRun, models: Sequence[nn.Module], objects: Sequence[Stateful]) -> None:
        self.run = run
        self.objects = objects
        self.is_captured = False
        self.written: set[str] = set()
        """The weights that a call is known to change."""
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
        self._snapshot: ModelSnapshot = ModelSnapshot(self._index, self.objects, self.written)
        self._plan: PrecisionPlan | None = None
        self._plan_is_for: Any = None
        if self.is_captured:
            self._snapshot.capture()

    def follow_new_modules(self) -> None:
        """A script may grow its model, or add a parametrization."""
        if self._index.modules_changed():
            self.follow(self.models)

    def _current_placement(self) -> tuple[torch.device, torch.dtype]:
        # A TorchScript module's table has no `get`.
        if self._first_name in self._first_table and (first := self._first_table[self._first_name]) is not None:
            return first.device, first.dtype
        return torch.device("cpu"), torch.float32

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
        self.note_autocast()

    def watch_weights(self) -> None:
        """Before a call that may write to weights, as one with a momentum encoder does. A replay would do so again."""
        self._snapshot.find_weights()  # Those that FSDP had gathered at the time of `follow` have no memory by now.
        self._snapshot.probe()

    def note_written_weights(self) -> None:
        """After that call. From now on they are put back like buffers. It reads the device."""
        self._snapshot.unrestorable()

    def note_autocast(self) -> None:
        if self.run.autocast == torch.float32 and torch.is_autocast_enabled(self.device.type):
            self.run.autocast = torch.get_autocast_dtype(self.device.type)

    def note_rollout(self) -> None:
        """A model in training mode is called without gradients, as a policy is when it collects its data."""
        self.run.collects_own_data = True

    def restore(self) -> None:
        """Put back the buffers and all else that the step's calls have changed."""
        if self.is_captured and self._current_placement()[0] == self.device:
            self.go_to(self._snapshot, *reversed(self._earlier))

    def go_to(self, *snapshots: ModelSnapshot) -> None:
        """Restore them in turn. What an audit has widened since stays in fp32."""
        for snapshot in snapshots:
            snapshot.restore()
        wide_buffers.widen_again(self._index.modules)

    def as_they_are(self) -> ModelSnapshot:
        present = ModelSnapshot(self._index, self.objects, self.written)
        present.capture()
        return present

    @contextlib.contextmanager
    def at_the_start(self) -> Iterator[None]:
        """Inside, the models are as at the start of the step. Afterwards they are as the script had left them."""
        present = self.as_they_are()
        self.restore()
        try:
            yield
        finally:
            self.go_to(present)

    def plan_for(self, paths: dict[str, nn.Module], device: torch.device) -> PrecisionPlan:
        """The script's precision, with the promotions of those modules that exist."""
        known = {*paths, LOSS_FUNCTION}
        promotions = [each for each in self.run.cures.promotions if known.issuperset((each.path, *each.spared))]
        return PrecisionPlan(self.run.autocast, device, paths, promotions)

    @property
    def plan(self) -> PrecisionPlan:
        """It is kept for as long as it holds, or a compiled model would compile anew."""
        key = self.run.cures.promotions, self.run.autocast
        if self._plan is None or key != self._plan_is_for:
            self._plan = self.plan_for(self._index.paths, self.device)
            self._plan_is_for = key
        return self._plan

    @property
    def precision_name(self) -> str:
        return NAMES[self.plan.half_dtypes[0]] if self.plan.half_dtypes else NAMES.get(self._placement[1], "fp32")

    @property
    def precision(self) -> str:
        """In words for the user."""
        name = self.precision_name
        if self.run.autocast != torch.float32:
            name = f"{NAMES[self.run.autocast]} autocast"
        return f"{name} with float8 layers" if runs_float8(self.plan, self.run.cures.exchanges) else name

    @property
    def has_cured_own_lines(self) -> bool:
        """Whether a cure applies to the script's ops between its calls of modules."""
        return self.run.has_cured_own_lines

    @contextlib.contextmanager
    def cured(self) -> Iterator[None]:
        """Spans a call of a model, or a backward, which may run a part of it again."""
        self._derivatives.ops = self.run.cures.derivatives
        plan = self.plan
        self._exchanges.made = self.run.cures.exchanges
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
        needs_casts = self.run.cures.promotions and self.run.autocast == torch.float32
        return self._around_op(autocast) if needs_casts or self.run.has_cured_own_lines else None

    @contextlib.contextmanager
    def _around_op(self, autocast: torch.dtype) -> Iterator[None]:
        self._derivatives.ops = self.run.cures.derivatives
        self._exchanges.made = frozenset(each for each in self.run.cures.exchanges if each.kernel != COMPILER)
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
