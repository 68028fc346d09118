"""A ResNet classifier with a custom block."""

from .inference import predict
from .train import build

__all__ = ["build", "predict"]
