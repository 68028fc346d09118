"""The forward process, noisy = signal * image + spread * noise, and what a network can predict about it."""

from __future__ import annotations

import math

import torch
from torch import Tensor

TIMESTEPS = 1000
PREDICTIONS = ("velocity", "noise")

# The last timestep is pure noise, as the start of sampling is. But a noise prediction is divided by the signal.
LEAST_SIGNAL = 1e-7


def levels(timesteps: Tensor) -> tuple[Tensor, Tensor]:
    """Signal and spread on a cosine schedule, shaped to multiply images. Timestep -1 is the clean image."""
    angles = (timesteps.view(-1, 1, 1, 1) + 1) * (math.pi / 2 / TIMESTEPS)
    return angles.cos().clamp(min=LEAST_SIGNAL), angles.sin()


def corrupt(images: Tensor, timesteps: Tensor, predicts: str) -> tuple[Tensor, Tensor]:
    """The noisy images, and the target for the network."""
    signal, spread = levels(timesteps)
    noise = torch.randn_like(images)
    return signal * images + spread * noise, noise if predicts == "noise" else signal * noise - spread * images


def clean_estimate(noisy: Tensor, timesteps: Tensor, prediction: Tensor, predicts: str) -> Tensor:
    """The image that the network's output implies."""
    signal, spread = levels(timesteps)
    return (noisy - spread * prediction) / signal if predicts == "noise" else signal * noisy - spread * prediction
