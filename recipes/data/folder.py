"""Images in a folder per class, or in one flat folder."""

from __future__ import annotations

import unicodedata
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

from .errors import DataError, examples, log, suggestion, warn_about
from .files import fold, no_images, only_images, split_folders, subfolders, unwrapped, walk
from .holdout import check_fraction, divide
from .images import ImageFiles, check_image
from .scan import Scan, with_progress
from .source import Labelled, Source, Splits, class_names, image_shape

_LOOSE = ""  # the group of images that lie in no class folder

_Groups = dict[str, list[Path]]


class _File(NamedTuple):
    path: str
    label: int


@dataclass(kw_only=True)
class ImageFolder(Source):
    """`root/CLASS/image`, perhaps below `train/` and `val/`. `classes` picks and orders the class folders."""

    classes: Sequence[str] | None = None
    val_fraction: float = 0.2
    skip_bad: bool = False

    def images(self, size: int | None = None, channels: int | None = None, labelled: bool = True) -> Splits[Labelled]:
        shape = image_shape(size, channels, natural=(32, 3))
        fraction = check_fraction(self.val_fraction)
        scan = Scan(skip_bad=self.skip_bad)
        classes, *groups = self._listing(labelled)
        train, val = (_checked(part, classes, scan) for part in groups)
        skipped = scan.finish()
        train, val = divide(train, val, fraction, group=lambda file: file.label)
        seen = {file.label for file in train}
        warn_about((name for label, name in enumerate(classes) if label not in seen), "Classes with no training image")
        return Splits(ImageFiles(train, *shape), ImageFiles(val, *shape), classes, *shape, skipped)

    def _listing(self, labelled: bool) -> tuple[list[str], _Groups, _Groups]:
        root = unwrapped(self._root_folder("a folder of images"))
        folders = split_folders(root)
        train, val = (
            (_groups(unwrapped(folders[0])), _groups(unwrapped(folders[1]))) if folders else (_groups(root), {})
        )
        if not train:
            raise no_images(folders[0] if folders else root)
        loose = len(train.get(_LOOSE, []))
        if not labelled and self.classes is None and 2 * loose >= sum(map(len, train.values())):
            return _as_one_class(root, train, val)
        if len(train) > 1 or not loose:
            warn_about(train.pop(_LOOSE, []) + val.pop(_LOOSE, []), "Images left out, as they lie in no class folder")
        if labelled and len(train) < 2:
            raise DataError(
                f"A classifier needs two class folders at least, and {root} has {len(train) - (_LOOSE in train)}. "
                "Put the images in a folder per class: cats/1.jpg, dogs/2.jpg."
            )
        if (wanted := class_names(self.classes)) is None:
            return list(train), train, val
        _check_present(wanted, train, root)
        return wanted, _only(wanted, train), _only(wanted, val)


def _groups(folder: Path) -> _Groups:
    """The images by the top folder that they lie in."""
    groups: _Groups = {}
    for image in only_images(walk(folder)):
        top, *below = image.relative_to(folder).parts
        groups.setdefault(_nfc(top) if below else _LOOSE, []).append(image)
    warn_about((entry for entry in subfolders(folder) if _nfc(entry.name) not in groups), "Folders with no images")
    return groups


def _as_one_class(root: Path, train: _Groups, val: _Groups) -> tuple[list[str], _Groups, _Groups]:
    if len(train) > 1:
        log.warning("Most images lie in no class folder (%s), so all count as one class.", examples(train[_LOOSE]))
    name = root.resolve().name or "images"
    joined = [{name: [image for images in part.values() for image in images]} for part in (train, val)]
    return [name], joined[0], joined[1]


def _check_present(wanted: list[str], groups: _Groups, root: Path) -> None:
    present = {fold(name) for name in groups}
    for name in wanted:
        if fold(name) not in present:
            raise DataError(
                f"data.classes has {name!r}, but {root} has no such class folder.{suggestion(name, groups)}"
            )


def _only(wanted: list[str], groups: _Groups) -> _Groups:
    keep = {fold(name) for name in wanted}
    warn_about((name for name in groups if fold(name) not in keep), "Class folders left out by data.classes")
    return {name: images for name, images in groups.items() if fold(name) in keep}


def _checked(groups: _Groups, classes: list[str], scan: Scan) -> list[_File]:
    # An exact name wins, since "a" and "A" are two classes in a data set of letters.
    labels = {fold(name): label for label, name in enumerate(classes)}
    labels |= {name: label for label, name in enumerate(classes)}
    files = []
    for name, path in with_progress([(name, path) for name, paths in groups.items() for path in paths]):
        with scan.sample():
            label = labels.get(name, labels.get(fold(name)))
            if label is None:
                raise DataError(f"{path}: the training folder has no class {name!r}.{suggestion(name, classes)}")
            check_image(path, scan)
            files.append(_File(str(path), label))
    return files


def _nfc(name: str) -> str:
    return unicodedata.normalize("NFC", name)
