"""Finds a precision loss of any kind: compares gradients with fp32's, judges the harm, and bisects for its place.

Distance alone proves nothing, since a healthy deep network amplifies any rounding. An error is a fault if it rivals
the gradient's own change from batch to batch, and if a few lines make most of it.
"""

from __future__ import annotations

import os
import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import TypeVar

import numpy as np
from torch import nn

from ...incidents import advice
from ...incidents.incident import Incident
from ...incidents.wording import listed
from ...parallel.ranks import Ranks
from ...precision.autocasting import NAMES
from ...precision.promotion import LOSS_FUNCTION, PrecisionPlan, Promotion
from .confirming import MATERIAL, RunTrial, as_percent, relative_errors
from .lines import LineTrial, SourceLine
from .samples import Values
from .trials import CHOICES, Trial, TrialResults

_OF_THE_NOISE = 0.7
"""An error of this share of the gradient's noise is harmful. That of a healthy deep conv net is about 0.5."""
_FAR_OFF = 0.25
_CONVERGED = 0.05
"""Once the gradient has fallen to this share of its largest size, what is left of any fit is rounding."""
_CURED = 0.4
"""The share of the error that the culprits may leave to ordinary rounding."""
_COSTLY_CHOICE = 0.1
"""Choices that change the loss by this share were no near ties."""
_MOST_CULPRITS = 4
_MOST_LAYERS = 2
"""An error that more layers share is that of half precision as a whole."""

T = TypeVar("T")
_Part = tuple[str | None, ...]
"""The paths of modules whose own code is tried in fp32 together. None stands for the loss function."""


@dataclass(frozen=True)
class MeasuredLoss:
    incident: Incident
    cured: PrecisionPlan


def far_off(half: TrialResults, exact: TrialResults) -> dict[str, float]:
    """The errors that are large enough to search for their cause, where no other batch shows the noise."""
    return {name: error for name, error in relative_errors(half, exact).items() if error > _FAR_OFF}


def harmed(
    half: TrialResults, exact: TrialResults, earlier: Mapping[str, Values], largest_norm: float
) -> dict[str, float]:
    """The relative error of each gradient that rounding harms. `earlier` has those of the batch before."""
    if max(half.norm, exact.norm) < _CONVERGED * largest_norm:
        return {}
    found = {}
    for name, error in relative_errors(half, exact).items():
        if error > MATERIAL and name in earlier:
            # The earlier gradient has an error too, which either repeats or does not.
            change = min(np.linalg.norm(each.results.get(name, 0.0) - earlier[name]) for each in (half, exact))
            if error * np.linalg.norm(exact.results[name]) > _OF_THE_NOISE * change / np.sqrt(2):
                found[name] = error
    return found


def is_harmed_as_a_whole(half: TrialResults, exact: TrialResults, earlier: Mapping[str, Values]) -> bool:
    """Whether the harm shows in all gradients taken together. In a few layers, it may be one token's other expert."""
    names = [name for name in exact.results if name in earlier and name in half.results]

    def joined(results: Mapping[str, Values]) -> dict[str, Values]:
        return {"": np.concatenate([results[name] for name in names])}

    if not names:
        return False
    whole_half = TrialResults(joined(half.results), {})
    whole_exact = TrialResults(joined(exact.results), {})
    return bool(harmed(whole_half, whole_exact, joined(earlier), 0.0))


def smallest_set(candidates: Sequence[T], cures: Callable[[Sequence[T]], bool]) -> list[T] | None:
    """A few of the `candidates` that cure as all of them do, or None. Earlier ones are preferred.

    Each takes one bisection: the last of the shortest run of candidates that cures is needed.
    """
    needed: list[T] = []
    high = len(candidates)
    while high and len(needed) < _MOST_CULPRITS:
        low = 0
        while high - low > 1:
            middle = (low + high) // 2
            if cures([*needed, *candidates[:middle]]):
                high = middle
            else:
                low = middle
        high -= 1
        needed.append(candidates[high])
        if cures(needed):
            return needed
    return None


class CulpritSearch:
    """Searches the modules, and then their lines, for the fewest whose running in fp32 takes a harm away."""

    def __init__(self, precision_plan: PrecisionPlan, run_trial: RunTrial, ranks: Ranks, exact: TrialResults) -> None:
        self._precision_plan = precision_plan
        self._run_trial = run_trial
        self._exact = exact
        survey = LineTrial(precision_plan)
        self.half = run_trial(precision_plan, survey)
        """The step as it is, with the reference's random numbers."""
        self._lines: dict[SourceLine, bool] = {}
        self._calls: dict[str | None, dict[str, None]] = {}
        for lines, calls in ranks.gather((survey.lines, survey.sites.calls)):
            self._lines |= lines
            for caller, called in calls.items():
                self._calls.setdefault(caller, {}).update(called)
        self._worst = ""
        self._error = 0.0
        self._tried: dict[frozenset[Promotion], TrialResults | None] = {}

    def locate(self, errors: Mapping[str, float]) -> MeasuredLoss | None:
        """The cause of the worst of the `errors`, or None if it is spread over the model."""
        self._worst = max(errors, key=errors.__getitem__)
        self._error = errors[self._worst]
        parts = self._culprit_parts()
        if parts is None or self._cures_by_chance(parts):
            return None
        modules = [path for part in parts for path in part]
        # A promotion also reaches the code that its modules call with autocast switched off.
        lines = self._culprit_lines(modules) or self._culprit_lines([line.module for line in self._lines])
        return MeasuredLoss(self._incident(modules, lines), self._promoting(parts))

    def _culprit_parts(self) -> list[_Part] | None:
        paths = self._precision_plan.paths
        layers: list[_Part] = []
        repeated: dict[object, _Part] = {}
        for path in dict.fromkeys(line.module for line in reversed(self._lines)):
            if path is not None and _is_layer(path, paths[path]):
                layers.append((path,))
            else:  # A fault in a block's code is in every block.
                role = None if path is None else (re.sub(r"\d+", "", path), type(paths[path]))
                repeated[role] = (*repeated.get(role, ()), path)
        # A line that is given fp32 may have rounded nothing so far, so the loss function is always a candidate.
        repeated.setdefault(None, (None,))
        code = list(repeated.values())
        if self._parts_cure(code):
            return smallest_set(code, self._parts_cure)
        chosen = layers
        while len(chosen) > _MOST_LAYERS:
            halves = (chosen[: len(chosen) // 2], chosen[len(chosen) // 2 :])
            chosen = next((half for half in halves if self._parts_cure([*code, *half])), [])
        if not chosen or not self._parts_cure([*code, *chosen]):
            return None
        parts = smallest_set([*code, *chosen], self._parts_cure)
        # The rounding of layers alone, or of all that there are, is what mixed precision is.
        is_ordinary = parts is None or set(parts) <= set(layers) or set(layers) <= set(parts)
        return None if is_ordinary else parts

    def _promoting(self, parts: Sequence[_Part]) -> PrecisionPlan:
        own_code = (
            Promotion(LOSS_FUNCTION if path is None else path, tuple(self._calls.get(path, ())))
            for part in parts
            for path in part
        )
        return self._precision_plan.promoting(*own_code)

    def _cures_by_chance(self, parts: Sequence[_Part]) -> bool:
        """Any change to the rounding can flip a near tie in routing or matching, and with it the gradient."""
        outcome = self._outcome(parts)
        half = self.half
        if outcome is None or half is None:
            return True
        is_costly = abs(half.loss - self._exact.loss) > _COSTLY_CHOICE * abs(self._exact.loss)
        return not is_costly and not np.array_equal(outcome.local.get(CHOICES, 0), half.local.get(CHOICES, 0))

    def _parts_cure(self, parts: Sequence[_Part]) -> bool:
        return self._is_cured(self._outcome(parts))

    def _outcome(self, parts: Sequence[_Part]) -> TrialResults | None:
        attempt = self._promoting(parts)
        key = frozenset(attempt.promotions)
        if key not in self._tried:
            self._tried[key] = self._run_trial(attempt, Trial(attempt.paths, []))
        return self._tried[key]

    def _culprit_lines(self, modules: Sequence[str | None]) -> list[SourceLine]:
        """In the order in which they run. Of two that would each do, the later is nearer to the damage."""
        grouped: dict[object, list[SourceLine]] = {}
        for line in reversed(self._lines):
            if line.module in modules:
                grouped.setdefault((line.file, line.number), []).append(line)
        groups = list(grouped.values())

        def cure(chosen: Sequence[list[SourceLine]]) -> bool:
            trial = LineTrial(self._precision_plan, [line for group in chosen for line in group])
            return self._is_cured(self._run_trial(self._precision_plan, trial))

        if len(groups) > 1:
            groups = (smallest_set(groups, cure) or []) if cure(groups) else []
        return sorted((group[-1] for group in groups), key=list(self._lines).index)

    def _is_cured(self, outcome: TrialResults | None) -> bool:
        return outcome is not None and relative_errors(outcome, self._exact)[self._worst] <= _CURED * self._error

    def _incident(self, modules: Sequence[str | None], lines: Sequence[SourceLine]) -> Incident:
        half = NAMES[self._precision_plan.half_dtypes[0]]
        blamed = lines[0] if lines else SourceLine(None, None, modules[0])
        others = [f"{os.path.basename(line.file or '?')}:{line.number}" for line in lines[1:]]
        place = listed(["this line" if lines else "this part", *others])
        casts = any(self._lines[line] for line in lines)
        return Incident(
            kind="precision_loss",
            phase="forward",
            op=f"a cast to {half}" if self._lines.get(blamed) else f"arithmetic in {half}",
            module=blamed.module or None,
            file=blamed.file,
            line=blamed.number,
            detail=f"In {half}, {self._worst} is {as_percent(self._error)} off its value in fp32. "
            f"With {place} in fp32, most of that error is gone.",
            fix=advice.DROP_THE_CAST if casts else advice.RUN_IN_FP32,
        )


def _is_layer(path: str, module: nn.Module) -> bool:
    """Whether it is a building block such as `nn.Linear`, whose rounding is what mixed precision is for."""
    if any(True for _ in module.children()):
        return False
    is_torchs = type(module).__module__.startswith("torch.nn.")
    return is_torchs or (bool(path) and any(weight.dim() > 1 for weight in module.parameters()))
