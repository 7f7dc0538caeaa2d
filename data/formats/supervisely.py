"""Read a Supervisely project: a meta.json, and data sets that each have img/ and ann/."""

import base64
import json
import math
import zlib
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image, ImageDraw

from unite.data.formats.drawings import Drawing
from unite.data.formats.label_format import AGAIN, N_TRIED, LabelFormat, files_in, start_of
from unite.data.formats.painting import Patch, check_outline, from_canvas, from_pixels, png_mask
from unite.data.formats.paths import images_in, joined, names_in, role_of, split_suffix
from unite.data.formats.shapes import Bitmap, Box, Line, Shape, box_outline, turned
from unite.data.sources import Size
from unite.utils.files import MAX_PIXELS, read_text, reading
from unite.utils.parts import register

_META = "meta.json"
_BITMAPS = ("bitmap", "alpha_mask")
_PAINTED = ("polygon", "multipolygon", "rectangle", "oriented_bbox", "line", "any", *_BITMAPS)
_UNPAINTED = ("point", "graph", "cuboid", "cuboid_2d")


class _PngBitmap(Bitmap):
    """This bitmap's `pixels` are a PNG file in base64, which zlib may have packed."""

    def draw(self, size: Size) -> Patch:
        packed = base64.b64decode(self.pixels)
        if not packed.startswith(b"\x89PNG"):
            packed = zlib.decompressobj().decompress(packed, MAX_PIXELS)
        return from_pixels(self.top, self.left, png_mask(packed), size)


@dataclass
class _Rings(Shape):
    """This is a polygon with holes: its outer ring, and then the inner ones."""

    form = "rings"

    rings: list[Any]

    def outlines(self, size: Size) -> Iterable[Any]:
        return self.rings[:1]

    def draw(self, size: Size) -> Patch:
        draw = ImageDraw.Draw(canvas := Image.new("1", size[::-1]))
        for number, ring in enumerate(self.rings):
            check_outline(ring, size)
            if len(ring) > 2:  # a shorter hole covers nothing
                draw.polygon([(x, y) for x, y in ring], fill=int(number == 0))
        return from_canvas(canvas)


@register("supervisely")
class Supervisely(LabelFormat):
    """Supervisely's points are pixels, which belong to the shape. Later shapes lie on top."""

    title = "Supervisely JSON"

    def find_files(self) -> Iterator[Path]:
        """Yield each folder ann/, which is read as a whole. Data sets may have others nested."""
        folders = ["", *names_in(self.root, folders=True)]
        for folder in folders:
            if folder and folder.count("/") < 20:  # a link may lead in a circle
                nested = names_in(self.root / folder / "datasets", folders=True)
                folders += [joined(folder, "datasets", name) for name in nested]
            tried = files_in(self.root / folder / "ann", ".json")[:N_TRIED]
            if any(b'"objects"' in start_of(path) for path in tried):
                yield self.root / folder / "ann"

    def image_folders(self, file: str, split: str) -> list[str]:
        return [file.removesuffix("ann") + "img"]

    def read(self, path: Path) -> Iterator[Drawing]:
        folders = path.parent.relative_to(self.root).parts
        split = next(filter(role_of, reversed(folders)), joined(*folders))
        unlabelled = dict.fromkeys(images_in(path.with_name("img")))
        by_stem = {split_suffix(name)[0]: name for name in unlabelled}  # as old labels are named
        for file in files_in(path, ".json"):
            image = file.stem if file.stem in unlabelled else by_stem.get(file.stem, file.stem)
            unlabelled.pop(image, None)
            drawing = Drawing(image, split=split, label=joined(*folders, "ann", file.name))
            with reading(file, self.title, AGAIN):
                _fill(drawing, json.loads(read_text(file)), self._forms)
            yield drawing
        yield from (Drawing(image, split=split, label="") for image in unlabelled)

    @cached_property
    def _forms(self) -> dict[str, str]:
        """Return the form of each class's shapes."""
        if not (self.root / _META).is_file():
            return {}
        with reading(self.root / _META, "a Supervisely project's classes", "Export it again"):
            classes = json.loads(read_text(self.root / _META))["classes"]
            return {entry["title"]: entry.get("shape", "any") for entry in classes}

    def stated_classes(self) -> Iterable[str]:
        return [name for name, form in self._forms.items() if form in _PAINTED]

    def description_files(self) -> Iterable[str]:
        return [_META, "class_names.txt"]


def _fill(drawing: Drawing, content: Mapping[str, Any], forms: Mapping[str, str]) -> None:
    """Add a file's objects to `drawing`. Old exports state a shape's form only for its class."""
    drawing.size = content["size"]["height"], content["size"]["width"]
    drawing.unused += ["tags"] * len(content.get("tags") or ())
    for layer, entry in enumerate(content["objects"]):
        name = entry["classTitle"]
        form = entry.get("geometryType") or forms.get(name)
        points = entry.get("points") or {}
        shapes: list[Shape] = []
        if form in _BITMAPS:
            left, top = map(int, entry["bitmap"]["origin"])
            shapes.append(_PngBitmap(name, left, top, entry["bitmap"]["data"]))
        elif form in ("polygon", "multipolygon"):
            for part in [points] if form == "polygon" else entry["parts"]:
                if len(part["exterior"]) < 3:
                    drawing.unused.append("polygons with too few points")
                else:
                    shapes.append(_Rings(name, [part["exterior"], *part.get("interior", ())]))
        elif form in ("rectangle", "oriented_bbox"):
            corners = points["exterior"] if isinstance(points, dict) else points
            (left, top), (right, bottom) = np.sort(corners, axis=0).tolist()
            outline = box_outline(left, top, right - left + 1, bottom - top + 1)
            if radians := entry.get("angle"):
                centre = (left + right + 1) / 2, (top + bottom + 1) / 2
                outline = turned(outline, math.degrees(radians), *centre)
            shapes.append(Box(name, outline))
        elif form == "line":
            shapes.append(Line(name, np.ravel(points["exterior"]).tolist()))
        elif form in _UNPAINTED:
            drawing.unused.append(f"of the type {form}")
        else:
            drawing.unknown.append(str(form))
        drawing.shapes += [replace(shape, object_id=layer, layer=layer) for shape in shapes]
