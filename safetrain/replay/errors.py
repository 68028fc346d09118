"""Which errors are worth a replay, and which must not reach the user."""

from __future__ import annotations

import contextlib
import logging
from collections.abc import Callable, Iterator

import torch

from ..errors import ConfigurationError, TrainingHalted

logger = logging.getLogger("safetrain")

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


@contextlib.contextmanager
def never_failing(on_error: Callable[[Exception], None] | None = None) -> Iterator[None]:
    """Spans work that only looks at the user's program. An error in it is logged, and the program goes on."""
    try:
        yield
    except Exception as error:
        logger.debug("Examining the step failed.", exc_info=True)
        if on_error is not None:
            on_error(error)
