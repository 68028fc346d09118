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
    return f" Did you mean {close!r}?" if (close := _closest(word, choices)) else ""


def _closest(word: str, choices: Iterable[str]) -> str:
    by_lower = {choice.lower(): choice for choice in choices}
    return next((by_lower[close] for close in difflib.get_close_matches(word.lower(), by_lower, n=1)), "")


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
            # os.walk gives nothing for a folder that cannot be read.
            _, folders, files = next(os.walk(here), ("", [], []))
            if not (part := _closest(part, folders + files)):
                break
        here /= part
    return here.absolute()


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
