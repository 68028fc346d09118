"""Reads a run folder and draws it as one HTML file. Needs neither torch nor a network."""

from ._page import write_report
from ._run import HOSTED_LOGS as HOSTED_LOGS

__all__ = ["write_report"]
