"""`mode=predict`: sample chosen classes from a finished run."""

from __future__ import annotations

from pathlib import Path

import torch

from ..common import checks
from ..common.card import load_model
from ..common.guarded import GuardedInference
from ..common.predicting import log, write_samples
from .model import UNet
from .sampling import Sampler


def predict(
    *,
    run_dir: Path,
    hazard: bool,
    seed: int,
    precision: str,
    device: torch.device,
    count: int,
    classes: list[str | int] | None,
    sampler: str,
    sampler_steps: int,
    guidance: float,
    limit: str,
    batch_size: int,
) -> None:
    checks.positive(count=count)
    chosen = Sampler(sampler, sampler_steps, guidance, "none" if hazard else limit, batch_size)
    unet, card = load_model(run_dir, UNet, device)
    wanted = [str(name) for name in classes or card.classes]  # On a command line, the name 7 is a number.
    for name in wanted:
        checks.one_of(card.classes, **{"A name in predict.classes": name})

    names = [wanted[index % len(wanted)] for index in range(count)]
    labels = torch.tensor([card.classes.index(name) for name in names], device=device)
    shape = card.channels, card.size, card.size
    images = chosen.sample(unet, labels, shape, seed=seed, infer=GuardedInference(precision, device, log.warning))
    write_samples(run_dir, images, names)
