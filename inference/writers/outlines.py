"""A mask's regions as polygons that are few and simple enough to correct by hand.

Two neighbours share their border's vertices, so simplifying it opens no gap between them.
"""

from collections.abc import Sequence
from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np
from contourpy import contour_generator
from scipy import ndimage

from unite.data.formats.class_names import BACKGROUND
from unite.measuring.regions import LEAST_AREA, region_map
from unite.measuring.runs import Runs, components

# A border may move by a share of the thinner neighbour's width, so that a crack keeps its area, and
# at most by a share of the image's diagonal, or by a pixel in a small image.
_OF_THE_WIDTH, _OF_THE_DIAGONAL = 0.15, 0.005
_N_SIDES = 4  # each side of the image counts as a region, so that its corners stay
_LEAST_PIECE = 6  # pixels, of a hole or of an object's further piece
_AROUND = np.ones((3, 3))
# Pixels that touch at a corner have one outline just below the level 0.5, and two just above it.
_JOINED, _APART = 0.499, 0.501


class Polygon(NamedTuple):
    area: float
    number: int  # the class id, or for a piece of an object the object's id
    points: np.ndarray  # N×2: x and y, with the first pixel's corner at 0
    is_object: bool = False
    region_id: int = 0  # 0 for an object, and for a hole that the background fills


def polygons(
    mask: np.ndarray,
    names: Sequence[str],
    inset: float = 0,
    holes: bool = False,
    ids: np.ndarray | None = None,
) -> list[Polygon]:
    """Return each region's outline, largest first. It goes round the holes only with `holes`.

    Drawn in that order, a hole is covered by the region that fills it. So the background has
    polygons only where it is a hole. An outline runs between the pixels, or `inset` inside that
    wherever no later polygon covers it. The objects in `ids` lie on top of the mask, and each has
    at least one polygon, however small it is. Each region of `region_map` has exactly one.
    """
    no_data = len(names)
    mask = mask.astype(np.int32).clip(max=no_data)
    is_background = np.array([*(name.lower() == BACKGROUND for name in names), True, False])
    if ids is not None:
        mask = np.where(ids > 0, no_data + ids, mask)
    counted, outlines = region_map(mask, names), []
    mask, regions = _without_specks(mask, counted, is_background)
    borders = _Borders(regions, is_background.take(mask, mode="clip"))
    areas, values = np.bincount(regions.ravel()), np.zeros(regions.max() + 1, int)
    values[regions] = mask
    region_ids, of_background = np.zeros_like(values), is_background.take(values, mode="clip")
    region_ids[regions[counted > 0]] = counted[counted > 0]
    is_drawn = (areas >= _LEAST_PIECE) & (of_background | (values > no_data)) & (values != no_data)
    is_drawn[region_ids > 0] = True
    is_drawn[_largest_of_each(values, areas, above=no_data)] = True
    boxes, is_covered = ndimage.find_objects(regions), np.zeros(mask.shape, bool)
    for region in sorted(np.flatnonzero(is_drawn), key=lambda r: (of_background[r], values[r])):
        rows, columns = box = boxes[region - 1]
        outermost = 0 in (rows.start, columns.start) or rows.stop == mask.shape[0]
        outermost = outermost or columns.stop == mask.shape[1]
        inside, corner = regions[box] == region, np.array([columns.start, rows.start])
        # The gaps between objects that touch are many, and are no holes.
        is_gap = ids is not None and not is_covered[box][inside].all()
        if of_background[region] and (outermost or is_gap):
            continue
        # The background does not pass between pixels that are joined at their corners.
        structure, level = (_AROUND, _APART) if of_background[region] else (None, _JOINED)
        filled = ndimage.binary_fill_holes(inside, structure)
        is_covered[box] |= inside if holes else filled
        points, area = borders.around(filled, corner, level, inset), filled.sum()
        if holes:
            points, area = _with_holes(points, filled & ~inside, corner, borders), inside.sum()
        if len(points) > 2:
            is_object = (value := int(values[region])) > no_data
            number = value - no_data if is_object else value
            region_id = int(region_ids[region])
            outlines.append(Polygon(float(area), number, points.round(1), is_object, region_id))
    return sorted(outlines, key=lambda polygon: -polygon.area)


def _largest_of_each(values: np.ndarray, areas: np.ndarray, above: int) -> np.ndarray:
    """Return the largest region of each value that is `above` a limit."""
    order = np.argsort(-areas)
    distinct, firsts = np.unique(values[order], return_index=True)
    return order[firsts[distinct > above]]


def _without_specks(
    mask: np.ndarray, counted: np.ndarray, is_background: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Give each pixel of a speck to the nearest region or background, but not to an object.

    Return that mask, and a number from 1 for each of its connected areas. Two regions stay two,
    even if the speck between them is gone.
    """
    no_data, backgrounds = len(is_background) - 2, np.flatnonzero(is_background)
    keys = np.where(counted > 0, mask.max() + counted, mask)
    pieces, is_object = _pieces(keys, backgrounds), mask > no_data
    is_speck = (np.bincount(pieces.ravel()) < LEAST_AREA)[pieces] & (mask < no_data)
    if is_speck.any() and not (is_passed := is_speck | is_object).all():
        nearest = ndimage.distance_transform_edt(
            is_passed, return_distances=False, return_indices=True
        )
        nearest = tuple(nearest[:, is_speck])
        mask, keys[is_speck] = mask.copy(), keys[nearest]
        mask[is_speck] = mask[nearest]
        pieces = _pieces(keys, backgrounds)
    return mask, pieces


def _pieces(mask: np.ndarray, backgrounds: np.ndarray) -> np.ndarray:
    """Number the connected areas of one value, from 1. Corners do not join the `backgrounds`."""
    values, _, starts, stops = runs = Runs.of(mask)
    upper, lower = runs.neighbours()
    is_joined = (starts[upper] < stops[lower]) & (starts[lower] < stops[upper])
    is_joined = (is_joined | ~np.isin(values[upper], backgrounds)) & (
        values[upper] == values[lower]
    )
    return runs.painted(1 + components(len(values), upper[is_joined], lower[is_joined]))


class _Borders:
    """Simplifies the stretch between two regions alike, from whichever side it is followed."""

    def __init__(self, regions: np.ndarray, is_background: np.ndarray) -> None:
        sides = regions.max() + 1 + np.arange(_N_SIDES).reshape(2, 2)
        self._regions = padded = np.pad(regions, 1, constant_values=sides)
        areas, lengths = np.bincount(padded.ravel()), np.ones(sides.max() + 1)
        for first, second in ((padded[1:], padded[:-1]), (padded[:, 1:], padded[:, :-1])):
            differs = first != second
            lengths += np.bincount(np.append(first[differs], second[differs]), None, len(lengths))
        self._drawn_areas = areas.astype(float)  # by which the polygons are put in order
        self._drawn_areas[np.append(sides, regions[is_background])] = np.inf
        # Where two regions cross at a corner, their outlines go on differently, as at a junction.
        falling, rising = padded[:-1, :-1], padded[:-1, 1:]
        is_crossing = (
            (falling == padded[1:, 1:]) & (rising == padded[1:, :-1]) & (falling != rising)
        )
        both = np.array([falling[is_crossing], rising[is_crossing]])
        is_crossing[is_crossing.copy()] = np.isfinite(self._drawn_areas[both]).all(0)
        self._is_crossing = is_crossing
        coarsest = max(_OF_THE_DIAGONAL * np.hypot(*regions.shape), 1)
        self._tolerances = np.minimum(_OF_THE_WIDTH * 2 * areas / lengths, coarsest)

    def around(
        self, filled: np.ndarray, corner: np.ndarray, level: float, inset: float = 0
    ) -> np.ndarray:
        """Return the outline of an area with no holes, whose box starts at `corner`'s x and y."""
        padded = np.pad(filled, 1).astype(float)
        lines: Any = contour_generator(z=padded, corner_mask=False).lines(level)
        ring = max(lines, key=len)[:-1].round(1)  # each point lies between two pixels
        low, high = np.floor(ring).astype(int), np.ceil(ring).astype(int)
        is_high = padded[high[:, 1], high[:, 0], None] > 0
        own, other = (
            self._regions[tuple((np.where(is_high, *sides) + corner).T[::-1])]
            for sides in ((high, low), (low, high))
        )
        is_covered = self._drawn_areas[other] < filled.sum()
        inwards = (high - low) * (2 * is_high - 1) * ~is_covered[:, None]
        pairs = np.sort([own, other], 0).T
        tolerances, ring = self._tolerances[pairs].min(1), ring + corner - 0.5

        corners = ((np.roll(ring, 1, 0) + ring) / 2).round().astype(int)
        is_crossing = self._is_crossing[corners[:, 1], corners[:, 0]]
        starts = np.flatnonzero((pairs != np.roll(pairs, 1, 0)).any(1) | is_crossing)
        if len(starts):  # each stretch runs from one junction of regions to the next
            ring = np.insert(ring, starts, corners[starts], 0)
            inwards = np.insert(inwards, starts, np.sign(inwards[starts - 1] + inwards[starts]), 0)
            ends, tolerances = starts + np.arange(len(starts)), tolerances[starts]
        else:
            ends = np.lexsort(ring.T)[:1]
        kept = []
        for (start, end), tolerance in zip(
            pairwise([*ends, ends[0] + len(ring)]), tolerances, strict=False
        ):
            places = np.arange(start, end + 1) % len(ring)
            is_reversed = ring[places[:2]].tolist() > ring[places[:-3:-1]].tolist()
            step = -1 if is_reversed else 1
            simplified = places[::step][_simplified(ring[places[::step]], tolerance)]
            kept += simplified[::step][:-1].tolist()
        is_junction = np.isin(kept, ends[: len(starts)])
        moves = _area_restoring_moves(ring, np.array(kept)) * ~is_junction[:, None]
        size = np.array(self._regions.shape[::-1]) - 2
        return ((ring + inset * inwards)[kept] + moves).clip(0, size)


def _area_restoring_moves(ring: np.ndarray, kept: np.ndarray) -> np.ndarray:
    """Return how to move the `kept` points to make up for the area that their chords cut off.

    Without that, every small round thing would shrink by a tenth.
    """

    def cross(a: np.ndarray, b: np.ndarray) -> np.ndarray:
        return a[:, 0] * b[:, 1] - a[:, 1] * b[:, 0]

    swept = np.append(0, cross(ring, np.roll(ring, -1, 0)).cumsum())
    points, following = ring[kept], np.roll(kept, -1)
    along = swept[following] - swept[kept] + swept[-1] * (following <= kept)
    cut_off = (along - cross(points, ring[following])) / 2  # by the chord after each point
    span = ring[following] - np.roll(points, 1, 0)
    lengths = np.hypot(*span.T).clip(min=1)
    distances = ((cut_off + np.roll(cut_off, 1)) / lengths).clip(-lengths / 4, lengths / 4)
    return span[:, ::-1] * [1, -1] * (distances / lengths)[:, None]


def _with_holes(
    points: np.ndarray, gaps: np.ndarray, corner: np.ndarray, borders: _Borders
) -> np.ndarray:
    """Lead an outline round each hole, by a cut of no width, since COCO's polygons only add up."""
    holes, _ = ndimage.label(gaps)
    for number, (rows, columns) in enumerate(ndimage.find_objects(holes), start=1):
        if (hole := holes[rows, columns] == number).sum() >= _LEAST_PIECE:
            start = corner + np.array([columns.start, rows.start])
            ring = borders.around(hole, start, _APART)[::-1]
            ring = np.roll(ring, -ring[:, 1].argmin(), axis=0)
            nearest = np.square(points - ring[0]).sum(1).argmin()
            points = np.concatenate([points[: nearest + 1], ring, ring[:1], points[nearest:]])
    return points


def _simplified(line: np.ndarray, tolerance: float) -> list[int]:
    """Return the indices of the points that the Douglas-Peucker algorithm keeps."""
    kept, spans = {0, len(line) - 1}, [(0, len(line) - 1)]
    while spans:
        start, end = spans.pop()
        offsets, chord = line[start:end] - line[start], line[end] - line[start]
        along = (offsets @ chord / max(chord @ chord, 1e-9)).clip(0, 1)
        distances = np.hypot(*(offsets - along[:, None] * chord).T)
        if distances.max(initial=0) > tolerance:
            kept.add(middle := start + int(distances.argmax()))
            spans += [(start, middle), (middle, end)]
    return sorted(kept)
