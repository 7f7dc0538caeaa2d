"""Tracing the exact outlines of a raster's regions, one strip at a time.

Here a region is a set of pixels of one value that are joined by their sides, since only that is one
valid polygon. Only the regions that reach the current strip are kept in memory.
"""

from collections.abc import Collection, Iterable, Iterator
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from unite.measuring.runs import components


class Outline(NamedTuple):
    """An outline is one region as a valid polygon, which runs along the pixels' edges."""

    value: int
    # The outer ring and then the holes. Each is N×2 and closed, and holds x and y, with the first
    # pixel's corner at 0.
    rings: list[np.ndarray]

    @property
    def area(self) -> int:
        """Return the number of its pixels."""
        shell, *holes = (
            abs(int(ring[1:, 0].astype(np.int64) @ (ring[1:, 1] - ring[:-1, 1])))
            for ring in self.rings
        )
        return shell - sum(holes)


@dataclass
class _Region:
    """A region that may go on in the next strip. It has an outer ring for each of its pieces."""

    value: int
    shells: list[np.ndarray]
    holes: list[np.ndarray]

    def join(self) -> None:
        """Make the pieces one. Holes touch no later piece, so they take no part in any union."""
        import shapely

        if len(self.shells) > 1:
            union = shapely.union_all([shapely.polygons(shell) for shell in self.shells])
            shell, *holes = (_corners(shapely.get_coordinates(r)) for r in shapely.get_rings(union))
            self.shells = [shell]
            self.holes += holes

    @property
    def outline(self) -> Outline:
        return Outline(self.value, self.shells + self.holes)


def trace(strips: Iterable[np.ndarray], left_out: Collection[int] = ()) -> Iterator[Outline]:
    """Yield each region of a raster whole, as soon as the strips have passed it.

    Args:
        strips: The raster from top to bottom, as arrays of uint8, uint16 or int32.
        left_out: The values that get no outline. Inside a region, they are holes.
    """
    unfinished: list[_Region] = []
    top = 0
    for strip in strips:
        bottom, first_row = top + len(strip), strip[0]
        if not top:
            above, last_row = np.full(len(first_row), -1), first_row
        # For each pixel of the strip's first and last row, these hold its place in `pieces`.
        pieces, (first, last) = unfinished, np.full((2, len(first_row)), -1)
        for value, (shell, *holes) in _pieces(strip, top, left_out):
            if shell[:, 1].min() > top and shell[:, 1].max() < bottom:
                yield Outline(value, [shell, *holes])
                continue
            _mark(first, shell, top, len(pieces))
            _mark(last, shell, bottom, len(pieces))
            pieces.append(_Region(value, [shell], holes))

        is_joined = (first >= 0) & (above >= 0) & (first_row == last_row)
        numbers = components(len(pieces), above[is_joined], first[is_joined])
        regions: dict[int, _Region] = {}
        for number, piece in zip(numbers.tolist(), pieces, strict=True):
            if (region := regions.setdefault(number, piece)) is not piece:
                region.shells += piece.shells
                region.holes += piece.holes
        going_on, places = np.unique(numbers[last[last >= 0]], return_inverse=True)
        for region in regions.values():
            region.join()
        unfinished = [regions.pop(number) for number in going_on.tolist()]
        yield from (region.outline for region in regions.values())
        last[last >= 0] = places
        above, last_row, top = last, strip[-1].copy(), bottom
    yield from (region.outline for region in unfinished)


def _pieces(strip: np.ndarray, top: int, left_out: Collection[int]) -> Iterator[Outline]:
    """Yield the outlines of one strip, whose first row is the raster's row `top`."""
    from rasterio import Affine, features

    is_wanted = np.ones(strip.shape, bool)
    for value in left_out:
        is_wanted &= strip != value
    if is_wanted.any():
        for shape, value in features.shapes(strip, is_wanted, 4, Affine.translation(0, top)):
            yield Outline(int(value), [np.array(ring, np.int32) for ring in shape["coordinates"]])


def _mark(row: np.ndarray, ring: np.ndarray, y: int, number: int) -> None:
    """Write `number` into `row`, wherever the ring runs along the line `y`."""
    is_on_line = ring[:, 1] == y
    for start in np.flatnonzero(is_on_line[:-1] & is_on_line[1:]).tolist():
        left, right = sorted(ring[start : start + 2, 0].tolist())
        row[left:right] = number


def _corners(ring: np.ndarray) -> np.ndarray:
    """Drop the points at which a closed ring goes straight on, as where it left a strip."""
    is_upright = ring[1:, 0] == ring[:-1, 0]
    corners = np.flatnonzero(is_upright != np.roll(is_upright, 1))
    return ring[np.append(corners, corners[0])].astype(np.int32)
