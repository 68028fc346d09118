"""Finding the images and label files of a YOLO data set."""

from __future__ import annotations

import os
import re
from collections.abc import Iterable, Iterator
from functools import cache
from pathlib import Path
from typing import NamedTuple

from ..errors import DataError, examples, existing, log, quoted, warn_about
from ..files import (
    VAL_NAMES,
    Finder,
    child,
    children,
    contents,
    fold,
    is_image,
    is_within,
    no_images,
    only_images,
    split_folders,
    unwrapped,
    walk,
)
from ..scan import Scan
from ..text import MAX_LIST_BYTES, read_lines
from .pairs_csv import lists_images, read_pairs
from .yolo_classes import NAME_FILES
from .yolo_yaml import YAML_NAMES, DataYaml, read_data_yaml

_YAML = (".yaml", ".yml")
_CSV = (".csv", ".tsv")
_IMAGE_FOLDERS = ("images", "jpegimages")
_LEADING_UP = re.compile(r"^(\.\.[/\\]+)+")
# Roboflow writes this for folders that lie beside the data.yaml.
_ROBOFLOW = re.compile(r"\.\.[/\\](train|valid|val|test)[/\\]images[/\\]?")


class Pair(NamedTuple):
    image: Path
    label: Path | None


class Layout(NamedTuple):
    root: Path
    train: list[Pair]
    val: list[Pair]
    spec: DataYaml | None


def find_layout(root: Path, scan: Scan) -> Layout:
    """`root` is the data set's folder, its data.yaml or a CSV of pairs."""
    if root.is_dir():
        root = root if _with_suffix(root, _CSV) else unwrapped(root)
        return _Search(root, scan).layout(_choose_yaml(root), None)
    if root.suffix.lower() in _YAML:
        return _Search(root.parent, scan).layout(root, None)
    if root.suffix.lower() in _CSV:
        return _Search(root.parent, scan).layout(_choose_yaml(root.parent), root)
    raise DataError(f"data.root={root} must be a folder, a .yaml file or a .csv file. Unpack an archive first.")


class _Search:
    def __init__(self, root: Path, scan: Scan) -> None:
        self._root = root
        self._scan = scan
        self._finder = Finder()
        self._label_folders = cache(self._find_label_folders)

    def layout(self, yaml_file: Path | None, csv_file: Path | None) -> Layout:
        spec = read_data_yaml(yaml_file) if yaml_file else None
        if spec and spec.train and not csv_file:
            train, val = (
                [pair for written, where in part for pair in self._from_place(self._entry(spec, written, where))]
                for part in (spec.train, spec.val)
            )
        elif csv_file := csv_file or _choose_csv(self._root):
            val_file = _validation_csv(csv_file)
            train = list(self._from_csv(csv_file))
            val = list(self._from_csv(val_file)) if val_file else []
        else:
            train, val = self._from_folders()
        if train and not any(is_within(pair.image, self._root) for pair in train):
            read = os.path.abspath(train[0].image.parent)
            if (own := self._finder.find_moved(self._root, read)) and any(map(is_image, walk(own))):
                log.warning("Training on %s as written, and not on %s. If that is wrong, correct the path.", read, own)
        return Layout(self._root, self._distinct(train), self._distinct(val), spec)

    def _entry(self, spec: DataYaml, written: str, where: str) -> Path:
        """Where a `train:` or `val:` entry leads."""
        based = self._finder.find(self._root, spec.base) if spec.base else None
        # Of an export that lies beside its data.yaml, a missing split is not taken from the export around it.
        stays_inside = _ROBOFLOW.fullmatch(written) and any(
            _ROBOFLOW.fullmatch(other) and self._first(other[3:], self._root) for other, _ in spec.train
        )
        if stays_inside:
            place = self._first(written[3:], self._root)
        else:
            place = self._first(written, based, self._root)
            place = self._own_copy(place, written, where) if _LEADING_UP.match(f"{spec.base or written}/") else place
            place = place or self._moved(written, self._root, where)
            place = place or (self._moved(f"{spec.base}/{written}", self._root, where) if spec.base else None)
        try:
            as_meant = self._root / written[3:] if stays_inside else (based or self._root) / written
            return place or existing(str(as_meant).replace("\\", "/"))
        except DataError as error:
            raise DataError(f"{where}: {error}") from None

    def _own_copy(self, found: Path | None, written: str, where: str) -> Path | None:
        """Tools disagree on where `..` starts from, so what is in the data set's folder wins over what is outside."""
        own = found and not is_within(found, self._root) and self._first(_LEADING_UP.sub("", written), self._root)
        if not own or not is_within(own, self._root):
            return found
        self._scan.note("Paths that lead out of the data set's folder, read from the same place inside it", where)
        return own

    def _from_place(self, place: Path) -> Iterable[Pair]:
        if place.is_dir():
            return self._from_folder(place)
        return self._from_csv(place) if place.suffix.lower() in _CSV else self._from_list(place)

    def _from_folders(self) -> tuple[list[Pair], list[Pair]]:
        images = child(self._root, *_IMAGE_FOLDERS) or self._root
        if folders := split_folders(images):
            return self._from_folder(folders[0]), self._from_folder(folders[1])
        return self._from_folder(images), []

    def _from_folder(self, folder: Path) -> list[Pair]:
        folder = child(folder, *_IMAGE_FOLDERS) or folder
        images = only_images(walk(folder), expected=(".txt", ".names", ".labels", ".cache", *_YAML))
        if not images:
            raise DataError(f"{no_images(folder)} It holds {contents(folder)}.")
        pairs = [Pair(image, self._label_for(image)) for image in images]
        labels = self._label_folders(folder)[0]
        used = {pair.label for pair in pairs}
        spare = (file for file in walk(labels) if file.suffix.lower() == ".txt" and file not in used)
        warn_about((file for file in spare if fold(file.name) not in NAME_FILES), "Label files that have no image")
        return pairs

    def _from_list(self, file: Path) -> Iterator[Pair]:
        if not (lines := read_lines(file, MAX_LIST_BYTES)):
            self._scan.note("Lists that name no image", file)
        for line, written in lines:
            if image := self._listed_image(written, file, f"{file}, line {line}"):
                yield Pair(image, self._label_for(image))

    def _from_csv(self, file: Path) -> Iterator[Pair]:
        labels = self._finder.find(file.parent, "labels")
        for row in read_pairs(file, self._scan):
            if not (image := self._listed_image(row.image, file, row.where)):
                continue
            if row.label is None:
                yield Pair(image, self._label_for(image))
                continue
            label = self._first(row.label, labels, file.parent, *self._label_folders(image.parent))
            label = self._own_copy(label, row.label, row.where) or self._moved(row.label, file.parent, row.where)
            if label is None and (label := self._label_for(image)):
                self._scan.note("Rows whose label file is missing, read with the one named after the image", row.where)
            yield Pair(image, label)

    def _listed_image(self, written: str, listing: Path, where: str) -> Path | None:
        folder = listing.parent
        image = self._first(written, self._finder.find(folder, "images"), folder, self._root)
        image = self._own_copy(image, written, where) or self._moved(written, folder, where)
        if image is None:
            self._scan.reject(f"{where}: there is no image {quoted(written, 200)} in {folder} or its images folder.")
        return image

    def _first(self, written: str, *bases: Path | None) -> Path | None:
        return self._finder.first([written], bases)

    def _moved(self, written: str, base: Path, where: str) -> Path | None:
        if found := self._finder.find_moved(base, written):
            self._scan.note("Paths that do not exist as written, and were found in the data set's folder", where)
        return found

    def _find_label_folders(self, folder: Path) -> list[Path]:
        """Where the labels of this folder's images may be: with `labels` for the last `images`, here, or next door."""
        parts = folder.absolute().parts
        last = max((at for at, part in enumerate(parts) if fold(part) in _IMAGE_FOLDERS), default=0)
        twin = last and self._finder.find(Path(*parts[:last]), "/".join(("labels", *parts[last + 1 :])))
        places = [each for each in (twin, folder, self._finder.find(folder.parent, "labels")) if each]
        # Labels outside the data set's folder are a guess, so they count only for images that have none inside.
        inside = [place for place in places if is_within(place, self._root)]
        names = (name for image in children(folder) if is_image(image) for name in _label_names(image))
        return inside if inside != places and self._finder.first(names, inside) else places

    def _label_for(self, image: Path) -> Path | None:
        names = _label_names(image)
        folders = self._label_folders(image.parent)
        # A broken link stands for labels that are lost, and not for a background. Reading it says so.
        links = (folder / name for name in names for folder in folders if os.path.islink(folder / name))
        return self._finder.first(names, folders) or next(links, None)

    def _distinct(self, pairs: list[Pair]) -> list[Pair]:
        by_image: dict[str, Pair] = {}
        for pair in pairs:
            first = by_image.setdefault(os.path.abspath(pair.image), pair)
            if len({label and os.path.abspath(label) for label in (first.label, pair.label)}) > 1:
                self._scan.reject(f"{pair.image}: it is listed with two label files, {first.label} and {pair.label}.")
            elif first is not pair:
                self._scan.note("Images listed more than once, which count once", pair.image)
        return list(by_image.values())


def _label_names(image: Path) -> tuple[str, str]:
    return f"{image.stem}.txt", f"{image.name}.txt"


def _with_suffix(folder: Path, suffixes: tuple[str, ...]) -> list[Path]:
    return [entry for entry in children(folder) if entry.suffix.lower() in suffixes and not entry.name.startswith("~$")]


def _choose_yaml(root: Path) -> Path | None:
    return child(root, *YAML_NAMES) or _only(_with_suffix(root, _YAML))


def _choose_csv(root: Path) -> Path | None:
    if train := child(root, *(f"train{suffix}" for suffix in _CSV)):
        return train
    files = _with_suffix(root, _CSV)
    usable = [file for file in files if lists_images(file)]
    warn_about((file for file in files if file not in usable), "CSV files not used because they name no images")
    return _only([file for file in usable if fold(file.stem) not in VAL_NAMES] or usable)


def _validation_csv(train: Path) -> Path | None:
    val = child(train.parent, *(name + suffix for name in VAL_NAMES for suffix in _CSV))
    if val is None or val.samefile(train):
        return None
    log.info("Validating on %s.", val)
    return val


def _only(files: list[Path]) -> Path | None:
    if len(files) > 1:
        names = examples((file.name for file in files), limit=6)
        raise DataError(f"{files[0].parent} holds several candidates ({names}). Name one: data.root={files[0]}")
    return files[0] if files else None
