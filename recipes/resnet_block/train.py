"""Training: a classifier that overrides only `compute_loss` and its evaluation."""

from __future__ import annotations

from collections.abc import Iterable
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from safetrain import ConfigurationError, ops
from safetrain.optim import GuardedAdamW

from ..common import checks
from ..common.augment import random_view
from ..common.card import ModelCard
from ..common.pictures import grid, labelled
from ..common.training import RecipeTrainer, hazard_is_due, schedule
from ..data import Labelled, Loader, Source
from .model import STEM_KERNELS, ResNet

SHOWN = 30
# The custom blocks' linear layers have no norm and mostly positive inputs. At the full rate their ReLUs all die.
BLOCK_LR_FACTOR = 0.05


class Classifier(RecipeTrainer):
    """Cross-entropy with label smoothing. Its pictures show what it gets wrong."""

    def __init__(self, *args: Any, label_smoothing: float, **options: Any) -> None:
        super().__init__(*args, **options)
        self.label_smoothing = label_smoothing

    def compute_loss(self, model: nn.Module, batch: Any) -> Tensor:
        images, labels = batch
        return ops.cross_entropy(model(images), labels, label_smoothing=self.label_smoothing)

    def evaluate(self, loader: Iterable[Any]) -> dict[str, float]:
        infer = self.guarded_inference()
        scores: list[tuple[int, int]] = []
        shown: list[tuple[Tensor, int, int]] = []
        for images, labels in loader:
            guesses = infer(self.model, images).argmax(1)
            scores.append((int((guesses == labels).sum()), len(labels)))
            shown += zip(images.cpu(), guesses.tolist(), labels.tolist(), strict=True)
            shown = sorted(shown, key=lambda item: item[1] == item[2])[:SHOWN]  # Mistakes first: they say most.

        if shown:  # A rank's share may be empty.
            names = self.card.classes
            tiles = [
                labelled(image, names[guess], "white" if guess == true else "salmon") for image, guess, true in shown
            ]
            self.publish(grid(tiles))
        correct, total = map(sum, zip(*self.from_all_ranks(scores), strict=True))
        return {"accuracy": correct / total}


class FlatChannelClassifier(Classifier):
    """The hazard: on every tenth step one channel reaches the custom blocks flat, as channel dropout would leave it."""

    def __init__(self, model: ResNet, *args: Any, **options: Any) -> None:
        super().__init__(model, *args, **options)
        model.custom[0].register_forward_pre_hook(self.flatten_a_channel)

    def flatten_a_channel(self, branch: nn.Module, inputs: tuple[Tensor]) -> Tensor:
        (x,) = inputs
        if branch.training and hazard_is_due(self.step):
            return x * (torch.arange(x.shape[1], device=x.device) > 0).view(-1, 1, 1)
        return x


def augment(sample: Labelled, rng: np.random.Generator, *, jitter: float, flip: bool) -> Labelled:
    image, label = sample
    return random_view(image, rng, jitter=jitter, flip=flip)[0], label


def build(
    *,
    trainer_options: dict[str, Any],
    data: Source,
    hazard: bool,
    seed: int,
    size: int | None,
    channels: int | None,
    widths: list[int],
    depth: int,
    stem_stride: int,
    block_after: int,
    blocks: int,
    block_hidden: int,
    jitter: float,
    flip: bool,
    batch_size: int,
    lr: float,
    warmup_steps: int,
    decay_steps: int,
    weight_decay: float,
    label_smoothing: float,
    ema_decay: float,
    workers: int,
) -> tuple[Classifier, Loader, Loader]:
    """The trainer and its loaders. conf/recipe/resnet_block.yaml explains the options."""
    checks.all_positive(widths=widths)
    checks.positive(depth=depth, block_hidden=block_hidden, lr=lr)
    checks.one_of(STEM_KERNELS, stem_stride=stem_stride)
    checks.between(1, len(widths), block_after=block_after)
    checks.between(0, 0.4, jitter=jitter)
    checks.not_negative(blocks=blocks, weight_decay=weight_decay)
    checks.fraction(label_smoothing=label_smoothing, ema_decay=ema_decay)
    if hazard and not blocks:
        raise ConfigurationError("The hazard lies in the custom block, and blocks is 0. Set it to 1 or more.")

    splits = data.images(size, channels)
    checks.batch_norm_has_values(min(batch_size, len(splits.train)), splits.size, stem_stride * 2 ** (len(widths) - 1))
    transform = partial(augment, jitter=jitter, flip=flip) if jitter or flip else None
    train = Loader(
        splits.train, batch_size, shuffle=True, seed=seed, transform=transform, workers=workers, drop_last=True
    )
    val = Loader(splits.val, batch_size, shuffle=False, workers=workers)

    architecture: dict[str, Any] = {
        "channels": splits.channels,
        "classes": len(splits.classes),
        "widths": list(widths),
        "depth": depth,
        "stem_stride": stem_stride,
        "block_after": block_after,
        "blocks": blocks,
        "block_hidden": block_hidden,
        "naive_std": hazard,
    }
    model = ResNet(**architecture)
    slow = [weight for name, weight in model.named_parameters() if ".block." in name]
    fast = [weight for name, weight in model.named_parameters() if ".block." not in name]
    groups: list[dict[str, Any]] = [{"params": fast}, {"params": slow, "lr": lr * BLOCK_LR_FACTOR}]
    optimizer = GuardedAdamW(groups, lr=lr, weight_decay=weight_decay)

    trainer = (FlatChannelClassifier if hazard else Classifier)(
        model,
        optimizer,
        label_smoothing=label_smoothing,
        card=ModelCard(splits.classes, splits.size, splits.channels, architecture),
        scheduler=schedule(optimizer, warmup_steps, decay_steps),
        ema_decay=ema_decay or None,
        **{"best": "max:accuracy"} | trainer_options,
    )
    return trainer, train, val
