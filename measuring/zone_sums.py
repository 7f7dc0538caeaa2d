"""Measuring each class in each zone of one image.

A pixel on a border is split by the share of it that lies in the zone, and a length where it crosses
the border. An object counts in the zone that holds its centre.
"""

import math
from collections.abc import Iterator, Mapping, Sequence

import numpy as np

from unite.measuring.coverage import coverage, edges_of
from unite.measuring.rows import Measured, Row
from unite.measuring.units import Scale

# This moves a point off a border, to the right and down, so that it lies in only one zone.
_NUDGE = (1e-5, 0.618e-5)


class ZoneSums:
    """This adds up what one image has in each of its zones. Pass it the strips and the objects.

    Args:
        polygons: The zones in the image's pixels, with any parts that lie beyond it.
        labels: Each zone's name and number.
        scale: The image's scale.
        names: The measurement's names of the classes.
    """

    def __init__(
        self,
        polygons: np.ndarray,
        labels: Sequence[tuple[str, int]],
        scale: Scale,
        names: Sequence[str],
    ) -> None:
        import shapely

        polygons = shapely.from_wkb(shapely.to_wkb(polygons))  # threads cannot share prepared ones
        self._polygons, self._labels, self._scale, self._names = polygons, labels, scale, names
        self._tree, self._edges = shapely.STRtree(polygons), list(map(edges_of, polygons))
        shapely.prepare(polygons)
        bounds = shapely.bounds(polygons).reshape(-1, 4)
        self._boxes = np.hstack([np.floor(bounds[:, :2]), np.ceil(bounds[:, 2:])]).astype(int)
        self._seen = np.zeros(len(polygons))  # valid pixels
        self._sums = {"area": np.zeros((len(polygons), len(names)))}
        self._counts, self._lengths = np.zeros((2, len(polygons), len(names)))

    def add_strip(self, classes: np.ndarray, sums: Mapping[str, np.ndarray], top: int) -> None:
        """Add up the areas and the `sums` of a strip that starts at the row `top`."""
        height, width = classes.shape
        for key in sums:
            self._sums.setdefault(key, np.zeros_like(self._lengths))
        boxes = self._boxes.clip((0, top, 0, top), (width, top + height) * 2)
        for zone in np.flatnonzero((boxes[:, :2] < boxes[:, 2:]).all(1)).tolist():
            left, first, right, last = boxes[zone].tolist()
            window = np.s_[first - top : last - top, left:right]
            rows, columns = np.ogrid[first:last, left:right]
            layers = {key: np.nan_to_num(layer[window]) for key, layer in sums.items()}
            layers["area"] = self._scale.areas(rows + 0.5, columns + 0.5)
            shares = coverage(self._edges[zone] - (left, first), (last - first, right - left))
            self._add(zone, classes[window], shares, layers)

    def _add(
        self, zone: int, classes: np.ndarray, shares: np.ndarray, layers: Mapping[str, np.ndarray]
    ) -> None:
        n_classes = len(self._names)
        is_counted = (shares > 0) & (classes >= 0) & (classes < n_classes)
        shares, classes = shares[is_counted], classes[is_counted].astype(np.intp)
        self._seen[zone] += shares.sum()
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
        classes = np.array([self._names.index(row["class"]) for row in rows])
        np.add.at(self._counts, (zones, classes[inside]), 1)
        np.add.at(self._lengths, (crossed, classes[owners[points]]), courses[points, 2])
        labels: list[list[tuple[str, int]]] = [[] for _ in rows]
        for index, zone in sorted(zip(inside.tolist(), zones.tolist(), strict=True)):
            labels[index].append(self._labels[zone])
        for row, holders in zip(rows, labels, strict=True):
            row["zone"] = "; ".join(name for name, _ in holders) or None
            row["zone_number"] = "; ".join(str(number) for _, number in holders) or None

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
            valid_area = float(self._sums["area"][zone].sum())
            seen = round(float(self._seen[zone] / self._polygons[zone].area), 6)
            for index, whole in enumerate(of_classes):
                sums = {key: float(values[zone, index]) for key, values in self._sums.items()}
                figures: Row = dict.fromkeys(("area", "share", "count", "length", *sums))
                if valid_area:  # or else nothing is known, which is not the same as none
                    figures |= sums | {"share": sums["area"] / valid_area}
                if valid_area and whole["count"] is not None:
                    length = float(self._lengths[zone, index])
                    figures["count"] = int(self._counts[zone, index])
                    figures["length"] = None if math.isnan(length) else length
                labels = {"zone": name, "zone_number": number, "class": whole["class"]}
                yield labels | figures | {"seen": seen, "unit": self._scale.unit}
