"""The YOLOv1 network: the paper's 24 convolutions, or a small one of the same shape."""

from __future__ import annotations

import torch
from torch import Tensor, nn

Layer = tuple[int, int, int] | None
"""A convolution's kernel, channels and stride, or None for a 2 x 2 max pool."""

POOL = None
BACKBONES = ("small", "paper")
PAPER: list[Layer] = [
    *[(7, 64, 2), POOL],
    *[(3, 192, 1), POOL],
    *[(1, 128, 1), (3, 256, 1), (1, 256, 1), (3, 512, 1), POOL],
    *[(1, 256, 1), (3, 512, 1)] * 4,
    *[(1, 512, 1), (3, 1024, 1), POOL],
    *[(1, 512, 1), (3, 1024, 1)] * 2,
    *[(3, 1024, 1), (3, 1024, 2), (3, 1024, 1), (3, 1024, 1)],
]


def small_backbone(size: int, grid: int) -> list[Layer]:
    """Halve the image for as long as it covers the grid; then 1 x 1 and 3 x 3 convolutions in turn, as in the paper."""
    layers: list[Layer] = []
    while grid <= (size + 1) // 2 < size:
        size = (size + 1) // 2
        layers.append((3, min(16 * 2 ** len(layers), 64), 2))
    return [*layers, *[(1, 32, 1), (3, 64, 1)] * 2]


class YoloDetector(nn.Module):
    """Predicts `boxes` boxes and one class for each cell of a `grid` x `grid` grid.

    With `hidden` units the head is the paper's two dense layers. With 0 it is a 1 x 1 convolution, which shares
    what it learns between cells, and so needs far less data.

    Returns boxes [N, S, S, B, 5] and class scores [N, S, S, C]. A box is its centre's x and y within the cell,
    its width and height as fractions of the image, and its confidence.
    """

    def __init__(
        self,
        size: int,
        channels: int,
        classes: int,
        *,
        backbone: str,
        grid: int,
        boxes: int,
        hidden: int,
        dropout: float = 0.0,
    ) -> None:
        super().__init__()
        self.grid = grid
        self.boxes = boxes
        self.stride = 1
        self.features = nn.Sequential()
        for layer in PAPER if backbone == "paper" else small_backbone(size, grid):
            self.stride *= 2 if layer is None else layer[2]
            if layer is None:
                self.features.append(nn.MaxPool2d(2, ceil_mode=True))
                continue
            kernel, width, stride = layer
            # BatchNorm came after the paper. It stands in for the paper's week of pre-training on ImageNet.
            convolution = nn.Conv2d(channels, width, kernel, stride, kernel // 2, bias=False)
            self.features.append(nn.Sequential(convolution, nn.BatchNorm2d(width), nn.LeakyReLU(0.1)))
            channels = width

        outputs = 5 * boxes + classes
        last: nn.Linear | nn.Conv2d
        if hidden:
            last = nn.Linear(hidden, outputs * grid * grid)
            dense = nn.Flatten(), nn.Linear(channels * grid * grid, hidden), nn.LeakyReLU(0.1), nn.Dropout(dropout)
            self.head = nn.Sequential(*dense, last, nn.Unflatten(1, (outputs, grid, grid)))
        else:
            last = nn.Conv2d(channels, outputs, 1)
            self.head = nn.Sequential(nn.Dropout(dropout), last)
        _start_with_centred_boxes(last, boxes, outputs)

    def forward(self, images: Tensor) -> tuple[Tensor, Tensor]:
        features = self.features(images)
        if features.shape[2:] != (self.grid, self.grid):
            features = nn.functional.adaptive_avg_pool2d(features, self.grid)
        cells = self.head(features).permute(0, 2, 3, 1)
        return cells[..., : 5 * self.boxes].unflatten(3, (self.boxes, 5)), cells[..., 5 * self.boxes :]


@torch.no_grad()
def _start_with_centred_boxes(layer: nn.Linear | nn.Conv2d, boxes: int, outputs: int) -> None:
    """Random boxes overlap nothing, so at first no IoU could choose between them. Start from a range of sizes."""
    assert layer.bias is not None
    layer.weight.mul_(0.1)
    bias = layer.bias.zero_().view(outputs, -1)[: 5 * boxes].view(boxes, 5, -1)
    bias[:, 0:2] = 0.5
    bias[:, 2:4] = torch.linspace(0.1, 0.5, boxes + 2)[1:-1, None, None]
