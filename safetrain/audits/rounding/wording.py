"""Says what a search has found. The advice follows from what cured it, and not from the op that needed the digits."""

from __future__ import annotations

import os

import numpy as np
import torch

from ...diagnosis.sites import Site
from ...incidents import advice
from ...incidents.incident import Incident
from ...incidents.wording import listed
from ...precision.autocasting import NAMES
from . import samples
from .locating import Culprits
from .measuring import MATERIAL
from .samples import Sample, apart
from .trials import Rounds
from .values import SpoiledValue, ValueTrace

_LARGEST_COUNT = 2.0**24
"""Above it every fp32 number is whole, and is a mask's value rather than a count."""


def of_culprits(culprits: Culprits, error: float, half: torch.dtype, survey: ValueTrace) -> Incident:
    name = NAMES[half]
    blamed, *others = culprits.lines
    rounds = culprits.rounds
    spoiled = culprits.spoiled
    casts = Rounds.BY_A_CAST in culprits.lines[blamed]
    changes = (_changed_wholes(each, half) for each in survey.inputs_at(blamed.file, blamed.number))
    changed = next(filter(None, changes), None) if rounds != Rounds.BY_ITS_INPUTS else None
    cause = changed or (_needs_digits(spoiled, half, blamed.file, blamed.number) if spoiled else "")
    place = listed(["this line" if blamed.file else "this part", *(_line(each.file, each.number) for each in others)])
    detail = (
        f"{cause} In {name}, {culprits.result} is {_percent(error)} off its value in fp32. "
        f"With {place} in fp32, most of that error is gone."
    )
    if changed:
        fix = advice.KEEP_THE_NUMBERS
    elif Rounds.BY_AUTOCAST not in rounds:
        fix = advice.DROP_THE_CAST if Rounds.BY_A_CAST in rounds else advice.WIDEN_THE_INPUTS
    elif spoiled and spoiled.call.name.endswith("_norm"):
        fix = advice.SUBTRACT_THE_OFFSET
    else:
        fix = advice.LEAVE_AUTOCAST
    site = Site(None, blamed.file, blamed.number, (blamed.module or "",))
    return incident_at(site, f"a cast to {name}" if casts or changed else f"arithmetic in {name}", detail.lstrip(), fix)


def of_storage(
    tensor: str | None, half: torch.dtype, site: Site, spoiled: SpoiledValue, result: str, error: float
) -> Incident:
    name = NAMES[half]
    if tensor:
        what = f"{tensor!r} is stored in {name}"
        fix = advice.WIDEN_THE_STORED
    else:
        what = f"A tensor from the batch, or from outside the model, arrives here in {name}"
        fix = advice.WIDEN_THE_LOADED
    needs = _needs_digits(spoiled, half, site.file, site.line)
    detail = f"{what}. {needs} Errors of that size change {result} by {_percent(error)}."
    return incident_at(site, f"a tensor stored in {name}", detail, fix, tensor)


def incident_at(site: Site, op: str, detail: str, fix: str, tensor: str | None = None) -> Incident:
    return Incident(
        kind="precision_loss",
        phase="forward",
        op=op,
        module=site.module or None,
        file=site.file,
        line=site.line,
        tensor=tensor,
        detail=detail,
        fix=fix,
    )


def _changed_wholes(sample: Sample, half: torch.dtype) -> str | None:
    exact = sample.values
    if not (np.all(np.abs(exact) < _LARGEST_COUNT) and samples.are_whole(exact)):
        return None
    changed = exact[samples.rounded(exact, half) != exact]
    if len(np.unique(np.abs(changed))) < 2:  # A constant, or a mask.
        return None
    count = str(len(changed)) if sample.size == len(exact) else f"{len(changed) / len(exact):.0%}"
    return f"{count} of these {sample.size:,} whole numbers change: {apart(samples.typical(changed), half)}."


def _needs_digits(spoiled: SpoiledValue, half: torch.dtype, file: str | None, line: int | None) -> str:
    call = spoiled.call
    where = "" if (call.file, call.line) == (file, line) else f" at {_line(call.file, call.line)}"
    is_one_rounding = spoiled.input_error < torch.finfo(half).eps
    why = f": {apart(spoiled.input_size, half)}" if is_one_rounding else ""
    return (
        f"The result of {call.name.strip('_')}{where} is {_percent(spoiled.error)} off, though its input is only "
        f"{_percent(spoiled.input_error)} off{why}."
    )


def _line(file: str | None, number: int | None) -> str:
    return f"{os.path.basename(file or '?')}:{number}"


def _percent(error: float) -> str:
    digits = (error < MATERIAL) + (error < MATERIAL / 100)
    return f"{error:.{digits}%}" if error < 10 else "over 1,000%"
