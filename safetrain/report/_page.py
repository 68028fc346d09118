"""Fills the template within the size limit, and writes the file."""

from __future__ import annotations

import os
from datetime import datetime
from functools import cache
from pathlib import Path

import jinja2

from ..errors import ConfigurationError
from ..state.files import write_atomically
from ._charts import SIZE, draw, mark, timeline_of
from ._pictures import gather
from ._run import Run, read_run
from ._text import clip, duration, listing, number, plural
from ._verdict import judge

MAX_BYTES = 5_000_000
_LIMITS = {"charts": 40, "incidents": 100, "pictures": 16, "layers": 300, "results": 60, "config": 100_000}


def write_report(run_dir: str | os.PathLike[str]) -> Path:
    """Write `report.html` into a run's folder and return its path. The run may still be going.

    The page is one file of under 5 MB that needs no network. It replaces an earlier one atomically.
    Raises `ConfigurationError` if the folder is missing, holds no run, or cannot be written to.
    """
    path = Path(run_dir) / "report.html"
    try:
        write_atomically(path, _render_within_limit(read_run(path.parent)))
    except OSError as error:
        raise ConfigurationError(
            f"Cannot write {str(path)!r}: {error.strerror}. "
            "Check the folder's permissions and free space, or report on a copy of it."
        ) from error
    return path


def _render_within_limit(run: Run) -> bytes:
    # Escaping can make text five times as large, so only the finished page tells whether it fits.
    limits = _LIMITS
    page = _render(run, limits)
    while len(page) >= MAX_BYTES and any(limits.values()):
        limits = {part: limit // 2 for part, limit in limits.items()}
        page = _render(run, limits)
    return page


def _render(run: Run, limits: dict[str, int]) -> bytes:
    timeline = timeline_of(run)
    incidents = run.incidents.kept[: limits["incidents"]]
    page = _template().render(
        run=run,
        limits=limits,
        verdict=judge(run),
        timeline=timeline,
        charts=[draw(series, timeline, run.metrics.skipped) for series in run.metrics.series[: limits["charts"]]],
        undrawn=[clip(series.name, 80) for series in run.metrics.series[limits["charts"] :]],
        marks=mark(run, timeline, incidents),
        incidents=sorted(incidents, key=lambda entry: entry.number),
        gallery=gather(run.samples, limits["pictures"]),
        written=datetime.now().astimezone().strftime("%Y-%m-%d %H:%M %Z"),
        size=SIZE,
    )
    return page.encode()


@cache
def _template() -> jinja2.Template:
    environment = jinja2.Environment(
        loader=jinja2.FileSystemLoader(Path(__file__).parent),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters.update(clip=clip, duration=duration, listing=listing, number=number, plural=plural)
    environment.filters.update(commas="{:,}".format, percent="{:.2%}".format)
    return environment.get_template("page.html")
