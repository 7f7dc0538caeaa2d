"""Read the XML that CVAT exports as "CVAT for images 1.1"."""

import re
from collections.abc import Iterator
from pathlib import Path
from xml.etree.ElementTree import Element, TreeBuilder
from xml.parsers import expat

import numpy as np

from unite.data.files import MAX_PIXELS, reading
from unite.data.formats import shapes
from unite.data.formats.base import role_of
from unite.data.formats.drawings import (
    AGAIN,
    Drawing,
    Drawings,
    Project,
    Shape,
    label_files,
    turned,
)
from unite.data.sources.photos import Size
from unite.utils.errors import UserError

_START = re.compile(rb"<annotations[^>]*>\s*<(version|meta|image|track)\b")
_UNPAINTED = {"tag": "tags", "points": "points", "skeleton": "skeletons", "cuboid": "cuboids"}


class CvatXml(Drawings):
    """CVAT's XML lists every image with its subset and its shapes, in layers by z_order."""

    title = "CVAT XML"

    @classmethod
    def parse(cls, root: Path) -> Project:
        project = Project()
        for label, split in label_files(root, ".xml", _START.search):
            project.files.append(label)
            for element in _elements(path := root / label):
                if element.tag == "meta":
                    project.classes += _classes(element)
                elif element.tag == "image":
                    with reading(path, f"{cls.title} at image {element.get('name')}", AGAIN):
                        project.add(_drawing(element, label, split))
                elif element.tag in ("track", "tag"):
                    raise UserError(
                        f'{path} holds video tracks, as "CVAT for video" writes them. Export the '
                        'task as "CVAT for images 1.1" with its images, which has every frame.'
                    )
        return project

    def draw(self, shape: Shape, size: Size) -> shapes.Patch:
        if shape.form != "mask":
            return super().draw(shape, size)
        top, left, height, width, text = shape.values
        if height * width > MAX_PIXELS:
            raise ValueError(f"its mask is {height}×{width}")
        counts = shapes.checked_runs([int(count) for count in text.split(",")], (height, width))
        pixels = np.asarray(shapes.RunLengths(counts, (height, width), "C"))
        return shapes.from_pixels(shape.name, top, left, pixels, size)


def _classes(meta: Element) -> list[str]:
    """Return the labels that can have an area, in CVAT's order."""
    return [
        label.findtext("name", "")
        for label in meta.iterfind("*/labels/label")
        if label.findtext("type") not in _UNPAINTED and not label.findtext("parent")
    ]


def _drawing(image: Element, label: str, split: str) -> Drawing:
    subset = image.get("subset", "")
    split = subset if role_of(subset) else split or subset
    size = int(image.get("height", 0)), int(image.get("width", 0))
    drawing = Drawing(image.attrib["name"], label, split, size if all(size) else None)
    for element in image:
        if shape := _shape(element):
            drawing.add(shape)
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
        form = "polygon" if form == "polygon" else "line"
        values = [float(number) for number in re.split("[,;]", fields["points"]) if number]
    elif form == "box":
        left, top, right, bottom = (float(fields[key]) for key in ("xtl", "ytl", "xbr", "ybr"))
        outline = shapes.box_outline(left, top, right - left, bottom - top)
        values = turned(outline, degrees, (left + right) / 2, (top + bottom) / 2)
    elif form == "ellipse":
        values = [*(float(fields[key]) for key in ("cx", "cy", "rx", "ry")), degrees]
    elif form == "mask":
        box = [int(float(fields[key])) for key in ("top", "left", "height", "width")]
        return Shape(fields["label"], form, [*box, fields["rle"]], int(fields.get("z_order", 0)))
    else:
        return None
    return Shape(fields["label"], form, values, int(fields.get("z_order", 0)))


def _elements(path: Path) -> Iterator[Element]:
    """Yield the root's children, and keep none: a whole tree takes ten times the file's size.

    A DOCTYPE is refused, since its entities could name other files, or expand without end.
    """
    builder, parser = TreeBuilder(), expat.ParserCreate()
    parents: list[Element] = []
    finished: list[Element] = []

    def end(tag: str) -> None:
        builder.end(tag)
        element = parents.pop()
        if len(parents) == 1:
            parents[0].remove(element)
            finished.append(element)

    def refuse(*_: object) -> None:
        raise ValueError("it has a DOCTYPE, which CVAT never writes")

    parser.StartElementHandler = lambda tag, fields: parents.append(builder.start(tag, fields))
    parser.EndElementHandler, parser.CharacterDataHandler = end, builder.data
    parser.StartDoctypeDeclHandler = refuse
    with reading(path, "CVAT XML"):
        file = path.open("rb")
    with file:
        while True:
            with reading(path, "CVAT XML", "Export it again"):
                parser.Parse(chunk := file.read(2**20), not chunk)
            yield from finished
            finished.clear()
            if not chunk:
                return
