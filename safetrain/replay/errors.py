"""Which errors are worth a replay."""

from __future__ import annotations

import torch

from ..errors import ConfigurationError, TrainingHalted

# What torch, and checks in a model's own code, raise about numbers and dtypes.
ABOUT_NUMBERS = (RuntimeError, ValueError, ArithmeticError, AssertionError, TypeError, LookupError)
# No replay can work after these, or they are about the program whatever its numbers.
_FINAL: tuple[type[BaseException], ...] = (
    *(ConfigurationError, TrainingHalted, RecursionError, torch.OutOfMemoryError),
    *((torch.AcceleratorError,) if hasattr(torch, "AcceleratorError") else ()),
    *((torch.distributed.DistError,) if torch.distributed.is_available() else ()),
)


def may_be_numerical(error: BaseException | None) -> bool:
    """Whether an error is worth a replay. Only the replay tells whether numbers caused it."""
    return isinstance(error, ABOUT_NUMBERS) and not isinstance(error, _FINAL)
