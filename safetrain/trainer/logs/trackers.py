"""TensorBoard and the others, through accelerate's trackers."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from accelerate import tracking

from ...errors import ConfigurationError, unknown_choice
from ...incidents.incident import Incident
from ...incidents.trackers import IncidentTrackers


def check_trackers(trackers: Sequence[Any], folder: Path | None) -> None:
    for name in trackers:
        if isinstance(name, tracking.GeneralTracker):
            continue
        if name not in tracking.LOGGER_TYPE_TO_CLASS:
            raise unknown_choice("tracker", name, tracking.LOGGER_TYPE_TO_CLASS)
        # accelerate would pass over a missing package in silence.
        if name not in map(str, tracking.get_available_trackers()):
            raise ConfigurationError(f"The tracker {name!r} is not installed. Run: pip install {name}")
        if folder is None:
            raise ConfigurationError(f"The tracker {name!r} is named after the run's folder. Set output_dir.")


class Trackers:
    """Passes one run's settings, lines and incidents on to its trackers, between `start` and `close`."""

    def __init__(self) -> None:
        self._trackers: list[Any] = []
        self._send = IncidentTrackers(self._trackers.copy)
        self._waiting: list[Incident] = []

    def start(self, trackers: Sequence[Any], folder: Path | None, first_step: int) -> None:
        for tracker in [_created(tracker, folder, first_step) for tracker in trackers]:
            if hasattr(tracker, "start"):
                tracker.start()
            self._trackers.append(tracker)

    def store_config(self, config: Mapping[str, Any]) -> None:
        """Hand over the settings, flat and plain, which is all that some trackers take."""
        values = dict(_flattened(config))
        for tracker in self._trackers:
            with self._send.trying(tracker, "take the config"):
                tracker.store_init_configuration(values)

    def add_incident(self, incident: Incident) -> None:
        """It waits for its step's line, since some trackers drop a line that comes after a later step's."""
        if self._trackers:
            self._waiting.append(incident)

    def log(self, row: Mapping[str, Any]) -> None:
        if self._trackers:
            values = {key: float(value) for key, value in row.items() if isinstance(value, (int, float))}
            del values["step"]
            for tracker in self._trackers:
                with self._send.trying(tracker, "take a step's line"):
                    tracker.log(values, step=row["step"])
            while self._waiting and (self._waiting[0].step or 0) <= row["step"]:
                self._send(self._waiting.pop(0))

    def close(self) -> None:
        while self._waiting:
            self._send(self._waiting.pop(0))
        for tracker in self._trackers:
            with self._send.trying(tracker, "finish"):
                tracker.finish()
        self._trackers.clear()


def _created(tracker: Any, folder: Path | None, first_step: int) -> Any:
    if not isinstance(tracker, str) or folder is None:
        return tracker
    kind = tracking.LOGGER_TYPE_TO_CLASS[tracker]
    # purge_step hides what an interrupted run logged after its last checkpoint.
    options = {"purge_step": first_step} if tracker == "tensorboard" and first_step else {}
    return kind(tracker, folder, **options) if kind.requires_logging_directory else kind(folder.name)


def _flattened(config: Mapping[Any, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    for key, value in config.items():
        if isinstance(value, Mapping):
            yield from _flattened(value, f"{prefix}{key}.")
        else:
            yield f"{prefix}{key}", value if isinstance(value, (int, float, str)) else str(value)
