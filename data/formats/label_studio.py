"""Read Label Studio's JSON export: a list of tasks, each with an image and its annotations."""

import base64
import json
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import pairwise
from pathlib import Path
from typing import Any
from urllib.parse import unquote

import numpy as np

from unite.data.formats.drawings import Drawing
from unite.data.formats.label_format import AGAIN, LabelFormat, label_files
from unite.data.formats.painting import Patch, from_pixels, png_mask
from unite.data.formats.paths import split_suffix
from unite.data.formats.shapes import Box, Ellipse, Line, Polygon, Shape, box_outline, turned
from unite.data.sources import Size
from unite.utils.errors import UserError
from unite.utils.files import IMAGE_SUFFIXES, read_text, reading
from unite.utils.parts import register

_LIST = re.compile(rb"(\xef\xbb\xbf)?\s*\[\s*\{")
_KEYS = re.compile(rb'"(original_width|was_cancelled|file_upload|total_annotations)"\s*:')
_LOCAL_FILES = re.compile(r".*/local-files/?\?d=")
# The types of results, without the ending `labels`.
_WITH_AREA = {"polygon", "vector", "rectangle", "ellipse", "brush", "magicwand", "bitmask"}
_WITHOUT_AREA = {"keypoint", "choices", "taxonomy", "textarea", "number", "rating", "datetime"}
_WITHOUT_AREA |= {"relation", "pairwise", "ranker"}


@dataclass
class _Brush(Shape):
    """A brush has the run lengths of an RGBA picture of the image's size."""

    form = "brush"

    runs: str  # as hexadecimal digits

    def draw(self, size: Size) -> Patch:
        alpha = _decoded(bytes.fromhex(self.runs), 4 * size[0] * size[1])[3::4].reshape(size)
        # A stroke has soft edges, and its middle need not be opaque.
        return from_pixels(0, 0, alpha > alpha.max() // 2, size)


@dataclass
class _Bitmask(Shape):
    """A bitmask is a PNG file of the image's size."""

    form = "png"

    file: str  # in base64

    def draw(self, size: Size) -> Patch:
        if (pixels := png_mask(base64.b64decode(self.file))).shape != size:
            raise ValueError(f"its bitmask is {pixels.shape[0]}×{pixels.shape[1]}")
        return from_pixels(0, 0, pixels, size)


@register("label-studio")
class LabelStudio(LabelFormat):
    """Label Studio gives its shapes in percent of the image, and a brush as RGBA run lengths."""

    title = "Label Studio JSON"
    last_drawing_wins = True

    def find_files(self) -> Iterable[Path]:
        return label_files(self.root, ".json", _fits)

    def read(self, path: Path) -> Iterator[Drawing]:
        for number, task in enumerate(json.loads(read_text(path)), start=1):
            with reading(path, f"{self.title} at task {number}", AGAIN):
                if "data" not in task:
                    raise UserError(
                        f"{path} has a task with no data, as Label Studio's JSON-MIN does. "
                        "Export it as JSON."
                    )
                drawing = _drawing(task)
            yield drawing


def _fits(start: bytes) -> bool:
    return bool(_LIST.match(start) and _KEYS.search(start))


def _image(task: Mapping[str, Any]) -> str:
    """Return the path in the URL of a task's image, which may lie under any key."""
    texts = [text for text in task["data"].values() if isinstance(text, str)]
    paths = [_LOCAL_FILES.sub("", text).partition("?")[0] for text in texts]
    paths = [path for path in paths if split_suffix(unquote(path))[1] in IMAGE_SUFFIXES]
    if len(paths) > 1 and (usual := task["data"].get("image")) in texts:
        return _image({"data": {"image": usual}})
    if len(paths) > 1 or not (paths or task.get("file_upload")):
        raise ValueError(f"its data names {len(paths)} images, and must name one")
    return paths[0] if paths else task["file_upload"]


def _drawing(task: Mapping[str, Any]) -> Drawing:
    """Return a task's ground truth, or else its newest annotation that was not skipped."""
    annotations = task.get("annotations") or task.get("completions") or []
    submitted = [entry for entry in annotations if not entry.get("was_cancelled")]
    submitted.sort(
        key=lambda entry: (bool(entry.get("ground_truth")), entry.get("updated_at") or "")
    )
    drawing = Drawing(_image(task), label=None if submitted else "")
    drawing.unused += ["skipped ones"] * (len(annotations) - len(submitted))
    drawing.unused += ["other versions of an image's labels"] * (len(submitted) - 1)
    if not submitted:
        for key in ("predictions", "drafts"):
            drawing.unused += [f"{key} that nobody submitted"] * len(task.get(key) or ())
        return drawing
    regions: dict[Any, list[Any]] = {}  # a shape and its class may be two results with one id
    for position, result in enumerate(submitted[-1]["result"]):
        regions.setdefault(result.get("id") or position, []).append(result)
    for region, results in regions.items():
        _add_region(drawing, region, results)
    return drawing


def _add_region(drawing: Drawing, region: Any, results: Sequence[Mapping[str, Any]]) -> None:
    """Add the shape that the results of one region describe. Any of them may have its class."""
    kinds = [result["type"].removesuffix("labels") for result in results]
    lists = (r["value"].get(r["type"]) for r in results if r["type"].endswith("labels"))
    shared_names = next(filter(None, lists), [""])
    if not _WITH_AREA & set(kinds):
        unknown = [kind for kind in kinds if kind not in _WITHOUT_AREA]
        if unknown and "keypoint" not in kinds and any("original_width" in r for r in results):
            drawing.unknown.append(max(unknown) or "labels")
        else:
            drawing.unused.append(f"of the type {results[0]['type']}")
    for kind, result in zip(kinds, results, strict=True):
        if kind not in _WITH_AREA:
            continue
        value = result["value"]
        name, *more = value.get(result["type"]) or value.get("labels") or shared_names
        drawing.unused += ["further classes of one shape"] * len(more)
        if kind == "vector" and not _is_straight_chain(value["vertices"]):
            drawing.unknown.append("vector with curves or branches")
        height, width = drawing.size = result["original_height"], result["original_width"]
        drawing.shapes.append(shape := _shape(str(name), kind, value, width / 100, height / 100))
        shape.object_id = region


def _is_straight_chain(vertices: Sequence[Mapping[str, Any]]) -> bool:
    """Return whether straight lines join a vector's vertices in the order of their list."""
    return not any(vertex.get("isBezier") for vertex in vertices) and all(
        vertex.get("prevPointId") in (None, before.get("id"))
        for before, vertex in pairwise(vertices)
    )


def _shape(name: str, kind: str, value: Mapping[str, Any], across: float, down: float) -> Shape:
    """Return a result's shape in pixels. `across` and `down` are the pixels in one percent."""
    if kind in ("brush", "magicwand"):
        return _Brush(name, bytes(value["rle"]).hex())
    if kind == "bitmask":
        return _Bitmask(name, value["imageDataURL"].rpartition(",")[2])
    if kind in ("polygon", "vector"):
        is_vector = kind == "vector"
        percents = [(v["x"], v["y"]) for v in value["vertices"]] if is_vector else value["points"]
        points = (np.reshape(percents, (-1, 2)) * (across, down)).ravel().tolist()
        return (Line if is_vector and not value.get("closed") else Polygon)(name, points)
    x, y, degrees = value["x"] * across, value["y"] * down, value.get("rotation") or 0
    if kind == "ellipse":
        return Ellipse(name, x, y, value["radiusX"] * across, value["radiusY"] * down, degrees)
    outline = box_outline(x, y, value["width"] * across, value["height"] * down)
    return Box(name, turned(outline, degrees, x, y))


def _decoded(packed: bytes, length: int) -> np.ndarray:
    """Unpack a brush's `length` bytes.

    The header gives the length, the bits of a value, and four widths for counts. Each run says
    whether it repeats one value, which width its count has, its count, and its values.
    """
    bits, position = f"{int.from_bytes(packed, 'big'):0{8 * len(packed)}b}", 0

    def take(width: int) -> int:
        nonlocal position
        position += width
        if position > len(bits):
            raise ValueError("its run lengths stop short")
        return int(bits[position - width : position], 2)

    if take(32) != length:
        raise ValueError("its run lengths do not add up to the image")
    depth, widths = take(5) + 1, [take(4) + 1 for _ in range(4)]
    values, start = np.zeros(length, np.uint8), 0
    while start < length:
        repeats, count = take(1), take(widths[take(2)]) + 1
        values[start : start + count] = (
            take(depth) if repeats else [take(depth) for _ in range(count)]
        )
        start += count
    return values
