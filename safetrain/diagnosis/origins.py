"""Where non-finite values came from, and the table that ties each of them to its origin."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from ..incidents.incident import Kind
from ..state.tensors import is_finite_or_masked, values_of
from . import taint
from .sites import Site
from .taint import Labels, Taint

_MOST_ORIGINS = 30_000  # Labels are 16-bit.

UNKNOWN = "Its cause is not known."


@dataclass(frozen=True)
class Cause:
    """An incident's kind, what the values showed, and the fix if the cause is known."""

    kind: Kind
    detail: str
    fix: str | None


@dataclass
class Origin:
    """Where some non-finite values came from, and what the pass did with them."""

    cause: Cause
    phase: str
    site: Site | None
    """The op that made them. For values from outside the step, the first op that used them."""
    tensor: str | None = None
    module: str | None = None
    position: int = 0
    """How many entries `SiteFinder.finished` had at the time."""
    dtype: torch.dtype | None = None
    culprit: Site | None = None
    """The op to blame, if it is not the one at which the values stopped being finite."""
    rows: list[int] | None = None
    """The samples of the micro-batch in which they were born, where that is certain."""
    is_specific: bool = False
    """The cause was read from how the values came about, so what happens to them later changes no advice."""
    is_elementwise: bool = False
    is_side_output: bool = False
    """They may be padding, in what a kernel puts out beside its result."""
    is_relayed: bool = False
    """A collective brought them, so another rank may know where they were born."""
    shrinks_with_the_loss: bool = False
    swallowed_by: dict[str, None] = field(default_factory=dict)
    is_used: bool = False
    """A forward op read them."""
    is_masked: bool = False
    """A later op selected them away, or multiplied them by 0."""


class Origins:
    """Numbers the origins of a pass, and labels each non-finite value with its origin."""

    def __init__(self) -> None:
        self.found: list[Origin] = []
        self.taint = Taint()
        self.latest: Origin | None = None
        """The origin of the latest non-finite result."""
        self._labels: dict[Any, int] = {}

    def __getitem__(self, label: int) -> Origin:
        return self.found[abs(label) - 1]

    def label(self, origin: Origin, key: Any, *, constant: bool = False) -> int:
        """The label of the first origin with this `key`. A `constant` is an infinity that was written on purpose."""
        if (key, constant) not in self._labels:
            if len(self.found) < _MOST_ORIGINS:
                self.found.append(origin)
            self._labels[key, constant] = len(self.found) * (-1 if constant else 1)
        return self._labels[key, constant]

    def assign(self, values: Tensor, labels: Labels, *, is_result: bool = True) -> None:
        self.taint.set(values, labels)
        label = labels if isinstance(labels, int) else taint.likeliest([(values, labels)])
        if is_result and label > 0:
            self.latest = self[label]

    def label_outsider(self, values: Tensor, origin: Origin) -> int:
        """Label values that no op of the pass made. If all of them are -Inf, they are taken for a mask."""
        is_mask = is_finite_or_masked(values)
        label = self.label(origin, origin.tensor or origin.cause, constant=is_mask)
        self.taint.set(values, label)
        return label

    def labelled(self, tensors: Sequence[Any]) -> list[tuple[Tensor, Labels]]:
        """Those of `tensors` that have labels. Finding them reads nothing from the device."""
        pairs = ((values, self.taint.get(values)) for values in map(values_of, tensors) if values is not None)
        return [(values, labels) for values, labels in pairs if labels is not None]

    def fault_in(self, tensors: Sequence[Any], *, nan_counts: bool = True) -> int:
        """The label of the known fault among `tensors`, or 0. A mask's infinity is no fault."""
        return max(taint.likeliest(self.labelled(tensors), nan_counts=nan_counts), 0) if self.found else 0

    def is_earliest_fault(self, label: int) -> bool:
        return label > 0 and label == min(each for each in self._labels.values() if each > 0)

    def of_op(self, site: Site) -> Origin | None:
        """The origin that the forward op behind a backward `site` has, if it has one."""
        twins = (each for each in self.found if each.site and not each.site.backward and each.phase == "forward")
        return next((each for each in twins if each.site and each.site.is_same_call(site)), None)
