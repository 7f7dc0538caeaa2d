"""Measure a data set's objects: their sizes, which classes can be counted, and which ones touch."""

import math
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

AS_LINES = "drawn as lines"  # one of the reasons why a class is not countable

_LEAST_IN_OBJECTS = 0.1  # of a countable class's pixels
_MOST_SPANNING = 0.25  # of a countable class's area, in objects that reach two edges or more
_LINE_ASPECT = 20  # how many times as long as wide a line is
_LEAST_TOUCHING = 0.02  # of a class's objects
_SIZES_DIFFER = 0.2  # the standard deviation of the logarithms of the images' sides


class Census(NamedTuple):
    """The objects of one image. All but the last two entries have a value for each object."""

    classes: np.ndarray
    areas: np.ndarray
    is_spanning: np.ndarray  # whether it reaches two or more edges of the image
    is_line: np.ndarray
    is_touching: np.ndarray  # whether it touches another object of its class
    class_areas: np.ndarray  # the pixels of each class, in objects or not
    image_side: float  # the square root of the image's area


@dataclass(frozen=True)
class ObjectSizes:
    """The diameters in pixels of the countable objects, as those of discs with their areas."""

    small: float  # the 10th percentile
    median: float
    large: float  # the 90th percentile
    # How the diameters follow the images' sides, as a power: 0 for images at one pixel scale, and
    # 1 for one framing at several resolutions. It is None if the images are about equally large.
    growth: float | None = None


def take_census(ids: np.ndarray, mask: np.ndarray, n_classes: int, size: Sequence[int]) -> Census:
    """Measure the objects of one image.

    Args:
        ids: H×W ids, in which objects are above 0.
        mask: H×W classes, in which `n_classes` stands for void.
        n_classes: The number of classes.
        size: The image's height and width, of which `ids` may be the middle.
    """
    ids, inside = ids.clip(min=0), (ids > 0) & (mask < n_classes)
    n = int(ids.max()) + 1
    areas = np.bincount(ids.ravel(), minlength=n)
    keys, counts = np.unique(
        ids[inside].astype(np.int64) * n_classes + mask[inside], return_counts=True
    )
    classes = np.full(n, -1)
    keys = keys[counts.argsort(kind="stable")]
    classes[keys // n_classes] = keys % n_classes  # of which the last, and so the commonest, stays

    n_edges, outlines, is_touching = np.zeros(n, int), np.zeros(n), np.zeros(n, bool)
    for edge in (ids[0], ids[-1], ids[:, 0], ids[:, -1]):
        n_edges[np.unique(edge)] += 1
    for first, second, weight in _neighbours(ids):
        outlines += weight * (np.bincount(first, minlength=n) + np.bincount(second, minlength=n))
        alike = classes[first] == classes[second]
        is_touching[first[alike]] = is_touching[second[alike]] = True
    # The outline alone would overrate a ragged plant, and the spread an object in far pieces.
    lengths = np.minimum(outlines / 2, np.sqrt(12 * _variances(ids, areas)))
    is_line = lengths**2 > _LINE_ASPECT * areas
    of_each = (
        values[classes >= 0] for values in (classes, areas, n_edges > 1, is_line, is_touching)
    )
    class_areas = np.bincount(mask.ravel(), minlength=n_classes + 1)[:n_classes]
    return Census._make([*of_each, class_areas, math.sqrt(math.prod(size))])


def _variances(ids: np.ndarray, areas: np.ndarray) -> np.ndarray:
    """Return the variance of each object's pixels. A thin rod's is its squared length over 12."""
    places = np.nonzero(ids)
    objects, counts = ids[places], areas.clip(min=1)

    def means(values: np.ndarray) -> np.ndarray:
        return np.bincount(objects, values, len(areas)) / counts

    return np.sum([means((axis - means(axis)[objects]) ** 2) for axis in places], 0)


def _neighbours(ids: np.ndarray) -> Iterator[tuple[np.ndarray, np.ndarray, float]]:
    """Yield for four directions the ids of the neighbouring pixels that differ.

    With them comes the length of outline that such a pair stands for, by Crofton's formula.
    """
    straight, diagonal = math.pi / 8, math.pi / 8 / math.sqrt(2)
    for first, second, weight in (
        (ids[1:], ids[:-1], straight),
        (ids[:, 1:], ids[:, :-1], straight),
        (ids[1:, 1:], ids[:-1, :-1], diagonal),
        (ids[1:, :-1], ids[:-1, 1:], diagonal),
    ):
        differs = first != second
        yield first[differs], second[differs], weight


class ObjectSample:
    """The objects of a sample of images, by class.

    `line_classes` are those that were mostly drawn with a tool for lines, however short.
    """

    def __init__(
        self,
        censuses: Sequence[Census],
        class_names: Sequence[str],
        line_classes: Collection[str] = (),
    ) -> None:
        self._censuses, self.class_names = censuses, list(class_names)
        self._is_of_lines = np.array([name in line_classes for name in class_names])

    def _sums(self, *columns: str) -> np.ndarray:
        """Return for each class the sum, over its objects, of the product of these columns."""
        sums = np.zeros(len(self.class_names))
        for census in self._censuses:
            terms = [np.ones(len(census.areas)), *(getattr(census, name) for name in columns)]
            sums += np.bincount(census.classes, np.prod(terms, 0), len(sums))
        return sums

    def uncountable(self) -> dict[str, str]:
        """Return the classes that are no things to count, each with words that say why.

        A class that the sample lacks is not among them.
        """
        areas, pixels = self._sums("areas"), sum(census.class_areas for census in self._censuses)
        failures = {
            "spanning the images": self._sums("areas", "is_spanning") > _MOST_SPANNING * areas,
            AS_LINES: self._is_of_lines | (self._sums("areas", "is_line") > areas / 2),
            "with no objects": areas < _LEAST_IN_OBJECTS * pixels,
        }
        return {
            name: why
            for place, name in enumerate(self.class_names)
            for why, fails in failures.items()
            if fails[place]
        }

    def touching(self, countable: Sequence[str]) -> dict[str, float]:
        """Return the share of objects that touch one of their class, where that is not tiny."""
        shares = self._sums("is_touching") / self._sums().clip(min=1)
        return {
            name: float(share)
            for name, share in zip(self.class_names, shares, strict=True)
            if name in countable and share >= _LEAST_TOUCHING
        }

    def sizes(self, countable: Sequence[str]) -> ObjectSizes | None:
        """Return the sizes of these classes' objects, or None if the sample has none."""
        places = [place for place, name in enumerate(self.class_names) if name in countable]
        diameters, sides = [], []
        for census in self._censuses:
            if len(areas := census.areas[np.isin(census.classes, places)]):
                diameters.append(2 * np.sqrt(areas / math.pi))
                sides.append(math.log(census.image_side))
        if not diameters:
            return None
        growth = None
        if np.std(sides) >= _SIZES_DIFFER:
            growth = float(np.polyfit(sides, np.log([*map(np.median, diameters)]), 1)[0])
        small, median, large = np.percentile(np.concatenate(diameters), (10, 50, 90)).tolist()
        return ObjectSizes(small, median, large, growth)
