"""`protect` for the Trainer of `lightning` and of `pytorch_lightning`. It imports neither, and so suits both."""

from .attaching import attach

__all__ = ["attach"]
