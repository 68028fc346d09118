"""The YOLOv1 detector."""

from .inference import predict
from .train import build

__all__ = ["build", "predict"]
