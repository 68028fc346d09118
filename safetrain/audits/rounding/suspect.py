"""A place where rounding may have spoiled a result, with all that it takes to try it in a replay."""

from __future__ import annotations

import dataclasses
import itertools
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field

import torch

from ...diagnosis.candidates import EARLIER_LAYERS, Candidate, candidates
from ...diagnosis.sites import Site
from ...incidents.incident import Incident
from .lineage import Place, RoundedOperand, Value


@dataclass(frozen=True)
class Suspect:
    """It holds no tensor, so ranks can exchange it."""

    incident: Incident
    half: torch.dtype
    operands: frozenset[RoundedOperand] = frozenset()
    """What is rounded. With none, the fault is certain and needs no replay."""
    stored: bool = False
    """Whether they were rounded before the pass, so that no promotion can help."""
    shown_by: frozenset[Place] = frozenset()
    """The ops whose results show the damage. With none, it is the operands themselves that show it."""
    decides: bool | None = None
    """For a difference, whether it runs under `no_grad`, as matching and mining do."""
    cures: tuple[Candidate, ...] = field(default=(), compare=False)
    """What to try in fp32, smallest first."""

    @property
    def key(self) -> str:
        """What a line's suspects have in common, in whichever layer, pass or rank they turn up."""
        incident = self.incident
        return f"{incident.file}:{incident.line} {incident.op}" + (" under no_grad" if self.decides else "")


def merged(suspects: Iterable[Suspect]) -> list[Suspect]:
    """One suspect for each line, which covers every layer that runs it."""
    groups: dict[str, list[Suspect]] = {}
    for suspect in suspects:
        groups.setdefault(suspect.key, []).append(suspect)
    return [
        dataclasses.replace(
            group[0],
            operands=frozenset().union(*(each.operands for each in group)),
            shown_by=frozenset().union(*(each.shown_by for each in group)),
            cures=tuple(
                tuple(dict.fromkeys(itertools.chain(*level)))
                for level in itertools.zip_longest(*(each.cures for each in group), fillvalue=())
            ),
        )
        for group in groups.values()
    ]


def incident_at(site: Site, op: str | None, detail: str, fix: str, tensor: str | None = None) -> Incident:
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


def cures_for(
    blamed: Site, users: Sequence[Site], operands: Sequence[Value], calls: Mapping[str | None, Iterable[str]]
) -> tuple[Candidate, ...]:
    """The blamed line's module, then those that use and feed it, then each that encloses it."""
    at_fault = [blamed.module, *(site.module for site in users)]

    def with_earlier(depth: int) -> list[str | None]:
        return [*at_fault, *(value.site.module for operand in operands for value in operand.ancestry(depth))]

    near = [[blamed.module], at_fault, *map(with_earlier, EARLIER_LAYERS)]
    return tuple(candidates(near, blamed.modules, calls, beside_enclosing=with_earlier(1)))
