"""The loop, checkpoints, logs and processes. Holds no numerics."""

from .callbacks import Callback
from .rollback import Rollback

__all__ = ["Callback", "Rollback"]
