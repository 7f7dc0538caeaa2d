"""Read LabelMe's JSON files, one per image, and draw their shapes as LabelMe does."""

import base64
import io
import json
import math
import posixpath
import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import chain, islice
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image, ImageDraw

from unite.data import marks
from unite.data.formats.base import Point
from unite.data.formats.class_names import BACKGROUND, IGNORED, listed_names, tidy_name
from unite.data.formats.drawings import Drawing
from unite.data.formats.label_format import AGAIN, N_TRIED, LabelFormat, start_of
from unite.data.formats.painting import Patch, check_outline, from_canvas, from_pixels
from unite.data.formats.paths import joined, split_folders
from unite.data.formats.shapes import LINE_WIDTH, Shape
from unite.data.index import FileIndex
from unite.data.labels import ClassMap
from unite.data.sources import FileSource, Size
from unite.utils.files import files_under, read_text, reading
from unite.utils.parts import register

_POINT_RADIUS = 5
_START = 4096  # bytes of a file that tell whether it is LabelMe's
_KEYS = re.compile(rb'"(shapes|imagePath|imageData)"')
_NO_SHAPES = re.compile(rb'"shapes"\s*:\s*\[\s*\]')


@dataclass
class _Entry(Shape):
    """This is one entry of a file's `shapes`. It is drawn by Pillow, and includes its outline."""

    form = "LabelMe's"

    fields: dict[str, Any]

    @property
    def is_line(self) -> bool:
        return self.fields.get("shape_type") in ("line", "linestrip")

    def outlines(self, size: Size) -> Iterable[Any]:
        is_circle = self.fields.get("shape_type") == "circle"
        return [self.fields["points"][: 1 if is_circle else None]]

    def draw(self, size: Size) -> Patch:
        form = self.fields.get("shape_type") or "polygon"
        points = [(x, y) for x, y in self.fields["points"]]
        check_outline(points, size, reach=100)
        if form == "rotation":
            return _rotated_box(np.array(points, float), size)
        draw = ImageDraw.Draw(canvas := Image.new("1", size[::-1]))
        if form in ("polygon", "oriented_rectangle"):
            draw.polygon(points, fill=1, outline=1)
        elif form == "rectangle":
            draw.rectangle([*np.min(points, 0).tolist(), *np.max(points, 0).tolist()], 1, 1)
        elif form in ("line", "linestrip"):
            draw.line(points, fill=1, width=LINE_WIDTH, joint="curve")
        elif form in ("circle", "point"):
            (x, y), reach = points[0], math.dist(*points) if form == "circle" else _POINT_RADIUS
            draw.ellipse([x - reach, y - reach, x + reach, y + reach], fill=1, outline=1)
        elif form == "mask":
            file = io.BytesIO(base64.b64decode(self.fields["mask"]))
            pixels = np.asarray(Image.open(file).convert("L"))
            canvas.paste(Image.fromarray(pixels > 0), (int(points[0][0]), int(points[0][1])))
        else:
            raise ValueError(f"the shape_type {form!r} is unknown")
        return from_canvas(canvas)


@register("labelme")
class LabelMe(LabelFormat):
    """LabelMe has a file for each image, beside it or in seg/. Later shapes lie on top."""

    title = "LabelMe JSON"
    one_file_per_image = True
    surely_upright = True
    may_hold_points = True

    def __init__(self, root: Path) -> None:
        super().__init__(root)
        self._empty_files: set[str] = set()

    def find_files(self) -> Iterator[Path]:
        for split in split_folders(self.root):
            yield from self.files_among(_json_files(self.root / split))

    def files_among(self, paths: Iterator[Path]) -> Iterator[Path]:
        """Yield those of some JSON files that are LabelMe's, if any of the first ones is."""
        tried = list(islice(paths, N_TRIED))
        if any(_KEYS.search(start_of(path, _START)) for path in tried):
            for path in chain(tried, paths):
                if _NO_SHAPES.search(start := start_of(path, _START)):
                    self._empty_files.add(path.relative_to(self.root).as_posix())
                if _KEYS.search(start) or not start:  # a file of no bytes is a damaged label
                    yield path

    def splits_of(self, file: str) -> list[str]:
        return super().splits_of(file.partition("/")[0] + "/") if "/" in file else [""]

    def image_folders(self, file: str, split: str) -> list[str]:
        folder = posixpath.dirname(file)
        return [folder.replace(joined(split, "seg"), joined(split, "images"), 1), folder]

    def read(self, path: Path) -> Iterable[Drawing]:
        content = self._parse(path)
        shapes: list[Shape] = [
            _Entry(fields["label"], fields, object_id=fields.get("group_id"), layer=number)
            for number, fields in enumerate(content["shapes"], start=1)
        ]
        size = content.get("imageHeight"), content.get("imageWidth")
        return [Drawing(str(content.get("imagePath")), shapes, size)]

    def _parse(self, path: Path, parse_float: Callable[[str], Any] | None = None) -> Any:
        with reading(path, self.title, "Save it again in LabelMe, or remove it"):
            content = json.loads(read_text(path), parse_float=parse_float)
            for number, fields in enumerate(content["shapes"], start=1):
                if fields.get("label") in (None, ""):
                    raise ValueError(f"shape {number} has no label")
        return content

    def is_empty(self, file: str) -> bool:
        return file in self._empty_files

    def _class_lists(self) -> list[str]:
        return [joined(folder, "labels.txt") for folder in ("", *self.splits_in_use)]

    def description_files(self) -> Iterable[str]:
        return ["class_names.txt", *self._class_lists()]

    def stated_classes(self) -> Iterable[str]:
        return next(filter(None, (listed_names(self.root / n) for n in self._class_lists())), ())

    def drawn_classes(self) -> list[str]:
        paths = (self.root / file for split in self.splits_in_use for file in self.files[split])
        paths = (path for path in paths if not marks.is_untouched(path))
        # Converting the points to numbers would take most of the time.
        labels = {str(s["label"]) for path in paths for s in self._parse(path, str)["shapes"]}
        names = (tidy_name(label) for label in labels if label.strip())
        return sorted(names, key=lambda name: (name != BACKGROUND, name))

    def has_files_in_seg(self) -> bool:
        return any(any(files_under(self.root / split / "seg", {".json"})) for split in self.splits)

    def is_stray(self) -> bool:
        """Return whether no JSON file is in a folder seg, or belongs to an image that is there."""
        if self.has_files_in_seg():
            return False
        index = FileIndex(self.root)
        return not any(entry.label for split in self.splits for entry in self.entries(split, index))

    def mask(
        self, image: str, label: FileSource, kind: ClassMap, size: Size, void: bool
    ) -> np.ndarray:
        mask = super().mask(image, label, kind, size, void)
        return np.full_like(mask, kind.invalid) if self.points(label.file) else mask

    def objects(
        self, image: str, labels: Sequence[FileSource], size: Size, void: bool
    ) -> np.ndarray:
        ids = super().objects(image, labels, size, void)
        return np.full_like(ids, -1) if self.points(labels[0].file) else ids

    def points(self, path: Path) -> list[Point]:
        shapes: list[Any] = self.only_drawing(path).shapes
        if any(shape.fields.get("shape_type") != "point" for shape in shapes):
            return []
        with reading(path, self.title, AGAIN):
            return [
                Point(float(x), float(y), "" if shape.name == IGNORED else tidy_name(shape.name))
                for shape in shapes
                for x, y in shape.fields["points"]
            ]


def _rotated_box(corners: np.ndarray, size: Size) -> Patch:
    """Return the pixels whose centres lie in a box of X-AnyLabeling, whose corners are turned."""
    if len(corners) != 4:
        raise ValueError(f"a rotation has {len(corners)} points, and needs 4")
    left, top = np.clip(np.floor(corners.min(0)), 0, size[::-1]).astype(int).tolist()
    right, bottom = np.clip(np.ceil(corners.max(0)), 0, size[::-1]).astype(int).tolist()
    rows, columns = np.arange(top, bottom)[:, None] + 0.5, np.arange(left, right) + 0.5
    edges = zip(corners, np.roll(corners, -1, axis=0) - corners, strict=True)
    sides = np.array([dx * (rows - y) > dy * (columns - x) for (x, y), (dx, dy) in edges])
    return from_pixels(top, left, np.asarray(sides.all(0) | ~sides.any(0)), size)


def _json_files(folder: Path) -> Iterator[Path]:
    names = files_under(folder, {".json"}, depth=3)
    return (folder / name for name in names if not {"camera", "camera.json"} & {*name.split("/")})
