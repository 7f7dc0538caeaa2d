"""The perimeters, lengths and widths of many things at once.

A thing is *thin* if it is at least three times as long as the largest circle inside it, unless it
is a sheet with holes. That is a thing which fills most of a rectangle that is not long. Any other
thing is *compact*.

| Measure | A thin thing | A compact thing |
|---|---|---|
| length | Its centre line, with all branches | Its extent at right angles to the width |
| width | Its area divided by its length | Its least extent: the minimum Feret diameter |
| max_width | The diameter of the largest circle inside it | The same as the width |

The perimeter is the length of the border, with those of the holes, and without the pixels' steps.
"""

from typing import NamedTuple

import numpy as np

from unite.measuring.borders import Borders, Depths
from unite.measuring.centre_lines import centre_lines
from unite.measuring.runs import Runs, ranges

_THIN = 3  # the least ratio of length to greatest width
_SHEET_FILL, _SHEET_ELONGATION = 0.6, 2
_QUARTERS = np.array([1 + 1j, 1 - 1j, -1 + 1j, -1 - 1j])
_MOST_CENTRES = 16  # of circles that are tried further in each thing


class Shapes(NamedTuple):
    """Each field has an entry for each thing."""

    perimeters: np.ndarray
    lengths: np.ndarray
    widths: np.ndarray
    max_widths: np.ndarray
    courses: dict[int, np.ndarray]  # only for the thin ones, N×3: x and y in pixels, and length


def shapes_of(runs: Runs, matrices: np.ndarray) -> Shapes:
    """Measure some things.

    Args:
        runs: Their values number the things from 0. They are in the order of their values, and
            then in reading order.
        matrices: N×2×2: for each thing, what turns a step in rows and columns into a true one.
    """
    firsts = np.flatnonzero(np.diff(runs.values, prepend=-1))
    tops, lefts = runs.rows[firsts], np.minimum.reduceat(runs.starts, firsts)
    top, left = tops[runs.values], lefts[runs.values]
    runs = Runs(runs.values, runs.rows - top, runs.starts - left, runs.stops - left)
    # Everything is worked out in units of a pixel's mean side, and on a grid that is not turned.
    down, across = matrices[:, 0, 0] + 1j * matrices[:, 1, 0], matrices[:, :, 1] @ [1, 1j]
    skew = across / down
    sizes = np.abs(down) * np.sqrt(np.abs(skew.imag))
    steps = np.stack([np.ones(len(skew)), skew.real + 1j * np.abs(skew.imag)], 1)
    steps /= np.sqrt(np.abs(skew.imag))[:, None]

    areas, borders = np.bincount(runs.values, runs.lengths), Borders(runs, steps)
    # These limits matter only to things of a few pixels, whose corners the border cuts off.
    perimeters = np.maximum(borders.perimeters(), np.sqrt(4 * np.pi * areas))
    lengths, widths = borders.extents()
    lengths = np.maximum(lengths, np.sqrt(areas))
    widths = np.maximum(widths, areas / lengths)
    max_widths, courses = widths.copy(), {}

    may_be_thin = (areas < _SHEET_FILL * lengths * widths) | (lengths > _SHEET_ELONGATION * widths)
    rough_widths = 2 * areas / perimeters  # the largest circle is at least so wide
    may_be_thin &= lengths >= _THIN * rough_widths
    if may_be_thin.any():
        depths = Depths(borders, may_be_thin)
        circles = _largest_circles(runs.take(may_be_thin[runs.values]), steps, depths, rough_widths)
        if (is_thin := may_be_thin & (lengths >= _THIN * circles)).any():
            thin_runs = runs.take(is_thin[runs.values])
            owners, places, parts = centre_lines(thin_runs, steps, depths, rough_widths, circles)
            along = np.bincount(owners, parts, len(areas))
            # A few blobs that are one object have hardly any centre line.
            is_thin &= along > np.maximum(2 * circles, np.sqrt(2 * areas))
            lengths[is_thin], widths[is_thin] = along[is_thin], areas[is_thin] / along[is_thin]
            max_widths[is_thin] = np.maximum(circles, widths)[is_thin]
            x = places.imag / steps[owners, 1].imag
            y = (places.real - x * steps[owners, 1].real) / steps[owners, 0].real
            points = np.stack([x + lefts[owners], y + tops[owners], parts * sizes[owners]], 1)
            starts = owners.searchsorted(np.arange(len(areas) + 1))
            courses = {
                n: points[starts[n] : starts[n + 1]] for n in np.flatnonzero(is_thin).tolist()
            }
    return Shapes(perimeters * sizes, lengths * sizes, widths * sizes, max_widths * sizes, courses)


def _largest_circles(
    runs: Runs, steps: np.ndarray, depths: Depths, widths: np.ndarray
) -> np.ndarray:
    """Return the diameter of the largest circle inside each thing that has `runs`.

    Centres are tried on a grid of about half its width, and then ever closer round the best.
    """
    strides = (widths[:, None] / 2 / np.abs(steps)).astype(np.int64).clip(min=1)
    down, across = strides[runs.values].T
    firsts = -(-runs.starts // across)
    counts = (-(-runs.stops // across) - firsts) * (runs.rows % down == 0)
    owners, columns = runs.values.repeat(counts), ranges(firsts, counts) * across.repeat(counts)
    places = (np.stack([runs.rows.repeat(counts), columns], 1) + 0.5) * steps[owners]
    places, radii = places.sum(1), np.zeros(len(steps))
    spacings = (strides * np.abs(steps)).max(1)
    for _ in range(5):
        distances = depths.at(owners, places)
        np.maximum.at(radii, owners, distances)
        order = np.lexsort([-distances.round(6), owners])
        ranks = np.arange(len(order)) - owners[order].searchsorted(owners[order])
        best = order[ranks < _MOST_CENTRES]
        best = best[distances[best] + spacings[owners[best]] * 0.71 > radii[owners[best]]]
        # A step that is shorter than the distance from the border stays inside.
        moves = np.minimum(spacings[owners[best]] / 4, distances[best] / 2)
        places = (places[best, None] + moves[:, None] * _QUARTERS).ravel()
        owners, spacings = owners[best].repeat(4), spacings / 2
    return 2 * radii
