"""Where non-finite values came from, and the labels that tie each of them to its origin.

A label is an origin's number: positive for a fault, negative for an infinity written on purpose, such as a mask.
Labels belong to storages, so they hold for every view and through in-place ops.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from ..incidents.incident import Kind
from ..state.tensors import is_finite_or_masked, values_of
from ..weak_table import WeakTable
from .sites import Site

Labels = int | Tensor
"""One label for all of a tensor's non-finite elements, which is usual and costs no memory, or one for each."""
Sources = list[tuple[Tensor, Labels]]

BY_SUSPICION = (torch.isnan, torch.isposinf, torch.isneginf)
"""Where several non-finite values meet, the likeliest cause comes first."""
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
        self.latest: Origin | None = None
        """The origin of the latest non-finite result."""
        self._labels: dict[Any, int] = {}
        self._of_storage: WeakTable[Labels] = WeakTable()

    def __getitem__(self, label: int) -> Origin:
        return self.found[abs(label) - 1]

    def label(self, origin: Origin, key: Any, *, constant: bool = False) -> int:
        """The label of the first origin with this `key`. A `constant` is an infinity that was written on purpose."""
        if (key, constant) not in self._labels:
            if len(self.found) < _MOST_ORIGINS:
                self.found.append(origin)
            self._labels[key, constant] = len(self.found) * (-1 if constant else 1)
        return self._labels[key, constant]

    def labels_of(self, values: Tensor) -> Labels | None:
        labels = self._of_storage.get(values.untyped_storage())
        return _viewed_as(values, labels) if isinstance(labels, Tensor) else labels

    def assign(self, values: Tensor, labels: Labels, *, is_result: bool = True) -> None:
        storage = values.untyped_storage()
        size = storage.nbytes() // values.element_size()
        known = self._of_storage.get(storage, labels if isinstance(labels, int) else 0)
        if isinstance(labels, int) and (values.numel() >= size or (isinstance(known, int) and known == labels)):
            self._of_storage[storage] = labels
        else:
            if isinstance(known, int):
                known = torch.full((size,), known, dtype=torch.int16, device=values.device)
                self._of_storage[storage] = known
            _viewed_as(values, known)[...] = labels
        if is_result and (label := main_label(values, labels)) > 0:
            self.latest = self[label]

    def label_outsider(self, values: Tensor, origin: Origin) -> int:
        """Label values that no op of the pass made. If all of them are -Inf, they are taken for a mask."""
        is_mask = is_finite_or_masked(values)
        label = self.label(origin, origin.tensor or origin.cause, constant=is_mask)
        self.assign(values, label, is_result=False)
        return label

    def labelled(self, tensors: Sequence[Any]) -> Sources:
        """Those of `tensors` that have labels. Finding them reads nothing from the device."""
        pairs = ((values, self.labels_of(values)) for values in map(values_of, tensors) if values is not None)
        return [(values, labels) for values, labels in pairs if labels is not None]

    def fault_in(self, tensors: Sequence[Any], *, nan_counts: bool = True) -> int:
        """The label of the known fault among `tensors`, or 0. A mask's infinity is no fault."""
        return max(likeliest(self.labelled(tensors), nan_counts=nan_counts), 0) if self.found else 0

    def is_earliest_fault(self, label: int) -> bool:
        return label > 0 and label == min(each for each in self._labels.values() if each > 0)

    def of_op(self, site: Site) -> Origin | None:
        """The origin that the forward op behind a backward `site` has, if it has one."""
        twins = (each for each in self.found if each.site and not each.site.backward and each.phase == "forward")
        return next((each for each in twins if each.site and each.site.is_same_call(site)), None)


def likeliest(sources: Sources, *, nan_counts: bool = True) -> int:
    """The one label to blame when these values are mixed: the earliest fault, else a constant, else 0."""
    constant = 0
    for test in BY_SUSPICION[0 if nan_counts else 1 :]:
        present: list[int] = []
        for values, labels in sources:
            where = test(values)
            if bool(where.any()):
                present += [labels] if isinstance(labels, int) else labels[where].unique().tolist()
        if faults := [label for label in present if label > 0]:
            return min(faults)
        constant = constant or min(present, default=0)
    return constant


def main_label(values: Tensor, labels: Labels) -> int:
    return labels if isinstance(labels, int) else likeliest([(values, labels)])


def _viewed_as(values: Tensor, labels: Tensor) -> Tensor:
    return labels.as_strided(values.shape, values.stride(), values.storage_offset())
