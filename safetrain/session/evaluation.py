"""Validation and inference in a step's arithmetic. What overflows only there is mended only there."""

from __future__ import annotations

import contextlib
import functools
import numbers
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from .. import torch_private
from ..incidents.incident import Incident
from ..incidents.log import Note
from ..precision.promotion import LOSS_FUNCTION, PrecisionPlan, Promotion
from ..replay.calls import CalledModels, CallReplay, is_sound
from ..replay.step import TrainedModels
from ..search.faults import FaultSearch, describe_promotion
from ..state import nests
from ..state.modules import unwrap, wrappers

_PLAIN = (Tensor, numbers.Number, str, type(None), np.ndarray, torch.dtype, torch.device, list, tuple, dict)


class Evaluation:
    """Owns the parts that run in fp32 outside training alone, so that validation never changes how a run trains.

    They are not stored: a resumed run finds them again.
    """

    def __init__(self, trained: TrainedModels, tell: Callable[[Note], object], *, may_mend: bool) -> None:
        self._trained = trained
        self._tell = tell
        self._may_mend = may_mend
        self.promotions: list[Promotion] = []
        self._built: tuple[PrecisionPlan, list[Promotion], PrecisionPlan] | None = None
        self._called_models: CalledModels | None = None
        self._is_busy = self._has_masks = False

    @property
    def can_replay(self) -> bool:
        """False for a sharded model, which no rank can run by itself."""
        return not self._trained.strategy.trials_are_averaged

    def precision_plan(self, training: PrecisionPlan) -> PrecisionPlan:
        """That of training, with the promotions of inference. It is kept, or a compiled model would compile anew."""
        if not self.promotions:
            return training
        if self._built is None or self._built[:2] != (training, self.promotions):
            still_there = [
                each for each in self.promotions if {each.path, *each.spared} <= {LOSS_FUNCTION, *training.paths}
            ]
            self._built = training, list(self.promotions), training.promoting(*still_there)
        return self._built[2]

    @contextlib.contextmanager
    def running(self, training: PrecisionPlan) -> Iterator[None]:
        """In fp16, a model's result that is not finite is mended before the caller sees it."""
        entered = self.precision_plan(training)
        with entered.installed(), entered.forward(), contextlib.ExitStack() as stack:
            # One rank cannot replay alone if forward has a collective.
            if self._may_mend and training.uses_fp16 and self._trained.ranks.size == 1 and self.can_replay:
                self._called_models = None
                checked = functools.partial(self._checked, training, entered, _autocast_depth())
                for module in _entry_points(self._trained.model_index.models):
                    stack.enter_context(torch_private.calls_through(module, functools.partial(checked, module)))
            yield

    def _checked(
        self, training: PrecisionPlan, entered: PrecisionPlan, depth: int, module: nn.Module, call: Any, *given: Any
    ) -> Any:
        args, kwargs = given
        if torch.compiler.is_compiling() or self._is_busy or not _can_be_redone(module, given, depth):
            return call(*args, **kwargs)

        def run() -> Any:
            if (now := self.precision_plan(training)) is entered:
                return search.replay.call()
            with now.installed(), now.forward():
                return search.replay.call()

        inputs = {f"args[{index}]": value for index, value in enumerate(args)} | kwargs
        with self._search(lambda given: call(*given[0], **given[1]), given, inputs, self._has_masks) as search:
            if is_sound(result := run(), masks=self._has_masks):
                return result
            before = self.precision_plan(training)
            if not self._has_masks and not search.fp32_would_cure(before):
                search.replay.masks = True
                self._has_masks = search.fp32_would_cure(before)
            if cure := _cure(search, before):
                self.adopt(training, *cure)
            return run()

    def examine(
        self, training: PrecisionPlan, function: Callable[[Any], Any], batch: Any, *, explain: bool
    ) -> tuple[Incident, Sequence[Promotion]] | None:
        """The fault in `function(batch)` and its cure. One that has none is traced only with `explain`."""
        precision_plan = self.precision_plan(training)
        with self._search(function, batch, {"batch": batch}, False) as search:
            if (stats := search.trial(precision_plan)).healthy or stats.raised:
                return None
            if self._may_mend and (cure := _cure(search, precision_plan)):
                return cure
            return (search.why_failed(precision_plan, 1.0).incident, ()) if explain else None

    def adopt(self, training: PrecisionPlan, incident: Incident, promotions: Sequence[Promotion]) -> bool:
        """Promote these parts from now on, and say so. False if they add nothing."""
        before = self.precision_plan(training)
        if (after := before.promoting(*promotions)).promotions == before.promotions:
            return False
        self.promotions += promotions
        outcome = f"It showed only outside training, which is unchanged. {describe_promotion(before, after)}"
        self._tell(Note(incident, "promoted", outcome))
        return True

    @contextlib.contextmanager
    def _search(
        self, function: Callable[[Any], Any], data: Any, inputs: dict[str, Any], masks: bool
    ) -> Iterator[FaultSearch[CallReplay]]:
        model_index = self._trained.model_index
        if self._called_models is None or self._called_models.model_index.modules != model_index.modules:
            self._called_models = CalledModels(list(map(unwrap, model_index.models)), model_index.device)
        self._is_busy = True
        try:
            yield FaultSearch(CallReplay(self._called_models, function, data, inputs, masks=masks))
        finally:
            self._is_busy = False


def _cure(search: FaultSearch[CallReplay], before: PrecisionPlan) -> tuple[Incident, list[Promotion]] | None:
    if not search.fp32_would_cure(before) or (finding := search.failure_in(before)) is None:
        return None
    if (cured := search.cure(before, finding, search.failure_in)) is None:
        return None
    return finding.incident, [each for each in cured.promotions if each not in before.promotions]


def _entry_points(models: Sequence[nn.Module]) -> list[nn.Module]:
    """The modules through which a caller may run the models."""
    outer = [each for model in models for each in wrappers(model)]
    return [*outer, *(child for each in outer if isinstance(each, nn.ModuleDict) for child in each.children())]


def _can_be_redone(module: nn.Module, given: Any, depth: int) -> bool:
    """Whether this is plain inference, in our own autocast, on arguments whose changes can be undone."""
    is_recorded = torch.jit.is_tracing() or (torch.cuda.is_initialized() and torch.cuda.is_current_stream_capturing())  # type: ignore[attr-defined,no-untyped-call]
    is_inference = not (unwrap(module).training or torch.is_grad_enabled() or is_recorded)
    return is_inference and _autocast_depth() == depth and _is_plain(given)


def _is_plain(nest: Any) -> bool:
    """False for an object such as a cache of keys and values, which a second call would find already filled."""
    if nests.packed(nest):
        return True
    parts = nests.children(nest)
    return all(_is_plain(part) for _, part in parts) if parts else isinstance(nest, _PLAIN)


def _autocast_depth() -> int:
    """How many autocast blocks are open."""
    torch.autocast_increment_nesting()
    return torch.autocast_decrement_nesting()
