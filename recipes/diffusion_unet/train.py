"""Training: denoising with accumulation, clipping and EMA, judged by what it samples."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor, nn

from safetrain import ops
from safetrain.optim import GuardedAdamW

from ..common import checks
from ..common.card import ModelCard
from ..common.frechet import frechet_distance
from ..common.judge import Judge
from ..common.pictures import sample_grid
from ..common.subsets import Spread
from ..common.training import RecipeTrainer, schedule
from ..data import Loader, Source
from .model import UNet
from .process import PREDICTIONS, TIMESTEPS, corrupt
from .sampling import Sampler


class DiffusionTrainer(RecipeTrainer):
    """Learns to denoise at random timesteps. Evaluation samples every class in turn."""

    def __init__(
        self,
        unet: UNet,
        optimizer: torch.optim.Optimizer,
        *,
        label_dropout: float,
        sampler: Sampler,
        judge: Judge,
        eval_samples: int,
        **options: Any,
    ) -> None:
        super().__init__(unet, optimizer, **options)
        self.unet = unet
        self.label_dropout = label_dropout
        self.sampler = sampler
        self.judge = judge
        self.eval_samples = eval_samples

    def compute_loss(self, model: nn.Module, batch: Any) -> Tensor:
        images, labels = batch
        # Guidance needs a prediction without the class too.
        dropped = torch.rand(len(labels), device=labels.device) < self.label_dropout
        timesteps = torch.randint(TIMESTEPS, (len(images),), device=images.device)
        noisy, target = corrupt(images, timesteps, self.unet.predicts)
        return ops.mse_loss(model(noisy, timesteps, labels.masked_fill(dropped, self.unet.no_class)), target)

    def evaluate(self, loader: Iterable[Any]) -> dict[str, float]:
        card = self.card
        labels = torch.arange(self.eval_samples, device=self.device) % len(card.classes)
        shape = card.channels, card.size, card.size
        fake = self.sampler.sample(self.unet, labels, shape, seed=0, infer=self.guarded_inference())
        self.publish(sample_grid(fake))
        metrics = {"frechet_distance": frechet_distance(fake, self.all_images(loader))}
        if self.judge.has_classes:
            metrics["label_agreement"] = self.judge.accuracy(fake, labels)
        return metrics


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
    attention_levels: int,
    dropout: float,
    predicts: str,
    label_dropout: float,
    batch_size: int,
    accumulate: int,
    lr: float,
    warmup_steps: int,
    decay_steps: int,
    weight_decay: float,
    max_grad_norm: float,
    ema_decay: float,
    sampler: str,
    sampler_steps: int,
    guidance: float,
    limit: str,
    eval_samples: int,
    workers: int,
) -> tuple[DiffusionTrainer, Loader, Loader]:
    """The trainer and its loaders. conf/recipe/diffusion_unet.yaml explains the options."""
    checks.all_positive(widths=widths)
    checks.positive(depth=depth, batch_size=batch_size, lr=lr, eval_samples=eval_samples)
    checks.between(0, len(widths), attention_levels=attention_levels)
    checks.not_negative(weight_decay=weight_decay)
    checks.fraction(dropout=dropout, label_dropout=label_dropout, ema_decay=ema_decay)
    checks.one_of(PREDICTIONS, predicts=predicts)
    if hazard:
        # The mistake: an error in predicted noise is divided by a tiny signal, and nothing limits the result.
        predicts = "noise"
        limit = "none"
    eval_sampler = Sampler(sampler, sampler_steps, guidance, limit, batch_size=4 * batch_size)

    splits = data.images(size, channels, labelled=False)
    train = Loader(splits.train, batch_size, shuffle=True, seed=seed, workers=workers, drop_last=True)
    val = Loader(Spread(splits.val, eval_samples), batch_size, shuffle=False, workers=workers)

    architecture: dict[str, Any] = {
        "channels": splits.channels,
        "classes": len(splits.classes),
        "widths": list(widths),
        "depth": depth,
        "attention_levels": attention_levels,
        "dropout": dropout,
        "predicts": predicts,
    }
    unet = UNet(**architecture)
    optimizer = GuardedAdamW(unet.parameters(), lr=lr, betas=(0.9, 0.99), weight_decay=weight_decay)

    trainer = DiffusionTrainer(
        unet,
        optimizer,
        label_dropout=label_dropout,
        sampler=eval_sampler,
        judge=Judge(splits.train),
        eval_samples=eval_samples,
        card=ModelCard(splits.classes, splits.size, splits.channels, architecture),
        scheduler=schedule(optimizer, warmup_steps, decay_steps),
        max_grad_norm=max_grad_norm,
        ema_decay=ema_decay or None,
        **{"best": "min:frechet_distance", "accumulate": accumulate} | trainer_options,
    )
    return trainer, train, val
