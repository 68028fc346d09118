"""Finding the images, annotations and splits of a Pascal VOC data set."""

from __future__ import annotations

from pathlib import Path
from typing import NamedTuple

from ..errors import DataError, examples, quoted, warn_about
from ..files import (
    VAL_NAMES,
    Finder,
    child,
    contents,
    fold,
    is_image,
    only_images,
    split_folders,
    subfolders,
    unwrapped,
    walk,
)
from ..scan import Scan
from ..text import MAX_LIST_BYTES, read_lines
from .voc_xml import read_annotation

_IMAGE_FOLDERS = ("JPEGImages", "images", "PNGImages", "imgs", "img")
_XML_FOLDERS = ("Annotations", "annotation", "xmls", "xml", "labels")
_KIND_FOLDERS = {fold(name) for name in _IMAGE_FOLDERS + _XML_FOLDERS}


class VocPair(NamedTuple):
    image: Path
    xml: Path | None


def find_pairs(root: Path, scan: Scan) -> tuple[list[VocPair], list[VocPair]]:
    """The training and validation pairs; the second list is empty if the data has no split of its own."""
    root = unwrapped(root)
    years = [folder for folder in subfolders(root) if child(folder, "ImageSets")]
    if years and not child(root, *_XML_FOLDERS) and not split_folders(root):
        names = examples(folder.name for folder in years)
        raise DataError(f"{root} holds whole data sets ({names}). Name one: data.root={years[0]}")
    images, xmls = _kind_folders(root)
    if sets := _image_sets(root, scan):
        return _by_sets(_match(images, xmls, scan), sets, scan)
    if folders := split_folders(images):
        return _by_folders(folders, images, xmls, scan)
    return list(_match(images, xmls, scan).values()), []


def _kind_folders(folder: Path) -> tuple[Path, Path]:
    return child(folder, *_IMAGE_FOLDERS) or folder, child(folder, *_XML_FOLDERS) or folder


def _by_folders(
    folders: tuple[Path, Path], images: Path, xmls: Path, scan: Scan
) -> tuple[list[VocPair], list[VocPair]]:
    if images != xmls and _xml_files(xmls) and not _xml_files(images):  # one tree of annotations for both splits
        pairs = _match(images, xmls, scan).values()
        train, val = ([pair for pair in pairs if pair.image.is_relative_to(folder)] for folder in folders)
    else:
        train, val = (list(_match(*_kind_folders(folder), scan).values()) for folder in folders)
    return train, val


def _match(images: Path, xmls: Path, scan: Scan) -> dict[str, VocPair]:
    """Pair by file name, and only failing that by <filename>, which is often stale."""
    annotations = {_key(file, xmls): file for file in _xml_files(xmls) or _xml_files(images)}
    pairs: dict[str, VocPair] = {}
    for image in only_images(walk(images), expected=(".xml", ".txt")):
        key = _key(image, images)
        if key in pairs:
            scan.reject(f"{image}: {pairs[key].image.name} has the same name, so they share an annotation. Rename one.")
        else:
            pairs[key] = VocPair(image, annotations.pop(key, None))
    if not pairs:
        raise DataError(f"{images} holds no images; it has {contents(images)}. Expected JPEGImages/ and Annotations/.")
    by_name = _by_name(pairs)
    for xml in annotations.values():
        with scan.sample():
            _adopt(xml, pairs, by_name, scan)
    return pairs


def _xml_files(folder: Path) -> list[Path]:
    return [file for file in walk(folder) if file.suffix.lower() == ".xml"]


def _key(file: Path, folder: Path) -> str:
    folders = file.parent.relative_to(folder).parts if file.is_relative_to(folder) else ()
    return "/".join([*(fold(name) for name in folders if fold(name) not in _KIND_FOLDERS), _stem(file.stem)])


def _stem(name: str) -> str:
    return fold(Path(name).stem if is_image(Path(name)) else name)


def _by_name(pairs: dict[str, VocPair]) -> dict[str, list[str]]:
    keys: dict[str, list[str]] = {}
    for key in pairs:
        keys.setdefault(key.rpartition("/")[2], []).append(key)
    return keys


def _adopt(xml: Path, pairs: dict[str, VocPair], by_name: dict[str, list[str]], scan: Scan) -> None:
    annotation = read_annotation(xml)
    if annotation is None:
        scan.note("XML files left out because they are not VOC annotations", xml)
        return
    for name in (xml.stem, annotation.filename.replace("\\", "/").rpartition("/")[2]):
        free = [key for key in by_name.get(_stem(name), []) if pairs[key].xml is None]
        if len(free) == 1:
            pairs[free[0]] = VocPair(pairs[free[0]].image, xml)
            return
    raise DataError(f"{xml}: there is no image for it, by its name or by its <filename> {quoted(annotation.filename)}.")


def _image_sets(root: Path, scan: Scan) -> tuple[Path, Path | None] | None:
    folder = Finder().find(root, "ImageSets/Main") or child(root, "ImageSets") or root

    def first_filled(*names: str) -> Path | None:
        for file in filter(None, (child(folder, f"{name}.txt") for name in names)):
            if read_lines(file, MAX_LIST_BYTES):
                return file
            scan.note("Lists that name no image, and are not used", file)
        return None

    val = first_filled(*VAL_NAMES)
    # Without a validation list, trainval is all for training.
    own_val = val is not None and fold(val.stem).startswith("val")
    train = first_filled("train", "trainval") if own_val else first_filled("trainval", "train")
    return (train, val) if train else None


def _by_sets(
    pairs: dict[str, VocPair], sets: tuple[Path, Path | None], scan: Scan
) -> tuple[list[VocPair], list[VocPair]]:
    by_name = _by_name(pairs)
    train, val = (_listed(file, pairs, by_name, scan) if file else {} for file in sets)
    unlisted = (pair.image for key, pair in pairs.items() if key not in train and key not in val)
    warn_about(unlisted, f"Images left out because they are not in {' or '.join(file.name for file in sets if file)}")
    return list(train.values()), list(val.values())


def _listed(file: Path, pairs: dict[str, VocPair], by_name: dict[str, list[str]], scan: Scan) -> dict[str, VocPair]:
    listed = {}
    for line, text in read_lines(file, MAX_LIST_BYTES):
        # A line is an image's name. Some lists give its path, or more columns after it.
        names = [name.replace("\\", "/") for name in (text, text.split()[0])]
        keys = [fold(name) for name in names if fold(name) in pairs]
        keys += [found[0] for name in names if len(found := by_name.get(_stem(name.rpartition("/")[2]), [])) == 1]
        if keys:
            listed[keys[0]] = pairs[keys[0]]
        else:
            scan.reject(f"{file}, line {line}: there is no image called {quoted(text)}.")
    return listed
