"""Paint polygons and run lengths into masks, for the formats that store drawn shapes."""

import math
import warnings
from abc import abstractmethod
from collections.abc import Iterable, Mapping, Sequence
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from unite.data.formats.base import BACKGROUND, IGNORED, Export, listed_names, tidy_name
from unite.data.formats.base import tidy_names as tidied
from unite.data.index import FileIndex
from unite.data.labels import ClassMap
from unite.data.photos import Size
from unite.utils.errors import UserError


class Patch(NamedTuple):
    """A patch holds one shape's pixels, inside a box of the image."""

    name: str  # of its class
    top: int
    left: int
    pixels: np.ndarray


class Shapes(Export):
    """This is the base of formats that store shapes. A class_names.txt replaces their classes."""

    @abstractmethod
    def patches(self, image: str, path: Path, size: Size) -> Iterable[Patch]:
        """Return an image's shapes in painting order, from the lowest to the topmost."""

    @cached_property
    def class_names(self) -> tuple[str, ...]:
        if listed := listed_names(self.root / "class_names.txt"):
            return listed
        names = tuple(dict.fromkeys(tidied(self.own_classes())))
        return names if BACKGROUND in map(str.lower, names) else (BACKGROUND, *names)

    def read(self, image: str, path: Path, kind: ClassMap, size: Size, void: bool) -> np.ndarray:
        if kind.offset or kind.value_map or kind.colours:
            raise UserError(
                f"{path} names its classes, so LABELS.OFFSET, LABELS.VALUE_MAP and LABELS.COLORS "
                "cannot apply. Set them back to 0, [] and []."
            )
        numbers: dict[str, Any] = {name: i for i, name in enumerate(self.class_names)}
        if len(numbers) > kind.n_classes:
            raise UserError(f"{self.root} has {len(numbers)} classes. Leave their count to it.")
        uncovered = kind.invalid if void or self.background is None else self.background
        numbers = {BACKGROUND: uncovered} | numbers | {IGNORED: kind.invalid}
        mask = np.full(size, uncovered, kind.invalid.dtype)
        for name, top, left, pixels in self.patches(image, path, size):
            if (number := numbers.get(tidy_name(name))) is None:
                raise UserError(
                    f"{path} gives {image} the class {name!r}, which the list of classes lacks. "
                    "Correct the name, or add it to class_names.txt or labels.txt."
                )
            mask[top : top + pixels.shape[0], left : left + pixels.shape[1]][pixels] = number
        return mask

    def note_boxes(self, index: FileIndex, source: Path, boxes: int, outlines: int) -> None:
        """Refuse an export that has only boxes, and warn about one that has some."""
        if boxes and not outlines:
            raise UserError(
                f"{source} holds boxes alone, which are for detection. Export polygons or masks."
            )
        if boxes:
            index.warnings.append(
                f"{boxes} of {boxes + outlines} shapes in {source} are only boxes, and are filled."
            )


def smallest_on_top(patches: Iterable[Patch]) -> list[Patch]:
    return sorted(patches, key=lambda patch: -np.count_nonzero(patch.pixels))


def box_outline(left: float, top: float, width: float, height: float) -> list[float]:
    return [left, top, left + width, top, left + width, top + height, left, top + height]


def from_polygons(name: str, polygons: Sequence[Sequence[float]], size: Size) -> Patch:
    """Draw polygons, each x, y, x, y and so on. Only their box is drawn: images may be large."""
    from pycocotools import mask

    if any(len(polygon) % 2 for polygon in polygons):
        raise ValueError("a polygon has an odd count of numbers")
    corners = [np.array(flat, float).reshape(-1, 2) for flat in polygons if len(flat) >= 6]
    if not corners:  # a slip of the mouse, which covers nothing
        return Patch(name, 0, 0, np.zeros((0, 0), bool))
    points = np.concatenate(corners)
    if not (np.abs(points) < 4 * max(size)).all():
        raise ValueError("a point is far outside the image")
    left, top = (max(math.floor(least), 0) for least in points.min(0))
    right, bottom = np.minimum(np.ceil(points.max(0)).astype(int) + 1, size[::-1]).tolist()
    if right <= left or bottom <= top:
        return from_polygons(name, [], size)
    moved = [(polygon - (left, top)).ravel().tolist() for polygon in corners]
    runs = mask.merge(mask.frPyObjects(moved, bottom - top, right - left))
    return Patch(name, top, left, _decoded(runs) > 0)


def from_run_lengths(name: str, runs: Mapping[str, Any], size: Size) -> Patch:
    """Decode COCO run lengths, and check them: pycocotools leaves garbage if they stop short."""
    from pycocotools import mask

    if tuple(runs["size"]) != size:
        raise ValueError(f"its mask is {runs['size']}, and the image {list(size)}")
    if isinstance(counts := runs["counts"], str):
        pixels = _decoded({"size": list(size), "counts": counts})
        whole = mask.encode(pixels)["counts"].decode() == counts
    elif whole := min(counts) >= 0 and sum(counts) == size[0] * size[1]:
        pixels = _decoded(mask.frPyObjects(dict(runs), *size))
    if not whole:
        raise ValueError("its run lengths do not add up to the image")
    return Patch(name, 0, 0, pixels.view(bool))


def _decoded(runs: Any) -> np.ndarray:
    from pycocotools import mask

    with warnings.catch_warnings():
        warnings.simplefilter("ignore", DeprecationWarning)  # about how pycocotools uses NumPy
        return mask.decode(runs)
