"""One comparison of a step with fp32, from the reference to the incident."""

from __future__ import annotations

from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, field

import torch

from ...diagnosis.sites import Site
from ...incidents.incident import Incident
from ...parallel.ranks import Ranks
from ...precision.promotion import EVERYTHING, PrecisionPlan
from ...search.cures import smallest_set
from . import wording
from .locating import CURED, CulpritSearch, RunTrial
from .measuring import LOSS, MATERIAL, Noise, TrialResults, harmed
from .trials import Reference, Trial
from .values import SpoiledValue, ValueTrace

_BY_CHANCE = MATERIAL / 4
"""Two passes in fp32 that are further apart did not compute the same. The order of a GPU's sums does far less."""


@dataclass(frozen=True)
class PrecisionLoss:
    incident: Incident
    cured: PrecisionPlan | None
    """None if a tensor was rounded before the step, so that no promotion can help."""


@dataclass(frozen=True)
class _Evidence:
    """What sets one pass apart from another."""

    errors: dict[str, float]
    harmed: dict[str, float]
    spoiled: list[SpoiledValue]

    @property
    def symptom(self) -> str | SpoiledValue | None:
        """What a cure must take away. Without harm it is only a suspicion, which one more pass can dismiss."""
        if self.harmed:
            return max(self.harmed, key=self.harmed.__getitem__)
        # Attention starts out even, so a young model hardly feels ruined positions.
        if self.spoiled and self.spoiled[0].is_wave:
            return self.spoiled[0]
        worst = max(self.errors, key=self.errors.__getitem__) if self.spoiled else LOSS
        return worst if self.errors[worst] > MATERIAL else None


@dataclass
class Fp32Comparison:
    """A healthy step costs the reference alone. Only harm is followed up beyond the passes that it `can_afford`."""

    precision_plan: PrecisionPlan
    run_trial: RunTrial
    ranks: Ranks
    noise: Noise | None = None
    harmed_before: Sequence[str] = ()
    known_storage: Collection[str | None] = ()
    """The stored tensors that have been reported."""
    can_afford: Callable[[int], bool] = lambda _: True
    exact: TrialResults | None = field(default=None, init=False)
    """None if the step cannot run in fp32."""
    errors: dict[str, float] = field(default_factory=dict, init=False)
    harmed: list[str] = field(default_factory=list, init=False)

    def find(self, own: tuple[TrialResults, ValueTrace] | None = None) -> PrecisionLoss | None:
        """The step's `own` pass saves one, unless its random numbers depend on the dtype."""
        found = self._search(own)
        return found if found is not None and self._is_repeatable() else None

    def _reference(self) -> Reference:
        return Reference(self.precision_plan.paths, lambda name: name not in self.known_storage)

    def _is_repeatable(self) -> bool:
        """A step that draws from a source which is not put back differs from fp32 by chance, and so do its cures."""
        again = self._in_fp32(self._reference())
        if again is None or self.exact is None:
            return True
        return max(again.errors(self.exact).values()) <= _BY_CHANCE

    def _search(self, own: tuple[TrialResults, ValueTrace] | None) -> PrecisionLoss | None:
        plan = self.precision_plan
        reference = self._reference()
        self.exact = self._in_fp32(reference)
        if self.exact is None:
            return None
        stored = {name: use for each in self.ranks.gather(reference.blurred) for name, use in each.items()}
        to_dismiss = 1 + bool(stored)
        if own is not None and not self._is_pursued(self._weigh(*own, self.exact, reference), to_dismiss + 1):
            return None
        survey = Trial(plan)
        half = self.run_trial(plan, survey)
        if half is None or not self._is_pursued(self._weigh(half, survey, self.exact, reference), to_dismiss):
            return None
        if not stored:
            return self._in_the_step(half, survey, self.exact, reference)
        unblurred = Reference(plan.paths)
        exact = self._in_fp32(unblurred)
        if exact is None:
            return None
        # What a promotion leaves is then known to be the storage's fault.
        found = self._in_the_step(half, survey, exact, unblurred)
        blur = self._evidence(self.exact, reference, exact, unblurred)
        return found or self._in_storage(stored, blur, exact, half.errors(exact))

    def _in_fp32(self, reference: Reference) -> TrialResults | None:
        return self.run_trial(self.precision_plan.promoting(EVERYTHING), reference)

    def _evidence(
        self, half: TrialResults, values: ValueTrace, exact: TrialResults, reference: ValueTrace
    ) -> _Evidence:
        if self.noise is not None and self.noise.has_converged(half, exact):
            return _Evidence({LOSS: 0.0}, {}, [])
        spoiled = self.ranks.first(values.spoiled(reference) or None)[1] or []
        spoiled.sort(key=lambda each: (not each.is_wave, each.is_residual))
        return _Evidence(half.errors(exact), harmed(half, exact, self.noise), spoiled)

    def _weigh(self, half: TrialResults, values: ValueTrace, exact: TrialResults, reference: ValueTrace) -> _Evidence:
        evidence = self._evidence(half, values, exact, reference)
        self.errors = evidence.errors
        self.harmed = sorted(evidence.harmed)
        if self.noise is None or self.noise.is_rivalled_as_a_whole(half, exact):
            return evidence
        # A fault harms the same layers on every batch, and a choice that rounding happened to flip does not.
        repeated = {name: error for name, error in evidence.harmed.items() if name in self.harmed_before}
        is_repeated = 2 * len(repeated) > len({*evidence.harmed, *self.harmed_before})
        return _Evidence(evidence.errors, repeated if is_repeated else {}, evidence.spoiled)

    def _is_pursued(self, evidence: _Evidence, passes: int) -> bool:
        return bool(evidence.harmed) or (evidence.symptom is not None and self.can_afford(passes))

    def _in_the_step(
        self, half: TrialResults, survey: Trial, exact: TrialResults, reference: Reference
    ) -> PrecisionLoss | None:
        plan = self.precision_plan
        evidence = self._weigh(half, survey, exact, reference)
        if evidence.symptom is None:
            return None
        search = CulpritSearch(
            plan, self.run_trial, self.ranks, survey, half, reference, exact, evidence.symptom, evidence.spoiled
        )
        culprits = search.locate()
        if culprits is None:
            return None
        incident = wording.of_culprits(culprits, evidence.errors[culprits.result], plan.half_dtypes[0], survey)
        return PrecisionLoss(self.ranks.gather(incident)[0], culprits.cured)

    def _in_storage(
        self,
        stored: dict[str | None, tuple[torch.dtype, Site]],
        blur: _Evidence,
        exact: TrialResults,
        usual: dict[str, float],
    ) -> PrecisionLoss | None:
        """Blurring must spoil a value, and do more than the `usual` rounding, which any network amplifies."""
        effects = {name: error for name, error in blur.errors.items() if error > max(usual[name], MATERIAL / 2)}
        if not effects or all(each.is_residual or each.decides for each in blur.spoiled):
            return None
        worst = max(effects, key=effects.__getitem__)

        def are_at_fault(names: Sequence[str | None]) -> bool:
            others = Reference(self.precision_plan.paths, lambda name: name in stored and name not in names)
            results = self._in_fp32(others)
            return results is not None and results.errors(exact)[worst] <= CURED * effects[worst]

        names = list(stored) if len(stored) == 1 else smallest_set(list(stored), are_at_fault)
        if not names:
            return None
        incident = wording.of_storage(names[0], *stored[names[0]], blur.spoiled[0], worst, effects[worst])
        return PrecisionLoss(incident, None)
