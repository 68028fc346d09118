"""Turns values of any type and size into short text for a person."""

from __future__ import annotations

import re
import sys
from collections.abc import Sequence

LARGEST_COUNT = 2**53  # Beyond this a float no longer holds every whole number.

# Control codes drive terminals, direction overrides reorder source text, and lone surrogates cannot be encoded.
_UNPRINTABLE = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069\ud800-\udfff]")


def printable(text: str) -> str:
    return _UNPRINTABLE.sub(lambda match: ascii(match[0])[1:-1], text.replace("\r\n", "\n"))


def clip(value: object, limit: int = 200) -> str:
    text = "" if value is None else str(value)
    if len(text) > limit:
        text = f"{text[:limit]}… [{plural(len(text) - limit, 'character')} left out]"
    return printable(text)


def as_count(value: object) -> int | None:
    return value if type(value) is int and 0 <= value < LARGEST_COUNT else None


def as_finite(value: object) -> float | None:
    if isinstance(value, bool) or not isinstance(value, (int, float)):
        return None
    return float(value) if abs(value) <= sys.float_info.max else None


def plural(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def listing(items: Sequence[str], limit: int = 5, total: int | None = None) -> str:
    """The first few of `total` items, and how many more there are."""
    shown = list(items[:limit])
    more = (len(items) if total is None else total) - len(shown)
    if more > 0:
        shown.append(f"{more:,} more")
    return " and ".join(filter(None, [", ".join(shown[:-1]), *shown[-1:]]))


def number(value: float | None, digits: int = 4) -> str:
    if value is None:
        return "not finite"
    if 1000 <= abs(value) < 1e6:
        return f"{value:,.0f}"
    return re.sub(r"e\+?(-?)0*", r"e\1", f"{value + 0.0:.{digits}g}")


def duration(seconds: float) -> str:
    if seconds < 60:
        return f"{seconds:.1f} s"
    minutes, rest = divmod(round(seconds), 60)
    return f"{minutes} min {rest} s" if minutes < 60 else f"{minutes // 60:,} h {minutes % 60} min"
