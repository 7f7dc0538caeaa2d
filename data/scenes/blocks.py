"""Define a scene, and the square blocks that it is cut into."""

import math
from collections.abc import Iterator
from functools import cached_property, lru_cache
from itertools import pairwise, product
from typing import Any

import numpy as np
from PIL import Image

from unite.data.sources import FileSource, Size, Source
from unite.data.sources.bands import Bands
from unite.data.sources.georeference import Georeference
from unite.data.sources.inputs import Input, InputReader
from unite.data.sources.photos import NEUTRAL
from unite.data.sources.source import Header, Pixels, Raw, Window
from unite.utils.files import optional

IN_PIXELS = Georeference("", (1, 0, 0, 0, 1, 0))

_SLACK = 0.03  # a block's scale may be off by this share, if that saves padding or resampling


class Scene:
    """A scene is one image of a data set, of any size, with its place on the map.

    Its *ground coordinates* run right and down from its upper left corner. They are in metres, or
    in pixels if the scene has no size on the ground.

    Args:
        name: Its path under the data set's root.
        source: Its pixels.
    """

    def __init__(self, name: str, source: FileSource) -> None:
        self.name, self.source, self.size = name, source, source.size
        self.georeference = source.georeference or IN_PIXELS
        self.metres = self.georeference.pixel_metres(self.size)
        self.steps = self.metres or (1.0, 1.0)  # a pixel's height and width on the ground
        self._readers: dict[object, InputReader] = {}
        self._doubts: dict[object, list[str]] = {}

    @property
    def pixel_size(self) -> float:
        """Return the side of a square that is as large on the ground as a pixel."""
        return math.sqrt(math.prod(self.steps))

    @property
    def whole(self) -> Window:
        return Window(0, 0, *self.size)

    def reader(self, stretch: bool = False, bands: Bands | None = None) -> InputReader:
        """Return a reader, which is kept since it has measured the scene's range of values."""
        if not self.source.reads_windows:
            return _decoded(self.source, stretch, bands)
        if (stretch, bands) not in self._readers:
            self._readers[stretch, bands] = InputReader(self.source, stretch, bands)
        return self._readers[stretch, bands]

    def doubts(self, stretch: bool, bands: Bands | None) -> list[str]:
        """Return the likely mistakes in the image, which are looked for once for all its blocks."""
        if (stretch, bands) not in self._doubts:
            self._doubts[stretch, bands] = self.reader(stretch, bands).doubts()
        return self._doubts[stretch, bands]

    def bounds(self, window: Window) -> tuple[float, float, float, float]:
        """Return a window's left, top, right and bottom in ground coordinates."""
        (top, left, height, width), (down, across) = window, self.steps
        return left * across, top * down, (left + width) * across, (top + height) * down

    def from_map(self, points: np.ndarray) -> np.ndarray:
        """Convert N×2 points of the scene's CRS to ground coordinates."""
        a, b, c, d, e, f = self.georeference.transform
        return (points - (c, f)) @ np.linalg.inv([[a, d], [b, e]]) * self.steps[::-1]

    def lengths(self, pixel_size: float) -> list[float]:
        """Return the scene's height and width in pixels of this size, or in its own for 0."""
        scales = [step / pixel_size if pixel_size and self.metres else 1 for step in self.steps]
        return [
            length if abs(scale - 1) < _SLACK / 3 else length * scale
            for length, scale in zip(self.size, scales, strict=True)
        ]

    def blocks(self, side: int, pixel_size: float) -> Iterator["Block"]:
        """Cut the scene evenly into the fewest blocks. With a `side` of 0, it is one as it is."""
        if not side:
            yield Block(self, self.whole, self.size, self.size)
            return
        pieces = (
            _pieces(length, wanted, side)
            for length, wanted in zip(self.size, self.lengths(pixel_size), strict=True)
        )
        for (top, height, rows), (left, width, columns) in product(*pieces):
            yield Block(self, Window(top, left, height, width), (rows, columns), (side, side))


def _pieces(length: int, wanted: float, side: int) -> list[tuple[int, int, int]]:
    """Return each piece's start and length along an axis, and its length once resampled."""
    count = min(math.ceil(wanted / side / (1 + _SLACK)), length)
    pieces = []
    for start, end in pairwise(np.linspace(0, length, count + 1).round().astype(int).tolist()):
        resampled = max(round((end - start) * wanted / length), 1)
        is_near = wanted != length and resampled > side * (1 - _SLACK)
        pieces.append((start, end - start, side if is_near else min(resampled, side)))
    return pieces


@lru_cache(maxsize=4)  # since such a reader holds the whole image
def _decoded(source: Source, stretch: bool, bands: Bands | None) -> InputReader:
    return InputReader(source, stretch, bands)


class Block(Source):
    """A block is one window of a scene, resampled to `filled` and padded to `size`.

    All the blocks of a data set have one size and one scale, so that any later resizing changes
    them alike. The padding is invalid, as no-data is.
    """

    def __init__(self, scene: Scene, window: Window, filled: Size, size: Size) -> None:
        self.place = "" if window == scene.whole else f" at {window.top}, {window.left}"
        super().__init__(scene.source.name + self.place, scene.source.file)
        self.scene, self.window, self.filled, self._size = scene, window, filled, size

    @cached_property
    def grid(self) -> Georeference:
        """Return the place of the block's pixels, in the coordinates of its scene's map."""
        of_window = self.scene.georeference.of_window(self.window)
        return of_window.resampled(self.window[2:], self.filled)

    @property
    def georeference(self) -> Georeference | None:  # type: ignore[override]
        return None if self.scene.georeference == IN_PIXELS else self.grid

    @property
    def header(self) -> Header:
        return self.scene.source.header._replace(size=self._size, orientation=1, masked=True)

    def input(self, stretch: bool = False, bands: Bands | None = None) -> Input:
        """Return what the network sees, with the stretch of the whole scene."""
        image, extra, valid = self.scene.reader(stretch, bands).read(self.window, self.filled)
        padded = Image.new("RGB", self._size[::-1], NEUTRAL)
        padded.paste(image)
        return Input(padded, None if extra is None else self._padded(extra), self._padded(valid))

    def valid(self) -> np.ndarray:
        return self._nearest(self.scene.reader().valid(self.window))

    def is_empty(self) -> bool:
        """Return whether no pixel is valid. Most blocks show at their centre that some are."""
        if not self.scene.source.header.masked:
            return False
        (top, left, height, width), reader = self.window, self.scene.reader()
        centre = Window(top + height // 2, left + width // 2, 1, 1)
        return reader.is_empty(centre) and reader.is_empty(self.window)

    def read(self, window: Window | None = None) -> Pixels:
        values, valid = map(self._nearest, self.scene.source.read(self.window))
        return Pixels(window.cut(values), window.cut(valid)) if window else Pixels(values, valid)

    def decode(self) -> Raw:
        return self.decode_masked()[0]

    def decode_masked(self) -> tuple[Raw, np.ndarray | None]:
        if not self.scene.source.reads_windows and not self.header.deep:
            image, _, valid = self.input()
            return image, valid
        values, valid = self.read()
        return self.scene.source.picture(values), valid

    def sample(self) -> Pixels:
        return self.scene.source.sample()

    def to_pixels(self, points: np.ndarray) -> np.ndarray:
        """Convert N×2 ground coordinates of the scene to the block's x and y."""
        left, top, right, bottom = self.scene.bounds(self.window)
        return (points - (left, top)) / (right - left, bottom - top) * self.filled[::-1]

    def _nearest(self, values: np.ndarray) -> np.ndarray:
        rows, columns = (
            ((np.arange(count) + 0.5) * length / count + 1e-6).astype(int)
            for length, count in zip(values.shape[:2], self.filled, strict=True)
        )
        return self._padded(values[rows][:, columns])

    def _padded(self, values: np.ndarray) -> np.ndarray:
        padded = np.zeros((*self._size, *values.shape[2:]), values.dtype)
        padded[: self.filled[0], : self.filled[1]] = values
        return padded


def outline(grid: Georeference, size: Size, margin: float = 0) -> np.ndarray:
    """Return points around an image in its map's coordinates, `margin` pixels outside its edge."""
    top, left, bottom, right = -margin, -margin, size[0] + margin, size[1] + margin
    corners = np.array([(top, left), (top, right), (bottom, right), (bottom, left), (top, left)])
    # An edge bends in another CRS, so it needs points between its corners.
    places = np.concatenate([np.linspace(*ends, 4, endpoint=False) for ends in pairwise(corners)])
    return np.stack(grid.place(*places.T), 1)


def reprojected(points: np.ndarray, crs: str, new_crs: str) -> np.ndarray:
    """Convert x, y points to another CRS. They stay as they are if either CRS is unknown."""
    if not (crs and new_crs and len(points)) or crs == new_crs:
        return points
    from rasterio.warp import transform

    return np.stack(transform(crs, new_crs, *points.reshape(-1, 2).T), 1).reshape(points.shape)


def overlaps(blocks: list[Block]) -> tuple[np.ndarray, np.ndarray]:
    """Return the N×2 pairs of blocks that show the same ground, and the share of each first one.

    Tiles that share only a row of pixels do not count.
    """
    placed = np.flatnonzero([bool(block.scene.metres) for block in blocks])
    if len({blocks[index].scene for index in placed}) < 2:
        return np.zeros((0, 2), int), np.zeros(0)
    shapely: Any = optional("shapely", blocks[0])
    rings = np.stack([outline(blocks[i].grid, blocks[i].filled, -1) for i in placed])
    systems = np.array([blocks[index].grid.crs for index in placed], object)
    for crs in set(systems) if len(set(systems)) > 1 else ():
        rings[systems == crs] = reprojected(rings[systems == crs], crs, "EPSG:4326")
    areas = shapely.make_valid(shapely.polygons(rings))
    first, second = shapely.STRtree(areas).query(areas, "intersects")
    first, second = first[first != second], second[first != second]
    common = shapely.area(shapely.intersection(areas[first], areas[second]))
    return placed[np.stack([first, second], 1)], common / shapely.area(areas[first])
