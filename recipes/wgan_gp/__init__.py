"""A Wasserstein GAN with a gradient penalty."""

from .inference import predict
from .train import build

__all__ = ["build", "predict"]
