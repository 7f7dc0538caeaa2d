"""Read Label Studio's JSON export: a list of tasks, each with an image and its annotations."""

import base64
import json
import re
from collections.abc import Mapping, Sequence
from itertools import pairwise
from pathlib import Path
from typing import Any
from urllib.parse import unquote

import numpy as np

from unite.data.files import IMAGE_SUFFIXES, read_text, reading
from unite.data.formats import shapes
from unite.data.formats.base import split_suffix
from unite.data.formats.drawings import (
    AGAIN,
    Drawing,
    Drawings,
    Project,
    Shape,
    label_files,
    png_mask,
    turned,
)
from unite.data.sources.photos import Size
from unite.utils.errors import UserError

_LIST = re.compile(rb"(\xef\xbb\xbf)?\s*\[\s*\{")
_KEYS = re.compile(rb'"(original_width|was_cancelled|file_upload|total_annotations)"\s*:')
_LOCAL_FILES = re.compile(r".*/local-files/?\?d=")
# By a result's type, without the ending `labels`.
_FORMS = {
    "polygon": "polygon",
    "vector": "polygon",
    "rectangle": "box",
    "ellipse": "ellipse",
    "brush": "brush",
    "magicwand": "brush",
    "bitmask": "png",
}
_WITHOUT_AREA = {"keypoint", "choices", "taxonomy", "textarea", "number", "rating", "datetime"}
_WITHOUT_AREA |= {"relation", "pairwise", "ranker"}


class LabelStudio(Drawings):
    """Label Studio gives its shapes in percent of the image, and a brush as RGBA run lengths."""

    title = "Label Studio JSON"

    @classmethod
    def parse(cls, root: Path) -> Project:
        project = Project()
        for label, split in label_files(root, ".json", _fits):
            project.files.append(label)
            with reading(path := root / label, cls.title, "Export it again"):
                tasks = json.loads(read_text(path))
            for number, task in enumerate(tasks, start=1):
                with reading(path, f"{cls.title} at task {number}", AGAIN):
                    if "data" not in task:
                        raise UserError(
                            f"{path} has a task with no data, as Label Studio's JSON-MIN does. "
                            "Export it as JSON."
                        )
                    project.add(_drawing(task, label, split))
        return project

    def draw(self, shape: Shape, size: Size) -> shapes.Patch:
        if shape.form == "png":
            if (pixels := png_mask(base64.b64decode(shape.values))).shape != size:
                raise ValueError(f"its bitmask is {pixels.shape[0]}×{pixels.shape[1]}")
            return shapes.from_pixels(shape.name, 0, 0, pixels, size)
        if shape.form != "brush":
            return super().draw(shape, size)
        alpha = _decoded(bytes.fromhex(shape.values), 4 * size[0] * size[1])[3::4].reshape(size)
        # A stroke has soft edges, and its middle need not be opaque.
        return shapes.from_pixels(shape.name, 0, 0, alpha > alpha.max() // 2, size)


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


def _drawing(task: Mapping[str, Any], label: str, split: str) -> Drawing:
    """Return a task's ground truth, or else its newest annotation that was not skipped."""
    annotations = task.get("annotations") or task.get("completions") or []
    submitted = [entry for entry in annotations if not entry.get("was_cancelled")]
    submitted.sort(
        key=lambda entry: (bool(entry.get("ground_truth")), entry.get("updated_at") or "")
    )
    drawing = Drawing(_image(task), label if submitted else "", split)
    drawing.unused += ["skipped ones"] * (len(annotations) - len(submitted))
    drawing.unused += ["other versions of an image's labels"] * (len(submitted) - 1)
    if not submitted:
        for key in ("predictions", "drafts"):
            drawing.unused += [f"{key} that nobody submitted"] * len(task.get(key) or ())
        return drawing
    regions: dict[Any, list[Any]] = {}  # a shape and its class may be two results with one id
    for position, result in enumerate(submitted[-1]["result"]):
        regions.setdefault(result.get("id") or position, []).append(result)
    for results in regions.values():
        _add_region(drawing, results)
    return drawing


def _add_region(drawing: Drawing, results: Sequence[Mapping[str, Any]]) -> None:
    """Add the shape that the results of one region describe. Any of them may have its class."""
    kinds = [result["type"].removesuffix("labels") for result in results]
    lists = (r["value"].get(r["type"]) for r in results if r["type"].endswith("labels"))
    shared_names = next(filter(None, lists), [""])
    if not _FORMS.keys() & kinds:
        unknown = [kind for kind in kinds if kind not in _WITHOUT_AREA]
        if unknown and "keypoint" not in kinds and any("original_width" in r for r in results):
            drawing.unknown.append(max(unknown) or "labels")
        else:
            drawing.unused.append(f"of the type {results[0]['type']}")
    for kind, result in zip(kinds, results, strict=True):
        if not (form := _FORMS.get(kind)):
            continue
        value = result["value"]
        name, *more = value.get(result["type"]) or value.get("labels") or shared_names
        drawing.unused += ["further classes of one shape"] * len(more)
        if kind == "vector":
            if not _is_straight_chain(vertices := value["vertices"]):
                drawing.unknown.append("vector with curves or branches")
            form = "polygon" if value.get("closed") else "line"
            value = {"points": [(vertex["x"], vertex["y"]) for vertex in vertices]}
        height, width = drawing.size = result["original_height"], result["original_width"]
        drawing.add(Shape(str(name), form, _values(form, value, width / 100, height / 100)))


def _is_straight_chain(vertices: Sequence[Mapping[str, Any]]) -> bool:
    """Return whether straight lines join a vector's vertices in the order of their list."""
    return not any(vertex.get("isBezier") for vertex in vertices) and all(
        vertex.get("prevPointId") in (None, before.get("id"))
        for before, vertex in pairwise(vertices)
    )


def _values(form: str, value: Mapping[str, Any], across: float, down: float) -> Any:
    """Return a shape's values in pixels. `across` and `down` are the pixels in one percent."""
    if form == "brush":
        return bytes(value["rle"]).hex()
    if form == "png":
        return value["imageDataURL"].rpartition(",")[2]
    if form in ("polygon", "line"):
        return (np.reshape(value["points"], (-1, 2)) * (across, down)).ravel().tolist()
    x, y, degrees = value["x"] * across, value["y"] * down, value.get("rotation") or 0
    if form == "ellipse":
        return [x, y, value["radiusX"] * across, value["radiusY"] * down, degrees]
    outline = shapes.box_outline(x, y, value["width"] * across, value["height"] * down)
    return turned(outline, degrees, x, y)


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
