"""Cut large frames into tiles, without resizing them."""

import math
from collections.abc import Iterable, Mapping
from contextlib import suppress
from dataclasses import replace

import numpy as np

from unite.data.frames import Frames, Subset
from unite.data.geometry.camera import Camera
from unite.data.labels import LabelKind
from unite.data.points import table as points
from unite.data.sampling.decoded import DecodedOnce
from unite.data.sources.source import ComputedSource, Size, Source, Window
from unite.utils.errors import UserError


class Tiles(Subset):
    """Present each frame as the fewest evenly spaced tiles that cover it."""

    def __init__(
        self, frames: Frames, sizes: Iterable[Size], tile: Size, kinds: Mapping[str, LabelKind]
    ) -> None:
        places = []
        for index, size in enumerate(sizes):
            wanted = _near_points(frames, index, size, kinds)
            places += [
                (index, top, left, min(size[0], tile[0]), min(size[1], tile[1]))
                for top in _starts(size[0], tile[0])
                for left in _starts(size[1], tile[1])
                if wanted is None or wanted[top : top + tile[0], left : left + tile[1]].any()
            ]
        self._places = np.array(places)
        super().__init__(DecodedOnce(frames, least_pixels=0), self._places[:, 0])
        self.stretch = False  # a tile is cut from an image that is stretched already

    def name(self, index: int) -> str:
        return f"{super().name(index)} at {self._places[index, 1]}, {self._places[index, 2]}"

    def camera(self, index: int) -> Camera | None:
        return (camera := super().camera(index)) and replace(camera, size=None)

    def source(self, index: int) -> Source:
        frame, top, left, height, width = self._places[index].tolist()
        box = (left, top, left + width, top + height)
        return ComputedSource(
            self.name(index), (height, width), lambda: self.frames.image(frame).crop(box)
        )

    def label(self, index: int, task: str, kind: LabelKind, size: Size | None) -> np.ndarray:
        frame, *window = self._places[index].tolist()
        return Window(*window).cut(self.frames.label(frame, task, kind, None)).copy()


def _near_points(
    frames: Frames, index: int, size: Size, kinds: Mapping[str, LabelKind]
) -> np.ndarray | None:
    """Return the labelled pixels of a frame that has only points, to skip its empty tiles."""
    labels = frames.labelled(index)
    if labels and all(name.endswith(points.FILE) for name in labels.values()):
        with suppress(UserError):  # reported later, when the frame is read
            kind = kinds[task := next(iter(labels))]
            return frames.label(index, task, kind, size) != kind.stored_as.invalid
    return None


def _starts(length: int, tile: int) -> list[int]:
    count = math.ceil(length / tile)
    return np.linspace(0, max(length - tile, 0), count).round().astype(int).tolist()
