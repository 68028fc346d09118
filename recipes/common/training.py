"""The parts of training that are the same in every recipe."""

from __future__ import annotations

import logging
from collections.abc import Iterable
from pathlib import Path
from typing import Any, TypeVar

import torch
from PIL import Image
from torch import Tensor
from torch.optim.lr_scheduler import LambdaLR

import safetrain

from . import checks
from .card import ModelCard
from .guarded import GuardedInference

logger = logging.getLogger("safetrain")

T = TypeVar("T")


class RecipeTrainer(safetrain.Trainer):
    """A Trainer that leaves pictures and a model card in the run folder."""

    def __init__(self, *args: Any, card: ModelCard, **options: Any) -> None:
        super().__init__(*args, **options)
        self.card = card

    def guarded_inference(self) -> GuardedInference:
        return GuardedInference(self.precision, self.device, self.report)

    def publish(self, picture: Image.Image) -> None:
        if self.is_main and self.output_dir is not None:
            folder = self.output_dir / "samples"
            try:
                folder.mkdir(parents=True, exist_ok=True)
                picture.save(folder / f"step_{self.step:08d}.png")
            except OSError as error:
                logger.warning("The picture of step %d was not written (%s). Training goes on.", self.step, error)

    def export_model(self, folder: Path) -> None:
        super().export_model(folder)
        if self.is_main:
            try:
                self.card.save(folder)
            except OSError as error:
                raise safetrain.CheckpointError(
                    f"model.json could not be written to {folder} ({error}). Free space and resume."
                ) from error

    def from_all_ranks(self, items: Iterable[T]) -> list[T]:
        return [item for share in self.gather(list(items)) for item in share]

    def all_images(self, loader: Iterable[Any]) -> Tensor:
        return torch.cat(self.from_all_ranks(images.cpu() for images, _ in loader))


def hazard_is_due(step: int) -> bool:
    """Every tenth step. An edge case that data brings only by chance must also be seen in a short run."""
    return step % 10 == 1


def schedule(optimizer: torch.optim.Optimizer, warmup_steps: int, decay_steps: int) -> LambdaLR:
    """A learning rate that rises and then stays; or that falls to 1% over the last two thirds of `decay_steps`.

    The default runs leave the smoothing to the weight average, which does not depend on `max_steps`. So one that is
    resumed with more steps ends exactly where a longer run would have.
    """
    checks.not_negative(warmup_steps=warmup_steps, decay_steps=decay_steps)

    def factor(step: int) -> float:
        falling = max(0.01, 1.5 * (1 - step / decay_steps)) if decay_steps else 1.0
        return min(1.0, (step + 1) / (warmup_steps + 1), falling)

    return LambdaLR(optimizer, factor)
