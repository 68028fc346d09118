"""The errors that safetrain raises on purpose."""

from __future__ import annotations

import difflib
from collections.abc import Iterable
from pathlib import Path
from typing import Any


class ConfigurationError(ValueError):
    """An argument, setting or file that safetrain cannot work with. The message ends with the fix."""


class CheckpointError(ConfigurationError):
    """A checkpoint that cannot be written, or that does not fit this run."""


class TrainingHalted(RuntimeError):
    """Going on is pointless. `incident` is the `Incident` that says why."""

    def __init__(self, incident: Any) -> None:
        super().__init__(incident)
        self.incident = incident


def nearest_to(value: object, choices: Iterable[str], *, cutoff: float = 0.6) -> str | None:
    return next(iter(difflib.get_close_matches(str(value), list(choices), n=1, cutoff=cutoff)), None)


def missing_folder(setting: str, folder: Path) -> ConfigurationError:
    siblings = [path.name for path in folder.parent.glob("*") if path.is_dir()]
    nearest = nearest_to(folder.name, siblings)
    hint = f"Did you mean {folder.parent / nearest}?" if nearest else "Check the path."
    return ConfigurationError(f"{setting}: the folder {folder} does not exist. {hint}")


def unknown_choice(what: str, value: object, choices: Iterable[str]) -> ConfigurationError:
    """The error for a value that is none of `choices`, naming the nearest."""
    names = list(choices)
    nearest = nearest_to(value, names, cutoff=0.5)
    hint = f" Did you mean {nearest!r}?" if nearest else ""
    return ConfigurationError(f"Unknown {what} {value!r}.{hint} Choose from: {', '.join(names)}.")


def require_positive(**settings: float | None) -> None:
    """Refuse any setting that is neither None nor a number above 0."""
    for name, value in settings.items():
        if value is not None and (isinstance(value, bool) or not isinstance(value, (int, float)) or not value > 0):
            raise ConfigurationError(f"{name} is {value!r}. Set it to a number above 0.")
