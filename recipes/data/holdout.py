"""Dividing files into training and validation samples."""

from __future__ import annotations

import hashlib
import os
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Protocol, TypeVar

from .errors import DataError, counted, log, warn_about
from .files import fold


class HasPath(Protocol):
    @property
    def path(self) -> str: ...


T = TypeVar("T", bound=HasPath)


def check_fraction(value: object) -> float:
    if isinstance(value, float) and 0 < value < 1:
        return value
    raise DataError(f"data.val_fraction must lie above 0 and below 1, such as 0.2, not {value!r}.")


def divide(
    train: Sequence[T], val: Sequence[T], fraction: float, group: Callable[[T], int] = lambda _: 0
) -> tuple[list[T], list[T]]:
    """The data's own split, with no image on both sides; or, if it has none, `fraction` of each group held out."""
    if not train:
        raise DataError("No usable training images are left. Check data.root and the messages above.")
    held = {os.path.abspath(item.path) for item in val}
    unseen = [item for item in train if os.path.abspath(item.path) not in held]
    if not unseen:
        log.warning("The validation split holds every training image, so data.val_fraction is held out in its place.")
    if not val or not unseen:
        return _hold_out(train, fraction, group)
    both = (item.path for item in train if os.path.abspath(item.path) in held)
    warn_about(both, "Images in both splits, used only for validation")
    return unseen, list(val)


def _hold_out(items: Sequence[T], fraction: float, group: Callable[[T], int]) -> tuple[list[T], list[T]]:
    if len(items) < 2:
        raise DataError(f"{items[0].path} is the only usable image. Training and validation need one each at least.")
    groups: dict[int, list[T]] = {}
    for item in sorted(items, key=_lot):
        groups.setdefault(group(item), []).append(item)
    shares = (members[: _share(len(members), fraction)] for members in groups.values())
    held = {item.path for share in shares for item in share} or {max(groups.values(), key=len)[0].path}
    log.info("Holding out %s of %s for validation.", f"{len(held):,}", counted(len(items), "image"))
    return [item for item in items if item.path not in held], [item for item in items if item.path in held]


def _share(count: int, fraction: float) -> int:
    """A group of two or more is on both sides."""
    return min(max(round(fraction * count), 1), count - 1)


def _lot(item: HasPath) -> bytes:
    # By name, so that the split outlives moving the folder, converting the images and reordering a list.
    return hashlib.sha256(fold(Path(item.path).stem).encode(errors="replace")).digest()
