"""When audits are due, what they watch in the step's own pass, and what one leaves for the next."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

from torch import Tensor

from ..diagnosis.ranges import RangeObserver
from ..monitors.jumps import GradientJumps
from ..monitors.silence import SilentLayers
from ..precision.promotion import PrecisionPlan
from ..replay.stats import StepStats
from ..state.model_index import ModelIndex
from ..state.observer import Observer
from .kernels import LossFunctions
from .precision_losses import Retries
from .rounding import RoundingObserver
from .unoptimized_weights import ReachObserver, UnoptimizedWeights

# Step 1 is left out so that a compiled model compiles early. By step 2 zero-initialised layers have woken.
FIRST_AUDITS = (0, 2, 3)


@dataclass
class AuditObserver(Observer):
    """All that an audit observes in the step's own pass, so that a healthy audit needs no other."""

    ranges: RangeObserver | None = None
    rounding: RoundingObserver | None = None
    reach: ReachObserver | None = None
    functions: LossFunctions | None = None
    judges_gradients: bool = False
    """Whether the audit looks for gradients that underflow."""

    @property
    def parts(self) -> list[Observer]:
        # The first is entered first, so the others do not see the ops that it adds.
        return [part for part in (self.rounding, self.ranges, self.reach, self.functions) if part is not None]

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
    retries: Retries = field(default_factory=Retries)
    left_out: UnoptimizedWeights = field(default_factory=UnoptimizedWeights)
    follow_up: int | None = None
    fading: list[str] = field(default_factory=list)
    """The layers that had lost their gradient at the last audit."""

    def is_due(self, updates: int, every: int | None) -> bool:
        return every is not None and (
            updates in FIRST_AUDITS
            or updates % every == 0
            or updates == self.follow_up
            or updates in self.retries.extra_audits
            or updates == self.left_out.decided_at
        )

    def observe(self, stats: StepStats, model_index: ModelIndex, precision_plan: PrecisionPlan) -> None:
        """Take note of a step that was applied."""
        self.silence.observe(stats, model_index)
        if precision_plan.uses_fp16:
            self.jumps.observe(stats, model_index.weights)

    def observer(self, due: bool, precision_plan: PrecisionPlan, model_index: ModelIndex) -> AuditObserver | None:
        """What to observe in the next step, if anything."""
        any_silent = bool(self.silence.since)
        fp16 = precision_plan.uses_fp16
        suspects = self.silence.suspects() if any_silent else []
        gradients = fp16 and (due or bool(suspects) or (any_silent and self.silence.wants_a_probe()))
        outputs = (fp16 and self.jumps.wants_a_look) or gradients
        if not (due or suspects or outputs):
            return None
        observer = AuditObserver(judges_gradients=gradients)
        if outputs or suspects:
            layers = [(path, model_index.paths[path]) for path in suspects if path in model_index.paths]
            observer.ranges = RangeObserver(gradients=gradients, outputs=outputs, layers=layers)
        if due and precision_plan.half_dtypes:
            observer.rounding = RoundingObserver(model_index.paths)
        if due:
            observer.reach = ReachObserver()
            observer.functions = LossFunctions()
        return observer

    def state_dict(self) -> dict[str, Any]:
        retries = self.retries
        return {
            "silence": self.silence.state_dict(),
            "follow_up": self.follow_up,
            "fading": list(self.fading),
            "jumps": self.jumps.state_dict(),
            "retries": {"at": dict(retries.at), "extra_audits": sorted(retries.extra_audits)},
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.silence.load_state_dict(state["silence"])
        self.follow_up = state["follow_up"]
        self.fading = list(state["fading"])
        self.jumps = GradientJumps()
        self.retries = Retries()
        self.left_out = UnoptimizedWeights()
        if "jumps" in state:  # The first release stored none of these.
            retries = state["retries"]
            self.jumps.load_state_dict(state["jumps"])
            self.retries = Retries(dict(retries["at"]), set(retries["extra_audits"]))
