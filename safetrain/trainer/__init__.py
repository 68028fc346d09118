"""The loop, checkpoints, logs and processes. Holds no numerics."""

from .callbacks import Callback
from .early_stopping import EarlyStopping
from .rollback.controller import Rollback
from .trainer import Trainer

__all__ = ["Callback", "EarlyStopping", "Rollback", "Trainer"]
