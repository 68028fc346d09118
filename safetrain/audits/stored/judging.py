"""Whether what a write to half-precision state loses does harm, in words."""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch

from ...diagnosis import op_table
from ...diagnosis.sites import Site
from ...incidents import advice
from ...incidents.incident import Incident
from ...precision.autocasting import NAMES
from ..rounding.samples import Values, apart, ratio, rms, spacing
from ..rounding.wording import incident_at
from .writes import StateWrites, Stored, Write

_NO_MOVE = 1e-6
"""A wanted change below this share of the value is fp32's own rounding."""
_STALLS_AT = 0.2
"""A bf16 average that stops this far from its target has a decay of 0.99; BatchNorm's 0.9 stops at 3%."""
_LEFT_UNDONE = 0.25
_WORN = 0.01
"""The share of a tensor's elements that may fail to return from a change."""
_STANDARD_ERRORS = 4
_EXACT = 1e-12


@dataclass(frozen=True)
class Stall:
    """A line whose writes do not arrive. It holds no tensor, so ranks can exchange it."""

    incident: Incident
    tensors: frozenset[str]
    """All that the line writes, since they will fare alike."""
    modules: frozenset[str]
    """Those that were running."""
    needs_one_dtype: bool
    is_worn: bool = False
    """Whether a change is made and taken back, and leaves its rounding behind."""


def stalls_in(observer: StateWrites) -> list[Stall]:
    """For the state of modules. It is judged by where its updates will end, however well it moves today."""
    stalls = []
    with observer.keeping_failure(), np.errstate(all="ignore"):
        writes = observer.read()
        exempt = compensated(observer, writes)
        by_line: dict[tuple[str | None, int | None], list[Write]] = defaultdict(list)
        for write in writes:
            if write.stored not in exempt:
                by_line[_blamed(write).file, _blamed(write).line].append(write)
        for group in by_line.values():
            incident = next(filter(None, map(_judged, group)), None)
            if incident is not None:
                stalls.append(_stall(incident, group))
    return stalls


def _stall(incident: Incident, group: Sequence[Write]) -> Stall:
    return Stall(
        incident,
        frozenset(write.stored.name for write in group if write.stored.name),
        frozenset(path for write in group for site in write.formula.sites for path in site.modules),
        any(write.formula.needs_one_dtype for write in group),
        is_worn=not group[0].formula.exact(without=group[0].stored).any(),
    )


def compensated(observer: StateWrites, writes: Sequence[Write]) -> set[Stored]:
    """The sums whose rounding errors are kept in another tensor, as Kahan's are, and those tensors.

    Such a tensor is computed from the sum, and in exact arithmetic does not depend on it.
    """
    found = set()
    results = {write.stored: write.formula for write in writes}
    for formula in {*results.values(), *observer.results.values()}:
        for total in formula.stored & results.keys():
            size = rms(total.before.values)
            if (
                results[total] in formula.earlier
                and rms(formula.exact() - formula.exact(without=total)) < _EXACT * size
            ):
                found.add(total)
                found.update(each for each in formula.stored if results.get(each) is formula)
    return found


def _judged(write: Write) -> Incident | None:
    stored, formula, after = write
    half = stored.dtype
    subject = repr(stored.name) if stored.name else f"A tensor of shape {tuple(stored.shape)}"
    if formula.exact(without=stored).any():
        what = "a stored sum or average"
        detail = _in_an_average(write)
        fix = advice.WIDEN_THE_AVERAGE
    else:  # It is only scaled, as by a normalisation, or a change is taken back.
        what = "a change that is taken back"
        changed = float(np.mean(after.values != stored.before.values))
        is_worn = changed > _WORN and np.allclose(formula.exact(), stored.before.values, rtol=_NO_MOVE, atol=0)
        detail = is_worn * (
            f"A change to it is taken back here, and {changed:.0%} of its elements do not return to their value. "
            "Those errors add up from step to step."
        )
        fix = advice.CHANGE_A_COPY
    if not detail:
        return None
    return incident_at(_blamed(write), what, f"{subject} is stored in {NAMES[half]}. {detail}", fix, stored.name)


def _in_an_average(write: Write) -> str:
    """An update that takes a share of the way to its target, or that adds to a sum."""
    half = write.stored.dtype
    before, after, exact = _finite_values(write)
    wanted = exact - before
    rate = _rate(write)
    if rms(wanted) <= _NO_MOVE * rms(before):
        return ""
    if rate <= _NO_MOVE:
        if ratio(rms(after - exact), rms(wanted)) <= _LEFT_UNDONE:
            return ""
        return f"Its increments of about {rms(wanted):.3g} round away: {apart(rms(before), half)}."
    # An average stops for good where its step is below half the spacing.
    gap = wanted / rate
    target = before + gap
    stall = spacing(target, half) / 2 / rate
    undone = ratio(rms(np.minimum(np.abs(gap), stall)), rms(gap))
    if ratio(rms(stall), rms(target)) <= _STALLS_AT or undone <= _LEFT_UNDONE:
        return ""
    return (
        f"Each update should move it {100 * rate:.2g}% of the way to its target, but {apart(rms(target), half)}. "
        f"Such steps round away with {undone:.0%} of the way still to go."
    )


def drift_in(group: Sequence[Write], what: str, updates: int) -> Stall | None:
    """For one kind of an optimizer's state, or its weights. More digits cost memory, so the harm must be done by now.

    Rounding errors that point both ways cancel. Those that all point one way add up for as long as the decay remembers.
    """
    half = group[0].stored.dtype
    rate = float(np.median([_rate(write) for write in group]))
    before, after, exact = map(np.concatenate, zip(*map(_finite_values, group), strict=True))
    held = before != 0
    if rate <= _NO_MOVE or held.sum() < 2:
        return None
    eps = torch.finfo(half).eps
    errors = np.clip((after - exact)[held] / before[held], -eps, eps)
    drift = float(errors.mean())
    lost = min(abs(drift) / rate, 1.0)
    is_chance = abs(drift) <= _STANDARD_ERRORS * errors.std() / math.sqrt(errors.size)
    if is_chance or lost * min(rate * updates, 1.0) <= _LEFT_UNDONE:
        return None
    site = _blamed(group[0])
    detail = (
        f"{what} is stored in {NAMES[half]}, where a decay of {100 * rate:.2g}% is too small to change a value. This "
        f"update left it too {'large' if drift > 0 else 'small'} by {lost:.0%} of that decay, and such errors add up."
    )
    incident = Incident(
        kind="update_underflow",
        phase="optimizer",
        op="a decay",
        file=site.file,
        line=site.line,
        detail=detail,
        fix=advice.KEEP_MODEL_IN_FP32,
    )
    return _stall(incident, group)


def _rate(write: Write) -> float:
    """The share of the old value that the write gives up."""
    before = write.stored.before.values
    kept = (write.formula.exact() - write.formula.exact(without=write.stored)) / before
    kept = kept[np.isfinite(kept)]
    return 1 - float(np.median(kept)) if kept.size else 0.0


def _finite_values(write: Write) -> list[Values]:
    """Before, after, and what was meant, without the places where any holds a mask's value."""
    arrays = [write.stored.before.values, write.after.values, write.formula.exact()]
    keep = np.isfinite(arrays).all(axis=0)
    return [each[keep] for each in arrays]


def _blamed(write: Write) -> Site:
    return next((site for site in reversed(write.formula.sites) if site.op not in op_table.CASTS), write.formula.site)
