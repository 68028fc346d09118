"""Adam and AdamW that check their gradients and repair their own state. This package needs only torch."""

from .adam import GuardedAdam, GuardedAdamW
from .moments import Repair, repair_moments

__all__ = ["GuardedAdam", "GuardedAdamW", "Repair", "repair_moments"]
