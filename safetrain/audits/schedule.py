"""When audits are due, what they watch in the step's own pass, and what one leaves for the next."""

from __future__ import annotations

import contextlib
import math
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from ..diagnosis.ranges import RangeObserver
from ..monitors.jumps import GradientJumps
from ..monitors.silence import SilentLayers
from ..precision.promotion import PrecisionPlan
from ..replay.stats import StepStats
from ..state import nests
from ..state.model_index import ModelIndex
from ..state.observer import Observer
from ..state.tensors import HALF
from .cast_cache import StaleCasts
from .kernels import LossFunctions
from .precision_losses import START, PrecisionMemory
from .rounding import ValueTrace
from .rounding.samples import is_plain
from .stored import StateWrites
from .unoptimized_weights import ReachObserver, UnoptimizedWeights

# Step 1 is left out so that a compiled model compiles early. By step 2 zero-initialised layers have woken.
FIRST_AUDITS = (0, 2, 3)
# In half precision. What rounding does changes fastest while the model is young.
_EARLY_AUDITS = (START, 4 * START)
_LONGEST_WAIT = 1000
_LOSS_PACE = 0.1
_LOSS_DEVIATIONS = 6
INPUTS_EVERY = 16
"""The batch's shapes and range are measured once in this many updates."""
_RANGED = (torch.float32, torch.float64, *HALF, torch.int32, torch.int64)
_NEW_EXTENT = 2  # Four times the elements or the range in one tensor, or twice in two.


def extent_of(batch: Any, device: torch.device) -> Tensor:
    """The sum over its tensors of log2(elements * largest magnitude). It stays on the device, for the step's read."""
    tensors = [each.detach() for each in nests.tensors_in(batch) if is_plain(each)]
    extent = torch.full((), sum(math.log2(each.numel()) for each in tensors), dtype=torch.float32, device=device)
    for tensor in tensors:
        if tensor.device == extent.device and tensor.dtype in _RANGED:
            peak = torch.stack([end.float() for end in torch.aminmax(tensor)]).abs().amax()
            extent += peak.nan_to_num(0.0, 0.0).log1p() / math.log(2)
    return extent


@dataclass
class AuditObserver(Observer):
    """All that an audit observes in the step's own pass, so that a healthy audit needs no other."""

    ranges: RangeObserver | None = None
    casts: StaleCasts | None = None
    writes: StateWrites | None = None
    values: ValueTrace | None = None
    """Set if the step is to be compared with fp32."""
    reach: ReachObserver | None = None
    functions: LossFunctions | None = None
    judges_gradients: bool = False
    """Whether the audit looks for gradients that underflow."""
    precedes_an_audit: bool = False
    """Whether the gradients are to be sketched, for the next step's comparison with fp32."""

    @property
    def parts(self) -> list[Observer]:
        # The first is entered first, so the others do not see the ops that it adds.
        return [
            part for part in (self.casts, self.writes, self.ranges, self.values, self.reach, self.functions) if part
        ]

    def before_pass(self) -> None:
        for part in self.parts:
            part.before_pass()

    @contextlib.contextmanager
    def running(self) -> Iterator[None]:
        with contextlib.ExitStack() as stack:
            for part in self.parts:
                stack.enter_context(part.running())
            yield

    def before_backward(self, loss: Tensor) -> None:
        for part in self.parts:
            part.before_backward(loss)


@dataclass
class AuditMemory:
    """What one audit leaves for the next, and when that is due."""

    silence: SilentLayers = field(default_factory=SilentLayers)
    jumps: GradientJumps = field(default_factory=GradientJumps)
    precision: PrecisionMemory = field(default_factory=PrecisionMemory)
    left_out: UnoptimizedWeights = field(default_factory=UnoptimizedWeights)
    follow_up: int | None = None
    fading: list[str] = field(default_factory=list)
    """The layers that had lost their gradient at the last audit."""

    loss_level: float = 0.0
    loss_spread: float = 0.0
    last_prompted: int = 0
    """The update of the last audit that a change called for."""
    promotions: int = 0
    input_extent: float | None = None
    """The largest that an audit was called for, or else the first."""

    def is_due(self, updates: int, every: int | None) -> bool:
        return every is not None and (
            updates in FIRST_AUDITS
            or updates % every == 0
            or updates == self.follow_up
            or updates in self.precision.comparisons
            or updates == self.left_out.decided_at
        )

    def observe(self, stats: StepStats, model_index: ModelIndex, precision_plan: PrecisionPlan, updates: int) -> None:
        """Take note of a step that was applied, and is the last of the `updates`."""
        if precision_plan.half_dtypes:
            self._plan_audits(stats, len(precision_plan.promotions), updates)
        self.silence.observe(stats, model_index)
        if precision_plan.uses_fp16:
            self.jumps.observe(stats, model_index.weights)

    def _plan_audits(self, stats: StepStats, promotions: int, updates: int) -> None:
        """Call for an audit after a promotion, larger inputs, or a loss that leaves its trend. One step comes first."""
        loss = stats.loss
        extent = stats.input_extent
        if self.input_extent is None:
            self.input_extent = extent
        has_grown = extent is not None and extent > (self.input_extent or 0.0) + _NEW_EXTENT
        rise = loss - self.loss_level if updates > 1 else 0.0
        has_changed = has_grown or promotions != self.promotions or rise > _LOSS_DEVIATIONS * self.loss_spread
        self.promotions = promotions
        self.loss_level = loss - (1 - _LOSS_PACE) * rise
        self.loss_spread += _LOSS_PACE * (abs(rise) - self.loss_spread)
        # A restless loss calls for ever fewer, and in the end for one in 1,000 updates.
        wait = min(self.last_prompted, _LONGEST_WAIT)
        is_prompted = has_changed and updates > max(START, self.last_prompted + wait)
        if is_prompted:
            self.last_prompted = updates
            self.input_extent = extent if has_grown else self.input_extent
        if is_prompted or updates + 1 in _EARLY_AUDITS:
            self.precision.call_for(updates + 1)

    def observer(
        self, due: bool, precision_plan: PrecisionPlan, model_index: ModelIndex, updates: int, every: int
    ) -> AuditObserver | None:
        """What to observe in the next step, if anything."""
        any_silent = bool(self.silence.since)
        fp16 = precision_plan.uses_fp16
        suspects = self.silence.suspects() if any_silent else []
        gradients = fp16 and (due or bool(suspects) or (any_silent and self.silence.wants_a_probe()))
        outputs = (fp16 and self.jumps.wants_a_look) or gradients
        precision = self.precision
        precedes = precision.compares_at(updates + 1, every) and precision_plan.can_promote
        if not (due or suspects or outputs or precedes):
            return None
        observer = AuditObserver(judges_gradients=gradients, precedes_an_audit=precedes)
        if outputs or suspects:
            layers = [(path, model_index.paths[path]) for path in suspects if path in model_index.paths]
            observer.ranges = RangeObserver(gradients=gradients, outputs=outputs, layers=layers)
        if due and precision_plan.half_dtypes:
            observer.casts = StaleCasts()
            observer.writes = StateWrites(model_index.paths, after_op=observer.casts.after_op)
        if due and precision_plan.can_promote and precision.compares_at(updates, every):
            observer.values = ValueTrace()
        if due:
            observer.reach = ReachObserver()
            observer.functions = LossFunctions()
        return observer

    def state_dict(self) -> dict[str, Any]:
        return {
            "silence": self.silence.state_dict(),
            "follow_up": self.follow_up,
            "fading": list(self.fading),
            "jumps": self.jumps.state_dict(),
            "precision": self.precision.state_dict(),
            "input_extent": self.input_extent,
            "changes": [self.loss_level, self.loss_spread, self.last_prompted, self.promotions],
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.silence = SilentLayers.from_state_dict(state["silence"])
        self.follow_up = state["follow_up"]
        self.fading = list(state["fading"])
        self.jumps = GradientJumps()
        self.precision = PrecisionMemory.from_state_dict(state.get("precision", {}))
        self.loss_level, self.loss_spread, self.last_prompted, self.promotions = state.get("changes", (0.0, 0.0, 0, 0))
        self.input_extent = state.get("input_extent")
        self.left_out = UnoptimizedWeights()
        if "jumps" in state:  # The first release stored none.
            self.jumps.load_state_dict(state["jumps"])
