"""Making whole objects from the fields that a raster's parts hold."""

from collections.abc import Iterator
from functools import lru_cache
from typing import Protocol

import numpy as np

from unite.data.sources.source import Size, Window
from unite.inference.objects import ObjectTable
from unite.modules.blending import shared
from unite.tasks.instances import Instances
from unite.tasks.objects.decoding import enlarged, sampled
from unite.tasks.objects.pieces import Pieces
from unite.utils.progress import track

_N_CACHED = 9  # parts at the stride 1: one, and those around it


class FinishedParts(Protocol):
    """A raster's parts on the disk. Their corners lie at multiples of the stride."""

    size: Size
    stride: int
    windows: list[Window]  # row by row

    def load(self, part: Window, name: str, stage: str = "") -> np.ndarray: ...

    def store(self, part: Window, arrays: dict[str, np.ndarray], stage: str = "") -> None: ...


class RasterObjects:
    """One task's objects in a raster. They are those that decoding the whole field would give.

    The constructor goes through the parts, and stores each one's groups beside it. `ids` turns
    those into the objects' ids.

    Attributes:
        table: Each object's class and score.
    """

    def __init__(self, task: Instances, parts: FinishedParts) -> None:
        self._task, self._parts, self._stage = task, parts, f"-{task.name}-groups"
        self._id_of_group, scores = self._joined()
        self.table = ObjectTable(task.object_classes.of_pieces(self._on_seg(), len(scores)), scores)

    def _joined(self) -> tuple[np.ndarray, np.ndarray]:
        parts, name, stride = self._parts, self._task.name, self._parts.stride
        cells = {part: _cells_of(part, stride) for part in parts.windows}
        bounds = np.array([[r.start, r.stop, c.start, c.stop] for r, c in cells.values()]).T

        @lru_cache(_N_CACHED * stride)
        def sampled_field(part: Window) -> np.ndarray:
            return sampled(parts.load(part, name), stride)

        def read(rows: range, columns: range) -> np.ndarray:
            field = np.empty((3, len(rows), len(columns)), np.int8)
            touches = (bounds[0] < rows.stop) & (bounds[1] > rows.start)
            touches &= (bounds[2] < columns.stop) & (bounds[3] > columns.start)
            for part in (parts.windows[index] for index in np.flatnonzero(touches)):
                ours, theirs = zip(*map(_overlap, (rows, columns), cells[part]), strict=True)
                field[:, ours[0], ours[1]] = sampled_field(part)[:, theirs[0], theirs[1]]
            return field

        height, width = map(len, _cells_of(Window(0, 0, *parts.size), stride))
        pieces = Pieces((height, width), read, stride)
        for part in track(parts.windows, "joining objects", "part"):
            parts.store(part, {name: pieces.add(*cells[part])}, self._stage)
        return pieces.finish()

    def _on_seg(self) -> Iterator[tuple[np.ndarray, np.ndarray]]:
        """Yield each part's ids and its segmentation, if the model has one."""
        if segmentation := self._task.classes_from:
            for part in self._parts.windows:
                field = self._parts.load(part, self._task.name)
                yield self.ids(part, field), self._parts.load(part, segmentation)

    def ids(self, part: Window, field: np.ndarray) -> np.ndarray:
        """Return the ids in one part, given its field."""
        groups = self._parts.load(part, self._task.name, self._stage)
        return enlarged(self._id_of_group[groups], field[0], self._parts.stride)


def _cells_of(part: Window, stride: int) -> tuple[range, range]:
    """Return the rows and the columns of a part's cells."""
    top, left, height, width = part
    return (
        range(top // stride, (top + height - 1) // stride + 1),
        range(left // stride, (left + width - 1) // stride + 1),
    )


def _overlap(ours: range, theirs: range) -> tuple[slice, slice]:
    """Return where the cells that two ranges share lie in each of them."""
    both = shared(ours, theirs)
    return (
        slice(both.start - ours.start, both.stop - ours.start),
        slice(both.start - theirs.start, both.stop - theirs.start),
    )
