"""The borders of many things at once, as closed chains of points without the pixels' staircase."""

from functools import cached_property

import numpy as np
from scipy.spatial import KDTree

from unite.measuring.runs import Runs, components, ranges

_PASSES = 4  # of smoothing, for square pixels
_MOST_OBLONG = 8  # pixels that are more oblong are smoothed no further
# A border of so few points is not smoothed, since it would shrink to nothing. From there, smoothing
# comes in over the second number of points.
_TINY, _UNTIL_SMOOTH = 10, 16


class Borders:
    """The borders of some things, with those of their holes. A place is a complex number.

    Attributes:
        points: The places, in the unit of `steps` and from each thing's own origin.
        owners: The thing of each point, in rising order.
        firsts: Each thing's first point.
        following: The next point on each point's border.
        preceding: The point before it.

    Args:
        runs: The things' runs. Their values number the things from 0, in rising order, and their
            rows and columns count from 0 in each thing.
        steps: N×2: for each thing, the places of its pixels one row down and one column across.
    """

    def __init__(self, runs: Runs, steps: np.ndarray) -> None:
        self.owners, pixels, self.following = _chains(runs)
        self.preceding = np.empty_like(self.following)
        self.preceding[self.following] = np.arange(len(pixels))
        counts = np.bincount(self.owners)
        self.firsts = counts.cumsum() - counts

        sides = np.abs(steps)
        oblong = (sides.max(1) / sides.min(1)).clip(max=_MOST_OBLONG)
        passes = _PASSES * oblong * ((counts - _TINY) / _UNTIL_SMOOTH).clip(0, 1)
        smooth = self._smoothed(pixels, passes[self.owners])
        # Smoothing draws every bend inwards. What it took, smoothed too, puts the bends back.
        smooth += self._smoothed(pixels - smooth, passes[self.owners])
        # The true border lies within half a pixel, which keeps narrow teeth from melting away.
        smooth = pixels + (smooth - pixels).view(float).clip(-0.5, 0.5).view(complex)
        self.points = smooth.real * steps[self.owners, 0] + smooth.imag * steps[self.owners, 1]

    def _smoothed(self, points: np.ndarray, passes: np.ndarray) -> np.ndarray:
        for done in range(int(np.ceil(passes.max()))):
            bends = points[self.following] + points[self.preceding] - 2 * points
            points = points + bends * ((passes - done).clip(0, 1) / 4)
        return points

    def perimeters(self) -> np.ndarray:
        return np.add.reduceat(np.abs(self.points[self.following] - self.points), self.firsts)

    def extents(self) -> tuple[np.ndarray, np.ndarray]:
        """Return the length and the width of the narrowest rectangle round each thing."""
        x, y = self.points.real.astype(np.float32), self.points.imag.astype(np.float32)
        counts = np.diff(self.firsts, append=len(x))

        def across(angles: np.ndarray) -> np.ndarray:
            cos, sin = np.array([np.cos(angles), np.sin(angles)], np.float32).repeat(counts, axis=1)
            reach = x * cos + y * sin
            return np.maximum.reduceat(reach, self.firsts) - np.minimum.reduceat(reach, self.firsts)

        step, everyone = np.pi / 12, np.arange(len(counts))
        widths = np.array([across(np.full(len(counts), n * step)) for n in range(12)])
        angles, width = widths.argmin(0) * step, widths.min(0)
        for _ in range(8):
            step /= 2
            widths = np.array([width, across(angles - step), across(angles + step)])
            best = widths.argmin(0)
            angles, width = angles + np.array([0, -step, step])[best], widths[best, everyone]
        length = across(angles + np.pi / 2)
        return np.maximum(length, width).astype(float), np.minimum(length, width).astype(float)


class Depths:
    """Tells how far places lie from their things' borders.

    Args:
        borders: The things' borders.
        which: For each thing, whether it will be asked about.
    """

    def __init__(self, borders: Borders, which: np.ndarray) -> None:
        self._borders, self._kept = borders, np.flatnonzero(which[borders.owners])
        # One tree holds all things, so far apart that each place finds its own thing's border.
        self._apart = 4 * np.abs(borders.points[self._kept]).max()

    @cached_property
    def _tree(self) -> KDTree:
        places = self._placed(self._borders.owners[self._kept], self._borders.points[self._kept])
        return KDTree(places, balanced_tree=False)

    def _placed(self, owners: np.ndarray, places: np.ndarray) -> np.ndarray:
        return np.stack([places.real + owners * self._apart, places.imag], 1)

    def at(self, owners: np.ndarray, places: np.ndarray) -> np.ndarray:
        """Return each place's distance from its owner's border."""
        nearest = self._kept[self._tree.query(self._placed(owners, places))[1]]
        points = self._borders.points
        offsets, distances = places - points[nearest], []
        for neighbours in (self._borders.following, self._borders.preceding):
            side = points[neighbours[nearest]] - points[nearest]
            along = (offsets * side.conj()).real / np.maximum(np.abs(side) ** 2, 1e-300)
            distances.append(np.abs(offsets - along.clip(0, 1) * side))
        return np.minimum(*distances)


def border_sides(runs: Runs) -> np.ndarray:
    """Return how many sides of pixels each thing's border has. The runs are as for `Borders`."""
    columns, next_end = _ends(runs)
    return np.bincount(runs.values.repeat(2), 1 + np.abs(columns[next_end] - columns))


def without_strays(runs: Runs, least_area: int) -> Runs:
    """Drop the things' pieces of under `least_area` pixels, but keep the largest of each thing."""
    _, next_end = _ends(runs)
    pieces = components(len(runs.rows), np.arange(len(next_end)) // 2, next_end // 2)
    areas = np.bincount(pieces, runs.lengths)[pieces]
    largest = np.maximum.reduceat(areas, np.flatnonzero(np.diff(runs.values, prepend=-1)))
    return runs.take(areas >= np.minimum(largest, least_area)[runs.values])


def _ends(runs: Runs) -> tuple[np.ndarray, np.ndarray]:
    """Return the column of each run's left and right end, and the end that its border meets next.

    A border goes up the left end of a run, and down the right end. On the line between two rows,
    the ends that meet the line pair up from left to right, and the border runs from one to the
    other. At the same column a left end comes first, which joins pixels at their corners.
    """
    owners, rows = runs.values.repeat(2), runs.rows.repeat(2)
    columns = np.stack([runs.starts, runs.stops], 1).ravel()
    n, is_right = len(rows), np.arange(len(rows)) % 2
    heights = np.zeros(owners[-1] + 1, np.int64)
    heights[runs.values] = runs.rows + 2
    lines = (heights.cumsum() - heights)[owners] + rows
    lines = np.append(lines + is_right, lines + 1 - is_right)  # where each end stops, and starts
    keys = lines * (2 * columns.max() + 2) + np.tile(2 * columns + is_right, 2)
    pairs = keys.argsort(kind="stable").reshape(-1, 2)
    next_end = np.empty(n, np.int64)
    next_end[np.minimum(*pairs.T)] = np.maximum(*pairs.T) - n
    return columns, next_end


def _chains(runs: Runs) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Return the owner, the row + 1j × column, and the next point of each side on a border."""
    columns, next_end = _ends(runs)
    owners, rows = runs.values.repeat(2), runs.rows.repeat(2)
    n, is_right = len(rows), np.arange(len(rows)) % 2
    shifts = columns[next_end] - columns
    counts = 1 + np.abs(shifts)
    firsts, along = counts.cumsum() - counts, ranges(np.zeros(n, np.int64), counts)
    across = columns.repeat(counts) + np.sign(shifts).repeat(counts) * (along - 0.5)
    points = (rows + is_right).repeat(counts) + 1j * across
    points[firsts] = rows + 0.5 + 1j * columns
    following = np.arange(1, len(points) + 1)
    following[firsts + counts - 1] = firsts[next_end]
    return owners.repeat(counts), points, following
