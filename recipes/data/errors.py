"""The error for bad data, and the wording that its messages share."""

from __future__ import annotations

import difflib
import logging
import os
from collections.abc import Iterable
from pathlib import Path

from safetrain import ConfigurationError

log = logging.getLogger("safetrain.recipes")


class DataError(ConfigurationError):
    """The data, or an option that describes it, cannot be used."""


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}" + ("" if count == 1 else "s")


def examples(items: Iterable[object], limit: int = 3) -> str:
    names = [str(item) for item in items]
    return ", ".join(names[:limit]) + (", ..." if len(names) > limit else "")


def warn_about(items: Iterable[object], what: str) -> None:
    """One warning for a whole kind of thing that was left out or changed."""
    if found := list(items):
        log.warning("%s: %s (%s)", what, f"{len(found):,}", examples(found))


def suggestion(word: str, choices: Iterable[str]) -> str:
    by_lower = {choice.lower(): choice for choice in choices}
    close = difflib.get_close_matches(word.lower(), by_lower, n=1)
    return f" Did you mean {by_lower[close[0]]!r}?" if close else ""


def existing(path: str | os.PathLike[str]) -> Path:
    """The path with `~` expanded, or an error that names the nearest one that exists."""
    found = Path(os.path.expanduser(str(path)))
    if os.path.exists(found):
        return found
    raise DataError(f"{found} does not exist. The nearest path that does is {_nearest(found)}.")


def _nearest(path: Path) -> Path:
    here = Path(path.anchor)
    for part in path.parts[bool(path.anchor) :]:
        if not os.path.exists(here / part):
            names = {name.lower(): name for name in _names_in(here)}
            close = difflib.get_close_matches(part.lower(), names, n=1)
            if not close:
                break
            part = names[close[0]]
        here /= part
    return here.absolute()


def _names_in(folder: Path) -> list[str]:
    try:
        return os.listdir(folder)
    except OSError:
        return []


def whole_number(name: str, value: object, low: int, high: int | None = None) -> int:
    if isinstance(value, int) and not isinstance(value, bool) and value >= low and (high is None or value <= high):
        return value
    span = f"of {low} or more" if high is None else f"from {low} to {high}"
    raise DataError(f"{name} must be a whole number {span}, not {value!r}.")


def flag(name: str, value: object) -> bool:
    # `data.skip_bad=no` arrives as a string, which Python would take for true.
    if value in (True, False):
        return bool(value)
    raise DataError(f"{name} must be true or false, not {value!r}.")


def quoted(text: str, limit: int = 60) -> str:
    """A piece of a user's file, short and free of control characters."""
    return repr(text if len(text) <= limit else text[:limit] + "...")
