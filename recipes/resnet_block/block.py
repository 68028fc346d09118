"""The custom block: the statistics of one feature map restyle another."""

from __future__ import annotations

import torch
from torch import Tensor, nn

from safetrain import ops


class RestyleBlock(nn.Module):
    """Encodes the mean and std of each channel of `source`, and scales and shifts an instance-normed `target` by that.

    Returns the restyled map, and the code that the same encoder gives for it.
    """

    def __init__(self, channels: int, hidden: int, *, naive_std: bool = False) -> None:
        super().__init__()
        self.naive_std = naive_std
        self.encoder = nn.Sequential(nn.Linear(2 * channels, hidden), nn.ReLU(), nn.Linear(hidden, hidden), nn.ReLU())
        self.scale = nn.Linear(hidden, channels)
        self.shift = nn.Linear(hidden, channels)

    def forward(self, source: Tensor, target: Tensor) -> tuple[Tensor, Tensor]:
        code = self.encode(source)
        restyled = ops.adaptive_instance_norm(target, 1 + self.scale(code), self.shift(code))
        return restyled, self.encode(restyled)

    def encode(self, features: Tensor) -> Tensor:
        if self.naive_std:
            # The mistake: the root has no derivative at 0, and an eps outside the root does not give it one.
            mean = features.mean((2, 3))
            std = features.var((2, 3), correction=0).sqrt() + 1e-5
        else:
            mean, std = ops.mean_std(features, (2, 3), correction=0)
        code: Tensor = self.encoder(torch.cat([mean, std], dim=1))
        return code
