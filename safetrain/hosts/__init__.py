"""Protection for training loops that are not ours. Each host's framework is imported only when it is used."""

from .protecting import protect
from .protection import Protection

__all__ = ["Protection", "protect"]
