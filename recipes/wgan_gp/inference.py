"""`mode=predict`: sample from a finished run's generator."""

from __future__ import annotations

from pathlib import Path

import torch

from ..common import checks
from ..common.card import load_model
from ..common.guarded import GuardedInference
from ..common.predicting import log, write_samples
from .model import Generator


def predict(*, run_dir: Path, seed: int, precision: str, device: torch.device, count: int, batch_size: int) -> None:
    checks.positive(count=count, batch_size=batch_size)
    generator, _ = load_model(run_dir, Generator, device, prefix="generator.")
    infer = GuardedInference(precision, device, log.warning)
    images = generator.sample(count, seed=seed, batch_size=batch_size, infer=infer)
    write_samples(run_dir, images, [""] * count)
