"""Reads a run folder and draws it as one HTML file. Needs neither torch nor a network."""

from ._page import write_report

__all__ = ["write_report"]
