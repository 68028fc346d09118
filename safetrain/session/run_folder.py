"""A run's folder: its lock, metrics.jsonl and summary.json."""

from __future__ import annotations

import contextlib
import json
import logging
import math
import re
import shutil
import time
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import filelock

from ..checkpoint import weight_files
from ..errors import ConfigurationError
from ..incidents.incident import Incident, write_records
from ..report import HOSTED_LOGS
from ..state.files import flush_to_disk, write_atomically
from .endings import FINISHED

logger = logging.getLogger("safetrain")

METRICS_FILE = "metrics.jsonl"
SUMMARY_FORMAT = 1
_SIGNS_OF_A_RUN = (METRICS_FILE, "incidents.jsonl", "summary.json", "checkpoints", "model.safetensors")
_ROW_START = re.compile(rb'\{"step": (\d+),')
_FLUSH_SECONDS = 1.0


@dataclass(frozen=True)
class Export:
    """The model that a run has left in its folder."""

    step: int
    """That of its weights."""
    at: int
    """The step at which the run ended and wrote it."""
    files: list[str]


class RunLogs:
    """The logs in `path`, and `incidents_file`. Only rank 0 has them. A full disk is reported, and ends no run."""

    def __init__(self, path: Path, incidents_file: Path) -> None:
        self.path = path
        self._metrics = path / METRICS_FILE
        self._incidents_file = incidents_file
        self._unwritten: list[bytes] = []
        self._size = 0
        self._flushed_at = time.monotonic()
        self._complained = False

    def rewind_logs(self, before_step: int, incidents: list[Incident]) -> None:
        """Drop what was logged from `before_step` on, since those steps will be run again."""
        with self._surviving_a_full_disk(), self._metrics.open("a+b") as file:
            file.seek(0)
            for line in file:
                start = _ROW_START.match(line)
                if not line.endswith(b"\n") or (start and int(start[1]) >= before_step):
                    break
                self._size += len(line)
            file.truncate(self._size)
        with self._surviving_a_full_disk():
            write_records(self._incidents_file, incidents, keep_others=False)

    def log(self, row: Mapping[str, Any]) -> None:
        self._unwritten.append(f"{_json(row)}\n".encode())
        if time.monotonic() - self._flushed_at > _FLUSH_SECONDS:
            self.flush()

    def flush(self, *, to_disk: bool = False) -> None:
        self._flushed_at = time.monotonic()
        with self._surviving_a_full_disk():
            with self._metrics.open("ab") as file:
                if file.tell() > self._size:  # A write that failed may have left part of its rows.
                    file.truncate(self._size)
                written = file.write(b"".join(self._unwritten))
            self._size = self._size + written
            self._unwritten = []
            if to_disk:
                flush_to_disk(self._metrics)

    def write_summary(self, summary: Mapping[str, Any]) -> None:
        with self._surviving_a_full_disk():
            write_atomically(self.path / "summary.json", json.dumps(_finite(summary), indent=2) + "\n")

    def take_over_log(self, earlier_run: Path) -> None:
        """Begin with the lines of the run that this one continues, if it still has them."""
        if (earlier_run / METRICS_FILE).is_file():
            with self._surviving_a_full_disk():
                shutil.copyfile(earlier_run / METRICS_FILE, self._metrics)

    @contextlib.contextmanager
    def _surviving_a_full_disk(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            if not self._complained:
                logger.warning("Cannot write the logs in %s (%s). They are held in memory meanwhile.", self.path, error)
            self._complained = True


def set_earlier_incidents_aside(folder: Path) -> None:
    """Hosts reuse their folder, and the incidents of the run before may be why this one was started."""
    incidents = folder / "incidents.jsonl"
    with contextlib.suppress(OSError):  # RunLogs tells of a folder that cannot be written.
        (folder / HOSTED_LOGS).mkdir(parents=True, exist_ok=True)
        if incidents.is_file() and incidents.stat().st_size:
            incidents.replace(folder / HOSTED_LOGS / "earlier-incidents.jsonl")


class RunFolder(RunLogs):
    """A folder that belongs to one run, which holds its lock."""

    def __init__(self, path: Path, *, resume: bool) -> None:
        super().__init__(path, path / "incidents.jsonl")
        self._lock = filelock.FileLock(path / ".lock", timeout=0)
        try:
            path.mkdir(parents=True, exist_ok=True)
            self._lock.acquire()
        except filelock.Timeout:
            raise ConfigurationError(f"Another run is live in {path}. Stop it, or choose another output_dir.") from None
        except OSError as error:
            raise ConfigurationError(f"Cannot write to {path} ({error.strerror}). Choose another output_dir.") from None
        if not resume and holds_a_run(path):
            self.close()
            raise earlier_run_error(path)

    def close(self) -> None:
        self._lock.release()


def holds_a_run(path: Path) -> bool:
    return any((path / name).exists() for name in _SIGNS_OF_A_RUN)


def read_summary(path: Path) -> dict[str, Any]:
    """What summary.json of the run folder `path` holds, or nothing."""
    try:
        return dict(json.loads((path / "summary.json").read_bytes()))
    except (OSError, TypeError, ValueError):
        return {}


def earlier_export(path: Path) -> Export | None:
    """What summary.json says of the model in the run folder `path`."""
    summary = read_summary(path)
    if summary.get("exported_step") is not None:
        return Export(summary["exported_step"], summary["exported_at"], summary["exported_files"])
    # Earlier releases kept no record, and exported the last weights.
    if summary.get("status") == FINISHED and "steps" in summary and (path / weight_files.FILE).is_file():
        return Export(summary["steps"], summary["steps"], [weight_files.FILE])
    return None


def earlier_run_error(path: Path) -> ConfigurationError:
    summary = read_summary(path)
    if summary.get("diverged_at") is not None:
        return ConfigurationError(f"{path} holds an earlier run, which diverged. Choose another output_dir.")
    return ConfigurationError(
        f"{path} holds an earlier run. Continue it with resume=True, or choose another output_dir."
    )


_encode = json.JSONEncoder(allow_nan=False, default=float).encode


def _json(row: Mapping[str, Any]) -> str:
    try:
        return _encode(row)
    except ValueError:
        return _encode(_finite(row))


def _finite(value: Any) -> Any:
    """JSON has no NaN."""
    if isinstance(value, Mapping):
        return {key: _finite(item) for key, item in value.items()}
    if value is None or isinstance(value, (int, str, list)):
        return value
    return float(value) if math.isfinite(value) else None
