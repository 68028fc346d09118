"""Which origin each non-finite element has.

A label is an origin's number: positive for a fault, negative for an infinity written on purpose, such as a mask.
Labels belong to storages, so they hold for every view and through in-place ops.
"""

from __future__ import annotations

from collections.abc import Sequence

import torch
from torch import Tensor

from ..weak_table import WeakTable

Labels = int | Tensor
"""One label for all of a tensor's non-finite elements, which is usual and costs no memory, or one for each."""

# Where several non-finite values meet, the likeliest cause comes first.
_BY_SUSPICION = (torch.isnan, torch.isposinf, torch.isneginf)
_CHEAP_TO_COPY = 2**14  # Elements. Up to here an op's launch costs more than its work.


class Taint:
    """The labels of every storage that holds non-finite values."""

    def __init__(self) -> None:
        self._labels: WeakTable[Labels] = WeakTable()

    def get(self, tensor: Tensor) -> Labels | None:
        labels = self._labels.get(tensor.untyped_storage())
        if not isinstance(labels, Tensor):
            return labels
        return labels.as_strided(tensor.shape, tensor.stride(), tensor.storage_offset())

    def set(self, tensor: Tensor, labels: Labels) -> None:
        storage = tensor.untyped_storage()
        size = storage.nbytes() // tensor.element_size()
        known = self._labels.get(storage)
        if isinstance(labels, int) and (known is None or tensor.numel() >= size or _same(known, labels)):
            self._labels[storage] = labels
            return
        if not isinstance(known, Tensor):
            known = torch.full((size,), known or 0, dtype=torch.int16, device=tensor.device)
            self._labels[storage] = known
        known.as_strided(tensor.shape, tensor.stride(), tensor.storage_offset())[...] = labels


def _same(known: Labels, label: int) -> bool:
    return isinstance(known, int) and known == label


def spread(values: Tensor, labels: Labels) -> Tensor:
    """A label for each element, and 0 for the finite ones."""
    return non_finite(values).to(torch.int16) * labels


def simplified(labels: Tensor) -> Labels:
    """One label in place of a tensor of them, if that says the same."""
    low = int(labels.min())
    high = int(labels.max())
    only = high or low
    return only if bool(((labels == only) | (labels == 0)).all()) else labels


def likeliest(sources: Sequence[tuple[Tensor, Labels]], *, nan_counts: bool = True) -> int:
    """The one label to blame when these values are mixed: the earliest fault, else a constant, else 0."""
    constant = 0
    for test in _BY_SUSPICION[0 if nan_counts else 1 :]:
        present: list[int] = []
        for values, labels in sources:
            where = test(values)
            if bool(where.any()):
                present += [labels] if isinstance(labels, int) else labels[where].unique().tolist()
        if faults := [label for label in present if label > 0]:
            return min(faults)
        constant = constant or min(present, default=0)
    return constant


def sole_cause(output: Tensor, sources: Sequence[tuple[Tensor, Labels]]) -> int:
    """The one fault that explains all of an elementwise op's output, or 0. It needs far less memory than labels."""
    labels = {labels if isinstance(labels, int) else 0 for _, labels in sources}
    if len(labels) != 1 or min(labels) <= 0:
        return 0
    unexplained = non_finite(output)
    for values, _ in sources:
        unexplained.masked_fill_(non_finite(values).to(output.device), False)
    return 0 if bool(unexplained.any()) else min(labels)


def non_finite(values: Tensor) -> Tensor:
    """Like `~isfinite`, which would allocate a copy of the values."""
    if values.numel() <= _CHEAP_TO_COPY:
        return (values - values).bool()
    return values.isnan().logical_or_(values.isposinf()).logical_or_(values.isneginf())


def inherited(output: Tensor, sources: Sequence[tuple[Tensor, Labels]]) -> Tensor:
    """The labels of an elementwise op's output. Non-finite elements left at 0 were born in the op."""
    result = torch.zeros(output.shape, dtype=torch.int16, device=output.device)
    for test in _BY_SUSPICION:
        for values, labels in sources:
            offered = test(values).to(output.device) & (result <= 0)
            if isinstance(labels, int):
                result.masked_fill_(offered, labels)
            else:
                result = torch.where(offered, labels.to(output.device), result)
    # A mask's infinity is innocent. The op that turns it into NaN is not.
    return result.masked_fill_(~non_finite(output) | (output.isnan() & (result < 0)), 0)
