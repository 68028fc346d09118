"""The table of a multirun's jobs and their results."""

from __future__ import annotations

import csv
import io
import itertools
import json
import logging
import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from rich import box
from rich.console import Console
from rich.table import Table

from ..state.files import write_atomically
from ..trainer.logs.progress import printable

logger = logging.getLogger("safetrain")

_TOTALS = ("steps", "skipped", "incidents")
_UNLIMITED_WIDTH = 10_000  # A wrapped line is easier to read than a number that is cut short.


class JobTable:
    """A multirun's results, one row for each job. Its file is written after each job, so a kill leaves it."""

    def __init__(self, jobs: Sequence[Sequence[str]], folders: Sequence[Path]) -> None:
        swept = [at for at, arguments in enumerate(zip(*jobs, strict=True)) if len(set(arguments)) > 1]
        self._keys = [jobs[0][at].partition("=")[0].lstrip("+") for at in swept]
        self._values = [[job[at].partition("=")[2] for at in swept] for job in jobs]
        self._folders = folders
        self._statuses = ["not run"] * len(jobs)
        self._figures: list[Mapping[str, Any]] = [{} for _ in jobs]
        shared = Path(os.path.commonpath([os.path.abspath(folder / "..") for folder in folders]))
        names = itertools.chain(["multirun.csv"], (f"multirun-{number}.csv" for number in itertools.count(2)))
        self._path = next(shared / name for name in names if not (shared / name).exists())

    def record(self, number: int, status: str, mode: str) -> None:
        """Note how a job ended, with the results that it left in its folder."""
        self._statuses[number] = status
        # A job that failed may not have started, and then the folder's results are an earlier job's.
        self._figures[number] = {} if status == "failed" else _results_in(self._folders[number], mode)
        text = io.StringIO()
        csv.writer(text).writerows([[_no_formula(cell) for cell in row] for row in self._rows()])
        try:
            self._path.parent.mkdir(parents=True, exist_ok=True)
            write_atomically(self._path, text.getvalue().encode(errors="backslashreplace"))
        except OSError as error:
            logger.warning("Cannot write %s (%s).", self._path, error.strerror)

    def show(self) -> None:
        """Print the table."""
        header, *rows = ([_shown(cell) for cell in row] for row in self._rows())
        table = Table(*header, box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False)
        for row in rows:
            table.add_row(*row)
        text = io.StringIO()
        plain: dict[str, Any] = {"markup": False, "emoji": False, "color_system": None, "force_jupyter": False}
        Console(file=text, width=_UNLIMITED_WIDTH, **plain).print(table)
        print("\n".join(line.rstrip().replace("─", "-") for line in text.getvalue().splitlines()))
        if self._path.exists():
            logger.info("Wrote this table to %s", self._path)

    def _rows(self) -> list[list[Any]]:
        names = list(dict.fromkeys(name for results in self._figures for name in results))
        jobs = enumerate(zip(self._values, self._statuses, self._figures, self._folders, strict=True))
        return [
            ["job", *self._keys, "status", *names, "folder"],
            *(
                [number, *values, status, *map(results.get, names), str(folder)]
                for number, (values, status, results, folder) in jobs
            ),
        ]


def _results_in(folder: Path, mode: str) -> dict[str, Any]:
    try:
        if mode == "benchmark":
            results = json.loads((folder / "benchmark.json").read_bytes())["results"]
            return {f"{name}/samples_per_second": each["samples_per_second"] for name, each in results.items()}
        summary = json.loads((folder / "summary.json").read_bytes())
    except (OSError, ValueError):
        return {}
    figures = {key: summary[key] for key in _TOTALS}
    if summary.get("best_step") is not None:  # The exported model's, while the others are the last validation's.
        figures |= {key: summary[key] for key in ("best_step", "best_score")}
    return figures | {f"val/{name}": each for name, each in summary["metrics"].items()}


def _shown(cell: Any) -> str:
    if cell is None:
        return ""
    return f"{cell:.4g}" if isinstance(cell, float) else printable(cell)


def _no_formula(cell: Any) -> Any:
    """A spreadsheet would run text that starts like a formula."""
    is_risky = isinstance(cell, str) and cell.startswith(("=", "+", "-", "@")) and cell.strip("+-.0123456789e")
    return f"'{cell}" if is_risky else cell
