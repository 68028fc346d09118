"""Joins the Trainer to the report, which lies in a layer above it."""

from __future__ import annotations

from pathlib import Path

from .report import write_report
from .trainer import trainer


class Trainer(trainer.Trainer):
    __doc__ = trainer.Trainer.__doc__

    def _write_report(self, folder: Path) -> None:
        write_report(folder)
