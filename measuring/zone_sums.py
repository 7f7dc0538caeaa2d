"""Measuring each class in each zone of one image.

A pixel on a border is split by the share of it that lies in the zone, and a length where it crosses
the border. An object counts in the zone that holds its centre.
"""

from collections.abc import Iterable, Iterator, Sequence

import numpy as np

from unite.measuring.coverage import coverage, edges_of
from unite.measuring.rows import Measured, Row, Strip
from unite.measuring.units import Scale

_PIXELS_AT_ONCE = 2**20
# This moves a point off a border, to the right and down, so that it lies in only one zone.
_NUDGE = (1e-5, 0.618e-5)


class ZoneSums:
    """This adds up what one image has in each of its zones. Pass it the strips and the objects.

    Args:
        polygons: The zones in the image's pixels, with any parts that lie beyond it.
        labels: Each zone's name and number.
        scale: The image's scale.
        names: The names of the classes in the strips.
    """

    def __init__(
        self,
        polygons: np.ndarray,
        labels: Sequence[tuple[str, int]],
        scale: Scale,
        names: Sequence[str],
    ) -> None:
        import shapely

        self._polygons, self._labels, self._scale, self._names = polygons, labels, scale, names
        self._tree, self._edges = shapely.STRtree(polygons), list(map(edges_of, polygons))
        shapely.prepare(polygons)
        bounds = shapely.bounds(polygons).reshape(-1, 4)
        self._boxes = np.hstack([np.floor(bounds[:, :2]), np.ceil(bounds[:, 2:])]).astype(int)
        self._seen = np.zeros(len(polygons))  # valid pixels
        self._sums = {"area": np.zeros((len(polygons), len(names)))}
        self._counts: dict[str, np.ndarray] = {}
        self._lengths: dict[str, np.ndarray] = {}

    def watch(self, strips: Iterable[Strip]) -> Iterator[Strip]:
        """Yield the strips, and add up their areas and their `sums` on the way."""
        top = 0
        for strip in strips:
            height, width = strip.classes.shape
            for key in strip.sums:
                self._sums.setdefault(key, np.zeros_like(self._sums["area"]))
            boxes = self._boxes.clip((0, top, 0, top), (width, top + height) * 2)
            for zone in np.flatnonzero((boxes[:, :2] < boxes[:, 2:]).all(1)).tolist():
                left, first, right, last = boxes[zone].tolist()
                step = max(_PIXELS_AT_ONCE // (right - left), 1)
                for row in range(first, last, step):
                    self._add(
                        zone, strip, top, range(row, min(row + step, last)), range(left, right)
                    )
            top += height
            yield strip

    def _add(self, zone: int, strip: Strip, top: int, rows: range, columns: range) -> None:
        """Add a window of the image, which lies in the strip that starts at the row `top`."""
        window = np.s_[rows.start - top : rows.stop - top, columns.start : columns.stop]
        classes, n_classes = strip.classes[window], len(self._names)
        shares = coverage(self._edges[zone] - (columns.start, rows.start), classes.shape)
        is_counted = (shares > 0) & (classes >= 0) & (classes < n_classes)
        shares, classes = shares[is_counted], classes[is_counted].astype(np.intp)
        self._seen[zone] += shares.sum()
        centres = np.ogrid[rows.start : rows.stop, columns.start : columns.stop]
        layers = {key: np.nan_to_num(layer[window]) for key, layer in strip.sums.items()}
        layers["area"] = self._scale.areas(centres[0] + 0.5, centres[1] + 0.5)
        for key, layer in layers.items():
            self._sums[key][zone] += np.bincount(classes, shares * layer[is_counted], n_classes)

    def assign(self, objects: Sequence[Measured]) -> None:
        """Count objects whose `x` and `y` are in pixels, and name their zones in their rows."""
        if not objects:
            return
        rows = [one.row for one in objects]
        courses = np.concatenate([one.course for one in objects])
        owners = np.repeat(np.arange(len(rows)), [len(one.course) for one in objects])
        inside, zones = self._holding(np.array([(row["x"], row["y"]) for row in rows]))
        points, crossed = self._holding(courses[:, :2])
        classes, n_zones = np.array([row["class"] for row in rows], object), len(self._labels)
        for name in set(classes):
            is_of_class = classes == name
            counts = np.bincount(zones[is_of_class[inside]], minlength=n_zones)
            lengths = np.bincount(crossed, (courses[:, 2] * is_of_class[owners])[points], n_zones)
            self._counts[name] = self._counts.get(name, 0) + counts
            self._lengths[name] = self._lengths.get(name, 0) + lengths
        labels: list[list[tuple[str, int]]] = [[] for _ in rows]
        for index, zone in sorted(zip(inside.tolist(), zones.tolist(), strict=True)):
            labels[index].append(self._labels[zone])
        for row, holders in zip(rows, labels, strict=True):
            row["zone"] = "; ".join(name for name, _ in holders) or None

    def _holding(self, points: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return the indices of points and of zones, for each zone that holds a point."""
        import shapely

        points = points + _NUDGE
        near, zones = self._tree.query(shapely.points(points))
        is_inside = shapely.contains_xy(self._polygons[zones], *points[near].T)
        return near[is_inside], zones[is_inside]

    def rows(self, of_classes: Sequence[Row]) -> Iterator[Row]:
        """Yield a row for each zone and class, given the whole image's row for each class."""
        for zone, (name, number) in enumerate(self._labels):
            total = self._sums["area"][zone].sum()
            seen = min(float(self._seen[zone] / self._polygons[zone].area), 1.0)
            for whole in of_classes:
                row: Row = {"zone": name, "zone_number": number, "class": whole["class"]}
                row |= dict.fromkeys(("area", "share", "count", "length", *self._sums))
                if total:  # or else nothing is known, which is not the same as none
                    row |= self._figures(zone, whole, float(total))
                yield row | {"seen": seen, "unit": self._scale.unit}

    def _figures(self, zone: int, whole: Row, total: float) -> Row:
        name, figures = whole["class"], Row()
        if name in self._names:
            number = self._names.index(name)
            figures = {key: float(sums[zone, number]) for key, sums in self._sums.items()}
            figures["share"] = figures["area"] / total
        if whole["count"] is not None:
            figures["count"] = int(self._counts[name][zone]) if name in self._counts else 0
            figures["length"] = float(self._lengths[name][zone]) if name in self._lengths else 0.0
        return figures
