"""A run folder, read into memory. Any file may be missing or damaged."""

from __future__ import annotations

import itertools
import re
from dataclasses import dataclass
from pathlib import Path

from ..errors import ConfigurationError
from ._incidents import Incidents, read_incidents
from ._jsonl import Row, parse, unreadable
from ._metrics import Metrics, read_metrics
from ._text import as_count, as_finite, clip

_FORMAT = 1
_RUN_FILES = ("summary.json", "metrics.jsonl", "incidents.jsonl", "config.yaml")
HOSTED_LOGS = "safetrain-logs"
"""Where `protect` keeps the summary and the metrics: the host's folder may have files of those names already."""
_ENDED = ("finished", "diverged", "data_left_out", "halted", "interrupted", "failed")


@dataclass(frozen=True)
class Run:
    name: str
    summary: Row
    metrics: Metrics
    incidents: Incidents
    config: str
    samples: list[Path]
    checkpoints: list[str]
    notes: list[str]

    @property
    def status(self) -> str:
        return clip(self.summary.get("status") or "unknown", 40)

    @property
    def ended(self) -> bool:
        return self.status in _ENDED

    @property
    def steps(self) -> int:
        return self._count("steps", len(self.metrics.steps))

    @property
    def skipped(self) -> int:
        return self._count("skipped", len(self.metrics.skipped))

    @property
    def incident_count(self) -> int:
        return self.incidents.total or self._count("incidents", 0)

    @property
    def rollbacks(self) -> int:
        return max(self.incidents.rollbacks, as_count(self.summary.get("rollbacks")) or 0)

    @property
    def share_left_out(self) -> float:
        return as_finite(self.summary.get("share_left_out")) or 0.0

    @property
    def exported_step(self) -> int | None:
        return as_count(self.summary.get("exported_step"))

    @property
    def best_score(self) -> float | None:
        return as_finite(self.summary.get("best_score"))

    @property
    def seconds(self) -> float | None:
        stated = as_finite(self.summary.get("seconds"))
        return (stated or self.metrics.seconds) if self.ended else (self.metrics.seconds or stated)

    @property
    def promoted(self) -> list[str]:
        names = self.summary.get("promoted")
        return [clip(name) or "(the whole model)" for name in names] if isinstance(names, list) else []

    @property
    def results(self) -> list[tuple[str, float | None]]:
        given = self.summary.get("metrics")
        return [(clip(name), as_finite(value)) for name, value in given.items()] if isinstance(given, dict) else []

    def _count(self, key: str, logged: int) -> int:
        # The summary lags behind the logs until the run ends; from then on it also counts damaged lines.
        stated = as_count(self.summary.get(key))
        return stated if stated is not None and (self.ended or not len(self.metrics.steps)) else logged


def read_run(folder: Path) -> Run:
    _require_run(folder)
    notes: list[str] = []
    logs = folder / HOSTED_LOGS if (folder / HOSTED_LOGS).is_dir() else folder
    summary = _summary(logs / "summary.json", notes)
    metrics = read_metrics(logs / "metrics.jsonl")
    incidents = read_incidents(folder / "incidents.jsonl")
    config = (_read(folder / "config.yaml", notes) or b"").decode(errors="replace")
    samples = [path for path in _children(folder / "samples", notes) if path.suffix.lower() == ".png"]
    checkpoints = [clip(path.name) for path in _children(folder / "checkpoints", notes)]
    checkpoints += [clip(path.name) for path in _children(folder, []) if path.name.startswith("checkpoint-")]
    notes += metrics.notes + incidents.notes
    return Run(clip(folder.resolve().name), summary, metrics, incidents, config, samples, checkpoints, notes)


def _require_run(folder: Path) -> None:
    if not folder.is_dir():
        cause = "is a file, not a run folder" if folder.exists() else "does not exist"
        raise ConfigurationError(f"{str(folder)!r} {cause}. Pass the folder that a run was given as output_dir.")
    if not _is_run(folder):
        children = _children(folder, [])
        # Lightning's runs are two levels down, as in lightning_logs/version_0.
        deeper = (each for child in children for each in _children(child, []))
        inside = next(filter(_is_run, itertools.chain(children, deeper)), None)
        example = f", such as {str(inside)!r}" if inside else ""
        raise ConfigurationError(
            f"{str(folder)!r} is not a run folder: it has none of {', '.join(_RUN_FILES)}. "
            f"Pass the folder that a run was given as output_dir{example}."
        )


def _is_run(folder: Path) -> bool:
    return any((folder / name).is_file() for name in _RUN_FILES)


def _read(path: Path, notes: list[str]) -> bytes | None:
    try:
        return path.read_bytes()
    except FileNotFoundError:
        return None
    except OSError as error:
        notes.append(unreadable(path, error))
        return None


def _summary(path: Path, notes: list[str]) -> Row:
    data = _read(path, notes)
    summary = {} if data is None else parse(data)
    if not isinstance(summary, dict):
        notes.append("summary.json is damaged, so the counts come from the logs.")
        return {}
    if summary.get("format", _FORMAT) != _FORMAT:
        notes.append(
            f"This run has format {clip(summary['format'], 20)} and was read as format {_FORMAT}, "
            "so parts may be missing or wrong. Upgrade safetrain."
        )
    return summary


def _children(folder: Path, notes: list[str]) -> list[Path]:
    try:
        return sorted((path for path in folder.iterdir() if not path.name.startswith(".")), key=_by_step)
    except FileNotFoundError:
        return []
    except OSError as error:
        notes.append(unreadable(folder, error))
        return []


def _by_step(path: Path) -> str:
    # Step 10 belongs after step 9, even where the names are not padded.
    return re.sub(r"\d+", lambda match: match[0].zfill(20), path.name)
