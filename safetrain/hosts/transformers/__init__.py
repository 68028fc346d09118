"""The host for the Trainer of transformers, and its subclasses."""

from .host import protect_trainer

__all__ = ["protect_trainer"]
