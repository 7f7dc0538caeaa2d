"""Masks as runs. Work on runs takes time in proportion to the outlines, and not to the areas."""

from typing import NamedTuple

import numpy as np
from scipy.sparse import coo_matrix, csgraph


class Runs(NamedTuple):
    """A run is a stretch of one value within a row. Each field has an entry for each run."""

    values: np.ndarray
    rows: np.ndarray
    starts: np.ndarray  # the first column
    stops: np.ndarray  # the column after the last

    @classmethod
    def of(cls, mask: np.ndarray, top: int = 0) -> "Runs":
        """Return all of a mask's runs in reading order, if its first row is the row `top`."""
        is_start = np.ones(mask.shape, bool)
        np.not_equal(mask[:, 1:], mask[:, :-1], out=is_start[:, 1:])
        places = np.flatnonzero(is_start)
        rows, starts = np.divmod(places, mask.shape[1])
        stops = starts + np.diff(places, append=mask.size)
        return cls(mask[rows, starts].astype(np.int64), rows + top, starts, stops)

    @classmethod
    def joined(cls, *parts: "Runs") -> "Runs":
        return cls(*map(np.concatenate, zip(*parts, strict=True)))

    @property
    def lengths(self) -> np.ndarray:
        return self.stops - self.starts

    def take(self, which: np.ndarray | slice) -> "Runs":
        return Runs(*(column[which] for column in self))

    def sums(self, layer: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return each run's sum of a layer without its NaNs, and how many pixels that sum has.

        The runs must be all of a mask's, and the layer must have that mask's size.
        """
        pixels, counts = layer.ravel(), self.lengths
        places = counts.cumsum() - counts
        sums = np.add.reduceat(pixels, places, dtype=float)
        if np.isnan(sums).any():
            is_known = ~np.isnan(pixels)
            sums = np.add.reduceat(np.where(is_known, pixels, 0), places, dtype=float)
            counts = np.add.reduceat(is_known, places, dtype=np.int64)
        return sums, counts

    def neighbours(self, at_corners: bool = True) -> tuple[np.ndarray, np.ndarray]:
        """Return the pairs of runs that touch, of which the first lies in the row above the second.

        The runs must be all of some rows', in reading order.
        """
        width = self.stops[-1]
        places = self.rows * width + self.starts
        lower = np.flatnonzero(self.rows > self.rows[0])
        above = (self.rows[lower] - 1) * width
        left = above + (self.starts[lower] - at_corners).clip(min=0)
        right = above + (self.stops[lower] + at_corners).clip(max=width)
        firsts = places.searchsorted(left, "right") - 1
        counts = places.searchsorted(right) - firsts
        return ranges(firsts, counts), lower.repeat(counts)

    def painted(self, values: np.ndarray) -> np.ndarray:
        """Return the mask in which the runs, which are all of a mask's, have other `values`."""
        return values.repeat(self.lengths).reshape(-1, self.stops[-1])


def ranges(starts: np.ndarray, counts: np.ndarray) -> np.ndarray:
    """Return `arange(start, start + count)` for each start and count, one after the other."""
    return np.arange(counts.sum()) + (starts - counts.cumsum() + counts).repeat(counts)


def components(count: int, these: np.ndarray, those: np.ndarray) -> np.ndarray:
    """Number the groups that `count` things form, if each of `these` joins one of `those`."""
    links = coo_matrix((np.ones(len(these), bool), (these, those)), shape=(count, count))
    return csgraph.connected_components(links, directed=False)[1]
