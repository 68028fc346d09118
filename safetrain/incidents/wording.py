"""Small pieces of the sentences that incidents are made of."""

from __future__ import annotations

from collections.abc import Iterable

from torch import Tensor


def listed(names: list[str], most: int = 6) -> str:
    """Such as "a, b and c"."""
    if len(names) > most:
        return f"{', '.join(names[:most])} and {len(names) - most} more"
    return names[0] if len(names) == 1 else f"{', '.join(names[:-1])} and {names[-1]}"


def listed_modules(paths: Iterable[str]) -> str:
    """Such as "'encoder.0' and '<model>'"."""
    return listed([repr(path or "<model>") for path in paths])


def describe_non_finite(values: Tensor) -> str:
    """Such as "2 NaN in 160 values"."""
    counts = {"NaN": int(values.isnan().sum()), "Inf": int(values.isinf().sum())}
    total = "1 value" if values.numel() == 1 else f"{values.numel()} values"
    return " and ".join(f"{count} {name}" for name, count in counts.items() if count) + f" in {total}"
