"""Hydra to plain constructors. The only place that imports Hydra."""

from .entry import main

__all__ = ["main"]
