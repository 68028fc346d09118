"""Validation and inference in the precision of training. What overflows only there is mended only there."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import torch
from torch import nn

from ... import torch_private
from ...incidents.incident import Incident
from ...incidents.log import Note
from ...precision.exchanges import with_exchanges
from ...precision.promotion import LOSS_FUNCTION, PrecisionPlan, Promotion
from ...replay.calls import CalledModels, CallReplay, is_sound
from ...search.faults import FaultSearch, describe_promotion
from ...state import nests
from ...state.collectives import LoneCollective, before_collectives
from ...state.modules import unwrap
from .whole_model import WholeModel

Cure = tuple[Incident, Sequence[Promotion]]
"""A fault, and the promotions that take it away. There are none if precision is not its cause."""

_STORED = "evaluation_promotions"


class Evaluation:
    """Finds and keeps the parts that run in fp32 outside training alone, so that it never changes how a run trains."""

    def __init__(self, whole: WholeModel, tell: Callable[[Note], object], *, may_mend: bool) -> None:
        self._whole = whole
        self._tell = tell
        self._may_mend = may_mend
        self._promotions: list[Promotion] = []
        self._unshared: list[Cure] = []
        """What this rank has found by itself, and uses already."""
        self._built: tuple[object, PrecisionPlan] | None = None
        self._called_models: CalledModels | None = None
        self._is_in_a_call = False
        self._has_masks = False

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_built": None, "_called_models": None}

    def state_dict(self) -> dict[str, Any]:
        return {_STORED: [dataclasses.asdict(promotion) for promotion in self._promotions]}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self._promotions = self._whole.saved_promotions(state, _STORED)

    @property
    def may_promote(self) -> bool:
        return self._may_mend and self.precision_plan().can_promote

    def precision_plan(self) -> PrecisionPlan:
        """That of training with its exchanged kernels, and with the promotions of evaluation.

        It is kept, or a compiled model would compile anew.
        """
        training = self._whole.precision_plan()
        promotions = self._promotions + [each for _, cure in self._unshared for each in cure]
        exchanges = self._whole.exchanges()
        if not (promotions or exchanges):
            return training
        sources = training, promotions, exchanges
        if self._built is None or self._built[0] != sources:
            paths = {LOSS_FUNCTION, *training.paths}
            still_there = [each for each in promotions if {each.path, *each.spared} <= paths]
            self._built = sources, with_exchanges(training.promoting(*still_there), exchanges)
        return self._built[1]

    @contextlib.contextmanager
    def mending(
        self,
        modules: Sequence[nn.Module],
        *,
        entered: PrecisionPlan | None = None,
        around_call: Callable[[], Any] = contextlib.nullcontext,
    ) -> Iterator[None]:
        """In fp16, a result of one of `modules` that is not finite is mended before the caller sees it.

        A caller that has `entered` a plan may open an autocast of its own inside it, where nothing is mended.
        """
        with contextlib.ExitStack() as stack:
            # No rank can run a sharded model by itself.
            if self._may_mend and self._whole.precision_plan().uses_fp16 and not self._whole.is_sharded:
                self._called_models = None
                caller = _Caller(entered, _autocast_depth(), around_call)
                for module in modules:
                    route = functools.partial(self._route, caller, module)
                    stack.enter_context(torch_private.calls_through(module, route))
            yield

    def _route(self, caller: _Caller, module: nn.Module, call: Any, args: Any, kwargs: Any) -> Any:
        """Only the outermost call is checked."""
        if torch.compiler.is_compiling() or self._is_in_a_call:
            return call(*args, **kwargs)
        self._is_in_a_call = True
        try:
            if not (caller.is_in_its_plan() and _can_be_redone(module, (args, kwargs))):
                return call(*args, **kwargs)
            with caller.around_call():
                return self._checked_call(caller, call, args, kwargs)
        finally:
            self._is_in_a_call = False

    def _checked_call(self, caller: _Caller, call: Any, args: Any, kwargs: Any) -> Any:
        inputs = {f"args[{index}]": value for index, value in enumerate(args)} | kwargs
        search = self._search(lambda given: call(*given[0], **given[1]), (args, kwargs), inputs, self._has_masks)

        def run() -> Any:
            plan = self.precision_plan()
            if plan is caller.entered:
                return search.replay.call()
            with plan.installed(), plan.forward():
                return search.replay.call()

        result = run()
        if is_sound(result, masks=self._has_masks):
            return result
        with self.alone():
            before = self.precision_plan()
            if not self._has_masks and not search.fp32_would_cure(before):
                search.replay.masks = True
                self._has_masks = search.fp32_would_cure(before)
            if cure := _cure(search, before):
                self._unshared.append(cure)
            if self._whole.ranks.size == 1:
                self.share_cures()
            return run()
        return result

    @contextlib.contextmanager
    def alone(self) -> Iterator[None]:
        """Spans what this rank does by itself. It is given up at a collective, which no other rank would join."""
        refusal = before_collectives(_refuse) if self._whole.ranks.size > 1 else contextlib.nullcontext()
        with contextlib.suppress(LoneCollective), refusal:
            yield

    def share_cures(self) -> None:
        if self._may_mend and self._whole.precision_plan().uses_fp16:
            own = self._unshared
            self._unshared = []
            for cure in self.of_all_ranks(own):
                self.adopt(*cure)

    def of_all_ranks(self, own: Sequence[Cure]) -> list[Cure]:
        shares = self._whole.ranks.gather(own)
        return [
            (dataclasses.replace(incident, rank=rank if len(shares) > 1 else None), promotions)
            for rank, share in enumerate(shares)
            for incident, promotions in share
        ]

    def examine(self, function: Callable[[Any], Any], batch: Any, *, explain: bool) -> Cure | None:
        """The fault in `function(batch)` and its cure. One that has none is traced only with `explain`."""
        plan = self.precision_plan()
        search = self._search(function, batch, {"batch": batch}, False)
        self._is_in_a_call = True
        try:
            stats = search.trial(plan)
            if stats.healthy or stats.raised:
                return None
            if self._may_mend and (cure := _cure(search, plan)):
                return cure
            return (search.why_failed(plan, 1.0).incident, ()) if explain else None
        finally:
            self._is_in_a_call = False

    def adopt(self, incident: Incident, promotions: Sequence[Promotion]) -> bool:
        """Promote these parts from now on, and say so. False if they add nothing."""
        before = self.precision_plan()
        after = before.promoting(*promotions)
        if after.promotions == before.promotions:
            return False
        self._promotions += promotions
        outcome = f"It showed only outside training, which is unchanged. {describe_promotion(before, after)}"
        self._tell(Note(incident, "promoted", outcome))
        return True

    def _search(
        self, function: Callable[[Any], Any], data: Any, inputs: dict[str, Any], masks: bool
    ) -> FaultSearch[CallReplay]:
        modules = list(self._whole.precision_plan().paths.values())
        if self._called_models is None or self._called_models.model_index.modules != modules:
            self._called_models = CalledModels(self._whole.models, self._whole.device)
        return FaultSearch(CallReplay(self._called_models, function, data, inputs, masks=masks))


@dataclasses.dataclass(frozen=True)
class _Caller:
    """The code that calls the model during an evaluation."""

    entered: PrecisionPlan | None
    autocast_depth: int
    around_call: Callable[[], Any]

    def is_in_its_plan(self) -> bool:
        return self.entered is None or _autocast_depth() == self.autocast_depth


def _refuse(op: Any, _: Any) -> None:
    raise LoneCollective(op.name())


def _cure(search: FaultSearch[CallReplay], before: PrecisionPlan) -> Cure | None:
    if not search.fp32_would_cure(before) or (finding := search.failure_in(before)) is None:
        return None
    if (cured := search.cure(before, finding, search.failure_in)) is None:
        return None
    return finding.incident, [each for each in cured.promotions if each not in before.promotions]


def _can_be_redone(module: nn.Module, arguments: Any) -> bool:
    """Whether this is plain inference, on arguments whose changes can be undone."""
    is_recorded = torch.jit.is_tracing() or (torch.cuda.is_initialized() and torch.cuda.is_current_stream_capturing())  # type: ignore[attr-defined,no-untyped-call]
    is_inference = not (unwrap(module).training or torch.is_grad_enabled() or is_recorded)
    return is_inference and nests.is_plain_data(arguments)


def _autocast_depth() -> int:
    """How many autocast blocks are open."""
    torch.autocast_increment_nesting()
    return torch.autocast_decrement_nesting()
