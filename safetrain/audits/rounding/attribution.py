"""From a clue at an op to suspects: the line where information was lost, or the tensor that is stored without it."""

from __future__ import annotations

import dataclasses
import os
from collections.abc import Iterable, Iterator, Mapping

from ...diagnosis.sites import Site
from ...incidents import advice
from ...precision.autocasting import NAMES
from .clues import RoundingClue
from .lineage import Made, RoundedOperand, Value
from .suspect import Suspect, cures_for, incident_at

Calls = Mapping[str | None, Iterable[str]]
"""The modules that each module calls."""


def of_cast(
    clue: RoundingClue | None, cast: Value, uses: Mapping[RoundedOperand, Site], calls: Calls
) -> Iterator[Suspect]:
    """Numbers that changed where `cast` was made, and are felt wherever they are used."""
    if clue is not None and uses:
        yield Suspect(
            incident_at(cast.site, _a_cast(cast), clue.detail, clue.fix),
            cast.half,
            frozenset(uses),
            cures=cures_for(cast.site, list(uses.values()), [cast], calls),
        )


def of_operands(
    clue: RoundingClue | None,
    what: str,
    site: Site,
    operands: Mapping[RoundedOperand, Value],
    calls: Calls,
    *,
    in_half: bool = False,
    decides: bool | None = None,
) -> Iterator[Suspect]:
    """An op at `site` that needs more digits than its operands have left.

    They were lost at a cast that leads straight to it, or else in the op itself if that runs `in_half`, or else
    in the last op that rounded them.
    """
    if clue is None:
        return
    values = list(operands.values())
    half = values[0].half
    shown_by = frozenset(operand.place for operand in operands)
    ancestry = [each for value in values for each in value.ancestry()]
    roundings = [each for each in ancestry if each.rounded_here and each.made is not Made.STORED]
    # A rounded mask or scalar beside a computed term is not what spoils it.
    computed = any(each.made is Made.MIXED and each.parents for each in ancestry)
    # Digits go where a small value meets a large one, as in `1 - x` or in a corner that is a centre plus a size.
    roots = {root for value in values for root in value.roots}
    absorbed = len(roots) == 1 and values[0].holds_a_rounded_sum
    cast = None if computed or absorbed else next((each for each in roundings if each.made is Made.CAST), None)
    if roundings or computed:
        in_half &= not absorbed
        if cast:
            blamed = cast.site
        elif in_half or not roundings:
            blamed = site
        else:
            blamed = roundings[0].site
        op = _a_cast(cast) if cast else f"{what} in {NAMES[half]}"
        detail = clue.detail
        if not _same_line(blamed, site):
            detail += f" Those digits are needed at {_line(site)}."
        elif roundings and not _same_line(roundings[0].site, site):
            detail += f" The rounding is done at {_line(roundings[0].site)}."
        cures = cures_for(blamed, [site], values, calls)
        incident = incident_at(blamed, op, detail, clue.fix)
        yield Suspect(incident, half, frozenset(operands), shown_by=shown_by, decides=decides, cures=cures)
    chain = {(each.site.file, each.site.line, each.site.module) for each in ancestry}
    for stored in dict.fromkeys(each for each in ancestry if each.made is Made.STORED):
        uses = {use: at for use, at in stored.uses.items() if use in operands or (at.file, at.line, at.module) in chain}
        for suspect in of_storage(clue, stored, next(iter(uses.values()), site), uses):
            yield dataclasses.replace(suspect, shown_by=shown_by)


def of_storage(
    clue: RoundingClue | None, stored: Value, site: Site, uses: Mapping[RoundedOperand, Site]
) -> Iterator[Suspect]:
    """A tensor that was rounded before the step began."""
    if clue is None or not uses:
        return
    name = NAMES[stored.half]
    if stored.name:
        what = f"{stored.name!r} is stored in {name}"
        fix = advice.WIDEN_THE_STORED
    else:
        what = f"A tensor from the batch, or from outside the model, arrives here in {name}"
        fix = advice.WIDEN_THE_LOADED
    incident = incident_at(site, f"a tensor stored in {name}", f"{what}. {clue.detail}", fix, stored.name)
    yield Suspect(incident, stored.half, frozenset(uses), stored=True)


def _a_cast(cast: Value) -> str:
    return f"a cast to {NAMES[cast.half]}"


def _same_line(left: Site, right: Site) -> bool:
    return (left.file, left.line) == (right.file, right.line)


def _line(site: Site) -> str:
    return f"{os.path.basename(site.file or '?')}:{site.line}"
