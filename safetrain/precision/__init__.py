"""What fp16 and bf16 mean on a device: autocast, the CPU path, loss scale, fp32 promotion."""

from .exported import autocast
from .loss_scale import LossScale

__all__ = ["LossScale", "autocast"]
