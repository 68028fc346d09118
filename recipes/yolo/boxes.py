"""Boxes to the grid and back, and non-maximum suppression."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from safetrain import ops

MAX_DETECTIONS = 100


class Detections(NamedTuple):
    """What was found in one image, best first. Corners are left, top, right and bottom, in fractions."""

    corners: Tensor
    scores: Tensor
    labels: Tensor


def to_corners(boxes: Tensor) -> Tensor:
    """From centre and size. A negative size, which a linear output can be, gives an empty box."""
    centre = boxes[..., :2]
    half = boxes[..., 2:4].clamp(min=0) / 2
    return torch.cat([centre - half, centre + half], dim=-1)


def encode(boxes: Tensor, grid: int) -> Tensor:
    """Rows of class, x, y, width, height as a target [S, S, 6]: x and y within the cell, width, height, 1, class.

    Cells with no box are all 0. YOLOv1 has one object per cell, so the largest wins.
    """
    target = np.zeros((grid, grid, 6), dtype=np.float32)
    for label, x, y, width, height in sorted(boxes.tolist(), key=lambda box: box[3] * box[4]):
        column = min(int(x * grid), grid - 1)
        row = min(int(y * grid), grid - 1)
        target[row, column] = x * grid - column, y * grid - row, width, height, 1, label
    return torch.from_numpy(target)


def decode(boxes: Tensor, classes: Tensor, *, min_score: float, max_overlap: float) -> list[Detections]:
    """The network's output as detections, on the CPU. A score is the box's confidence times its cell's best class."""
    boxes = boxes.float().cpu()
    classes = classes.float().cpu()
    grid = boxes.shape[1]
    cells = torch.stack(torch.meshgrid(torch.arange(grid), torch.arange(grid), indexing="xy"), dim=-1)
    centres = (boxes[..., :2] + cells[:, :, None]) / grid
    corners = to_corners(torch.cat([centres, boxes[..., 2:4]], dim=-1)).clamp(0, 1)
    probabilities, labels = classes.max(dim=-1, keepdim=True)
    scores = boxes[..., 4].clamp(0, 1) * probabilities.clamp(0, 1)
    wanted = (scores >= min_score) & (corners[..., 2:] > corners[..., :2]).all(-1)
    return [
        suppress(Detections(*(part[image][keep] for part in (corners, scores, labels.expand_as(scores)))), max_overlap)
        for image, keep in enumerate(wanted)
    ]


def suppress(found: Detections, max_overlap: float) -> Detections:
    """Drop each box that overlaps a better one of its class by an IoU above `max_overlap`."""
    order = found.scores.argsort(descending=True, stable=True)
    corners = found.corners[order]
    labels = found.labels[order]
    clashes = ((ops.box_iou(corners, corners) > max_overlap) & (labels[:, None] == labels)).numpy()
    kept: list[int] = []
    for index in range(len(order)):
        if len(kept) < MAX_DETECTIONS and not clashes[index, kept].any():
            kept.append(index)
    return Detections(*(part[order[kept]] for part in found))
