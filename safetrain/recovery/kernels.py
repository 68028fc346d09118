"""The rung of the ladder of cures that comes before any promotion: the same math, by another kernel."""

from __future__ import annotations

import dataclasses
from collections.abc import Iterable, Sequence
from typing import Any

from torch import Tensor, nn

from .. import torch_private
from ..diagnosis.blame import Finding
from ..diagnosis.op_observer import OpObserver
from ..diagnosis.op_table import is_attention, name_of
from ..diagnosis.sites import Site
from ..incidents import advice
from ..incidents.incident import Incident
from ..incidents.wording import listed
from ..precision.exchanges import COMPILER, FLOAT8, Exchange, attention_backends
from ..precision.float8 import float8_layers
from ..precision.promotion import LOSS_FUNCTION, PrecisionPlan
from ..replay.step import Step
from ..search.faults import FaultSearch
from ..state import nests
from ..state.graph import graph_nodes
from ..state.observer import Observer
from ..state.random_state import RandomState
from .repairs import TrialRepair

_OTHER_DRAWS = 64  # A fault that one draw in twenty brings is then nearly always met.
_COMPILED_DRAWS = 4  # One more failure may be bad luck.
_EAGER_AFTER = 3  # Failures. Till then the compiler's speed is worth more than the passes that they cost.


class KernelSearch:
    """Asks whether a kernel is to blame for a failed step. Each rank comes to the same result."""

    def __init__(
        self, search: FaultSearch[Step], precision_plan: PrecisionPlan, scale: float, known: Sequence[Incident]
    ) -> None:
        self._search = search
        self._step = search.replay
        self._exchanges = self._step.trained.exchanges
        self._paths = self._step.model_index.paths
        self._precision_plan = precision_plan
        self._scale = scale
        self._known = known

    def examine(self, finding: Finding) -> TrialRepair | Finding:
        """The exchange that cures the fault, already made. Or else the best finding that there is."""
        if finding.raised:
            return finding
        if finding.incident.kind == "not_reproduced":
            return self._compiler(finding)
        cure = self._attention(finding)
        return cure or self._float8(finding)

    def _cures(self, exchanges: Iterable[Exchange]) -> bool:
        with self._exchanges.trying(exchanges):
            return self._search.trial(self._precision_plan).healthy

    def _make(self, exchanges: Iterable[Exchange], incident: Incident, outcome: str) -> TrialRepair:
        before = self._exchanges.made
        self._exchanges.made = before.union(exchanges)

        def undo() -> None:
            self._exchanges.made = before

        return TrialRepair(incident, "replaced", outcome, undo)

    def _attention(self, finding: Finding) -> TrialRepair | None:
        site = finding.born_at
        if site is None or site.module not in finding.attending:
            return None
        here = [_part(site.module)]
        everywhere = list(map(_part, finding.attending))
        fused = attention_backends(without=())[:-1]
        if not fused or not self._cures(_without(fused, everywhere)):
            return None
        faulty = next(([name] for name in fused if self._cures(_without([name], everywhere))), fused)
        parts = here if everywhere == here or self._cures(_without(faulty, here)) else everywhere
        call, shapes = self._attention_call(finding)
        names = listed([f"SDPBackend.{name}" for name in faulty])
        sound = ", ".join(f"SDPBackend.{name}" for name in attention_backends(without=faulty))
        detail = (
            f"With {names}, its {site.phase} pass gives values that are not finite{shapes}. With another backend the "
            "same step is sound."
        )
        incident = _blaming_a_kernel(finding, detail, advice.OTHER_ATTENTION_BACKEND.format(backends=sound))
        incident = dataclasses.replace(
            incident, op="scaled_dot_product_attention", file=call.file, line=call.line, source=None
        )
        outcome = f"From now on attention in {_named(parts)} does without {names}. The batch was redone."
        return self._make(_without(faulty, parts), incident, outcome)

    def _attention_call(self, finding: Finding) -> tuple[Site, str]:
        site = finding.born_at or Site()
        observer = _AttentionCalls(self._paths)
        self._step.trial(self._precision_plan, self._scale, observer)
        calls = [each for each in observer.calls if each[0].module == site.module]
        nearest = min(calls, key=lambda each: abs(each[0].number - site.number), default=(site, ""))
        return self._step.ranks.gather(nearest)[finding.incident.rank or 0]

    def _float8(self, finding: Finding) -> TrialRepair | Finding:
        everywhere = [Exchange(FLOAT8, path) for path in float8_layers(self._paths)]
        needed = [each for each in everywhere if each not in self._exchanges.made]
        if not needed:
            return finding
        with self._exchanges.trying(needed):
            # The tracer cannot see into float8 tensors, so a fault of any other cause is traced without them.
            remaining = self._search.failure_in(self._precision_plan)
        if remaining is not None:
            return remaining
        needed = self._fewest(needed, [])
        layers = [each.part for each in needed]
        shapes = listed([str(tuple(self._paths[path].get_parameter("weight").shape)) for path in layers])
        detail = (
            f"In float8, {_named(layers)} (weight {shapes}) gives values that are not finite. In the weight's own "
            "dtype the same step is sound."
        )
        incident = _blaming_a_kernel(finding, detail, advice.LEAVE_OUT_OF_FLOAT8.format(layers=layers))
        incident.op = "Float8Linear"
        incident.module = layers[0] or None
        return self._make(needed, incident, f"From now on float8 is off in {_named(layers)}. The batch was redone.")

    def _fewest(self, suspects: list[Exchange], beside: list[Exchange]) -> list[Exchange]:
        """By halving, those of `suspects` that a cure needs. All of them, with `beside`, are known to be one."""
        if len(suspects) == 1:
            return suspects
        first = suspects[: len(suspects) // 2]
        second = suspects[len(suspects) // 2 :]
        for half in (first, second):
            if self._cures(half + beside):
                return self._fewest(half, beside)
        first = self._fewest(first, second + beside)
        return first + self._fewest(second, first + beside)

    def _compiler(self, finding: Finding) -> TrialRepair | Finding:
        """Replays are eager, so a fault that they do not meet may be the compiler's."""
        step = self._step
        if step.runs_eagerly or Exchange(COMPILER) in self._exchanges.made:
            return finding
        if finding.incident.file is not None:  # It reads memory that was never written.
            return finding
        compiled = [path for path, module in self._paths.items() if torch_private.is_compiled(module)]
        graph = _CompiledNodes()
        again = step.run(self._precision_plan, self._scale, graph)
        if again.healthy or not step.ranks.any(bool(compiled) or graph.found):
            return finding
        needs_its_draw = self._is_sound_with_another_draw()
        the_models = self._under_other_random_numbers(_OTHER_DRAWS if needs_its_draw else _OTHER_DRAWS // 8)
        if the_models is not None:
            return the_models
        if needs_its_draw:
            detail = (
                "Compiled, the step failed under these random numbers, and not under others. Eager code draws other "
                "dropout masks, and met no fault."
            )
            return self._eagerly(Incident(kind="not_reproduced", detail=detail), "The batch was redone eagerly.")
        shapes = [tuple(tensor.shape) for tensor in nests.tensors_in(step.batches[0])]
        incident = Incident(
            kind="faulty_kernel",
            op="torch.compile",
            module=next(iter(compiled), None) or None,
            detail=f"Compiled, the step failed twice. Run eagerly, it is sound. The batch's shapes are {shapes}.",
            fix=advice.DO_NOT_COMPILE,
        )
        failures = 1 + sum(each.count for each in self._known if (each.kind, each.op) == (incident.kind, incident.op))
        outcome = f"The batch was redone eagerly. After {_EAGER_AFTER} such batches, all steps run eagerly."
        if failures >= _EAGER_AFTER:
            return self._make(
                [Exchange(COMPILER)], incident, "From now on all steps run eagerly. The batch was redone."
            )
        return self._eagerly(incident, outcome)

    def _eagerly(self, incident: Incident, outcome: str) -> TrialRepair:
        self._step.runs_eagerly = True
        return TrialRepair(incident, "replaced", outcome, lambda: setattr(self._step, "runs_eagerly", False))

    def _is_sound_with_another_draw(self) -> bool:
        """Whether the compiled pass that has just failed drew random numbers, and is sound with others."""
        step = self._step
        original = step.random_state
        try:
            for _ in range(_COMPILED_DRAWS):
                advanced = RandomState.capture(step.model_index.device)
                if not step.ranks.any(not advanced.equals(step.random_state)):
                    break
                step.random_state = advanced
                if step.run(self._precision_plan, self._scale).healthy:
                    return True
            return False
        finally:
            step.random_state = original

    def _under_other_random_numbers(self, draws: int) -> Finding | None:
        """Compiled code draws other dropout masks. If an eager draw fails too, the step goes on with that draw."""
        step = self._step
        device = step.model_index.device
        original = step.random_state
        for _ in range(1 + draws):
            stats = self._search.trial(self._precision_plan)
            if not stats.healthy:
                finding = self._search.why_failed(self._precision_plan, stats.scale)
                if finding.has_culprit:
                    return finding
                break
            advanced = RandomState.capture(device)
            if not step.ranks.any(not advanced.equals(step.random_state)):
                break
            step.random_state = advanced
        step.random_state = original
        return None


class _CompiledNodes(Observer):
    """Notes whether compiled code ran, which no module shows if it is the loss function that was compiled."""

    found = False

    def before_backward(self, loss: Tensor) -> None:
        self.found |= any(node.name() == "CompiledFunctionBackward" for node in graph_nodes(loss))


class _AttentionCalls(OpObserver):
    """Notes where attention is called, and with which shapes."""

    def __init__(self, paths: dict[str, nn.Module]) -> None:
        super().__init__(paths)
        self.calls: list[tuple[Site, str]] = []

    def on_op(self, op: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        with self.keeping_failure():
            site = self.sites.locate(name_of(op))
            if is_attention(op) and not site.backward:
                shapes = listed([str(tuple(each.shape)) for each in args[:3] if isinstance(each, Tensor)])
                self.calls.append((site, f" for the shapes {shapes}"))
        return op(*args, **kwargs)


def _blaming_a_kernel(finding: Finding, detail: str, fix: str) -> Incident:
    return dataclasses.replace(finding.incident, kind="faulty_kernel", detail=detail, fix=fix, tensor=None, rows=None)


def _part(module: str | None) -> str:
    return LOSS_FUNCTION if module is None else module


def _without(backends: Sequence[str], parts: Sequence[str]) -> list[Exchange]:
    return [Exchange(backend, part) for backend in backends for part in parts]


def _named(parts: Sequence[str]) -> str:
    return listed([{LOSS_FUNCTION: "the loss function", "": "the model"}.get(part, repr(part)) for part in parts])
