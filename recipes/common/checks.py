"""Range checks for the recipes' options. The command line has checked their types already."""

from __future__ import annotations

import math
from collections.abc import Collection, Sequence

from safetrain import ConfigurationError


def positive(**options: float) -> None:
    for name, value in options.items():
        if not 0 < value < math.inf:
            raise ConfigurationError(f"{name} is {value}. Set it to a number above 0.")


def not_negative(**options: float) -> None:
    for name, value in options.items():
        if not 0 <= value < math.inf:
            raise ConfigurationError(f"{name} is {value}. Set it to 0 or more.")


def fraction(**options: float) -> None:
    for name, value in options.items():
        if not 0 <= value < 1:
            raise ConfigurationError(f"{name} is {value}. Set it to at least 0 and less than 1.")


def between(low: float, high: float, **options: float) -> None:
    for name, value in options.items():
        if not low <= value <= high:
            raise ConfigurationError(f"{name} is {value}. Set it to a number from {low} to {high}.")


def one_of(choices: Collection[object], **options: object) -> None:
    for name, value in options.items():
        if value not in choices:
            raise ConfigurationError(f"{name} is {value!r}. Choose from: {', '.join(map(str, choices))}.")


def all_positive(**options: Sequence[int]) -> None:
    for name, values in options.items():
        if not values or min(values) < 1:
            raise ConfigurationError(f"{name} is {list(values)}. Give at least one number, and only numbers above 0.")


def batch_norm_has_values(images: int, size: int, stride: int) -> None:
    """BatchNorm cannot train on one number, which is all that one image has left at a total stride of its size."""
    if images == 1 and size <= stride:
        raise ConfigurationError(
            f"BatchNorm cannot train on batches of one image of {size} pixels. "
            f"Use a batch_size and a training set of 2 or more, or a size above {stride}."
        )
