"""Turn single points into a mask: paint squares, spread over surfaces, and weight the pixels."""

import math
from collections.abc import Iterator, Sequence
from itertools import groupby
from typing import NamedTuple

import numpy as np

from unite.data.formats.base import Point
from unite.data.geometry.derived_normals import depth_edges, normals_from_depth
from unite.data.labels import NormalMap
from unite.utils.errors import UserError

WORTH_A_FRAME = 40  # roughly how many points count as much as a fully labelled frame
FEW_ANSWERS = 10  # a class with fewer points than this is reported as having too few
DENSE = 0.5  # a mask with at least this share of labelled pixels counts as dense

_REACH = 0.18  # of the shorter side: how far a point spreads
_LEAST_COSINE = 0.9  # between the normals of one surface
_USUAL_FOCAL_LENGTH = 0.8  # of the longer side


class Cell(NamedTuple):
    """A cell is one labelled pixel."""

    row: int
    column: int
    number: int  # of its class


class Footprint(NamedTuple):
    """A footprint sets how large a point is painted, so that no resize or loss stride misses it."""

    short_side: int = 0  # of the images, as the network sees them. 0 means not resized
    stride: int = 1
    least_scale: float = 1.0

    def side(self, size: Sequence[int]) -> int:
        seen = max(2 * self.stride, 4) / min(self.least_scale, 1)
        return math.ceil(seen * (min(size) / self.short_side if self.short_side else 1))


def cells_of(
    points: Sequence[Point], names: Sequence[str], size: Sequence[int], source: str
) -> list[Cell]:
    """Convert points to cells, without the skipped ones. Of two at one pixel, the later wins."""
    numbers = {key: i for fold in (str.casefold, str) for i, key in enumerate(map(fold, names))}
    height, width = size
    cells = {}
    for x, y, name in (point for point in points if point.name):
        if not (0 <= x <= width and 0 <= y <= height):
            raise UserError(
                f"{source} has a point at x={x:g}, y={y:g}, but the image is {width} wide and "
                f"{height} high. Give pixels of the upright image, from its top left corner."
            )
        if (number := numbers.get(name, numbers.get(name.casefold()))) is None:
            raise UserError(
                f"{source} has the class {name!r}, which the list of classes lacks. Correct the "
                "name, or add it to that list."
            )
        cells[min(int(y), height - 1), min(int(x), width - 1)] = number
    return [Cell(*place, number) for place, number in cells.items()]


def paint(mask: np.ndarray, cells: Sequence[Cell], side: int) -> np.ndarray:
    """Return the mask with a square around each cell. Where two overlap, the nearer cell wins."""
    mask = mask.copy()
    for reach in range(side // 2, -1, -1):
        for cell in cells:
            mask[_around(cell, reach)] = cell.number
    return mask


def spread(
    mask: np.ndarray,
    void: np.ndarray,
    cells: Sequence[Cell],
    normals: np.ndarray | None,
    depth: np.ndarray | None,
) -> np.ndarray:
    """Give unlabelled pixels the class of the nearest point on the same smooth surface.

    `normals` are as stored in a file, not yet decoded.
    """
    from scipy import ndimage

    if normals is None:
        if depth is None:
            return mask
        down, across = (
            (np.arange(n) - n / 2) / (_USUAL_FOCAL_LENGTH * max(mask.shape)) for n in mask.shape
        )
        normals = normals_from_depth(depth, across, -down[:, None])
    reach = round(_REACH * min(mask.shape))
    mask = mask.copy()
    nearest = np.where(mask == void, np.float32(reach), np.float32(-1))
    for cell in cells:
        window = _around(cell, reach)
        centre = cell.row - window[0].start, cell.column - window[1].start
        vectors = NormalMap().decode(normals[window])
        rows, columns = np.indices(vectors.shape[:2])
        distance = np.hypot(rows - centre[0], columns - centre[1])
        facing = vectors[distance <= reach / 12].sum(0)  # one pixel's is noisy, or missing
        alike = (vectors @ facing > _LEAST_COSINE * np.linalg.norm(facing)) & (distance < reach)
        if depth is not None:
            metres = depth[window]
            alike &= ~depth_edges(
                np.divide(1, metres, out=np.zeros(metres.shape), where=metres > 0)
            )
        surfaces = ndimage.label(alike)[0]
        if (near := surfaces[alike & (distance <= reach / 12)]).size:
            claimed = (surfaces == np.bincount(near).argmax()) & (distance < nearest[window])
            mask[window][claimed], nearest[window][claimed] = cell.number, distance[claimed]
    return mask


def is_sparse(mask: np.ndarray, void: np.ndarray) -> bool:
    return bool((mask != void).mean() < DENSE)


def pieces(mask: np.ndarray, void: np.ndarray) -> Iterator[tuple[np.ndarray, np.ndarray]]:
    """Yield the rows and columns of each connected area of one class, class by class."""
    from scipy import ndimage

    for number in np.unique(mask[mask != void]):
        areas = ndimage.label(mask == number)[0]
        for count, box in enumerate(ndimage.find_objects(areas), start=1):
            rows, columns = np.nonzero(areas[box] == count)
            yield rows + box[0].start, columns + box[1].start


def pixel_weights(mask: np.ndarray, void: np.ndarray) -> np.ndarray:
    """Return each pixel's loss weight.

    In a sparse mask, each connected area counts as one point's share of a frame, whatever its size.
    """
    weights = np.ones(mask.shape, np.float32)
    areas = pieces(mask, void) if is_sparse(mask, void) else ()
    for _, group in groupby(areas, key=lambda area: mask[area][0]):
        of_class = list(group)
        # A fragment that a resize has left must not count as a whole point.
        least = max(max(len(rows) for rows, _ in of_class) / 20, 9)
        for rows, columns in of_class:
            weights[rows, columns] = mask.size / WORTH_A_FRAME / max(len(rows), least)
    return weights.clip(min=1)


def _around(cell: Cell, reach: int) -> tuple[slice, slice]:
    rows, columns = (slice(max(centre - reach, 0), centre + reach + 1) for centre in cell[:2])
    return rows, columns
