"""The rung of the ladder of cures that comes before any promotion: the same math, by another kernel."""

from __future__ import annotations

from collections.abc import Iterable, Sequence

from ..diagnosis.blame import Finding
from ..incidents.incident import Incident
from ..precision.exchanges import COMPILER, Exchange
from ..precision.promotion import PrecisionPlan
from ..replay.step import Step
from ..search.faults import FaultSearch
from ..search.kernels import CompiledNodes, ExchangeSearch, blaming_the_compiler, compiled_paths
from ..state.snapshots.random_state import RandomState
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
        self._precision_plan = precision_plan
        self._scale = scale
        self._known = known

    def examine(self, finding: Finding) -> TrialRepair | Finding:
        """The exchange that cures the fault, already made. Or else the best finding that there is."""
        if finding.raised:
            return finding
        if finding.incident.kind == "not_reproduced":
            return self._compiler(finding)
        verdict = ExchangeSearch(self._search, self._exchanges, self._precision_plan, self._scale).examine(finding)
        return verdict if isinstance(verdict, Finding) else self._make(*verdict)

    def _make(self, exchanges: Iterable[Exchange], incident: Incident, outcome: str) -> TrialRepair:
        before = self._exchanges.made
        self._exchanges.made = before.union(exchanges)

        def undo() -> None:
            self._exchanges.made = before

        return TrialRepair(incident, "replaced", outcome, undo)

    def _compiler(self, finding: Finding) -> TrialRepair | Finding:
        """Replays are eager, so a fault that they do not meet may be the compiler's."""
        step = self._step
        if step.runs_eagerly or Exchange(COMPILER) in self._exchanges.made:
            return finding
        if finding.incident.file is not None:  # It reads memory that was never written.
            return finding
        graph = CompiledNodes()
        again = step.run(self._precision_plan, self._scale, graph)
        if again.healthy or not step.ranks.any(bool(compiled_paths(step)) or graph.found):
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
        incident = blaming_the_compiler(step, step.batches[0])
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
