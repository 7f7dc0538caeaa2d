"""Paint polygons and run lengths into masks, for the formats that store drawn shapes."""

import math
from abc import abstractmethod
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any, Literal, NamedTuple

import numpy as np
from PIL import Image

from unite.data.formats.base import BACKGROUND, IGNORED, Export, listed_names, tidy_name
from unite.data.formats.base import tidy_names as tidied
from unite.data.index import FileIndex
from unite.data.labels import ClassMap
from unite.data.sources.photos import Size
from unite.utils.errors import UserError

LINE_WIDTH = 10  # in pixels, as LabelMe draws a line
MAX_POINTS = 100_000  # of one polygon or line
MAX_OUTLINE = 2_000_000  # in pixels. pycocotools takes 80 bytes for each, and crashes without them


@dataclass(frozen=True)
class RunLengths:
    """Run lengths stand in for a boolean array, which is made only while it is painted."""

    counts: np.ndarray  # of pixels that are off and on in turn
    shape: Size
    order: Literal["C", "F"]  # by rows, or by columns

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> np.ndarray:
        pixels = np.repeat(np.arange(len(self.counts)) % 2 == 1, self.counts)
        return np.asarray(pixels.reshape(self.shape, order=self.order), dtype)


class Patch(NamedTuple):
    """A patch holds one shape's pixels, inside a box of the image."""

    name: str  # of its class
    top: int
    left: int
    pixels: np.ndarray | RunLengths

    @property
    def area(self) -> int:
        """Return the number of pixels that the shape covers."""
        if isinstance(self.pixels, RunLengths):
            return int(self.pixels.counts[1::2].sum())
        return int(np.count_nonzero(self.pixels))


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
            box = mask[top : top + pixels.shape[0], left : left + pixels.shape[1]]
            box[np.asarray(pixels)] = number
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
    return sorted(patches, key=lambda patch: -patch.area)


def box_outline(left: float, top: float, width: float, height: float) -> list[float]:
    return [left, top, left + width, top, left + width, top + height, left, top + height]


def check_outline(points: Any, size: Size, reach: int) -> None:
    """Raise a ValueError for x, y pairs that would take too much time or memory to draw.

    A point may lie up to `reach` times the image's longer side from its corner.
    """
    if len(points) > MAX_POINTS:
        raise ValueError(f"a shape has {len(points):,} points, and the limit is {MAX_POINTS:,}")
    if not (np.abs(points) < reach * max(size)).all():
        raise ValueError("a point is far outside the image")
    if len(points) and np.abs(np.diff(points, axis=0)).max(1).sum() > MAX_OUTLINE:
        raise ValueError(f"a shape's outline is over {MAX_OUTLINE:,} pixels long")


def from_polygons(name: str, polygons: Sequence[Sequence[float]], size: Size) -> Patch:
    """Draw polygons, each x, y, x, y and so on. Only their box is drawn: images may be large."""
    from pycocotools import mask

    if any(len(polygon) % 2 for polygon in polygons):
        raise ValueError("a polygon has an odd count of numbers")
    corners = [np.array(flat, float).reshape(-1, 2) for flat in polygons if len(flat) >= 6]
    if not corners:  # a slip of the mouse, which covers nothing
        return Patch(name, 0, 0, np.zeros((0, 0), bool))
    for polygon in corners:
        check_outline(polygon, size, reach=4)
    points = np.concatenate(corners)
    left, top = (max(math.floor(least), 0) for least in points.min(0))
    right, bottom = np.minimum(np.ceil(points.max(0)).astype(int) + 1, size[::-1]).tolist()
    if right <= left or bottom <= top:
        return from_polygons(name, [], size)
    moved = [(polygon - (left, top)).ravel().tolist() for polygon in corners]
    runs = mask.merge(mask.frPyObjects(moved, bottom - top, right - left))
    counts = _decompressed(runs["counts"])
    return Patch(name, top, left, RunLengths(counts, (bottom - top, right - left), "F"))


def from_run_lengths(name: str, runs: Mapping[str, Any], size: Size) -> Patch:
    """Check COCO run lengths, and cut them to the columns that the shape reaches."""
    if tuple(runs["size"]) != size:
        raise ValueError(f"its mask is {runs['size']}, and the image {list(size)}")
    counts = runs["counts"]
    counts = checked_runs(
        _decompressed(counts.encode()) if isinstance(counts, str) else counts, size
    )
    height, width = size
    if len(counts) < 2:
        return from_polygons(name, [], size)
    before = min(int(counts[0]) // height, width)
    after = int(counts[-1]) // height if len(counts) % 2 else 0
    counts[0] -= before * height
    counts[-1] -= after * height
    return Patch(name, 0, before, RunLengths(counts, (height, width - before - after), "F"))


def from_pixels(name: str, top: int, left: int, pixels: np.ndarray, size: Size) -> Patch:
    """Cut a boolean array at `top` and `left` to the image, and keep it as run lengths."""
    rows = slice(max(-top, 0), max(size[0] - top, 0))
    pixels = pixels[rows, max(-left, 0) : max(size[1] - left, 0)]
    changes = np.flatnonzero(np.diff(pixels.ravel(), prepend=False))
    counts = np.diff(changes, prepend=0, append=pixels.size)
    shape = pixels.shape[0], pixels.shape[1]
    return Patch(name, max(top, 0), max(left, 0), RunLengths(counts, shape, "C"))


def from_canvas(name: str, canvas: Image.Image) -> Patch:
    """Return what is drawn on a one-bit canvas that has the image's size."""
    left, top, *_ = box = canvas.getbbox() or (0, 0, 1, 1)
    pixels = np.asarray(canvas.crop(box).convert("L")) > 0
    return from_pixels(name, top, left, pixels, (canvas.height, canvas.width))


def checked_runs(counts: Any, size: Size) -> np.ndarray:
    """Return run lengths as a new array, or raise a ValueError if they do not fill `size`."""
    runs, area = np.array(counts, np.int64), size[0] * size[1]
    if runs.ndim != 1 or ((runs < 0) | (runs > area)).any() or runs.sum() != area:
        raise ValueError("its run lengths do not add up to the mask's size")
    return runs


def _decompressed(text: bytes) -> np.ndarray:
    """Return the run lengths in COCO's string, which pycocotools only turns into whole masks.

    A character holds five bits of a signed number, lowest first, and a sixth bit if more follow.
    From the fourth on, a number is the difference from the run before the last.
    """
    codes = np.frombuffer(text, np.uint8).astype(np.int64) - ord("0")
    if not codes.size or codes[-1] & 32 or ((codes < 0) | (codes > 63)).any():
        raise ValueError("its run lengths are damaged, and do not add up to the mask's size")
    ends = np.flatnonzero(codes < 32) + 1
    lengths = np.diff(ends, prepend=0)
    shifts = 5 * (np.arange(codes.size) - np.repeat(ends - lengths, lengths))
    counts = np.add.reduceat((codes & 31) << shifts, ends - lengths)
    counts -= (codes[ends - 1] >> 4) << (5 * lengths)
    counts[1::2], counts[2::2] = counts[1::2].cumsum(), counts[2::2].cumsum()
    return counts
