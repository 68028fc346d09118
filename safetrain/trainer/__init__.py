"""The Trainer: its loop, data, processes, logs, checkpoints and rollback. Its steps are the Session's."""

from .callbacks import Callback
from .early_stopping import EarlyStopping
from .settings import Rollback
from .trainer import Trainer

__all__ = ["Callback", "EarlyStopping", "Rollback", "Trainer"]
