"""DDPM and DDIM sampling with classifier-free guidance, guarded as training is."""

from __future__ import annotations

from dataclasses import dataclass
from functools import partial
from itertools import pairwise

import torch
from torch import Tensor

from ..common import checks
from ..common.guarded import GuardedInference
from .model import UNet
from .process import TIMESTEPS, clean_estimate, levels

THRESHOLD_QUANTILE = 0.995

Shape = tuple[int, int, int]  # channels, height, width


@dataclass(frozen=True)
class Sampler:
    """`guidance` is 1 for none and 0 to ignore the class. `limit` keeps each estimate of the image in range."""

    method: str
    steps: int
    guidance: float
    limit: str
    batch_size: int

    def __post_init__(self) -> None:
        checks.one_of(("ddim", "ddpm"), sampler=self.method)
        checks.between(1, TIMESTEPS, sampler_steps=self.steps)
        checks.not_negative(guidance=self.guidance)
        checks.one_of(("clip", "threshold", "none"), limit=self.limit)
        checks.positive(batch_size=self.batch_size)

    def sample(self, model: UNet, labels: Tensor, shape: Shape, *, seed: int, infer: GuardedInference) -> Tensor:
        """One image for each label, on the CPU."""
        rng = torch.Generator().manual_seed(seed)  # On the CPU, so that every device gets the same noise.
        parts = labels.split(self.batch_size)
        return torch.cat([self._denoise(model, part, shape, rng, infer).cpu() for part in parts])

    def _denoise(
        self, model: UNet, labels: Tensor, shape: Shape, rng: torch.Generator, infer: GuardedInference
    ) -> Tensor:
        def noise() -> Tensor:
            return torch.randn(len(labels), *shape, generator=rng).to(labels.device)

        # Only the network runs in half precision. The state stays in fp32, or small steps would round away.
        state = noise()
        schedule = torch.linspace(TIMESTEPS - 1, -1, self.steps + 1, device=labels.device).round()
        for now, then in pairwise(schedule):
            timesteps = now.expand(len(state))
            prediction = infer(
                guided, model, state, timesteps, labels, self.guidance, where=partial(_place, now, state)
            )
            image = self._limited(clean_estimate(state, now, prediction, model.predicts))
            (signal, spread) = levels(now)
            (next_signal, next_spread) = levels(then)
            direction = (state - signal * image) / spread
            if self.method == "ddpm":
                # DDPM's posterior keeps only this much of the old noise, and draws the rest afresh.
                kept = (signal * next_spread) / (next_signal * spread)
                direction = kept * direction + (1 - kept.square()).sqrt() * noise()
            state = next_signal * image + next_spread * direction
        return state.clamp(-1, 1)

    def _limited(self, images: Tensor) -> Tensor:
        if self.limit == "threshold":
            # Dynamic thresholding shrinks an image that strong guidance has overexposed, and keeps its contrasts.
            bound = images.flatten(1).abs().quantile(THRESHOLD_QUANTILE, dim=1).clamp(min=1)
            images = images / bound.view(-1, 1, 1, 1)
        return images if self.limit == "none" else images.clamp(-1, 1)


def _place(timestep: Tensor, state: Tensor) -> str:
    return f"While sampling, at timestep {int(timestep)}, with values up to {float(state.abs().max()):.3g}."


def guided(model: UNet, state: Tensor, timesteps: Tensor, labels: Tensor, guidance: float) -> Tensor:
    """The prediction without a class, moved `guidance` times as far as the class would move it."""
    if guidance == 1:
        prediction: Tensor = model(state, timesteps, labels)
        return prediction.float()
    both = torch.cat([torch.full_like(labels, model.no_class), labels])
    without, with_class = model(torch.cat([state, state]), torch.cat([timesteps, timesteps]), both).float().chunk(2)
    return torch.lerp(without, with_class, guidance)
