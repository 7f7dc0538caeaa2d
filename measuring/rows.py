"""Measuring one image, which comes in strips: a row for each object, and one for each class."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np
from skimage.measure import label, regionprops

from unite.data.formats.class_names import BACKGROUND

LEAST_AREA = 6

Row = dict[str, Any]


@dataclass(frozen=True)
class Strip:
    """A strip is some whole rows of an image. A photo may be one strip.

    Attributes:
        classes: H×W class ids. A pixel whose value is no class's id is not valid.
        ids: H×W objects' ids, if there are objects. A value that is no object's id is background.
        pixel_size: A pixel's height and width. Each is a number, or has one for each of the H rows.
        means: H×W arrays, such as bands. An object's row has each one's mean, under the same key.
        sums: H×W arrays whose sums the rows of objects and of classes have, under the same key.
            In both kinds of array, NaN is left out.
    """

    classes: np.ndarray
    ids: np.ndarray | None = None
    pixel_size: tuple[float | np.ndarray, float | np.ndarray] = (1.0, 1.0)
    means: Mapping[str, np.ndarray] = field(default_factory=dict)
    sums: Mapping[str, np.ndarray] = field(default_factory=dict)


class Objects(NamedTuple):
    """This says what an image's objects are, before its strips are read."""

    names: Sequence[str]  # of the countable classes
    classes: np.ndarray  # entry i is the place in `names` of the object with the id i + 1
    ids: Iterable[np.ndarray]  # the strips' `ids` once more, to find where each object ends


class Measured(NamedTuple):
    """This is what was measured of one object or region."""

    row: Row
    # N×3: x and y in pixels, and the part of the row's `length` that lies there. A compact thing
    # has one point, its centre.
    course: np.ndarray


class Measurement:
    """Measures one image. Go through `objects` first, and then ask for `classes`."""

    def __init__(
        self, strips: Iterable[Strip], names: Sequence[str], objects: Objects | None = None
    ) -> None:
        self._strips, self._names, self._objects = strips, names, objects
        self._rows: list[Row] = []

    def objects(self) -> Iterator[Measured]:
        """Yield each object, or each region if there are no objects."""
        self._strips = strips = list(self._strips)
        self._mask = mask = np.concatenate([strip.classes for strip in strips])
        height, width = self._size = [float(np.mean(side)) for side in strips[0].pixel_size]
        if self._objects:
            ids = np.concatenate([strip.ids for strip in strips if strip.ids is not None])
            ids = np.where((ids > 0) & (ids <= len(self._objects.classes)), ids, 0)
        else:
            ids = region_map(mask, self._names)
        means = {k: np.concatenate([s.means[k] for s in strips]) for k in strips[0].means}
        self._sums = {k: np.concatenate([s.sums[k] for s in strips]) for k in strips[0].sums}
        for region in regionprops(ids):
            pixels, (y, x) = tuple(region.coords.T), np.add(region.centroid, 0.5).tolist()
            if self._objects:
                name = self._objects.names[self._objects.classes[region.label - 1]]
            else:
                name = self._names[mask[pixels][0]]
            row = {"id": region.label, "class": name, "area": region.area * height * width}
            row |= {"perimeter": region.perimeter * width}
            row |= {"length": region.axis_major_length * width}
            row |= dict.fromkeys(("width", "max_width"), region.axis_minor_length * width)
            row |= {"x": x, "y": y}
            row |= {key: float(np.nanmean(layer[pixels])) for key, layer in means.items()}
            row["touches_edge"] = bool({0, *mask.shape} & set(region.bbox))
            row |= {key: float(np.nansum(layer[pixels])) for key, layer in self._sums.items()}
            self._rows.append(row)
            yield Measured(row, np.array([[x, y, row["length"]]]))

    def classes(self) -> list[Row]:
        """Return a row for each class."""
        rows, n_valid = [], ((self._mask >= 0) & (self._mask < len(self._names))).sum()
        for number, name in enumerate(self._names):
            inside = self._mask == number
            lengths = [row["length"] for row in self._rows if row["class"] == name]
            counted = name in self._objects.names if self._objects else name.lower() != BACKGROUND
            row = {"class": name, "area": float(inside.sum() * np.prod(self._size))}
            row["share"] = float(inside.sum() / n_valid) if n_valid else None
            row["count"], row["length"] = (len(lengths), sum(lengths)) if counted else (None, None)
            rows.append(row | {k: float(np.nansum(v[inside])) for k, v in self._sums.items()})
        return rows


def region_map(mask: np.ndarray, names: Sequence[str]) -> np.ndarray:
    """Return the `id` of each pixel's region in a whole mask, or 0 where it is in none."""
    counted = [n for n, name in enumerate(names) if name.lower() != BACKGROUND]
    regions = label(np.where(np.isin(mask, counted), mask.astype(int) + 1, 0))
    is_kept = np.bincount(regions.ravel()) >= LEAST_AREA
    is_kept[0] = False
    return (is_kept.cumsum() * is_kept)[regions]


def areas_and_counts(mask: np.ndarray, names: Sequence[str]) -> tuple[np.ndarray, np.ndarray]:
    """Return each class's pixels and its count of regions in a whole mask, as `Measurement` would.

    The background's count is 0.
    """
    ids, firsts = np.unique(region_map(mask, names), return_index=True)
    areas = np.bincount(mask[(mask >= 0) & (mask < len(names))], minlength=len(names))
    return areas, np.bincount(mask.ravel()[firsts[ids > 0]], minlength=len(names))
