"""Measures a pass's loss and gradients against those in fp32, and judges the harm.

Distance alone proves nothing, since a healthy deep network amplifies any rounding. An error does harm if it rivals the
gradient's own change from batch to batch.
"""

from __future__ import annotations

import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from .samples import Values, is_plain, ratio, read_together
from .values import FEW_NUMBERS

LOSS = "the loss"
MATERIAL = 0.1
"""An error of this share of a layer's gradient. Healthy transformers in bf16 are near 0.03."""
_FAR_OFF = 0.25
"""What does harm where there is only one batch."""
_OF_THE_NOISE = 0.7
"""An error of this share of the gradient's noise is harmful. That of a healthy deep conv net is about 0.5."""
_CONVERGED = 0.05
"""Once the gradient has fallen to this share of its largest size, what is left of any fit is rounding."""
_NEGLIGIBLE = 1e-3
"""A layer whose gradient is this small beside the whole may be all noise."""
_LEADING = 0.1
"""So may a gradient of a few numbers, unless it is this much of the whole."""
_SHORT_STEP = 0.05
"""A loss may be 0 by design, so its error counts only if a step of this length down the gradient would gain less."""
_SKETCH_SIZE = 251
"""Distances between sketches are those between the tensors, give or take 5%. A prime lines up with no layer's width."""
_LARGEST_PIECE = 2**22
"""A large tensor is sketched in pieces, to keep the temporaries small."""


@dataclass
class TrialResults:
    """What a pass gave, in sketches: a few numbers for each tensor, to be subtracted or sent to other ranks."""

    results: dict[str, Values]
    """Gradients or outputs, by what a message calls them."""
    loss: float = 0.0

    @property
    def norm(self) -> float:
        return math.hypot(*map(size_of, self.results.values()))

    @staticmethod
    def of_ranks(outcomes: Sequence[TrialResults]) -> TrialResults:
        names = dict.fromkeys(name for each in outcomes for name in each.results)
        results = {name: np.sum([each.results[name] for each in outcomes if name in each.results], 0) for name in names}
        return TrialResults(results, sum(each.loss for each in outcomes) / len(outcomes))

    def errors(self, exact: TrialResults) -> dict[str, float]:
        """Each result's distance from fp32's, as a share of that. Those that may be all noise are left out."""
        whole = exact.norm
        found = {
            name: size_of(self.results.get(name, 0.0) - wanted) / size_of(wanted)
            for name, wanted in exact.results.items()
            if size_of(wanted) > (_NEGLIGIBLE if np.count_nonzero(wanted) >= FEW_NUMBERS else _LEADING) * whole
        }
        miss = abs(self.loss - exact.loss)
        found[LOSS] = ratio(miss, abs(exact.loss)) if miss > _SHORT_STEP * whole > 0 else 0.0
        return found


@dataclass(frozen=True)
class Noise:
    """What other batches have shown of the gradients."""

    earlier: Mapping[str, Values]
    """Those of the batch before, if they are known."""
    largest_norm: float

    def has_converged(self, half: TrialResults, exact: TrialResults) -> bool:
        return max(half.norm, exact.norm) < _CONVERGED * self.largest_norm

    def is_rivalled(self, name: str, distance: float, *results: Mapping[str, Values]) -> bool:
        """The earlier gradient has an error too, which either repeats or does not, so the nearest `results` count."""
        change = min(size_of(each.get(name, 0.0) - self.earlier[name]) for each in results)
        return distance > _OF_THE_NOISE * change / math.sqrt(2)

    def is_rivalled_as_a_whole(self, half: TrialResults, exact: TrialResults) -> bool:
        """Whether the harm shows in all gradients together. In a few layers, it may be one token's other expert."""
        names = [name for name in exact.results if name in self.earlier and name in half.results]

        def joined(results: Mapping[str, Values]) -> dict[str, Values]:
            return {"": np.concatenate([np.zeros(0), *(results[name] for name in names)])}

        noise = Noise(joined(self.earlier), 0.0)
        return bool(harmed(TrialResults(joined(half.results)), TrialResults(joined(exact.results)), noise))


def harmed(half: TrialResults, exact: TrialResults, noise: Noise | None) -> dict[str, float]:
    """The relative error of each gradient that rounding harms. There is no `noise` if there is only one batch."""
    errors = {name: error for name, error in half.errors(exact).items() if error > MATERIAL and name != LOSS}
    if noise is None:
        return {name: error for name, error in errors.items() if error > _FAR_OFF}
    return {
        name: error
        for name, error in errors.items()
        if name in noise.earlier
        and noise.is_rivalled(name, error * size_of(exact.results[name]), half.results, exact.results)
    }


def size_of(values: Values) -> float:
    return float(np.linalg.norm(values))


def sketch(results: Iterable[tuple[str, Tensor]], *, scale: float = 1.0, loss: float = 0.0) -> TrialResults:
    """Sketch a pass's results, which are `scale` times too large. It reads the device once."""
    sketches = Sketches()
    for name, tensor in results:
        sketches.add(name, tensor)
    return TrialResults({name: values / scale for name, values in sketches.read().items()}, loss)


class Sketches:
    """Folds finite tensors into `_SKETCH_SIZE` sums with random signs, which keeps norms and distances."""

    def __init__(self) -> None:
        self._sums: dict[str, Tensor] = {}
        self._rows: dict[str, int] = {}
        self._signs: dict[tuple[int, int, torch.device], Tensor] = {}

    def add(self, name: str, tensor: Tensor) -> None:
        dense = tensor if tensor.layout == torch.strided else tensor.to_dense()
        for piece in dense.detach().reshape(-1).split(_LARGEST_PIECE) if is_plain(dense) else ():
            full, left = divmod(piece.numel(), _SKETCH_SIZE)
            rows, rest = piece.float().split([full * _SKETCH_SIZE, left])
            first = self._rows.get(name, 0)
            self._rows[name] = first + full + bool(left)
            signs = self._signs_of(first, full + 1, piece.device)
            folded = (rows.view(full, _SKETCH_SIZE) * signs[:full]).sum(0)
            folded[:left].addcmul_(rest, signs[full])
            self._sums[name] = self._sums[name] + folded.to(self._sums[name].device) if first else folded

    def _signs_of(self, first: int, count: int, device: torch.device) -> Tensor:
        """A hash of each row's number: the same in every trial, and no generator is touched."""
        key = (first, count, device)
        if key not in self._signs:
            numbers = torch.arange(first, first + count, device=device)
            hashed = (numbers % 65_521) ** 2 * 48_271 % 2_147_483_647
            self._signs[key] = (hashed * 69_621 % 2_147_483_647 % 2 * 2 - 1)[:, None].float()
        return self._signs[key]

    def read(self) -> dict[str, Values]:
        rows = read_together(list(self._sums.values()))
        return dict(zip(self._sums, np.array(rows), strict=True))
