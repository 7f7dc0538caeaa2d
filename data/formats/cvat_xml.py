"""Read the XML that CVAT exports as "CVAT for images 1.1"."""

import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any
from xml.etree.ElementTree import Element, iterparse

from unite.data.formats.drawings import Drawing
from unite.data.formats.label_format import AGAIN, LabelFormat, label_files, split_named, start_of
from unite.data.formats.painting import Patch, checked_runs, from_pixels
from unite.data.formats.paths import role_of
from unite.data.formats.shapes import Box, Ellipse, Line, Polygon, Shape, box_outline, turned
from unite.data.sources import Size
from unite.utils.errors import UserError
from unite.utils.files import MAX_PIXELS, reading
from unite.utils.parts import register

_START = re.compile(rb"<annotations[^>]*>\s*<(version|meta|image|track)\b")
_UNPAINTED = {"tag": "tags", "points": "points", "skeleton": "skeletons", "cuboid": "cuboids"}


@dataclass
class _Mask(Shape):
    """A mask has run lengths along the rows of its box."""

    form = "mask"

    top: int
    left: int
    height: int
    width: int
    runs: str

    def outlines(self, size: Size) -> Iterable[Any]:
        return [box_outline(self.left, self.top, self.width, self.height)]

    def draw(self, size: Size) -> Patch:
        if self.height * self.width > MAX_PIXELS:
            raise ValueError(f"its mask is {self.height}×{self.width}")
        box = self.height, self.width
        counts = checked_runs([int(count) for count in self.runs.split(",")], box)
        return from_pixels(self.top, self.left, Patch(0, 0, box, counts, "C").pixels(), size)


@register("cvat")
class CvatXml(LabelFormat):
    """CVAT's XML lists every image with its subset and its shapes, in layers by z_order."""

    title = "CVAT XML"
    last_drawing_wins = True

    def __init__(self, root: Path) -> None:
        super().__init__(root)
        self._classes: list[str] = []  # `read` has seen all files once the splits are known

    def find_files(self) -> Iterable[Path]:
        return label_files(self.root, ".xml", _START.search)

    def read(self, path: Path) -> Iterator[Drawing]:
        split = split_named(path.relative_to(self.root).as_posix())
        for element in _elements(path):
            if element.tag == "meta":
                self._classes += _classes(element)
            elif element.tag == "image":
                with reading(path, f"{self.title} at image {element.get('name')}", AGAIN):
                    drawing = _drawing(element, split)
                yield drawing
            elif element.tag in ("track", "tag"):
                raise UserError(
                    f'{path} holds video tracks, as "CVAT for video" writes them. Export the '
                    'task as "CVAT for images 1.1" with its images, which has every frame.'
                )

    def stated_classes(self) -> Iterable[str]:
        return self._classes


def _classes(meta: Element) -> list[str]:
    """Return the labels that can have an area, in CVAT's order."""
    return [
        label.findtext("name", "")
        for label in meta.iterfind("*/labels/label")
        if label.findtext("type") not in _UNPAINTED and not label.findtext("parent")
    ]


def _drawing(image: Element, split: str) -> Drawing:
    subset = image.get("subset", "")
    split = subset if role_of(subset) else split or subset
    size = int(image.get("height", 0)), int(image.get("width", 0))
    drawing = Drawing(image.attrib["name"], size=size, split=split)
    for element in image:
        if shape := _shape(element):
            shape.layer = int(element.get("z_order", 0))
            shape.object_id = int(element.get("group_id", 0)) or None
            drawing.shapes.append(shape)
        elif element.tag in _UNPAINTED:
            drawing.unused.append(_UNPAINTED[element.tag])
        elif "label" in element.attrib:
            drawing.unknown.append(element.tag)
        else:
            drawing.unused.append(f"<{element.tag}> elements")
    return drawing


def _shape(element: Element) -> Shape | None:
    """Return the shape that an element describes, or None if it has no area."""
    form, fields = element.tag, element.attrib
    degrees = float(fields.get("rotation", 0))
    if form in ("polygon", "polyline"):
        points = [float(number) for number in re.split("[,;]", fields["points"]) if number]
        return (Polygon if form == "polygon" else Line)(fields["label"], points)
    if form == "box":
        left, top, right, bottom = (float(fields[key]) for key in ("xtl", "ytl", "xbr", "ybr"))
        outline = box_outline(left, top, right - left, bottom - top)
        centre = (left + right) / 2, (top + bottom) / 2
        return Box(fields["label"], turned(outline, degrees, *centre))
    if form == "ellipse":
        x, y, across, down = (float(fields[key]) for key in ("cx", "cy", "rx", "ry"))
        return Ellipse(fields["label"], x, y, across, down, degrees)
    if form == "mask":
        box = (int(float(fields[key])) for key in ("top", "left", "height", "width"))
        top, left, height, width = box
        return _Mask(fields["label"], top, left, height, width, fields["rle"])
    return None


def _elements(path: Path) -> Iterator[Element]:
    """Yield the root's children, and then empty them: a tree takes ten times the file's size."""
    if b"<!DOCTYPE" in start_of(path):  # whose entities could expand without end
        raise ValueError("it has a DOCTYPE, which CVAT never writes")
    depth = 0
    with path.open("rb") as file:
        for event, element in iterparse(file, ("start", "end")):
            depth += 1 if event == "start" else -1
            if event == "end" and depth == 1:
                yield element
                element.clear()
