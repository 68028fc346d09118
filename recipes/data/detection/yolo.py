"""Detection data with YOLO label files."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

from ..errors import log
from ..holdout import check_fraction
from ..images import check_image
from ..scan import Scan, with_progress
from ..source import Boxed, Source, Splits, class_names, image_shape
from .boxes import Annotated, annotated, detection_splits
from .yolo_classes import Classes, ClassList
from .yolo_labels import read_labels
from .yolo_layout import Layout, Pair, find_layout

_HINT = "The boxes of images/NAME.jpg belong in labels/NAME.txt. For XML annotations, choose data=voc."


@dataclass(kw_only=True)
class Yolo(Source):
    """`root` is the data set's folder, its data.yaml or a CSV of pairs. `classes` overrides the names in it."""

    classes: Sequence[str] | None = None
    val_fraction: float = 0.2
    skip_bad: bool = False

    def detections(self, size: int | None = None, channels: int | None = None) -> Splits[Boxed]:
        shape = image_shape(size, channels, natural=(128, 3))
        fraction = check_fraction(self.val_fraction)
        scan = Scan(skip_bad=self.skip_bad)
        wanted = class_names(self.classes)
        layout = find_layout(self._existing_root("the data set's folder, its data.yaml or a CSV of pairs"), scan)
        classes = _classes(layout, wanted)
        keypoints = bool(layout.spec and layout.spec.keypoints)
        parts = [_checked(pairs, classes, scan, keypoints) for pairs in (layout.train, layout.val)]
        skipped = scan.finish()
        names = classes.names or _numbered_classes(parts[0] + parts[1])
        return detection_splits(parts, names, shape=shape, fraction=fraction, skipped=skipped, hint=_HINT)


def _classes(layout: Layout, wanted: list[str] | None) -> Classes:
    spec = layout.spec
    folders = dict.fromkeys(label.parent for _, label in layout.train + layout.val if label)
    if wanted:
        return Classes(layout.root, folders, ClassList(wanted, "data.classes"), overrides=True)
    declared = ClassList(spec.names, str(spec.file)) if spec and spec.names else None
    return Classes(layout.root, folders, declared, count=spec.count if spec else None)


def _checked(pairs: list[Pair], classes: Classes, scan: Scan, keypoints: bool) -> list[Annotated]:
    files = []
    for image, label in with_progress(pairs):
        with scan.sample():
            objects = []
            if label:
                numbered = read_labels(label, classes.names_in(label.parent), scan, keypoints=keypoints)
                objects = [(classes.label(label, number), box) for number, box in numbered]
            check_image(image, scan)
            files.append(annotated(image, objects, scan))
            if label is None:
                scan.note("Images with no label file, used as background", image)
            elif not objects:  # That is how the format marks a background, but a failed export looks the same.
                scan.note("Empty label files, whose images are used as background", label)
    return files


def _numbered_classes(files: list[Annotated]) -> list[str]:
    count = 1 + max((int(file.boxes[:, 0].max()) for file in files if len(file.boxes)), default=-1)
    if count:
        log.warning("No class names were found, so the classes are 0 to %d. Name them with data.classes.", count - 1)
    return [str(label) for label in range(count)]
