"""Overlap of boxes given as (x1, y1, x2, y2), and the losses built on it. All are fp32 or wider.

A box with x2 <= x1 or y2 <= y1 is empty. No eps is added: a ratio of nothing to nothing is 0.
"""

from __future__ import annotations

import math

import torch
from torch import Tensor

from ._dtypes import widen
from ._loss_reduction import reduce_loss
from ._reductions import binary_scale, nonzero, peak
from .edges import divide


class _Pairs:
    """Pairs of boxes as corners, each axis scaled to about 1 so that no area overflows or underflows."""

    def __init__(self, boxes1: Tensor, boxes2: Tensor) -> None:
        first = widen(boxes1).unflatten(-1, (2, 2))
        second = widen(boxes2).unflatten(-1, (2, 2))
        self.extent = torch.maximum(peak(first, (-2,)), peak(second, (-2,))).squeeze(-2)
        self.scale = binary_scale(self.extent)
        self.low1, self.high1 = self._corners(first)
        self.low2, self.high2 = self._corners(second)
        self.size1 = self.high1 - self.low1
        self.size2 = self.high2 - self.low2
        common = _area((torch.minimum(self.high1, self.high2) - torch.maximum(self.low1, self.low2)).relu())
        self.union = _area(self.size1) + _area(self.size2) - common
        self.iou = divide(common, self.union)

    def _corners(self, boxes: Tensor) -> tuple[Tensor, Tensor]:
        low = boxes[..., 0, :] / self.scale
        high = boxes[..., 1, :] / self.scale
        return low, torch.maximum(low, high)

    def hull(self) -> Tensor:
        """The size of the smallest box around both."""
        return torch.maximum(self.high1, self.high2) - torch.minimum(self.low1, self.low2)

    def proportions(self) -> Tensor:
        """The factors that put both axes back on one scale, for distances and angles."""
        return torch.where(self.extent == 0, 1.0, self.scale / binary_scale(self.extent.amax(-1, keepdim=True)))


def box_iou(boxes1: Tensor, boxes2: Tensor, *, aligned: bool = False) -> Tensor:
    """Intersection over union of each of (..., N, 4) boxes with each of (..., M, 4), of shape (..., N, M).

    With `aligned=True` the two broadcast against each other, and each box meets only its partner.
    Two empty boxes have IoU 0.

    >>> boxes = torch.tensor([[0.0, 0.0, 2.0, 2.0], [1.0, 1.0, 1.0, 1.0]])
    >>> box_iou(boxes, boxes)
    tensor([[1., 0.],
            [0., 0.]])
    """
    _check(boxes1, boxes2, least_ndim=1 if aligned else 2)
    return (_Pairs(boxes1, boxes2) if aligned else _Pairs(boxes1.unsqueeze(-2), boxes2.unsqueeze(-3))).iou


def generalized_box_iou_loss(boxes1: Tensor, boxes2: Tensor, reduction: str = "none") -> Tensor:
    """The GIoU loss of each box with its partner: 1 - IoU, plus the share of their hull that neither covers.

    >>> generalized_box_iou_loss(torch.tensor([0.0, 0.0, 1.0, 1.0]), torch.tensor([3.0, 0.0, 4.0, 1.0]))
    tensor(1.5000)
    """
    _check(boxes1, boxes2, least_ndim=1)
    pairs = _Pairs(boxes1, boxes2)
    hull = _area(pairs.hull())
    return reduce_loss(1 - pairs.iou + divide(hull - pairs.union, hull), reduction)


def complete_box_iou_loss(boxes1: Tensor, boxes2: Tensor, reduction: str = "none") -> Tensor:
    """The CIoU loss of each box with its partner: 1 - IoU, plus terms for their distance and aspect ratios.

    As is usual, the weight of the aspect term is a constant in the backward pass. A point has no aspect ratio,
    and adds no such term.

    >>> box = torch.tensor([0.0, 0.0, 2.0, 1.0])
    >>> complete_box_iou_loss(box, box)
    tensor(0.)
    """
    _check(boxes1, boxes2, least_ndim=1)
    pairs = _Pairs(boxes1, boxes2)
    proportions = pairs.proportions()
    between = ((pairs.low1 - pairs.low2) + (pairs.high1 - pairs.high2)) / 2
    hull = pairs.hull()
    distance = divide((between * proportions).square().sum(-1), (hull * proportions).square().sum(-1))
    angle1, shaped1 = _angle(pairs.size1 * proportions)
    angle2, shaped2 = _angle(pairs.size2 * proportions)
    aspect = (2 / math.pi * (angle1 - angle2)).square() * (shaped1 & shaped2)
    weight = divide(aspect, 1 - pairs.iou + aspect).detach()
    return reduce_loss(1 - pairs.iou + distance + weight * aspect, reduction)


def _area(size: Tensor) -> Tensor:
    return size[..., 0] * size[..., 1]


def _angle(size: Tensor) -> tuple[Tensor, Tensor]:
    """atan(width / height), and whether the box has one."""
    longest = peak(size, (-1,))
    width, height = torch.where(longest == 0, 1.0, size / nonzero(longest)).unbind(-1)
    return torch.atan2(width, height), longest.squeeze(-1) != 0


def _check(*boxes: Tensor, least_ndim: int) -> None:
    for tensor in boxes:
        if tensor.ndim < least_ndim or tensor.size(-1) != 4:
            shape = "(..., N, 4)" if least_ndim == 2 else "(..., 4)"
            raise ValueError(f"Got boxes of shape {tuple(tensor.shape)}. They need {shape}, as (x1, y1, x2, y2).")
