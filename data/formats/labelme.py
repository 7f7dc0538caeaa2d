"""Read LabelMe's JSON files, one per image, and draw their shapes as LabelMe does."""

import base64
import io
import json
import math
import re
from collections.abc import Callable, Iterable, Iterator, Mapping
from itertools import islice
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image, ImageDraw

from unite.data.files import files_under, read_text, reading
from unite.data.formats.base import (
    BACKGROUND,
    IGNORED,
    Entry,
    Point,
    by_stem,
    images_in,
    joined,
    listed_names,
    split_folders,
    split_suffix,
    tidy_name,
    tidy_names,
)
from unite.data.formats.matching import match_labels, report_undrawn
from unite.data.formats.shapes import (
    LINE_WIDTH,
    Patch,
    Shapes,
    check_outline,
    from_canvas,
    from_pixels,
)
from unite.data.index import FileIndex
from unite.data.labels import ClassMap
from unite.data.sources.photos import Size
from unite.utils.errors import UserError
from unite.utils.isolation import cached_for_the_call

_POINT_RADIUS = 5
_NO_SHAPES = re.compile(rb'"shapes"\s*:\s*\[\s*\]')
_AGAIN = "Correct it in LabelMe"


class LabelMe(Shapes):
    title = "LabelMe JSON"
    surely_upright = True
    may_hold_points = True

    @classmethod
    def find_splits(cls, root: Path) -> Mapping[str, str]:
        files = {split: islice(_json_files(root, split), 20) for split in split_folders(root)}
        return {
            s: s for s, names in files.items() if any(_is_labelme(_start(root / n)) for n in names)
        }

    def _listed(self) -> tuple[str, ...]:
        lists = (listed_names(self.root / at / "labels.txt") for at in ("", *self.splits_in_use))
        return next(filter(None, lists), ())

    def description_files(self) -> Iterable[str]:
        return ["class_names.txt", *(joined(at, "labels.txt") for at in ("", *self.splits_in_use))]

    def lists_classes(self) -> bool:
        return bool(listed_names(self.root / "class_names.txt") or self._listed())

    def own_classes(self) -> Iterable[str]:
        if listed := self._listed():
            return listed
        files = (name for split in self.splits_in_use for name in _label_files(self.root, split))
        names = set(tidy_names({label for name in files for label in _classes(self.root / name)}))
        return sorted(names, key=lambda name: (name != BACKGROUND, name))

    def entries(self, split: str, index: FileIndex) -> Iterable[Entry]:
        """Pair each folder's images with JSON files by stem, and the rest by their imagePath."""
        by_folder: dict[str, dict[str, str]] = {}
        has_shapes = _label_files(self.root, split)
        for label in has_shapes:
            folder, _, name = label.rpartition("/")
            by_folder.setdefault(folder, {})[split_suffix(name)[0]] = label
        label_of: dict[str, str] = {}
        for folder, labels in by_folder.items():
            apart = folder.replace(joined(split, "seg"), joined(split, "images"), 1)
            folder = apart if (self.root / apart).is_dir() else folder
            images = by_stem(index, folder, images_in(self.root / folder))
            matched, unmatched = match_labels(images, labels)
            for stem, image in images.items():
                label_of[image] = matched.get(stem, label_of.get(image, ""))
            for label in unmatched:
                if image := self._image_of(label, index):
                    label_of[image] = label
        undrawn = [image for image, label in label_of.items() if not has_shapes.get(label, True)]
        report_undrawn(index, self.root / split, undrawn, len(label_of))
        for image, label in label_of.items():
            inner = image.removeprefix(f"{split}/").removeprefix("images/")
            yield Entry(image, split_suffix(inner)[0], label)

    def is_stray(self) -> bool:
        """Return whether no JSON file is in a folder seg, or belongs to an image that is there."""
        if any(any(files_under(self.root / split / "seg", {".json"})) for split in self.splits):
            return False
        index = FileIndex(self.root)
        return not any(entry.label for split in self.splits for entry in self.entries(split, index))

    def _image_of(self, label: str, index: FileIndex) -> str:
        """Return the image that a label file's imagePath names, or "" if it is missing."""
        stated = str(_read(self.root / label).get("imagePath")).replace("\\", "/")
        path = ((self.root / label).parent / stated).resolve()
        if path.is_file() and path.is_relative_to(self.root.resolve()):
            return path.relative_to(self.root.resolve()).as_posix()
        index.missing.append(
            f"{self.root / label} is for {stated}, which is not in the data set. "
            "Put the image beside it, with the same stem."
        )
        return ""

    def read(self, image: str, path: Path, kind: ClassMap, size: Size, void: bool) -> np.ndarray:
        mask = super().read(image, path, kind, size, void)
        return np.full_like(mask, kind.invalid) if self.points(path) else mask

    def points(self, path: Path) -> list[Point]:
        shapes = _read(path)["shapes"]
        if any(shape.get("shape_type") != "point" for shape in shapes):
            return []
        with reading(path, "LabelMe JSON", _AGAIN):
            return [
                Point(
                    float(x),
                    float(y),
                    "" if shape["label"] == IGNORED else tidy_name(shape["label"]),
                )
                for shape in shapes
                for x, y in shape["points"]
            ]

    def outlines(self, image: str, path: Path, size: Size) -> Iterable[Any]:
        content = _read(path)
        if _stated_size(content, size) == size:  # else `patches` has the better message
            for shape in content["shapes"]:
                yield shape["points"][: 1 if shape.get("shape_type") == "circle" else None]

    def patches(self, image: str, path: Path, size: Size) -> Iterable[Patch]:
        content = _read(path)
        if (stated := _stated_size(content, size)) != size:
            raise UserError(
                f"{path} is for an image of {stated[0]}×{stated[1]}, but {image} is "
                f"{size[0]}×{size[1]}. Use the image that was labelled."
            )
        for number, shape in enumerate(content["shapes"], start=1):
            with reading(path, f"LabelMe JSON at shape {number}", _AGAIN):
                patch = _drawn(shape, size)
            yield patch


def _stated_size(content: Mapping[str, Any], size: Size) -> Size:
    return content.get("imageHeight") or size[0], content.get("imageWidth") or size[1]


def _drawn(shape: Mapping[str, Any], size: Size) -> Patch:
    form, points = shape.get("shape_type") or "polygon", [(x, y) for x, y in shape["points"]]
    check_outline(points, size, reach=100)
    if form == "rotation":
        return _rotated_box(shape["label"], np.array(points, float), size)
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
        pixels = np.asarray(Image.open(io.BytesIO(base64.b64decode(shape["mask"]))).convert("L"))
        canvas.paste(Image.fromarray(pixels > 0), (int(points[0][0]), int(points[0][1])))
    else:
        raise ValueError(f"the shape_type {form!r} is unknown")
    return from_canvas(shape["label"], canvas)


def _rotated_box(name: str, corners: np.ndarray, size: Size) -> Patch:
    """Return the pixels whose centres lie in a box of X-AnyLabeling, whose corners are turned."""
    if len(corners) != 4:
        raise ValueError(f"a rotation has {len(corners)} points, and needs 4")
    left, top = np.clip(np.floor(corners.min(0)), 0, size[::-1]).astype(int).tolist()
    right, bottom = np.clip(np.ceil(corners.max(0)), 0, size[::-1]).astype(int).tolist()
    rows, columns = np.arange(top, bottom)[:, None] + 0.5, np.arange(left, right) + 0.5
    edges = zip(corners, np.roll(corners, -1, axis=0) - corners, strict=True)
    sides = np.array([dx * (rows - y) > dy * (columns - x) for (x, y), (dx, dy) in edges])
    return from_pixels(name, top, left, np.asarray(sides.all(0) | ~sides.any(0)), size)


def _read(path: Path, parse_float: Callable[[str], float] = float) -> dict[str, Any]:
    with reading(path, "LabelMe JSON", "Save it again in LabelMe, or remove it"):
        content = json.loads(read_text(path), parse_float=parse_float)
        for number, shape in enumerate(content["shapes"], start=1):
            if shape.get("label") in (None, ""):
                raise ValueError(f"shape {number} has no label")
        return content


def _json_files(root: Path, split: str) -> Iterator[str]:
    names = (joined(split, name) for name in files_under(root / split, {".json"}, depth=3))
    return (name for name in names if not {"camera", "camera.json"} & {*name.split("/")})


def _start(path: Path) -> bytes:
    with reading(path, "JSON"), path.open("rb") as file:
        return file.read(4096)


def _is_labelme(start: bytes) -> bool:
    return any(key in start for key in (b'"shapes"', b'"imagePath"', b'"imageData"'))


@cached_for_the_call
def _label_files(root: Path, split: str) -> dict[str, bool]:
    """Return whether each label file has shapes. An empty file counts as a damaged label."""
    starts = ((name, _start(root / name)) for name in _json_files(root, split))
    return {name: not _NO_SHAPES.search(s) for name, s in starts if _is_labelme(s) or not s}


def _classes(path: Path) -> list[str]:
    """Return the classes of a file's shapes. Its coordinates are not parsed, to save time."""
    return [shape["label"] for shape in _read(path, parse_float=len)["shapes"]]
