"""An independent classifier that says what generated images show."""

from __future__ import annotations

from functools import cached_property
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from ..data import Labelled, Samples
from .subsets import Spread

JUDGE_IMAGES = 2000
JUDGE_SIZE = 16


class Judge:
    """A support-vector classifier fitted to real pixels. It shares nothing with the model that it judges."""

    def __init__(self, train: Samples[Labelled]) -> None:
        self._train = Spread(train, JUDGE_IMAGES)

    @property
    def has_classes(self) -> bool:
        return len(self._examples[1].unique()) > 1

    def accuracy(self, images: Tensor, labels: Tensor) -> float:
        return float((self._classify(images) == labels.cpu()).double().mean())

    def classes_present(self, images: Tensor) -> int:
        """How many classes have at least a quarter of the share that they have in the training data."""
        real = self._examples[1].bincount() / len(self._train)
        seen = self._classify(images).bincount(minlength=len(real)) / len(images)
        return int(((real > 0) & (seen >= real / 4)).sum())

    def _classify(self, images: Tensor) -> Tensor:
        return torch.from_numpy(self._classifier.predict(_pixels(images).numpy()))

    @cached_property
    def _examples(self) -> tuple[Tensor, Tensor]:
        rows, labels = zip(*((_pixels(image[None]), label) for image, label in self._train), strict=True)
        return torch.cat(rows), torch.tensor(labels)

    @cached_property
    def _classifier(self) -> Any:
        from sklearn.svm import SVC  # Slow to import, and prediction does not need it.

        return SVC().fit(*(part.numpy() for part in self._examples))


def _pixels(images: Tensor) -> Tensor:
    return F.adaptive_avg_pool2d(images.float().cpu(), min(images.shape[-1], JUDGE_SIZE)).flatten(1)
