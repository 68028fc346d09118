"""A convolutional generator and critic for square images of any size."""

from __future__ import annotations

from itertools import pairwise

import torch
from torch import Tensor, nn

from ..common.guarded import GuardedInference

SLOPE = 0.2


def pyramid(size: int, width: int) -> tuple[int, list[int]]:
    """The side of the smallest feature map, and the channels of each map from the largest to the smallest."""
    widths: list[int] = []
    while size > 4 or not widths:
        size = (size + 1) // 2
        widths.append(width * min(2 ** len(widths), 8))
    return size, widths


class Generator(nn.Module):
    """Turns `latent` normal numbers into an image in [-1, 1]."""

    def __init__(self, size: int, channels: int, *, width: int, hidden: int, latent: int) -> None:
        super().__init__()
        self.size = size
        self.latent = latent
        side, widths = pyramid(size, width)
        self.project = nn.Sequential(
            nn.Linear(latent, hidden),
            nn.LeakyReLU(SLOPE),
            nn.Linear(hidden, widths[-1] * side * side),
            nn.Unflatten(1, (widths[-1], side, side)),
        )
        self.grow = nn.Sequential()
        for inputs, outputs in pairwise([*reversed(widths), channels]):
            self.grow.extend(nn.Sequential(nn.LeakyReLU(SLOPE), nn.ConvTranspose2d(inputs, outputs, 4, 2, padding=1)))

    def forward(self, noise: Tensor) -> Tensor:
        images: Tensor = self.grow(self.project(noise))
        # Doubling overshoots a size that does not halve evenly.
        return images[..., : self.size, : self.size].tanh()

    def sample(self, count: int, *, seed: int, batch_size: int, infer: GuardedInference) -> Tensor:
        """`count` images in fp32 on the CPU. A seed gives the same noise on every device."""
        noise = torch.randn(count, self.latent, generator=torch.Generator().manual_seed(seed))
        return torch.cat([infer(self, part.to(infer.device)).float().cpu() for part in noise.split(batch_size)])


class Critic(nn.Module):
    """Scores images, higher for real ones. No BatchNorm: the penalty needs each score to depend on one image."""

    def __init__(self, size: int, channels: int, *, width: int, hidden: int) -> None:
        super().__init__()
        side, widths = pyramid(size, width)
        self.shrink = nn.Sequential()
        if missing := side * 2 ** len(widths) - size:
            self.shrink.append(nn.ZeroPad2d((0, missing, 0, missing)))
        for inputs, outputs in pairwise([channels, *widths]):
            self.shrink.extend(nn.Sequential(nn.Conv2d(inputs, outputs, 4, 2, padding=1), nn.LeakyReLU(SLOPE)))
        self.score = nn.Sequential(
            nn.Flatten(),
            nn.Linear(widths[-1] * side * side, hidden),
            nn.LeakyReLU(SLOPE),
            nn.Linear(hidden, 1, bias=False),  # A bias would cancel out of the critic's loss.
        )

    def forward(self, images: Tensor) -> Tensor:
        scores: Tensor = self.score(self.shrink(images))
        return scores.squeeze(1)
