"""Bisects for the fewest modules, and then lines, whose running in fp32 takes an error away."""

from __future__ import annotations

import functools
import operator
import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np
from torch import nn

from ...parallel.ranks import Ranks
from ...precision.promotion import LOSS_FUNCTION, PrecisionPlan, Promotion
from ...search.cures import smallest_set
from .measuring import MATERIAL, TrialResults
from .trials import Rounds, SourceLine, Trial
from .values import SpoiledValue, ValueTrace

RunTrial = Callable[[PrecisionPlan, ValueTrace], TrialResults | None]
"""Runs the step again under the trace. It gives None if that failed, and the same on every rank."""

CURED = 0.4
"""The share of the error that the culprits may leave to ordinary rounding."""
_FELT = 0.004
_EASED = 0.75
"""A ruined sine is a fault if some gradient is off by bf16's own rounding, and its cure leaves this share of that."""
_COSTLY_CHOICE = 0.1
"""Choices that change the loss by this share were no near ties."""
_NEAREST_LAYERS = 4
"""This many before a spoiled value may have taken its digits."""

Symptom = str | SpoiledValue
"""A gradient or the loss by its name, or a value."""
_Part = tuple[str | None, ...]
"""The paths of modules whose own code is tried in fp32 together. None stands for the loss function."""


@dataclass(frozen=True)
class Culprits:
    cured: PrecisionPlan
    lines: dict[SourceLine, Rounds]
    """In the order in which they run. If no lines will do, it has the module alone."""
    rounds: Rounds
    """What must be undone in them."""
    result: str
    """The gradient that gains most, or the loss."""
    spoiled: SpoiledValue | None
    """Where the lost digits are needed."""


@dataclass
class CulpritSearch:
    """The search for the cause of one `symptom`, which the `survey` of the step as it is has shown."""

    precision_plan: PrecisionPlan
    run_trial: RunTrial
    ranks: Ranks
    survey: Trial
    half: TrialResults
    reference: ValueTrace
    exact: TrialResults
    symptom: Symptom
    spoiled: Sequence[SpoiledValue]

    def __post_init__(self) -> None:
        self._lines: dict[SourceLine, Rounds] = {}
        self._calls: dict[str | None, dict[str, None]] = {}
        for lines, calls in self.ranks.gather((self.survey.lines, self.survey.sites.calls)):
            self._lines |= lines
            for caller, called in calls.items():
                self._calls.setdefault(caller, {}).update(called)
        self._may_leave = CURED
        self._tried: dict[frozenset[Promotion], tuple[TrialResults | None, Trial]] = {}

    def locate(self) -> Culprits | None:
        """None if the error is spread over the model. One pass shows that."""
        parts = self._culprit_parts()
        results, trial = self._outcome(parts) if parts else (None, self.survey)
        if not parts or results is None:
            return None
        spoiled = next((each for each in self.spoiled if self._is_cured(each, results, trial)), None)
        result = self._eased(results) if isinstance(self.symptom, SpoiledValue) else self.symptom
        if result is None or not self._is_a_fault(parts, trial, spoiled):
            return None
        modules = [path for part in parts for path in part]
        # A promotion also reaches the code that its modules call with autocast switched off.
        everywhere = [line.module for line in self._lines]
        lines = self._culprit_lines(modules, spoiled) or self._culprit_lines(everywhere, spoiled)
        blamed = {line: self._lines[line] for line in lines} or {SourceLine(None, None, modules[0]): Rounds.BY_AUTOCAST}
        rounds = functools.reduce(operator.or_, blamed.values())
        if Rounds.BY_A_CAST in rounds and Rounds.BY_AUTOCAST in rounds:
            places = {(line.file, line.number) for line in lines}
            alike = [line for line in self._lines if (line.file, line.number) in places]
            rounds = Rounds.BY_A_CAST if self._lines_cure(alike, spoiled, only_casts=True) else rounds
        return Culprits(self._promoting(parts), blamed, rounds, result, spoiled)

    def _culprit_parts(self) -> list[_Part] | None:
        paths = self.precision_plan.paths
        layers = self._layers(list(self._lines))
        repeated: dict[object, _Part] = {}
        for path in dict.fromkeys(line.module for line in reversed(self._lines)):
            if (path,) not in layers:  # A fault in a block's code is in every block.
                role = None if path is None else (re.sub(r"\d+", "", path), type(paths[path]))
                repeated[role] = (*repeated.get(role, ()), path)
        # A line that is given fp32 may have rounded nothing so far, so the loss function is always a candidate.
        repeated.setdefault(None, (None,))
        code = list(repeated.values())
        likely = [*code, *self._layers_before_the_spoiled()]
        if not self._parts_cure(likely):
            return None
        self._aim_as_high_as(likely)
        return smallest_set(likely, self._parts_cure)

    def _aim_as_high_as(self, parts: Sequence[_Part]) -> None:
        """A share of a huge error is still large, so fewer parts must do nearly as well as these."""
        results = self._outcome(parts)[0]
        if results is not None and isinstance(self.symptom, str):
            left = max(2 * results.errors(self.exact)[self.symptom], MATERIAL)
            self._may_leave = min(CURED, left / self.half.errors(self.exact)[self.symptom])

    def _layers(self, lines: Sequence[SourceLine]) -> list[_Part]:
        """The latest first."""
        paths = self.precision_plan.paths
        modules = dict.fromkeys(line.module for line in reversed(lines))
        return [(path,) for path in modules if path is not None and _is_layer(path, paths[path])]

    def _layers_before_the_spoiled(self) -> list[_Part]:
        spoiled = next((each for each in self.spoiled if not each.is_residual), None)
        count = self.survey.lines_until.get(spoiled.call, 0) if spoiled else 0
        own = self._layers(list(self.survey.lines)[:count])[:_NEAREST_LAYERS]
        return self.ranks.first(own or None)[1] or []

    def _is_a_fault(self, parts: Sequence[_Part], trial: Trial, spoiled: SpoiledValue | None) -> bool:
        if spoiled is not None and not (spoiled.is_residual or spoiled.decides):
            return True
        # The rounding of layers alone, or of all that there are, is what mixed precision is.
        layers = set(self._layers(list(self._lines)))
        if layers.intersection(parts) and (set(parts) <= layers or layers <= set(parts)):
            return False
        # Any change to the rounding can flip a near tie in routing or matching, and with it the gradient.
        are_the_same = np.array_equal(trial.choices.read().get("", 0), self.survey.choices.read().get("", 0))
        is_costly = abs(self.half.loss - self.exact.loss) > _COSTLY_CHOICE * abs(self.exact.loss)
        return is_costly or not self.ranks.any(not are_the_same)

    def _eased(self, results: TrialResults) -> str | None:
        """The worst of the gradients that a cure brings nearer to fp32's."""
        before = self.half.errors(self.exact)
        eased = [name for name, error in results.errors(self.exact).items() if error < _EASED * before[name]]
        return max((name for name in eased if before[name] > _FELT), key=before.__getitem__, default=None)

    def _promoting(self, parts: Sequence[_Part]) -> PrecisionPlan:
        own_code = (
            Promotion(LOSS_FUNCTION if path is None else path, tuple(self._calls.get(path, ())))
            for part in parts
            for path in part
        )
        return self.precision_plan.promoting(*own_code)

    def _parts_cure(self, parts: Sequence[_Part]) -> bool:
        results, trial = self._outcome(parts)
        return results is not None and self._is_cured(self.symptom, results, trial, self._may_leave)

    def _outcome(self, parts: Sequence[_Part]) -> tuple[TrialResults | None, Trial]:
        attempt = self._promoting(parts)
        key = frozenset(attempt.promotions)
        if key not in self._tried:
            trial = Trial(attempt)
            self._tried[key] = self.run_trial(attempt, trial), trial
        return self._tried[key]

    def _culprit_lines(self, modules: Sequence[str | None], spoiled: SpoiledValue | None) -> list[SourceLine]:
        """In the order in which they run. Of two that would each do, the later is nearer to the damage."""
        grouped: dict[object, list[SourceLine]] = {}
        for line in reversed(self._lines):
            if line.module in modules:
                grouped.setdefault((line.file, line.number), []).append(line)
        groups = list(grouped.values())

        def cure(chosen: Sequence[list[SourceLine]]) -> bool:
            return self._lines_cure([line for group in chosen for line in group], spoiled)

        if len(groups) > 1:
            groups = (smallest_set(groups, cure) or []) if cure(groups) else []
        return sorted((group[-1] for group in groups), key=list(self._lines).index)

    def _lines_cure(self, lines: Sequence[SourceLine], spoiled: SpoiledValue | None, only_casts: bool = False) -> bool:
        trial = Trial(self.precision_plan, lines, only_casts=only_casts)
        results = self.run_trial(self.precision_plan, trial)
        # Backward fails if it runs the lines again, for activation checkpointing. Forward has been seen by then.
        return self._is_cured(spoiled if results is None and spoiled else self.symptom, results, trial)

    def _is_cured(self, symptom: Symptom, results: TrialResults | None, trial: Trial, share: float = CURED) -> bool:
        if isinstance(symptom, SpoiledValue):
            errors = [
                each for each in self.ranks.gather(trial.error_at(symptom.call, self.reference)) if each is not None
            ]
            return bool(errors) and max(errors) <= share * symptom.error
        before = self.half.errors(self.exact)[symptom]
        return results is not None and results.errors(self.exact)[symptom] <= share * before


def _is_layer(path: str, module: nn.Module) -> bool:
    """Whether it is a building block such as `nn.Linear`, whose rounding is what mixed precision is for."""
    if any(True for _ in module.children()):
        return False
    is_torchs = type(module).__module__.startswith("torch.nn.")
    return is_torchs or (bool(path) and any(weight.dim() > 1 for weight in module.parameters()))
