"""A UNet conditioned on the timestep and a class, with group norm and self-attention."""

from __future__ import annotations

import math
from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor, nn


def group_norm(channels: int) -> nn.GroupNorm:
    """Up to 32 groups, of at least four channels where the width allows."""
    return nn.GroupNorm(math.gcd(32, channels // math.gcd(4, channels)), channels)


class TimeEmbedding(nn.Module):
    """Sines and cosines of the timestep, through a small MLP."""

    frequencies: Tensor

    def __init__(self, width: int) -> None:
        super().__init__()
        self.register_buffer("frequencies", torch.logspace(0, -4, width // 2), persistent=False)
        self.mlp = nn.Sequential(nn.Linear(width, width), nn.SiLU(), nn.Linear(width, width))

    def forward(self, timesteps: Tensor) -> Tensor:
        # The angles stay in fp32: bf16 cannot tell timestep 998 from 999.
        angles = timesteps[:, None] * self.frequencies
        embedding: Tensor = self.mlp(torch.cat([angles.sin(), angles.cos()], dim=1))
        return embedding


class SelfAttention(nn.Module):
    """Every position attends to every other, in heads of about 64 channels."""

    def __init__(self, channels: int) -> None:
        super().__init__()
        self.heads = channels // 64 if channels % 64 == 0 else 1
        self.norm = group_norm(channels)
        self.qkv = nn.Linear(channels, 3 * channels)
        self.out = nn.Linear(channels, channels)

    def forward(self, x: Tensor) -> Tensor:
        tokens = self.norm(x).flatten(2).transpose(1, 2)
        query, key, value = self.qkv(tokens).unflatten(2, (3, self.heads, -1)).permute(2, 0, 3, 1, 4)
        mixed: Tensor = self.out(F.scaled_dot_product_attention(query, key, value).transpose(1, 2).flatten(2))
        return x + mixed.transpose(1, 2).reshape(x.shape)


class Block(nn.Module):
    """Two residual convolutions, between which the condition scales and shifts each channel; then attention."""

    def __init__(self, inputs: int, outputs: int, condition: int, *, attention: bool, dropout: float) -> None:
        super().__init__()
        self.first = nn.Sequential(group_norm(inputs), nn.SiLU(), nn.Conv2d(inputs, outputs, 3, padding=1))
        self.norm = group_norm(outputs)
        self.modulation = nn.Linear(condition, 2 * outputs)
        self.second = nn.Sequential(nn.SiLU(), nn.Dropout(dropout), nn.Conv2d(outputs, outputs, 3, padding=1))
        self.shortcut = nn.Identity() if inputs == outputs else nn.Conv2d(inputs, outputs, 1)
        self.attention = SelfAttention(outputs) if attention else nn.Identity()

    def forward(self, x: Tensor, condition: Tensor) -> Tensor:
        scale, shift = self.modulation(condition)[:, :, None, None].chunk(2, dim=1)
        hidden = torch.addcmul(shift, self.norm(self.first(x)), 1 + scale)
        result: Tensor = self.attention(self.shortcut(x) + self.second(hidden))
        return result


class UNet(nn.Module):
    """One level for each of `widths`, each half the size of the last; the deepest `attention_levels` attend.

    Label `classes` stands for no class, which classifier-free guidance needs. `predicts` records what the output
    is trained to mean.
    """

    def __init__(
        self,
        channels: int,
        classes: int,
        *,
        widths: Sequence[int],
        depth: int,
        attention_levels: int,
        dropout: float = 0.0,
        predicts: str = "velocity",
    ) -> None:
        super().__init__()
        self.no_class = classes
        self.predicts = predicts
        condition = 4 * widths[0]
        self.time = TimeEmbedding(condition)
        self.label = nn.Embedding(classes + 1, condition)
        self.stem = nn.Conv2d(channels, widths[0], 3, padding=1)

        def level(inputs: int, index: int) -> nn.ModuleList:
            width = widths[index]
            attention = index >= len(widths) - attention_levels
            return nn.ModuleList(
                Block(width if block else inputs, width, condition, attention=attention, dropout=dropout)
                for block in range(depth)
            )

        outer = range(len(widths) - 1)
        self.encoder = nn.ModuleList(level(widths[i], i) for i in outer)
        self.shrink = nn.ModuleList(nn.Conv2d(widths[i], widths[i + 1], 3, stride=2, padding=1) for i in outer)
        self.middle = level(widths[-1], len(widths) - 1)
        self.narrow = nn.ModuleList(nn.Conv2d(widths[i + 1], widths[i], 3, padding=1) for i in reversed(outer))
        self.decoder = nn.ModuleList(level(2 * widths[i], i) for i in reversed(outer))
        self.head = nn.Sequential(group_norm(widths[0]), nn.SiLU(), nn.Conv2d(widths[0], channels, 3, padding=1))

    def forward(self, images: Tensor, timesteps: Tensor, labels: Tensor) -> Tensor:
        condition = F.silu(self.time(timesteps) + self.label(labels))

        def through(level: nn.Module, x: Tensor) -> Tensor:
            for block in level.children():
                x = block(x, condition)
            return x

        x = self.stem(images)
        skips = []
        for level, shrink in zip(self.encoder, self.shrink, strict=True):
            skips.append(through(level, x))
            x = shrink(skips[-1])
        x = through(self.middle, x)
        for narrow, level in zip(self.narrow, self.decoder, strict=True):
            skip = skips.pop()
            x = F.interpolate(narrow(x), size=skip.shape[2:])  # To the skip's size, so that odd sizes work.
            x = through(level, torch.cat([x, skip], dim=1))
        prediction: Tensor = self.head(x)
        return prediction
