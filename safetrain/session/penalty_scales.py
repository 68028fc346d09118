"""Keeps the scales of gradient penalties from step to step, since choosing one takes two backward passes."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field

import torch
from torch import Tensor

from ..parallel.ranks import Ranks

_KEPT_FOR = 16  # Updates. A scale leaves room for the critic's gradient to shrink 16-fold, which takes far longer.


@dataclass
class KeptPenaltyScales:
    """Holds the scales, which are the same on all ranks so that one saved state resumes them all."""

    values: list[float] = field(default_factory=list)

    def for_step(self, updates: int, *, audited: bool) -> Sequence[float]:
        """None, if they are to be chosen anew."""
        return () if audited or updates % _KEPT_FOR == 0 else self.values

    def keep(self, chosen: list[Tensor], ranks: Ranks, *, audited: bool) -> None:
        """Call it for each applied step that chose anew. Ranks learn in audits whether their loss has a penalty."""
        if self.values or (audited if ranks.size > 1 else chosen):
            own = torch.stack([each.to(chosen[0].device) for each in chosen]).tolist() if chosen else []
            self.values = [min(scales) for scales in zip(*ranks.gather(own), strict=False)]
