"""Mean average precision at an IoU of 0.5, as COCO defines it."""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Iterable
from typing import NamedTuple

import numpy as np
from torch import Tensor

from safetrain import ops

from .boxes import Detections, to_corners

MIN_IOU = 0.5
RECALLS = np.linspace(0, 1, 101)


class Matches(NamedTuple):
    """One image: each detection's class, score and whether it hit, and the class of each true box."""

    detections: list[tuple[int, float, bool]]
    true_labels: list[int]


def match(found: Detections, truth: Tensor) -> Matches:
    """Best score first, each detection takes the free true box of its class that it overlaps most."""
    truth = truth.cpu()
    true_labels = truth[:, 0].long()
    overlaps = (ops.box_iou(found.corners, to_corners(truth[:, 1:])) * (found.labels[:, None] == true_labels)).numpy()
    detections = []
    for index in found.scores.argsort(descending=True, stable=True).tolist():
        hit = bool(overlaps[index].max(initial=0) >= MIN_IOU)
        if hit:
            overlaps[:, overlaps[index].argmax()] = 0
        detections.append((int(found.labels[index]), float(found.scores[index]), hit))
    return Matches(detections, true_labels.tolist())


def map50(images: Iterable[Matches]) -> float:
    """The mean over the classes that have a true box, or 0 if none has."""
    totals: Counter[int] = Counter()
    by_class = defaultdict(list)
    for image in images:
        totals.update(image.true_labels)
        for label, score, hit in image.detections:
            by_class[label].append((score, hit))
    return sum(_average_precision(by_class[label], total) for label, total in totals.items()) / max(len(totals), 1)


def _average_precision(detections: list[tuple[float, bool]], total: int) -> float:
    hits = np.cumsum([hit for _, hit in sorted(detections, key=lambda detection: -detection[0])])
    precision = hits / np.arange(1, len(hits) + 1)
    # At each recall, the best precision at that recall or beyond; 0 where it is never reached.
    best = np.append(np.maximum.accumulate(precision[::-1])[::-1], 0)
    return float(best[np.searchsorted(hits / total, RECALLS)].mean())
