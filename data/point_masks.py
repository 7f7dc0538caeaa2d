"""From single points to a mask: squares, the surfaces around them, and what each pixel counts."""

import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from unite.data.derived_normals import depth_edges, normals_from_depth
from unite.data.formats.base import Point
from unite.data.labels import NormalMap
from unite.utils.errors import UserError

WORTH_A_FRAME = 40  # points, roughly
DENSE = 0.5  # the labelled share from which a mask is taken for a whole one

_REACH = 0.18  # of the shorter side: how far a point spreads
_LEAST_COSINE = 0.9  # between the normals of one surface
_USUAL_FOCAL_LENGTH = 0.8  # of the longer side


class Cell(NamedTuple):
    row: int
    column: int
    number: int  # of its class


class Footprint(NamedTuple):
    """How large a point is painted, so that no resize and no `stride` of the loss misses it."""

    short_side: int = 0  # of the images, as the network sees them. 0 is their own
    stride: int = 1
    least_scale: float = 1.0

    def side(self, size: Sequence[int]) -> int:
        seen = max(2 * self.stride, 4) / min(self.least_scale, 1)
        return math.ceil(seen * (min(size) / self.short_side if self.short_side else 1))


def cells_of(
    points: Sequence[Point], names: Sequence[str], size: Sequence[int], source: str
) -> list[Cell]:
    """Without the skipped ones. Of two at one pixel, the later stands."""
    numbers = {key: i for fold in (str.casefold, str) for i, key in enumerate(map(fold, names))}
    (height, width), cells = size, {}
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
    """With a square around each. Where two overlap, the nearer wins."""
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
    """Unlabelled pixels take the class of the nearest point on their own smooth surface.

    `normals` are as a file holds them.
    """
    from scipy import ndimage

    if normals is None:
        if depth is None:
            return mask
        down, across = (
            (np.arange(n) - n / 2) / (_USUAL_FOCAL_LENGTH * max(mask.shape)) for n in mask.shape
        )
        normals = normals_from_depth(depth, across, -down[:, None])
    reach, mask = round(_REACH * min(mask.shape)), mask.copy()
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
            own = depth[window]
            alike &= ~depth_edges(np.divide(1, own, out=np.zeros(own.shape), where=own > 0))
        surfaces = ndimage.label(alike)[0]
        if (near := surfaces[alike & (distance <= reach / 12)]).size:
            own = (surfaces == np.bincount(near).argmax()) & (distance < nearest[window])
            mask[window][own], nearest[window][own] = cell.number, distance[own]
    return mask


def is_sparse(mask: np.ndarray, void: np.ndarray) -> bool:
    return bool((mask != void).mean() < DENSE)


def pieces(mask: np.ndarray, void: np.ndarray) -> Iterator[tuple[np.ndarray, np.ndarray]]:
    """The rows and columns of each connected area of one class."""
    from scipy import ndimage

    for number in np.unique(mask[mask != void]):
        areas = ndimage.label(mask == number)[0]
        for count, box in enumerate(ndimage.find_objects(areas), start=1):
            rows, columns = np.nonzero(areas[box] == count)
            yield rows + box[0].start, columns + box[1].start


def pixel_weights(mask: np.ndarray, void: np.ndarray) -> np.ndarray:
    """In a sparse mask, each piece counts as a point's share of a frame, whatever its size."""
    weights = np.ones(mask.shape, np.float32)
    found = list(pieces(mask, void)) if is_sparse(mask, void) else []
    for number in {mask[rows[0], columns[0]] for rows, columns in found}:
        own = [piece for piece in found if mask[piece[0][0], piece[1][0]] == number]
        largest = max(len(rows) for rows, _ in own)
        for rows, columns in own:  # a crumb that a resize broke off is no point of its own
            weights[rows, columns] = mask.size / WORTH_A_FRAME / max(len(rows), largest / 20, 9)
    return weights.clip(min=1)


def _around(cell: Cell, reach: int) -> tuple[slice, slice]:
    rows, columns = (slice(max(own - reach, 0), own + reach + 1) for own in cell[:2])
    return rows, columns
