"""What the class numbers in YOLO label files mean, when folders bring class lists of their own."""

from __future__ import annotations

import os
from collections.abc import Iterable
from dataclasses import dataclass
from functools import cache
from pathlib import Path

from ..errors import DataError, examples, log, warn_about
from ..files import Finder, fold
from ..text import MAX_ANNOTATION_BYTES, read_text
from .yolo_yaml import YAML_NAMES, read_data_yaml

NAME_FILES = ("classes.txt", "obj.names", "classes.names", "_darknet.labels")


@dataclass(frozen=True)
class ClassList:
    """Class names in the order of their numbers, and the file or option that gives them."""

    names: list[str]
    origin: str

    def __str__(self) -> str:
        return f"{self.origin} ({examples(self.names)})"


class Classes:
    """The data set's class names, and the list that the label files of each folder were numbered by.

    Where all folders number alike, numbers are kept. Otherwise classes are matched by name.
    """

    def __init__(
        self,
        root: Path,
        folders: Iterable[Path],
        declared: ClassList | None,
        *,
        count: int | None = None,
        overrides: bool = False,
    ) -> None:
        """`declared` names all classes; with `overrides` it is the user's option. `count` is a data.yaml's `nc`."""
        finder = Finder()
        self._root = Path(os.path.abspath(root))
        self._list_in = cache(lambda folder, names: _read_list(finder.first(names, [folder])))
        top = self._list_in(root, NAME_FILES) or self._list_in(root / "labels", NAME_FILES)
        own = {folder: self._nearest(folder) for folder in folders}
        lists = list({each.origin: each for each in own.values() if each}.values())
        self._key = fold if all(_is_caseless(each.names) for each in [*lists, declared, top] if each) else str
        longest = max(lists, key=lambda each: len(each.names), default=None)
        main = declared or top or longest
        self.names = main.names if main else None
        self._by_name: dict[Path, ClassList] = {}
        lists_differ = longest and any(self._differ(each, longest) for each in lists)
        contrary = [each for each in (*lists, top) if each and main and self._moves_a_name(each, main)]
        if main and (lists_differ or (not overrides and any(each in lists for each in contrary))):
            self._match_by_name(own, main, lists, may_add=declared is None)
        elif contrary:
            log.warning("%s and %s number the classes differently. The first is used.", main, contrary[0])
        elif count and not declared:
            self.names = [str(label) for label in range(count)]

    def names_in(self, folder: Path) -> list[str] | None:
        """The names of the numbers that this folder's label files use."""
        return self._by_name[folder].names if self._by_name else self.names

    def label(self, file: Path, number: int) -> int:
        """The data set's class for a number in this label file."""
        if not self._by_name:
            return number
        own = self._by_name[file.parent]
        name = own.names[number]
        if self._key(name) not in self._labels:
            raise DataError(
                f"{file}: class {number} is {name!r} in {own.origin}, and {self._main} has no such "
                "class. Add it there, or delete the class list that is out of date."
            )
        return self._labels[self._key(name)]

    def _match_by_name(
        self, own: dict[Path, ClassList | None], main: ClassList, lists: list[ClassList], *, may_add: bool
    ) -> None:
        for folder, found in own.items():
            if found is None and Path(os.path.abspath(folder)) != self._root:
                raise DataError(
                    f"The class lists differ: {examples({str(each): 0 for each in [main, *lists]})}. {folder} has "
                    "none, so its numbers could follow either. Put the right list there, or delete the wrong one."
                )
            self._by_name[folder] = found or main
        self._main = main
        self.names = list(main.names)
        self._labels = {self._key(name): label for label, name in enumerate(main.names)}
        for name in (name for each in lists if may_add for name in each.names):
            if self._labels.setdefault(self._key(name), len(self.names)) == len(self.names):
                self.names.append(name)
        warn_about(
            (each for each in lists if self._differ(each, main)), f"Class lists matched by name, unlike {main.origin}"
        )

    def _nearest(self, folder: Path) -> ClassList | None:
        """The list in this folder or the nearest above it, short of the data set's own."""
        start = Path(os.path.abspath(folder))
        below = (each for each in (start, *start.parents) if not self._root.is_relative_to(each))
        return next(filter(None, (self._list_in(each, (*NAME_FILES, *YAML_NAMES)) for each in below)), None)

    def _differ(self, one: ClassList, other: ClassList) -> bool:
        """A list that is the start of another agrees with it: labelling tools append each class as it comes."""
        return any(self._key(a) != self._key(b) for a, b in zip(one.names, other.names, strict=False))

    def _moves_a_name(self, one: ClassList, other: ClassList) -> bool:
        """Lists with no name in common may be translations. One name under two numbers is a contradiction."""
        ours, theirs = ([self._key(name) for name in each.names] for each in (one, other))
        known = set(theirs)
        return any(name in known and theirs[number : number + 1] != [name] for number, name in enumerate(ours))


def _is_caseless(names: list[str]) -> bool:
    """False for a data set of letters, where "a" and "A" are two classes."""
    return len({fold(name) for name in names}) == len(set(names))


def _read_list(file: Path | None) -> ClassList | None:
    if file is None:
        return None
    if fold(file.name) in YAML_NAMES:
        names = read_data_yaml(file).names
    else:
        # No comments here: "#" is a class in a data set of characters.
        lines = [line.strip() for line in read_text(file, MAX_ANNOTATION_BYTES).rstrip().split("\n")]
        if any(lines) and not all(lines):
            log.warning("%s has blank lines, which do not count when the classes are numbered.", file)
        names = [line for line in lines if line]
        if not names:
            log.warning("%s is empty, so it is not used as a list of classes.", file)
    return ClassList(names, str(file)) if names else None
