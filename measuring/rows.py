"""Measuring one image, which comes in strips: a row for each object, and one for each class.

`regions.py` says what is counted, and `shapes.py` what lengths and widths are.
"""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import chain, pairwise
from typing import Any, NamedTuple

import numpy as np

from unite.data.formats.class_names import BACKGROUND
from unite.measuring.borders import without_strays
from unite.measuring.gathering import Gatherer, Things
from unite.measuring.regions import LEAST_AREA, ObjectJoiner, RegionJoiner
from unite.measuring.runs import Runs
from unite.measuring.shapes import shapes_of
from unite.measuring.units import PIXELS, Scale
from unite.utils.extras import require

Row = dict[str, Any]  # None stands for a value that cannot be had
Watcher = Callable[[np.ndarray, Mapping[str, np.ndarray], int], None]

_STRIP_PIXELS = 2**21  # a larger strip is cut, since a noisy mask has nearly a run for each pixel
_SHAPE = ("perimeter", "length", "width", "max_width")
_NOT_VALID = -1


@dataclass(frozen=True)
class Strip:
    """A strip is some whole rows of an image. A photo may be one strip.

    Attributes:
        classes: H×W class ids. A pixel whose value is no class's id is not valid.
        ids: H×W objects' ids, if there are objects. A value that is no object's id is background.
        means: H×W arrays, such as bands. An object's row has each one's mean, under the same key.
        sums: H×W arrays whose sums the rows of objects and of classes have, under the same key.
            In both kinds of array, NaN is left out.
    """

    classes: np.ndarray
    ids: np.ndarray | None = None
    means: Mapping[str, np.ndarray] = field(default_factory=dict)
    sums: Mapping[str, np.ndarray] = field(default_factory=dict)

    def parts(self) -> Iterator["Strip"]:
        """Yield the strip in parts of a bounded size."""
        step = _STRIP_PIXELS // self.classes.shape[1] + 1
        for top in range(0, len(self.classes), step):
            rows = slice(top, top + step)
            means, sums = ({k: v[rows] for k, v in d.items()} for d in (self.means, self.sums))
            yield Strip(
                self.classes[rows], None if self.ids is None else self.ids[rows], means, sums
            )


class Objects(NamedTuple):
    """This says what an image's objects are, before its strips are read."""

    names: Sequence[str]  # of the countable classes
    classes: np.ndarray  # entry i is the place in `names` of the object with the id i + 1
    ids: Iterable[np.ndarray]  # the strips' `ids` once more, to find where each object ends


class Measured(NamedTuple):
    """This is what was measured of one object or region."""

    row: Row
    # N×3: x and y in pixels, and the part of the row's `length` that lies there. A compact thing
    # has one point, its centre. A length that cannot be had is NaN.
    course: np.ndarray


class Measurement:
    """Measures one image. Go through `objects` first, and then ask for `classes`.

    The rows do not depend on how the image is cut into strips.

    Args:
        strips: The image from top to bottom. They are read once.
        names: The names of the classes in the strips.
        objects: The objects, if there are any. They take the place of the regions, and the classes
            that are not countable get only an area and a share. A countable class that is not in
            `names` gets the pixels of its objects.
        scale: The true size of the pixels.
    """

    def __init__(
        self,
        strips: Iterable[Strip],
        names: Sequence[str],
        objects: Objects | None = None,
        scale: Scale = PIXELS,
    ) -> None:
        require("skimage", needed_by="Measuring")
        self._strips, self._objects, self._scale = strips, objects, scale
        self._names, self._n_in_mask = list(names), len(names)
        self._joiner: RegionJoiner | ObjectJoiner = RegionJoiner(names)
        self._counted = [name for name in names if name.lower() != BACKGROUND]
        if objects:
            self._names += [name for name in objects.names if name not in names]
            self._joiner, self._counted = (
                ObjectJoiner(objects.ids, len(objects.classes)),
                list(objects.names),
            )
            places = np.array([self._names.index(name) for name in objects.names], np.int64)
            self._class_of_id = np.append(0, places[np.asarray(objects.classes, np.int64)])
        self._counts, self._lengths = np.zeros((2, len(self._names)))
        self._totals = np.zeros((1, len(self._names)))  # the area, and then each of `sums`
        self._means, self._sums = list[str](), list[str]()

    @property
    def names(self) -> list[str]:
        """Return the names of all the classes, in the order of their rows."""
        return self._names

    def objects(self, watch: Watcher | None = None) -> Iterator[Measured]:
        """Yield each object, or each region if there are no objects.

        `x` and `y` are the centroid, in pixels from the image's top left corner. A thing
        `touches_edge` if it lies at the image's edge or beside a pixel that is not valid, so that
        it may be cut off. A thing whose border is too long to hold has no perimeter, length or
        widths. `watch` is called with each strip's indices in `names`, its `sums` and its top row.
        """
        gatherer, top, last_row = Gatherer(), 0, None
        parts = (part for strip in self._strips for part in strip.parts())
        for strip, following in pairwise(chain(parts, [None])):
            assert strip
            if not top:
                self._means, self._sums = list(strip.means), list(strip.sums)
                self._totals = np.zeros((1 + len(self._sums), len(self._names)))
            runs = self._add_classes(strip, top, watch)
            step = self._joiner.add(runs, is_last=following is None)
            is_cut = _are_cut(
                runs, last_row, None if following is None else self._gaps(following, 0)
            )
            lengths, means = runs.lengths, map(runs.sums, strip.means.values())
            sums = [
                *(lengths, lengths * (runs.starts + runs.stops) / 2, lengths * (runs.rows + 0.5)),
                *(is_cut, *self._areas_and_sums(runs, strip), *chain.from_iterable(means)),
            ]
            for things in gatherer.add(runs, step, sums, is_last=following is None):
                yield from self._measured(things)
            top, last_row = top + len(strip.classes), self._gaps(strip, -1)

    def classes(self) -> list[Row]:
        """Return a row for each class.

        `area` has all of the class's pixels, with its specks, and `share` is its part of the valid
        area. `count` is the number of its objects' rows, and `length` the sum of their lengths.
        """
        rows, valid_area = [], float(self._totals[0].sum())
        for name, (area, *sums), count, length in zip(
            self._names, self._totals.T.tolist(), self._counts, self._lengths, strict=True
        ):
            is_counted = name in self._counted
            row = {"class": name, "area": area, "share": area / valid_area if valid_area else None}
            row["count"] = int(count) if is_counted else None
            row["length"] = float(length) if is_counted and not np.isnan(length) else None
            rows.append(row | dict(zip(self._sums, sums, strict=True)) | {"unit": self._scale.unit})
        return rows

    def _add_classes(self, strip: Strip, top: int, watch: Watcher | None) -> Runs:
        """Add a strip to the classes' totals. Return the runs of its regions or objects."""
        classes = strip.classes
        if self._objects:
            assert strip.ids is not None
            ids = np.where((strip.ids > 0) & (strip.ids < len(self._class_of_id)), strip.ids, 0)
            ids, is_valid = ids.astype(np.int32), self._is_valid(classes)
            if len(self._names) > self._n_in_mask:
                of_objects, classes = self._class_of_id[ids], classes.astype(np.int32)
                classes[~is_valid] = _NOT_VALID
                classes = np.where(of_objects >= self._n_in_mask, of_objects, classes)
            ids[~is_valid & (ids == 0)] = _NOT_VALID
        if watch:
            watch(classes, strip.sums, top)
        runs = Runs.of(classes, top)
        runs.values[(runs.values < 0) | (runs.values >= len(self._names))] = _NOT_VALID
        for totals, sums in zip(self._totals, self._areas_and_sums(runs, strip), strict=True):
            totals += np.bincount(runs.values + 1, sums, len(self._names) + 1)[1:]
        return Runs.of(ids, top) if self._objects else runs

    def _is_valid(self, classes: np.ndarray) -> np.ndarray:
        return (classes >= 0) & (classes < self._n_in_mask)

    def _gaps(self, strip: Strip, row: int) -> np.ndarray:
        """Return which pixels of one of a strip's rows are neither valid nor in an object."""
        is_gap = ~self._is_valid(strip.classes[row])
        if self._objects and strip.ids is not None:
            is_gap &= (strip.ids[row] <= 0) | (strip.ids[row] >= len(self._class_of_id))
        return is_gap

    def _areas_and_sums(self, runs: Runs, strip: Strip) -> list[np.ndarray]:
        if self._scale.varies_across:
            rows, columns = np.arange(len(strip.classes))[:, None], np.arange(runs.stops[-1])
            areas = runs.sums(self._scale.areas(runs.rows[0] + rows + 0.5, columns + 0.5))[0]
        else:
            areas = runs.lengths * self._scale.areas(runs.rows + 0.5, 0)
        return [areas, *(runs.sums(layer)[0] for layer in strip.sums.values())]

    def _measured(self, things: Things) -> Iterator[Measured]:
        (pixels, x, y, cuts, areas), rest = things.sums[:5], things.sums[5:]
        x, y, sums, means = x / pixels, y / pixels, rest[: len(self._sums)], rest[len(self._sums) :]
        shapes, courses = np.full((len(_SHAPE), len(x)), np.nan), {}
        if len(whole := np.flatnonzero(things.has_runs)):
            places = [0] if self._scale.is_uniform else whole
            matrices = np.array([self._scale.at(y[n], x[n]) for n in places])
            # A stray pixel far from its object would add all that way to the length.
            runs = without_strays(things.runs, LEAST_AREA) if self._objects else things.runs
            measures = shapes_of(runs, np.resize(matrices, (len(whole), 2, 2)))
            shapes[:, whole], lines = measures[: len(_SHAPE)], measures.courses
            courses = {whole[n]: line for n, line in lines.items()}
        classes = self._class_of_id[things.values] if self._objects else things.values
        self._counts += np.bincount(classes, minlength=len(self._names))
        self._lengths += np.bincount(classes, shapes[1], len(self._names))

        columns = {"area": areas, **dict(zip(_SHAPE, shapes, strict=True)), "x": x, "y": y}
        for key, total, count in zip(self._means, means[::2], means[1::2], strict=True):
            columns[key] = total / np.where(count, count, np.nan)
        columns |= {"touches_edge": cuts > 0, **dict(zip(self._sums, sums, strict=True))}
        cells = [np.where(np.isnan(v), np.array(None), v).tolist() for v in columns.values()]
        keys, centres = ["id", "class", *columns, "unit"], np.stack([x, y, shapes[1]], 1)[:, None]
        for n, (number, place, *values) in enumerate(
            zip(things.ids.tolist(), classes, *cells, strict=True)
        ):
            row = zip(keys, (number, self._names[place], *values, self._scale.unit), strict=True)
            yield Measured(dict(row), courses.get(n, centres[n]))


def _are_cut(runs: Runs, above: np.ndarray | None, below: np.ndarray | None) -> np.ndarray:
    """Return which of a strip's runs have a side at the image's edge, or at a pixel not valid.

    `above` and `below` say which pixels beside the strip are not valid, or are None at the edge.
    """
    width, is_gap = runs.stops[-1], runs.values == _NOT_VALID
    is_cut = (runs.starts == 0) | (runs.stops == width)
    if is_gap.any():
        is_cut |= np.roll(is_gap, 1) | np.roll(is_gap, -1)
        upper, lower = runs.neighbours(at_corners=False)
        is_cut[upper[is_gap[lower]]] = is_cut[lower[is_gap[upper]]] = True
    for row, gaps in ((runs.rows[0], above), (runs.rows[-1], below)):
        before = np.arange(width + 1) if gaps is None else np.append(0, gaps.cumsum())
        is_cut |= (runs.rows == row) & (before[runs.stops] > before[runs.starts])
    return is_cut
