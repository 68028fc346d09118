"""Finding the images, label files and class names of a YOLO data set."""

from __future__ import annotations

import os
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

from .errors import DataError, examples, existing, log, quoted, warn_about
from .files import (
    VAL_NAMES,
    Finder,
    child,
    children,
    contents,
    fold,
    no_images,
    only_images,
    split_folders,
    unwrapped,
    walk,
)
from .pairs_csv import lists_images, read_pairs
from .scan import Scan
from .text import MAX_ANNOTATION_BYTES, MAX_LIST_BYTES, read_lines, read_text
from .yolo_yaml import read_data_yaml

_YAML, _CSV = (".yaml", ".yml"), (".csv", ".tsv")
_IMAGE_FOLDERS = ("images", "jpegimages")
_NAME_FILES = ("classes.txt", "obj.names", "classes.names", "_darknet.labels")


class Pair(NamedTuple):
    image: Path
    label: Path | None


@dataclass(frozen=True)
class Layout:
    train: list[Pair]
    val: list[Pair]
    names: list[str] | None
    keypoints: bool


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
        self._root, self._scan, self._finder = root, scan, Finder()

    def layout(self, yaml_file: Path | None, csv_file: Path | None) -> Layout:
        spec = read_data_yaml(yaml_file) if yaml_file else None
        if spec and spec.train and not csv_file:
            train, val = (
                [pair for written, where in part for pair in self._from_entry(spec.base, written, where)]
                for part in (spec.train, spec.val)
            )
        elif csv_file := csv_file or _choose_csv(self._root):
            val_file = _validation_csv(csv_file)
            train, val = list(self._from_csv(csv_file)), list(self._from_csv(val_file)) if val_file else []
        else:
            train, val = self._from_folders()
        names = (spec.names if spec else None) or self._listed_names(train)
        return Layout(self._distinct(train), self._distinct(val), names, bool(spec and spec.keypoints))

    def _from_entry(self, base: str, written: str, where: str) -> list[Pair]:
        """One `train:` or `val:` entry: a folder, a list of images or a CSV of pairs."""
        based = self._finder.find(self._root, base) if base else None
        place = self._first(written, based, self._root)
        place = place or self._moved(written, self._root, where)
        place = place or (self._moved(f"{base}/{written}", self._root, where) if base else None)
        if place is None:
            try:
                existing((based or self._root) / written.replace("\\", "/"))
            except DataError as error:
                raise DataError(f"{where}: {error}") from None
            raise DataError(f"{where}: {quoted(written)} does not exist.")
        if place.is_dir():
            return self._from_folder(place)
        return list(self._from_csv(place) if place.suffix.lower() in _CSV else self._from_list(place))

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
        labels, used = self._label_folder(folder) or folder, {pair.label for pair in pairs}
        spare = (file for file in walk(labels) if file.suffix.lower() == ".txt" and file not in used)
        warn_about((file for file in spare if fold(file.name) not in _NAME_FILES), "Label files that have no image")
        return pairs

    def _from_list(self, file: Path) -> Iterator[Pair]:
        for line, written in read_lines(file, MAX_LIST_BYTES):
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
            label = self._first(row.label, labels, file.parent, self._label_folder(image.parent), image.parent)
            label = label or self._moved(row.label, file.parent, row.where)
            if label is None and (label := self._label_for(image)):
                self._scan.note("Rows whose label file is missing, read with the one named after the image", row.where)
            yield Pair(image, label)

    def _listed_image(self, written: str, listing: Path, where: str) -> Path | None:
        folder = listing.parent
        image = self._first(written, self._finder.find(folder, "images"), folder, self._root)
        image = image or self._moved(written, folder, where)
        if image is None:
            self._scan.reject(f"{where}: there is no image {quoted(written, 200)} in {folder} or its images folder.")
        return image

    def _first(self, written: str, *bases: Path | None) -> Path | None:
        return next(filter(None, (self._finder.find(base, written) for base in bases if base)), None)

    def _moved(self, written: str, base: Path, where: str) -> Path | None:
        if found := self._finder.find_moved(base, written):
            self._scan.note("Paths that do not exist as written, and were found in the data set's folder", where)
        return found

    def _label_folder(self, folder: Path) -> Path | None:
        """The same path with `labels` in place of the last `images`."""
        parts = folder.absolute().parts
        for index in reversed(range(len(parts))):
            if fold(parts[index]) in _IMAGE_FOLDERS:
                return self._finder.find(Path(*parts[:index]), "/".join(("labels", *parts[index + 1 :])))
        return None

    def _label_for(self, image: Path) -> Path | None:
        folders = self._label_folder(image.parent), image.parent, self._finder.find(image.parent.parent, "labels")
        return self._first(f"{image.stem}.txt", *folders) or self._first(f"{image.name}.txt", *folders)

    def _listed_names(self, train: list[Pair]) -> list[str] | None:
        beside_labels = next((pair.label.parent for pair in train if pair.label), None)
        folders = self._root, self._finder.find(self._root, "labels"), beside_labels
        file = next(filter(None, (self._first(name, *folders) for name in _NAME_FILES)), None)
        if file is None:
            return None
        # No comments here: "#" is a class in a data set of characters.
        lines = [line.strip() for line in read_text(file, MAX_ANNOTATION_BYTES).rstrip().split("\n")]
        if any(lines) and not all(lines):
            log.warning("%s has blank lines, which do not count when the classes are numbered.", file)
        return [line for line in lines if line] or None

    def _distinct(self, pairs: list[Pair]) -> list[Pair]:
        by_image: dict[str, Pair] = {}
        for pair in pairs:
            first = by_image.setdefault(os.path.abspath(pair.image), pair)
            if first.label != pair.label:
                self._scan.reject(f"{pair.image}: it is listed with two label files, {first.label} and {pair.label}.")
            elif first is not pair:
                self._scan.note("Images listed more than once, which count once", pair.image)
        return list(by_image.values())


def _with_suffix(folder: Path, suffixes: tuple[str, ...]) -> list[Path]:
    return [entry for entry in children(folder) if entry.suffix.lower() in suffixes and not entry.name.startswith("~$")]


def _choose_yaml(root: Path) -> Path | None:
    return child(root, "data.yaml", "data.yml", "dataset.yaml", "dataset.yml") or _only(_with_suffix(root, _YAML))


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
