"""A ResNet with custom blocks after one of its stages."""

from __future__ import annotations

from collections.abc import Sequence

import torch
from torch import Tensor, nn

from .block import RestyleBlock

STEM_KERNELS = {1: 3, 2: 5, 4: 7}  # By stride. The last is the stem for ImageNet.


def conv_norm(inputs: int, outputs: int, kernel: int, stride: int = 1) -> nn.Sequential:
    return nn.Sequential(nn.Conv2d(inputs, outputs, kernel, stride, kernel // 2, bias=False), nn.BatchNorm2d(outputs))


class BasicBlock(nn.Module):
    def __init__(self, inputs: int, outputs: int, stride: int) -> None:
        super().__init__()
        self.residual = nn.Sequential(conv_norm(inputs, outputs, 3, stride), nn.ReLU(), conv_norm(outputs, outputs, 3))
        self.shortcut = nn.Identity() if (inputs, stride) == (outputs, 1) else conv_norm(inputs, outputs, 1, stride)

    def forward(self, x: Tensor) -> Tensor:
        total: Tensor = self.shortcut(x) + self.residual(x)
        return total.relu()


class RestyleBranch(nn.Module):
    """The custom block as a residual branch: the input's statistics restyle a projection of the input.

    Also returns the code of the restyled map.
    """

    def __init__(self, channels: int, hidden: int, *, naive_std: bool) -> None:
        super().__init__()
        self.project = nn.Conv2d(channels, channels, 1, bias=False)
        self.block = RestyleBlock(channels, hidden, naive_std=naive_std)

    def forward(self, x: Tensor) -> tuple[Tensor, Tensor]:
        restyled, code = self.block(x, self.project(x))
        return x + restyled, code


class ResNet(nn.Module):
    """Stages of `depth` basic blocks, each half the size of the last.

    `blocks` custom blocks follow stage `block_after`, counted from 1. The head sees their codes too.
    """

    def __init__(
        self,
        channels: int,
        classes: int,
        *,
        widths: Sequence[int],
        depth: int,
        stem_stride: int,
        block_after: int,
        blocks: int,
        block_hidden: int,
        naive_std: bool = False,
    ) -> None:
        super().__init__()
        self.block_after = block_after
        self.stem = nn.Sequential(
            conv_norm(channels, widths[0], STEM_KERNELS[stem_stride], min(stem_stride, 2)),
            nn.ReLU(),
            nn.MaxPool2d(3, 2, padding=1) if stem_stride == 4 else nn.Identity(),
        )
        self.stages = nn.ModuleList()
        for index, width in enumerate(widths):
            first = BasicBlock(widths[index - 1], width, 2) if index else BasicBlock(width, width, 1)
            self.stages.append(nn.Sequential(first, *(BasicBlock(width, width, 1) for _ in range(depth - 1))))
        self.custom = nn.ModuleList(
            RestyleBranch(widths[block_after - 1], block_hidden, naive_std=naive_std) for _ in range(blocks)
        )
        self.head = nn.Linear(widths[-1] + blocks * block_hidden, classes)

    def forward(self, images: Tensor) -> Tensor:
        x = self.stem(images)
        codes = []
        for number, stage in enumerate(self.stages, start=1):
            x = stage(x)
            if number == self.block_after:
                for branch in self.custom:
                    x, code = branch(x)
                    codes.append(code)
        logits: Tensor = self.head(torch.cat([x.mean((2, 3)), *codes], dim=1))
        return logits
