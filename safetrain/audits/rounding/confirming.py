"""Confirms suspects by replays, and finds the smallest part whose promotion cures each.

The gradient's distance from fp32's proves nothing, since a healthy deep network amplifies any rounding. So a suspect
is tried alone: the step runs in fp32 with only that one rounding, and is compared with the step in fp32 throughout.
"""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass

import numpy as np

from ...diagnosis import op_table
from ...diagnosis.blame import Finding
from ...incidents.incident import Incident
from ...precision.autocasting import NAMES
from ...precision.promotion import EVERYTHING, PrecisionPlan
from ...search.cures import least_promotion
from .samples import Values, ratio
from .suspect import Suspect
from .trials import Trial, TrialResults

RunTrial = Callable[[PrecisionPlan, Trial], TrialResults | None]
"""Runs the step again under the trial. It gives None if that failed, and the same on every rank."""

MATERIAL = 0.1
"""An error of this share of a layer's gradient. Healthy transformers in bf16 are near 0.03."""
_NOTICEABLE = MATERIAL / 5
"""A young model leans little on fine detail, so an error of this size is likely to grow."""
_SPOILED = 0.15
_MAIN_CAUSE = 2 / 3
"""It is not waited for if the suspect's own result is this far off, and causes this much of it."""
_SPOILED_WAVE = 0.1
_FELT = 0.004
"""Attention starts out even, so positions whose sines are this far off need only be felt, at bf16's own rounding."""
_MATERIAL_IF_SOUND = 3 * MATERIAL
"""Any difference cancels in a few elements by chance, and if its result is sound as a whole, that must do more harm."""
_MOST_GAIN = 4
"""A trial rounds the operands once, and the step many times. More error than this many times that has other causes."""
_SHARE = 1 / 3
"""A suspect must cause this much of half precision's error, or the network merely amplifies whatever is rounded."""
_RUINED = 0.5
_SHARE_IF_RUINED = 0.05
"""Less will do if half of its own result is error, since backward then cancels too."""
_COSTLY = 0.01
"""Any rounding can flip a choice between near ties, and with it the gradient. A wrong choice also changes the loss."""
_NEGLIGIBLE = 1e-3
"""A layer whose gradient is this small beside the whole may be all noise."""
_FEW_NUMBERS = 8
_LEADING = 0.1
"""So may a gradient of a few numbers, each a sum that nearly cancels, unless it is this much of the whole."""
_CURED = 0.25
"""The share of the error that a cure may leave."""
_MOST_TRIED = 12
"""Each suspect costs a replay. The others wait for the next audit."""


@dataclass
class RoundingVerdict:
    """A suspect after its trial."""

    suspect: Suspect
    incident: Incident | None = None
    """None if it is harmless for now."""
    cured: PrecisionPlan | None = None
    may_grow: bool = False
    """Whether it is harmless only narrowly, and should be tried again soon."""
    untried: bool = False
    """Whether the replays that would tell have failed."""


def investigate(
    precision_plan: PrecisionPlan,
    suspects: Sequence[Suspect],
    run_trial: RunTrial,
    *,
    cure: bool,
    has_passes: Callable[[], bool] = lambda: True,
) -> list[RoundingVerdict]:
    """Try the suspects in turn. The first cure ends the list, since it changes what is left to find.

    A suspect that has done no material harm yet is tried alone only while the audit `has_passes` to spare.
    """
    verdicts = [RoundingVerdict(each, each.incident) for each in suspects if not each.operands]
    # A promotion may be all it takes, and what it leaves is then known to be the storage's fault.
    tried = sorted((each for each in suspects if each.operands), key=lambda each: each.stored)[:_MOST_TRIED]
    if not tried:
        return verdicts
    confirmation = _Confirmation.open(precision_plan, tried, run_trial)
    for suspect in tried:
        if confirmation is None:
            verdicts.append(RoundingVerdict(suspect, untried=True))
        else:
            verdicts.append(confirmation.judge(suspect, cure=cure, may_speculate=has_passes()))
        if verdicts[-1].cured is not None:
            break
    return verdicts


@dataclass
class _Confirmation:
    """The step as it is and in fp32, to compare further replays with."""

    precision_plan: PrecisionPlan
    wide: PrecisionPlan
    run: Callable[..., TrialResults | None]
    half: TrialResults
    exact: TrialResults

    @staticmethod
    def open(precision_plan: PrecisionPlan, suspects: list[Suspect], run_trial: RunTrial) -> _Confirmation | None:
        def run(attempt: PrecisionPlan, rounding: Suspect | None = None) -> TrialResults | None:
            return run_trial(attempt, Trial(precision_plan.paths, suspects, rounding))

        half = run(precision_plan)
        if half is None:
            return None
        # Where fp32 throughout cannot run, for want of memory say, the suspects' surroundings in fp32 must do.
        surroundings = [part for suspect in suspects for level in suspect.cures[:3] for part in level]
        for wide in (precision_plan.promoting(EVERYTHING), precision_plan.promoting(*surroundings)):
            exact = run(wide)
            if exact is not None:
                return _Confirmation(precision_plan, wide, run, half, exact)
        return None

    def judge(self, suspect: Suspect, *, cure: bool, may_speculate: bool) -> RoundingVerdict:
        errors = relative_errors(self.half, self.exact)
        local_error = self._local_error(self.half, suspect)
        is_wave = local_error > _SPOILED_WAVE and any(place.op in op_table.PERIODIC for place in suspect.shown_by)
        least = _FELT if is_wave else _NOTICEABLE
        largest = max(errors.values(), default=0.0)
        bar = least if is_wave or (local_error > _SPOILED and may_speculate) else MATERIAL
        may_matter = suspect.stored or largest > bar
        alone = self.run(self.wide, suspect) if may_matter else None
        if alone is None:
            return RoundingVerdict(suspect, may_grow=local_error > _SPOILED or min(largest, local_error) > _NOTICEABLE)
        if suspect.stored:
            return self._judge_stored(suspect, alone, errors)
        effects = self._effects(suspect, alone)
        share = _SHARE_IF_RUINED if local_error > _RUINED else _SHARE
        blamed = {name: error for name, error in errors.items() if effects.get(name, 0.0) > share * error}
        is_sound_difference = suspect.decides is not None and local_error < _NOTICEABLE
        material = _MATERIAL_IF_SOUND if is_sound_difference else MATERIAL
        harmed = {
            name: error
            for name, error in blamed.items()
            if (error > material and effects[name] > material / 2)
            or ((is_wave or local_error > _SPOILED) and error > least and effects[name] > _MAIN_CAUSE * error)
        }
        if not harmed:
            return RoundingVerdict(suspect, may_grow=any(effects[name] > _NOTICEABLE for name in blamed))
        worst = max(harmed, key=harmed.__getitem__)
        measured = f"{worst} is {as_percent(harmed[worst])} off its value in fp32."
        if local_error > _SPOILED_WAVE:
            measured = f"the result is {as_percent(local_error)} off, and {measured}"
        incident = _with(suspect.incident, f"In {NAMES[suspect.half]}, {measured}")
        return RoundingVerdict(suspect, incident, self._cure(suspect, harmed) if cure else None)

    def _judge_stored(self, suspect: Suspect, alone: TrialResults, noise: dict[str, float]) -> RoundingVerdict:
        """Both of the first replays had the rounded tensor, so what parts them is the network's own `noise`."""
        effects = {name: effect for name, effect in relative_errors(alone, self.exact).items() if effect > noise[name]}
        worst = max(effects, key=effects.__getitem__, default="")
        effect = effects.get(worst, 0.0)
        is_spoiled = self._local_error(alone, suspect) > _SPOILED
        if effect <= (MATERIAL / 2 if is_spoiled else MATERIAL):
            return RoundingVerdict(suspect, may_grow=effect > _NOTICEABLE)
        return RoundingVerdict(
            suspect, _with(suspect.incident, f"Errors of that size change {worst} by {as_percent(effect)}.")
        )

    def _effects(self, suspect: Suspect, alone: TrialResults) -> dict[str, float]:
        """The error that this suspect causes in each result."""
        gain = ratio(self._local_error(self.half, suspect), self._local_error(alone, suspect))
        if gain < _SHARE:  # The operands are more exact than the screen took them for.
            return {}
        if suspect.decides and abs(alone.loss - self.exact.loss) < _COSTLY * abs(self.exact.loss):
            return {}
        gain = min(max(gain, 1.0), _MOST_GAIN) if suspect.shown_by else 1.0
        return {name: gain * effect for name, effect in relative_errors(alone, self.exact).items()}

    def _cure(self, suspect: Suspect, harmed: Collection[str]) -> PrecisionPlan | None:
        def worst(outcome: TrialResults) -> float:
            errors = relative_errors(outcome, self.exact)
            return max(errors[name] for name in harmed)

        finding = Finding(suspect.incident, list(suspect.cures))

        def remaining(attempt: PrecisionPlan) -> Finding | None:
            outcome = self.exact if set(attempt.promotions) == set(self.wide.promotions) else self.run(attempt)
            is_cured = outcome is not None and (
                worst(outcome) <= min(MATERIAL, _CURED * worst(self.half))
                or self._local_error(outcome, suspect) <= _CURED * self._local_error(self.half, suspect)
            )
            return None if is_cured else finding

        return least_promotion(self.precision_plan, finding, remaining)

    def _local_error(self, outcome: TrialResults, suspect: Suspect) -> float:
        """How far off the suspect's own ops are, as a share of their result in fp32."""
        exact = self.exact.local.get(suspect.key, np.zeros(1))
        return ratio(_size(outcome.local.get(suspect.key, 0.0) - exact), _size(exact))


def relative_errors(outcome: TrialResults, exact: TrialResults) -> dict[str, float]:
    """Each result's distance from fp32's, as a share of that. Those that may be all noise are left out."""
    whole = exact.norm
    return {
        name: _size(outcome.results.get(name, 0.0) - sketch) / _size(sketch)
        for name, sketch in exact.results.items()
        if _size(sketch) > (_NEGLIGIBLE if np.count_nonzero(sketch) >= _FEW_NUMBERS else _LEADING) * whole
    }


def _with(incident: Incident, measured: str) -> Incident:
    return dataclasses.replace(incident, detail=f"{incident.detail} {measured}")


def _size(sketch: Values) -> float:
    return float(np.linalg.norm(sketch))


def as_percent(error: float) -> str:
    return f"{error:.{int(error < MATERIAL)}%}" if error < 10 else "over 1,000%"
