"""One Pascal VOC annotation."""

from __future__ import annotations

import re
import unicodedata
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

from lxml import etree
from lxml.etree import _Element as Element

from ..errors import DataError, quoted
from ..images import Frame
from ..scan import Scan
from ..text import MAX_ANNOTATION_BYTES, number, read_bytes, visible
from .boxes import Corners, clipped

_EDGES = ("xmin", "ymin", "xmax", "ymax")


class Object(NamedTuple):
    name: str
    pixels: Corners
    difficult: bool
    where: str


@dataclass(frozen=True)
class Annotation:
    path: Path
    filename: str
    size: tuple[float, float] | None
    objects: list[Object]

    def fractions(self, item: Object, frame: Frame, scan: Scan) -> Corners:
        """An object's box on the upright image."""
        width, height = self.size or frame[:2]
        left, top, right, bottom = item.pixels
        # VOC counts pixels from 1 and includes both ends.
        box = (left - 1) / width, (top - 1) / height, right / width, bottom / height
        box = clipped(box, item.where, scan, rounding=1.001 / min(width, height))
        return _turned(box, frame.turn) if self._is_sideways(frame) else box

    def check_size(self, frame: Frame, scan: Scan) -> None:
        if self.size is None or self.size == frame[:2]:
            return
        if self._is_sideways(frame):
            scan.note("Annotations made before the photo's EXIF rotation, and turned with it", self.path)
        elif _same_shape(self.size, frame[:2]):
            scan.note("Annotations made at another size than their image's, and scaled to it", self.path)
        else:
            raise DataError(
                f"{self.path}: its size is {self.size[0]:g} x {self.size[1]:g}, but the image is {frame.width} x "
                f"{frame.height}. Correct <size>, or annotate the image again if it was cropped or turned."
            )

    def _is_sideways(self, frame: Frame) -> bool:
        if self.size is None or frame.turn < 5 or _same_shape(self.size, frame[:2]):
            return False
        return _same_shape(self.size, (frame.height, frame.width))


def read_annotation(path: Path) -> Annotation | None:
    """None if the file is some other kind of XML."""
    root = _parse(path)
    if root.tag != "annotation" and root.find("object/bndbox") is None:
        return None
    objects = [_object(element, path) for element in root.findall("object") + root.findall("objects/object")]
    return Annotation(path, _text(root, "filename"), _size(root, path), objects)


def _parse(path: Path) -> Element:
    raw = read_bytes(path, MAX_ANNOTATION_BYTES)
    if b"<" not in raw:
        raise DataError(
            f"{path}: the file is {'not XML' if raw else 'empty'}, as after a failed export or copy. Restore it, or "
            "write <annotation/> if its image has no objects."
        )
    body = raw.lstrip()  # XML allows nothing before its declaration
    skipped_lines = raw.count(b"\n", 0, len(raw) - len(body))
    parser = etree.XMLParser(resolve_entities=False, remove_comments=True, remove_pis=True)
    try:
        root = etree.fromstring(body, parser)
    except etree.XMLSyntaxError as error:
        line = (error.lineno or 1) + skipped_lines
        has_ampersand = b"&" in b"".join(raw.split(b"\n")[line - 1 : line])
        fix = "Write & as &amp;." if has_ampersand else "Correct it, and save it in the encoding it declares, or UTF-8."
        cause = parser.error_log[0].message.strip() if parser.error_log else error.msg
        raise DataError(f"{path}, line {line}: this is not valid XML ({quoted(cause, 100)}). {fix}") from None
    if (dtd := root.getroottree().docinfo.internalDTD) is not None and dtd.entities():
        raise DataError(f"{path}: XML entities are refused, as they can expand without bound. Remove <!ENTITY>.")
    for element in root.iter(etree.Element):
        element.tag = etree.QName(element).localname.lower()  # some tools add namespaces and capitals
        element.set("line", str((element.sourceline or 1) + skipped_lines))
    return root


def _size(root: Element, path: Path) -> tuple[float, float] | None:
    size = root.find("size")
    if size is None:
        return None
    width, height = (number(_text(size, side) or "0", _at(size, path)) for side in ("width", "height"))
    return (width, height) if min(width, height) > 0 else None  # some tools write 0


def _object(element: Element, path: Path) -> Object:
    box = element.find("bndbox")
    name = _text(element, "name")
    if box is None or not name:
        raise DataError(
            f"{_at(element, path)}: the object has no <{'bndbox' if name else 'name'}>. Add it or delete the object."
        )
    left, top, right, bottom = (_edge(box, edge, path) for edge in _EDGES)
    where = _at(box, path)
    if right < left or bottom < top:
        raise DataError(
            f"{where}: the box ({left:g}, {top:g}) to ({right:g}, {bottom:g}) has a min above its max. Swap them."
        )
    if max(right, bottom) <= 1:
        raise DataError(f"{where}: the box looks like fractions, but VOC needs pixels. Multiply by the image's size.")
    difficult = _text(element, "difficult").lower() in ("1", "1.0", "true", "yes")
    return Object(name, (left, top, right, bottom), difficult, _at(element, path))


def _edge(box: Element, name: str, path: Path) -> float:
    element = box.find(name)
    text = _text(box, name)
    if element is None:
        raise DataError(f"{_at(box, path)}: the box has no <{name}>. Add it or delete the object.")
    if re.fullmatch(r"[1-9],\d{3}", text):
        raise DataError(
            f"{_at(element, path)}: the comma in {quoted(text)} can be read two ways. Use a point, or none."
        )
    return number(text, _at(element, path))


def _text(parent: Element, tag: str) -> str:
    return unicodedata.normalize("NFC", " ".join(visible(parent.findtext(tag) or "").split()))


def _at(element: Element, path: Path) -> str:
    return f"{path}, line {element.get('line')}"


def _same_shape(a: tuple[float, float], b: tuple[float, float]) -> bool:
    return abs(a[0] * b[1] / (a[1] * b[0]) - 1) < 0.02


def _turned(box: Corners, turn: int) -> Corners:
    """EXIF orientations 5 to 8 all swap the axes, and differ in which they then mirror."""
    top, left, bottom, right = box
    if turn in (6, 7):
        left, right = _mirrored(left, right)
    if turn in (7, 8):
        top, bottom = _mirrored(top, bottom)
    return left, top, right, bottom


def _mirrored(start: float, end: float) -> tuple[float, float]:
    return 1 - end, 1 - start
