"""Whether the ranks still hold the same weights."""

from __future__ import annotations

from collections.abc import Sequence

import torch
from torch import Tensor

from ..state.tensors import is_dense
from .ranks import Ranks

_SAMPLED = 16  # An update that one rank missed shows in nearly every element.
_SAME = 1e-6  # Different kinds of GPU may round an update differently. A missed update is far larger.


@torch.no_grad()
def first_disagreement(weights: Sequence[Tensor], ranks: Ranks, device: torch.device) -> tuple[int, int] | None:
    """The position of a weight that differs from rank 0's, and a rank where it does. It takes one small collective."""
    comparable = [at for at, weight in enumerate(weights) if is_dense(weight) and weight.is_floating_point()]
    if ranks.size == 1 or not comparable:
        return None
    samples = torch.zeros(len(comparable), _SAMPLED + 1, device=device)
    for row, at in zip(samples, comparable, strict=True):
        values = weights[at].flatten()[:: max(1, weights[at].numel() // _SAMPLED)][:_SAMPLED]
        row[: len(values)] = values
        row[-1] = torch.linalg.vector_norm(weights[at], dtype=torch.float64)
    everyone = ranks.gather_on_device(samples.flatten()).view(ranks.size, *samples.shape).cpu().nan_to_num()
    sizes = everyone[0].abs()
    tolerance = _SAME * torch.maximum(sizes, sizes[:, :-1].amax(1, keepdim=True))
    differing = ((everyone - everyone[0]).abs() > tolerance).any(2).nonzero().tolist()
    return (comparable[differing[0][1]], differing[0][0]) if differing else None
