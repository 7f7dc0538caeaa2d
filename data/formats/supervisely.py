"""Read a Supervisely project: a meta.json, and data sets that each have img/ and ann/."""

import base64
import json
import math
import zlib
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image, ImageDraw

from unite.data.files import MAX_PIXELS, read_text, reading
from unite.data.formats import shapes
from unite.data.formats.base import images_in, joined, names_in, role_of, split_suffix
from unite.data.formats.drawings import (
    AGAIN,
    Drawing,
    Drawings,
    ImageFinder,
    Project,
    Shape,
    png_mask,
    start_of,
    turned,
)
from unite.data.sources.photos import Size

_META = "meta.json"
_BITMAPS = ("bitmap", "alpha_mask")
_PAINTED = ("polygon", "multipolygon", "rectangle", "oriented_bbox", "line", "any", *_BITMAPS)
_UNPAINTED = ("point", "graph", "cuboid", "cuboid_2d")


class Supervisely(Drawings):
    """Supervisely's points are pixels, which belong to the shape. Later shapes lie on top."""

    title = "Supervisely JSON"

    @classmethod
    def parse(cls, root: Path) -> Project:
        project = Project(files=[_META])
        folders = list(_data_sets(root))
        forms: dict[str, str] = {}
        if folders and (root / _META).is_file():
            with reading(root / _META, "a Supervisely project's classes", "Export it again"):
                classes = json.loads(read_text(root / _META))["classes"]
                forms = {entry["title"]: entry.get("shape", "any") for entry in classes}
        project.classes = [name for name, form in forms.items() if form in _PAINTED]
        for folder in folders:
            split = next(filter(role_of, reversed(folder.split("/"))), folder)
            images = list(images_in(root / folder / "img"))
            by_stem = {split_suffix(name)[0]: name for name in images}  # as old exports name labels
            unlabelled = dict.fromkeys(images)
            for name in _json_files(root / folder / "ann"):
                image, label = name[: -len(".json")], joined(folder, "ann", name)
                image = image if image in unlabelled else by_stem.get(image, image)
                unlabelled.pop(image, None)
                drawing = Drawing(joined(folder, "img", image), label, split)
                with reading(root / label, cls.title, AGAIN):
                    _fill(drawing, json.loads(read_text(root / label)), forms)
                project.add(drawing)
            for image in unlabelled:
                project.add(Drawing(joined(folder, "img", image), "", split))
        return project

    def locate(self, image: str, label: str, split: str, finder: ImageFinder) -> tuple[str, str]:
        folder, _, name = image.rpartition("/")
        return folder, name

    def draw(self, shape: Shape, size: Size) -> shapes.Patch:
        if shape.form == "bitmap":
            left, top, text = shape.values
            return shapes.from_pixels(shape.name, top, left, _bitmap(text), size)
        if shape.form != "rings":
            return super().draw(shape, size)
        draw = ImageDraw.Draw(canvas := Image.new("1", size[::-1]))
        for number, ring in enumerate(shape.values):
            shapes.check_outline(ring, size, reach=4)
            if len(ring) > 2:  # a shorter hole covers nothing
                draw.polygon([(x, y) for x, y in ring], fill=int(number == 0))
        return shapes.from_canvas(shape.name, canvas)


def _json_files(folder: Path) -> list[str]:
    return [name for name in names_in(folder) if name.lower().endswith(".json")]


def _data_sets(root: Path) -> Iterator[str]:
    """Yield the folders that have Supervisely's ann/, with those nested in their datasets/."""
    folders = ["", *names_in(root, folders=True)]
    for folder in folders:
        if folder and folder.count("/") < 20:  # a link may lead in a circle
            nested = names_in(root / folder / "datasets", folders=True)
            folders += [joined(folder, "datasets", name) for name in nested]
        labels = _json_files(root / folder / "ann")[:20]
        if any(b'"objects"' in start_of(root / folder / "ann" / name) for name in labels):
            yield folder


def _fill(drawing: Drawing, content: Mapping[str, Any], forms: Mapping[str, str]) -> None:
    """Add a file's objects to `drawing`. Old exports state a shape's form only for its class."""
    drawing.size = content["size"]["height"], content["size"]["width"]
    drawing.unused += ["tags"] * len(content.get("tags") or ())
    for layer, entry in enumerate(content["objects"]):
        name = entry["classTitle"]
        form = entry.get("geometryType") or forms.get(name)
        points = entry.get("points") or {}
        if form in _BITMAPS:
            left, top = map(int, entry["bitmap"]["origin"])
            drawing.add(Shape(name, "bitmap", [left, top, entry["bitmap"]["data"]], layer))
        elif form in ("polygon", "multipolygon"):
            for part in [points] if form == "polygon" else entry["parts"]:
                if len(part["exterior"]) < 3:
                    drawing.unused.append("polygons with too few points")
                else:
                    rings = [part["exterior"], *part.get("interior", ())]
                    drawing.add(Shape(name, "rings", rings, layer))
        elif form in ("rectangle", "oriented_bbox"):
            corners = points["exterior"] if isinstance(points, dict) else points
            (left, top), (right, bottom) = np.sort(corners, axis=0).tolist()
            outline = shapes.box_outline(left, top, right - left + 1, bottom - top + 1)
            if radians := entry.get("angle"):
                centre = (left + right + 1) / 2, (top + bottom + 1) / 2
                outline = turned(outline, math.degrees(radians), *centre)
            drawing.add(Shape(name, "box", outline, layer))
        elif form == "line":
            drawing.add(Shape(name, "line", np.ravel(points["exterior"]).tolist(), layer))
        elif form in _UNPAINTED:
            drawing.unused.append(f"of the type {form}")
        else:
            drawing.unknown.append(str(form))


def _bitmap(text: str) -> np.ndarray:
    """Decode a PNG file in base64, which zlib may have packed."""
    packed = base64.b64decode(text)
    if not packed.startswith(b"\x89PNG"):
        packed = zlib.decompressobj().decompress(packed, MAX_PIXELS)
    return png_mask(packed)
