"""The loop, checkpoints, logs and processes. Holds no numerics."""

from .callbacks import Callback
from .rollback import Rollback
from .trainer import Trainer

__all__ = ["Callback", "Rollback", "Trainer"]
