"""A training loop that stays as it is. Its steps are recorded from outside, and handed to the engine."""

from .attaching import attach, watch_process
from .patches import PATCHES
from .summary import summary_of_trainer

__all__ = ["PATCHES", "attach", "summary_of_trainer", "watch_process"]
