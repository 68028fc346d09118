"""The Fréchet distance between two sets of images, in pixel space."""

from __future__ import annotations

import math

import torch
from torch import Tensor


def frechet_distance(first: Tensor, second: Tensor) -> float:
    """|m1 - m2|² + tr(C1 + C2 - 2 (C1 C2)^½) for the means and covariances of the flattened images."""
    (mean_a, root_a) = _fit_gaussian(first)
    (mean_b, root_b) = _fit_gaussian(second)
    # With C = RᵀR, tr (C1 C2)^½ is the sum of the singular values of R1 R2ᵀ. That is exact for singular
    # covariances too, and never builds a matrix of pixels by pixels.
    shared = torch.linalg.svdvals(root_a @ root_b.T).sum()
    distance = (mean_a - mean_b).square().sum() + root_a.square().sum() + root_b.square().sum() - 2 * shared
    return max(float(distance), 0.0)


def _fit_gaussian(images: Tensor) -> tuple[Tensor, Tensor]:
    """The mean, and a matrix R with as few rows as possible whose RᵀR is the covariance."""
    rows = images.flatten(1).cpu().double()
    mean = rows.mean(0)
    root = (rows - mean) / math.sqrt(max(len(rows) - 1, 1))
    return mean, torch.linalg.qr(root, mode="r").R if len(root) > root.shape[1] else root
