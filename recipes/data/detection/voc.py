"""Detection data with Pascal VOC annotations."""

from __future__ import annotations

import unicodedata
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from ..errors import DataError, flag, quoted, suggestion, warn_about
from ..files import fold
from ..holdout import check_fraction
from ..images import check_image
from ..scan import Scan, with_progress
from ..source import Boxed, Source, Splits, class_names, image_shape
from .boxes import Corners, annotated, detection_splits
from .voc_layout import VocPair, find_pairs
from .voc_xml import Object, read_annotation

_HINT = "The boxes of JPEGImages/NAME.jpg belong in Annotations/NAME.xml. For .txt labels, choose data=yolo."

_Named = list[tuple[str, Corners]]


@dataclass(kw_only=True)
class Voc(Source):
    """XML annotations in `Annotations/` or beside their images. Without `classes`, the names found are sorted."""

    classes: Sequence[str] | None = None
    keep_difficult: bool = True
    val_fraction: float = 0.2
    skip_bad: bool = False

    def detections(self, size: int | None = None, channels: int | None = None) -> Splits[Boxed]:
        shape = image_shape(size, channels, natural=(128, 3))
        fraction = check_fraction(self.val_fraction)
        scan = Scan(skip_bad=self.skip_bad)
        flag("data.keep_difficult", self.keep_difficult)
        wanted = [unicodedata.normalize("NFC", name) for name in class_names(self.classes) or []]
        pairs = find_pairs(self._root_folder("the folder that holds Annotations/ and JPEGImages/"), scan)
        named = [self._checked(part, wanted, scan) for part in pairs]
        classes = wanted or _found_classes(named[0] + named[1])
        labels = {name: label for label, name in enumerate(classes)}
        parts = [
            [annotated(image, [(labels[name], box) for name, box in objects], scan) for image, objects in part]
            for part in named
        ]
        return detection_splits(parts, classes, shape=shape, fraction=fraction, skipped=scan.finish(), hint=_HINT)

    def _checked(self, pairs: list[VocPair], wanted: list[str], scan: Scan) -> list[tuple[Path, _Named]]:
        files = []
        for pair in with_progress(pairs):
            with scan.sample():
                files.append((pair.image, self._objects(pair, wanted, scan)))
        return files

    def _objects(self, pair: VocPair, wanted: list[str], scan: Scan) -> _Named:
        frame = check_image(pair.image, scan)
        if pair.xml is None:
            scan.note("Images with no annotation, used as background", pair.image)
            return []
        if (annotation := read_annotation(pair.xml)) is None:
            raise DataError(f"{pair.xml}: this is not a Pascal VOC annotation, whose outer tag is <annotation>.")
        annotation.check_size(frame, scan)
        objects = []
        for item in annotation.objects:
            if item.difficult and not self.keep_difficult:
                scan.note("Objects left out because they are marked difficult", item.where)
            else:
                objects.append((_known_name(item, wanted), annotation.fractions(item, frame, scan)))
        return objects


def _known_name(item: Object, wanted: list[str]) -> str:
    if wanted and item.name not in wanted:
        fix = suggestion(item.name, wanted) or " Add it there."
        raise DataError(f"{item.where}: the class {quoted(item.name)} is not in data.classes.{fix}")
    return item.name


def _found_classes(files: list[tuple[Path, _Named]]) -> list[str]:
    classes = sorted({name for _, objects in files for name, _ in objects})
    spellings: dict[str, list[str]] = {}
    for name in classes:
        spellings.setdefault(fold(name), []).append(name)
    alike = (" and ".join(names) for names in spellings.values() if len(names) > 1)
    warn_about(alike, "Class names that differ only in letter case, and count as different classes")
    return classes
