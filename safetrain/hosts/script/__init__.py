"""A training loop that stays as it is. It is watched from outside, and only its model's calls can be run again."""

from .attaching import attach, watch_process
from .patches import PATCHES
from .script_log import summary_of_trainer

__all__ = ["PATCHES", "attach", "summary_of_trainer", "watch_process"]
