"""A class-conditioned diffusion model."""

from .inference import predict
from .train import build

__all__ = ["build", "predict"]
