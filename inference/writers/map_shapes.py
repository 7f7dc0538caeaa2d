"""Moving outlines from a raster's pixels to their places on a map."""

import math
from collections.abc import Callable, Iterable, Iterator
from itertools import groupby
from operator import itemgetter

import numpy as np

from unite.data.sources.georeference import Georeference
from unite.inference.writers.tracing import Outline

_BATCH_POINTS = 100_000
_MOST_BEND = 0.05  # pixels, by which a straight line in degrees may leave the pixels' edge
_GRID = 64  # steps along each side of a raster, at which its degrees are examined

Placing = Callable[[np.ndarray], np.ndarray]  # from N×2 pixels' x and y to N×2 coordinates
Rings = Iterator[np.ndarray]  # a polygon's outer ring and then its holes


def placed(
    outlines: Iterable[Outline], placing: Placing, longest_edge: float = math.inf
) -> Iterator[tuple[int, Rings]]:
    """Yield each outline's value and rings. Read the rings before you ask for the next outline.

    An outer ring runs counterclockwise, and a hole clockwise. An edge of over `longest_edge` pixels
    gets more points.
    """
    rings = (
        ((number, outline.value), ring, place == 0)
        for number, outline in enumerate(outlines)
        for place, ring in enumerate(outline.rings)
    )
    moved = (pair for batch in _batches(rings) for pair in _moved(batch, placing, longest_edge))
    for (_, value), pairs in groupby(moved, itemgetter(0)):
        yield value, map(itemgetter(1), pairs)


_Ring = tuple[tuple[int, int], np.ndarray, bool]  # its outline, its points, and whether it is outer


def _batches(rings: Iterable[_Ring]) -> Iterator[list[_Ring]]:
    """Group rings, since a call for each would be slow, and one for a whole region too large."""
    batch, n_points = [], 0
    for ring in rings:
        batch.append(ring)
        if (n_points := n_points + len(ring[1])) >= _BATCH_POINTS:
            yield batch
            batch, n_points = [], 0
    if batch:
        yield batch


def _moved(
    batch: list[_Ring], placing: Placing, longest_edge: float
) -> Iterator[tuple[tuple[int, int], np.ndarray]]:
    import shapely

    keys, rings, are_outer = zip(*batch, strict=True)
    owners = np.arange(len(rings)).repeat(list(map(len, rings)))
    lines = shapely.linearrings(np.concatenate(rings), indices=owners)
    if longest_edge < math.inf:
        lines = shapely.segmentize(lines, longest_edge)
    lines = shapely.transform(lines, placing)
    lines = np.where(shapely.is_ccw(lines) == are_outer, lines, shapely.reverse(lines))
    ends = shapely.get_num_points(lines).cumsum()
    return zip(keys, np.split(shapely.get_coordinates(lines), ends[:-1]), strict=True)


def in_crs(georeference: Georeference) -> Placing:
    """Return the function that gives pixels' places in the raster's own CRS."""
    a, b, c, d, e, f = georeference.transform

    def placing(points: np.ndarray) -> np.ndarray:
        x, y = points.T
        return np.stack([a * x + b * y + c, d * x + e * y + f], axis=1)

    return placing


class Degrees:
    """Gives pixels' longitudes and latitudes in WGS 84, to a thousandth of a pixel.

    Longitudes go on past ±180°, so that a polygon stays whole. `cut_at_180` then divides it.

    Attributes:
        passes_180: Whether the raster lies on both sides of that meridian.
        longest_edge: For how many pixels a row or a column is as good as straight in degrees.

    Raises:
        ValueError: If the raster does not lie on the Earth, or has a pole in it.
    """

    def __init__(self, georeference: Georeference, size: tuple[int, int]) -> None:
        self._crs, self._in_crs = georeference.crs, in_crs(georeference)
        corner = np.array(size[::-1])
        middle, *beside = self._transformed(corner / 2 + [[0, 0], [1, 0], [0, 1]])
        self._middle = math.remainder(middle[0], 360)
        pixel = np.hypot(*((np.array(beside) - middle + 180) % 360 - 180).T).min()
        self._decimals = 3 - math.floor(math.log10(pixel))
        steps = np.linspace(0, 1, _GRID + 1)
        points = np.stack(np.meshgrid(steps, steps, indexing="ij"), -1) * corner
        grid = self._unwrapped(points.reshape(-1, 2)).reshape(points.shape)
        if max(np.abs(np.diff(grid[..., 0], axis=axis)).max() for axis in (0, 1)) > 180:
            raise ValueError("it has a pole in it")
        self.passes_180 = bool(np.abs(grid[..., 0]).max() > 180)
        self.longest_edge = _longest_edge(grid, corner / _GRID)

    def __call__(self, points: np.ndarray) -> np.ndarray:
        return self._unwrapped(points).round(self._decimals)

    def _unwrapped(self, points: np.ndarray) -> np.ndarray:
        degrees = self._transformed(points)
        degrees[:, 0] -= 360 * ((degrees[:, 0] - self._middle) / 360).round(9).round()
        return degrees

    def _transformed(self, points: np.ndarray) -> np.ndarray:
        from rasterio.warp import transform

        try:
            degrees = np.array(transform(self._crs, "EPSG:4326", *self._in_crs(points).T)).T
        except Exception as error:  # GDAL's errors have no public class
            raise ValueError("its CRS gives it no place on the Earth") from error
        if not (np.abs(degrees) < [720, 90.001]).all():
            raise ValueError("its CRS gives it no place on the Earth")
        return degrees


def _longest_edge(grid: np.ndarray, steps: np.ndarray) -> float:
    """Return the length of an edge that bends by `_MOST_BEND`. A bend grows with its square.

    `grid` holds the degrees of points that are `steps` pixels apart, along x and then along y.
    """
    to_pixels = np.linalg.pinv(np.stack(np.gradient(grid, *steps, axis=(0, 1)), -1))
    curvature = 1e-12
    for axis, step in enumerate(steps):
        bends = np.diff(grid, 2, axis)[..., None] / step**2
        in_pixels = to_pixels.take(range(1, _GRID), axis) @ bends
        curvature = max(np.abs(in_pixels).max(), curvature)
    return max(math.sqrt(8 * _MOST_BEND / curvature), 1)


def cut_at_180(rings: Rings) -> list[Rings]:
    """Return a polygon's pieces on each side of the 180th meridian, as RFC 7946 asks."""
    import shapely
    from shapely.affinity import translate
    from shapely.geometry.polygon import orient

    polygon = shapely.Polygon(next(rings), list(rings))
    world = shapely.box(-180, -91, 180, 91)
    sides = [translate(polygon, turn).intersection(world) for turn in (-360, 0, 360)]
    pieces = (orient(piece) for piece in shapely.get_parts(sides) if piece.area)
    return [map(shapely.get_coordinates, shapely.get_rings(piece)) for piece in pieces]
