"""Turn outlines and run lengths into patches of pixels, which take little memory."""

import io
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Literal

import numpy as np
from PIL import Image

from unite.data.sources import Size
from unite.utils.files import MAX_PIXELS

MAX_POINTS = 100_000  # of one polygon or line
MAX_OUTLINE = 2_000_000  # in pixels. pycocotools takes 80 bytes for each, and crashes without them


@dataclass(frozen=True)
class Patch:
    """A patch holds one shape's pixels as run lengths, inside a box of the image."""

    top: int
    left: int
    size: Size  # of the box
    counts: np.ndarray  # of pixels that are off and on in turn
    order: Literal["C", "F"]  # by rows, or by columns

    @property
    def area(self) -> int:
        """Return the number of pixels that the shape covers."""
        return int(self.counts[1::2].sum())

    def pixels(self) -> np.ndarray:
        """Return which pixels of the box the shape covers."""
        covered = np.repeat(np.arange(len(self.counts)) % 2 == 1, self.counts)
        return covered.reshape(self.size, order=self.order)

    def paint(self, mask: np.ndarray, value: Any) -> None:
        """Set the shape's pixels to `value`, in a mask of the image's size."""
        height, width = self.size
        mask[self.top : self.top + height, self.left : self.left + width][self.pixels()] = value


NOTHING = Patch(0, 0, (0, 0), np.zeros(0, int), "C")


def check_outline(points: Any, size: Size, reach: int = 4) -> None:
    """Raise a ValueError for x, y pairs that would take too much time or memory to draw.

    A point may lie up to `reach` times the image's longer side from its corner.
    """
    if len(points) > MAX_POINTS:
        raise ValueError(f"a shape has {len(points):,} points, and the limit is {MAX_POINTS:,}")
    if not (np.abs(points) < reach * max(size)).all():
        raise ValueError("a point is far outside the image")
    if len(points) and np.abs(np.diff(points, axis=0)).max(1).sum() > MAX_OUTLINE:
        raise ValueError(f"a shape's outline is over {MAX_OUTLINE:,} pixels long")


def from_polygons(polygons: Sequence[Any], size: Size) -> Patch:
    """Draw polygons, each x, y, x, y and so on. Only their box is drawn: images may be large."""
    from pycocotools import mask

    if any(len(polygon) % 2 for polygon in polygons):
        raise ValueError("a polygon has an odd count of numbers")
    corners = [np.array(flat, float).reshape(-1, 2) for flat in polygons if len(flat) >= 6]
    if not corners:  # a slip of the mouse
        return NOTHING
    for polygon in corners:
        check_outline(polygon, size)
    points = np.concatenate(corners)
    left, top = (max(math.floor(least), 0) for least in points.min(0))
    right, bottom = np.minimum(np.ceil(points.max(0)).astype(int) + 1, size[::-1]).tolist()
    if right <= left or bottom <= top:
        return NOTHING
    moved = [(polygon - (left, top)).ravel().tolist() for polygon in corners]
    runs = mask.merge(mask.frPyObjects(moved, bottom - top, right - left))
    return Patch(top, left, (bottom - top, right - left), _decompressed(runs["counts"]), "F")


def from_run_lengths(runs: Mapping[str, Any], size: Size) -> Patch:
    """Check COCO run lengths, and cut them to the columns that the shape reaches."""
    if tuple(runs["size"]) != size:
        raise ValueError(f"its mask is {runs['size']}, and the image {list(size)}")
    counts = runs["counts"]
    counts = checked_runs(
        _decompressed(counts.encode()) if isinstance(counts, str) else counts, size
    )
    height, width = size
    if len(counts) < 2:
        return NOTHING
    before = min(int(counts[0]) // height, width)
    after = int(counts[-1]) // height if len(counts) % 2 else 0
    counts[0] -= before * height
    counts[-1] -= after * height
    return Patch(0, before, (height, width - before - after), counts, "F")


def from_pixels(top: int, left: int, pixels: np.ndarray, size: Size) -> Patch:
    """Cut a boolean array at `top` and `left` to the image, and keep it as run lengths."""
    rows = slice(max(-top, 0), max(size[0] - top, 0))
    pixels = pixels[rows, max(-left, 0) : max(size[1] - left, 0)]
    changes = np.flatnonzero(np.diff(pixels.ravel(), prepend=False))
    counts = np.diff(changes, prepend=0, append=pixels.size)
    return Patch(max(top, 0), max(left, 0), (pixels.shape[0], pixels.shape[1]), counts, "C")


def from_canvas(canvas: Image.Image) -> Patch:
    """Return what is drawn on a one-bit canvas that has the image's size."""
    left, top, *_ = box = canvas.getbbox() or (0, 0, 1, 1)
    pixels = np.asarray(canvas.crop(box).convert("L")) > 0
    return from_pixels(top, left, pixels, (canvas.height, canvas.width))


def png_mask(content: bytes) -> np.ndarray:
    """Decode a mask from the bytes of a PNG file. Its alpha, if it has any, is the mask."""
    with Image.open(io.BytesIO(content), formats=["PNG"]) as image:
        if image.width * image.height > MAX_PIXELS:
            raise ValueError(f"its bitmap is {image.height}×{image.width}")
        if "A" in image.getbands() or "transparency" in image.info:
            values = np.asarray(image.convert("RGBA").getchannel("A"))
        else:
            values = np.asarray(image.convert("L"))
    return values > values.max() // 2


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
