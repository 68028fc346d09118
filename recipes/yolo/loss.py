"""The loss of Redmon et al., "You Only Look Once" (2016), equation 3."""

from __future__ import annotations

from collections.abc import Callable

import torch
from torch import Tensor

from safetrain import ops

from .boxes import to_corners

LAMBDA_COORD = 5.0
LAMBDA_NOOBJ = 0.5


def yolo_loss(
    boxes: Tensor, classes: Tensor, target: Tensor, *, root: Callable[[Tensor], Tensor] = ops.signed_sqrt
) -> dict[str, Tensor]:
    """The loss per image and its parts, for the network's output and a target from `encode`.

    Predicted sizes can be negative, which is why their `root` is signed.
    """
    boxes = boxes.float()
    classes = classes.float()  # Sums of squares outgrow fp16.
    truth = target[..., None, :4]
    has_object = target[..., 4:5] > 0
    label = target[..., 5:6]

    # Of a cell's boxes, the one that fits the object best is responsible for it.
    with torch.no_grad():
        grid = boxes.shape[1]
        iou = ops.box_iou(_corners_in_cell(boxes, grid), _corners_in_cell(truth, grid), aligned=True)
        responsible = has_object & _one_hot(iou.argmax(dim=-1, keepdim=True), iou.shape[-1])

    # The other boxes are replaced by the truth before the root. Multiplying by 0 after it would not stop a NaN.
    placed = torch.where(responsible[..., None], boxes[..., :4], truth)
    centre_error = (placed[..., :2] - truth[..., :2]).square().sum()
    size_error = (root(placed[..., 2:]) - truth[..., 2:].sqrt()).square().sum()
    confidence = boxes[..., 4]
    parts = {
        "box": LAMBDA_COORD * (centre_error + size_error),
        "object": (responsible * (confidence - iou).square()).sum(),
        "no_object": LAMBDA_NOOBJ * (~responsible * confidence.square()).sum(),
        "class": (has_object * (classes - _one_hot(label, classes.shape[-1]).float()).square()).sum(),
    }
    per_image = torch.stack(list(parts.values())) / len(boxes)
    return {"loss": per_image.sum(), **dict(zip(parts, per_image.detach(), strict=True))}


def _corners_in_cell(boxes: Tensor, grid: int) -> Tensor:
    # Centres are in cells and sizes in images. An IoU needs both in one unit.
    return to_corners(torch.cat([boxes[..., :2] / grid, boxes[..., 2:4]], dim=-1))


def _one_hot(indices: Tensor, count: int) -> Tensor:
    # F.one_hot reads from the device to check its input.
    return indices == torch.arange(count, device=indices.device)
