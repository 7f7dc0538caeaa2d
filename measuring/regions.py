"""What counts as one region, in the tables and in every format of polygons.

A region is a set of pixels of one class that are joined by their sides or corners. A smaller set
than `LEAST_AREA` is a speck, which is not counted and gets no polygon. The background has no
regions. Regions are numbered from 1, in the reading order of their last pixels.
"""

from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import NamedTuple

import numpy as np

from unite.data.formats.class_names import BACKGROUND
from unite.measuring.runs import Runs, components

LEAST_AREA = 6  # pixels


class Step(NamedTuple):
    """A step puts one strip's runs into groups, and with them the groups that were still open.

    A group is an object, a region or a speck, as far as it has been seen.
    """

    of_runs: np.ndarray  # the group of each run, or -1
    of_open: np.ndarray  # the group that each open group of the step before has become
    values: np.ndarray  # each group's class, or its object's id
    is_open: np.ndarray  # whether each group may go on below
    ids: np.ndarray  # of each group that ends here. It is 0 for a speck, and for an open group


class RegionJoiner:
    """Joins runs into regions, from the top of a mask to its bottom.

    Args:
        names: The names of the classes. Any other value in the mask has no regions.
    """

    def __init__(self, names: Sequence[str]) -> None:
        self._classes = [n for n, name in enumerate(names) if name.lower() != BACKGROUND]
        self._last_row = Runs(*np.empty((4, 0), np.int64))
        self._open_in_last_row = self._values = self._areas = np.empty(0, np.int64)
        self._count = 0

    def add(self, runs: Runs, is_last: bool) -> Step:
        """Take all runs of the next strip."""
        n_open, n_above = len(self._values), len(self._last_row.rows)
        both = Runs.joined(self._last_row, runs)
        is_counted = np.isin(both.values, self._classes)
        # The graph's nodes are the open groups, and then the strip's runs of counted classes.
        counted = np.flatnonzero(is_counted[n_above:])
        nodes = np.append(self._open_in_last_row, np.full(len(runs.rows), -1))
        nodes[n_above + counted] = n_open + np.arange(len(counted))
        upper, lower = both.neighbours()
        is_joined = is_counted[lower] & (both.values[upper] == both.values[lower])
        groups = components(n_open + len(counted), nodes[upper[is_joined]], nodes[lower[is_joined]])

        areas = np.bincount(groups, np.append(self._areas, runs.lengths[counted]))
        values, lasts = np.zeros((2, len(areas)), np.int64)
        values[groups] = np.append(self._values, runs.values[counted])
        of_both = np.append(groups, -1)[nodes]
        lasts[of_both[is_counted]] = np.flatnonzero(is_counted)  # the last assignment stays
        is_open = (both.rows[lasts] == runs.rows[-1]) & (not is_last)
        ending = np.flatnonzero(~is_open & (areas >= LEAST_AREA))
        ids = np.zeros(len(areas), np.int64)
        ids[ending[lasts[ending].argsort()]] = self._count + 1 + np.arange(len(ending))

        in_last_row = both.rows == runs.rows[-1]
        self._last_row, self._count = both.take(in_last_row), self._count + len(ending)
        self._open_in_last_row = np.append(is_open.cumsum() - 1, -1)[of_both[in_last_row]]
        self._values, self._areas = values[is_open], areas[is_open]
        return Step(of_both[n_above:], groups[:n_open], values, is_open, ids)


class ObjectJoiner:
    """Joins runs into objects, which have their ids already and may have several pieces.

    Args:
        strips: The objects' ids from top to bottom.
        count: The number of objects. Any value but 1 to `count` is no object.
    """

    def __init__(self, strips: Iterable[np.ndarray], count: int) -> None:
        self._last_rows, self._open = np.zeros(count + 1, np.int64), np.empty(0, np.int64)
        for runs, _ in runs_in(strips):
            runs = runs.take(self._are_objects(runs))
            self._last_rows[runs.values] = runs.rows  # the last assignment stays

    def add(self, runs: Runs, is_last: bool) -> Step:
        """Take all runs of the next strip."""
        n_open, is_object = len(self._open), self._are_objects(runs)
        ids, groups = np.unique(np.append(self._open, runs.values[is_object]), return_inverse=True)
        of_runs = np.full(len(is_object), -1)
        of_runs[is_object] = groups[n_open:]
        is_open = (self._last_rows[ids] >= runs.rows[-1]) & (not is_last)
        self._open = ids[is_open]
        return Step(of_runs, groups[:n_open], ids, is_open, ids * ~is_open)

    def _are_objects(self, runs: Runs) -> np.ndarray:
        return (runs.values > 0) & (runs.values < len(self._last_rows))


class Regions:
    """Numbers the regions of a mask of any size. The mask is read twice.

    Attributes:
        classes: Entry i is the class of the region with the id i + 1.
        areas: Each region's pixels, in the same order.
        speck_shares: For each class, the share of its pixels that are in specks.

    Args:
        strips: Returns the mask's strips from top to bottom, alike each time.
        names: The names of the classes.
    """

    def __init__(self, strips: Callable[[], Iterable[np.ndarray]], names: Sequence[str]) -> None:
        self._strips, self._names = strips, names
        steps = [
            (step[1:], np.bincount(step.of_runs + 1, runs.lengths, len(step.ids) + 1)[1:])
            for runs, step in self._steps()
        ]
        count = max(int(ids.max(initial=0)) for (*_, ids), _ in steps)
        classes, areas = np.zeros((2, count + 1), np.int64)
        in_specks = np.zeros(len(names))
        # An open group learns its id from the step below.
        self._ids, of_open_ones = list[np.ndarray](), np.empty(0, np.int64)
        for (of_open, values, is_open, ids), pixels in reversed(steps):
            ids[is_open] = of_open_ones
            of_open_ones, classes[ids] = ids[of_open], values
            np.add.at(areas, ids, pixels.astype(np.int64))
            in_specks += np.bincount(values, pixels * (ids == 0), len(names))
            self._ids.append(np.append(ids, 0).astype(np.int32))
        self.classes, self.areas = classes[1:], areas[1:]
        in_regions = np.bincount(self.classes, self.areas, len(names))
        self.speck_shares = in_specks / (in_specks + in_regions).clip(min=1)

    def ids(self) -> Iterator[np.ndarray]:
        """Yield the strips with each pixel's region, or 0 where it is in none."""
        for (runs, step), ids in zip(self._steps(), reversed(self._ids), strict=True):
            yield runs.painted(ids[step.of_runs])

    def _steps(self) -> Iterator[tuple[Runs, Step]]:
        joiner = RegionJoiner(self._names)
        return ((runs, joiner.add(runs, is_last)) for runs, is_last in runs_in(self._strips()))


def runs_in(strips: Iterable[np.ndarray]) -> Iterator[tuple[Runs, bool]]:
    """Yield each strip's runs, and whether it is the last strip."""
    top, runs = 0, None
    for strip in strips:
        if runs:
            yield runs, False
        runs, top = Runs.of(strip, top), top + len(strip)
    if runs:
        yield runs, True


def region_map(mask: np.ndarray, names: Sequence[str]) -> np.ndarray:
    """Return the id of each pixel's region in a whole mask, or 0 where it is in none."""
    step = RegionJoiner(names).add(runs := Runs.of(mask), is_last=True)
    return runs.painted(np.append(step.ids, 0).astype(np.int32)[step.of_runs])


def areas_and_counts(
    mask: np.ndarray, names: Sequence[str], where: np.ndarray | None = None
) -> tuple[np.ndarray, np.ndarray]:
    """Return each class's pixels and its count of regions in a whole mask. This is quick.

    Args:
        mask: H×W class ids.
        names: The names of the classes. The background's count is 0.
        where: H×W booleans, such as the labelled pixels. Regions are found in the whole mask, but
            only these pixels add to an area, and a region needs `LEAST_AREA` of them to count.
    """
    step = RegionJoiner(names).add(runs := Runs.of(mask), is_last=True)
    pixels = runs.lengths if where is None else runs.sums(where)[0]
    is_valid = (runs.values >= 0) & (runs.values < len(names))
    areas = np.bincount(runs.values[is_valid], pixels[is_valid], len(names))
    is_region = np.bincount(step.of_runs + 1, pixels)[1:] >= LEAST_AREA
    return areas.astype(np.int64), np.bincount(step.values[is_region], minlength=len(names))
