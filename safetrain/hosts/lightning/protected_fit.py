"""The core's state for a Lightning run: one engine for each optimizer."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator, Sequence
from typing import Any

from torch import nn

from ...incidents.incident import Incident, from_record
from ...parallel.strategies import ddp_of
from ...precision.autocasting import DTYPES, resolve_precision
from ...precision.promotion import EVERYTHING, LOSS_FUNCTION, PrecisionPlan, Promotion
from ...session import saved_state
from ...session.engine import Engine
from ...state.modules import module_paths, sharded_units
from ...state.nests import as_list
from ..hosted_run import HostedRun
from ..options import Options
from .setups import precision_of

State = dict[str, Any]
"""A Guard's state dict."""


class ProtectedFit(HostedRun):
    """Owns a run for each optimizer, or else the saved states from which they will start.

    Lightning loads a checkpoint's optimizers after it has shown us the checkpoint, and may evaluate without any.
    """

    def __init__(self, trainer: Any, options: Options) -> None:
        super().__init__(options)
        self._trainer = trainer
        self.folder: str | None = None
        self.runs: dict[int, HostedRun] = {}
        """By the optimizer's position."""
        self._optimizers: list[Any] = []
        self._waiting: dict[int, State] = {}
        self._stock_scale: State = {}
        self._module: nn.Module | None = None
        self._shared: dict[bool, PrecisionPlan] = {}
        self._shared_for: list[PrecisionPlan] = []

    @property
    def engines(self) -> list[Engine]:
        return [run.engine for run in self.runs.values() if run.engine is not None]

    @property
    def incidents(self) -> list[Incident]:
        saved = [from_record(record) for state in self._waiting.values() for record in state["incidents"]]
        live = [incident for run in self.runs.values() for incident in run.incidents]
        return sorted(saved + live, key=lambda incident: incident.step or 0)

    @property
    def promoted(self) -> list[str]:
        return list(dict.fromkeys(promotion.name for promotion in self._promotions()))

    @property
    def skipped(self) -> int:
        saved = sum(int(state["counters"]["skipped"]) for state in self._waiting.values())
        return saved + sum(run.skipped for run in self.runs.values())

    def follow(self, module: nn.Module) -> None:
        """A stage begins. What was learnt about the same module still holds."""
        if self._module is not None and module is not self._module:
            self.load({})
        self._module = module
        self._shared = {}

    def load(self, states: dict[int, State], stock_scale: State | None = None) -> None:
        """Go on from these states, or from a stock GradScaler's, at the next step."""
        self.end()
        self.engine = None
        self.runs = {}
        self._optimizers = []
        self._shared = {}
        self._waiting = dict(states)
        self._stock_scale = stock_scale or {}

    def states(self) -> dict[int, State]:
        return self._waiting | {at: saved_state.state_dict(r.engine) for at, r in self.runs.items() if r.engine}

    def run_of(self, optimizer: Any) -> HostedRun:
        """The optimizer's run, which starts with its first step."""
        trainer = self._trainer
        optimizers = self._trainer.optimizers
        if optimizers != self._optimizers:
            is_whole = all(engine.torn is None for engine in self.engines)
            self.load(self.states() if is_whole else {}, self._stock_scale)
            self._optimizers = list(optimizers)
        if (at := optimizers.index(optimizer)) not in self.runs:
            run = HostedRun(self.options)
            engine = run.start(
                trainer.strategy.model, optimizer, precision=precision_of(trainer), output_dir=self.folder
            )
            engine.log.update = f"optimizer {at}" if len(optimizers) > 1 else None
            engine.scaler.scale.load_state_dict(self._stock_scale)
            if at in self._waiting:
                saved_state.load_state_dict(engine, self._waiting.pop(at))
            if not self.runs:
                self.engine = engine
                run.open_logs(trainer.global_step)
            self.runs[at] = run
        return self.runs[at]

    def end(self, error: BaseException | None = None) -> None:
        for run in self.runs.values():
            run.end(error)

    def let_go_of_ddp(self) -> None:
        """Lightning drops its wrapper after each stage, and the wrapper's buckets are as large as the model."""
        for engine in self.engines:
            if (ddp := ddp_of(engine.model_index.models[0])) is not None:
                engine.trained.rewrap(ddp.module)
        self._optimizers = []

    @contextlib.contextmanager
    def autocast(self, *, with_loss_function: bool = True) -> Iterator[None]:
        """The run's precision and every optimizer's promotions, for what runs outside a guarded pass."""
        current = [engine.precision_plan for engine in self.engines]
        if current != self._shared_for:
            self._shared = {}
            self._shared_for = current
        if with_loss_function not in self._shared:
            promotions = [each for each in self._promotions() if with_loss_function or each.path != LOSS_FUNCTION]
            self._shared[with_loss_function] = self._precision_plan(promotions)
        precision_plan = self._shared[with_loss_function]
        if self._trainer.sanity_checking and precision_plan.uses_fp16 and not (self.runs or self._waiting):
            precision_plan = precision_plan.promoting(EVERYTHING)  # No step has shown yet which layers overflow.
        with precision_plan.installed(), precision_plan.forward():
            yield

    def _precision_plan(self, promotions: Sequence[Promotion]) -> PrecisionPlan:
        others = [each for each in as_list(self.options.also_restore) if isinstance(each, nn.Module)]
        paths = module_paths([self._trainer.lightning_module, *others])
        dtype = self.engine.precision_plan.dtype if self.engine else DTYPES[self._precision()]
        return PrecisionPlan(dtype, self._trainer.strategy.root_device, paths).promoting(*promotions)

    def _precision(self) -> str:
        asked = self.options.precision or precision_of(self._trainer)
        if asked == "auto" and self._waiting:
            asked = next(iter(self._waiting.values()))["precision"]
        return resolve_precision(asked, self._trainer.strategy.root_device)

    def _promotions(self) -> list[Promotion]:
        states = [state for state in self._waiting.values() if self._still_holds(state["precision"])]
        saved = [Promotion(each["path"], tuple(each["spared"])) for state in states for each in state["promotions"]]
        return saved + [promotion for engine in self.engines for promotion in engine.precision_plan.promotions]

    def _still_holds(self, saved_precision: str) -> bool:
        # A sharded model's MixedPrecisionPolicy is a half precision that the Trainer does not know of.
        now = self._precision()
        return saved_precision == now or (now == "fp32" and bool(sharded_units(self._trainer.lightning_module)))
