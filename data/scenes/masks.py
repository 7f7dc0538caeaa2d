"""Warp a raster of classes or objects from its own grid onto a block."""

import math
from itertools import product
from typing import Any

import numpy as np

from unite.data.labels import VOID, ClassMap, ObjectMap
from unite.data.scenes.blocks import IN_PIXELS, Block, Scene, outline, reprojected
from unite.data.sources import FileSource
from unite.data.sources.georeference import Georeference
from unite.data.sources.source import Header, Raw, Window
from unite.utils.errors import UserError

_SCANNED = 2**22  # pixels, from which a mask is searched for its labelled part
_CELL = 512


class MapMask:
    """This is a mask, or a prediction, that lies on a scene.

    One with no place of its own must have the scene's size.
    """

    def __init__(self, source: FileSource, scene: Scene) -> None:
        self.source, self._scene, self.grid = source, scene, source.georeference or IN_PIXELS
        if IN_PIXELS in (self.grid, scene.georeference):
            self.grid = scene.georeference
            if source.size != scene.size:
                raise UserError(
                    f"{source} is {source.size[0]}×{source.size[1]}, but {scene.source} is "
                    f"{scene.size[0]}×{scene.size[1]}. Save both at one size, or both as GeoTIFF."
                )

    def area(self) -> Any:
        """Return where the mask may label its scene, in the scene's ground coordinates."""
        import shapely

        windows = [Window(0, 0, *self.source.size)]
        if math.prod(self.source.size) > _SCANNED and self.source.reads_windows:
            windows = self._labelled_windows() or windows
        rings = np.stack([outline(self.grid.of_window(window), window[2:]) for window in windows])
        rings = reprojected(rings, self.grid.crs, self._scene.georeference.crs)
        return shapely.union_all(shapely.polygons(self._scene.from_map(rings)))

    def _labelled_windows(self) -> list[Window]:
        """Return a window around the labelled pixels of each cell of the mask.

        A mask of only 0 and 255 gives none, since its 255 may be a class.
        """
        top, left, height, width = self._window(self._scene.georeference, self._scene.size)
        windows, has_classes = [], False
        for y, x in product(range(top, top + height, _CELL), range(left, left + width, _CELL)):
            cell = Window(y, x, min(_CELL, top + height - y), min(_CELL, left + width - x))
            values, valid = self.source.read(cell)
            labelled = valid | (np.atleast_3d(values) == 0).all(2)  # see `classes`
            if values.ndim == 2:
                labelled &= values != VOID
            if labelled.any():
                has_classes = has_classes or bool(values[labelled].any())
                rows, columns = (np.flatnonzero(labelled.any(axis)).tolist() for axis in (1, 0))
                size = rows[-1] - rows[0] + 1, columns[-1] - columns[0] + 1
                windows.append(Window(y + rows[0], x + columns[0], *size))
        return windows if has_classes else []

    def _window(self, grid: Georeference, size: tuple[int, int]) -> Window:
        """Return the mask's window that covers another grid. It is empty if they do not meet."""
        a, b, c, d, e, f = self.grid.transform
        ring = reprojected(outline(grid, size, 1), grid.crs, self.grid.crs)
        places = ((ring - (c, f)) @ np.linalg.inv([[a, d], [b, e]]))[:, ::-1]
        first = np.floor(places.min(0)).clip(0, self.source.size).astype(int)
        last = np.ceil(places.max(0)).clip(0, self.source.size).astype(int)
        return Window(*first.tolist(), *(last - first).tolist())

    def content(self, block: Block) -> bytes:
        """Return the stored values under a block, for a checksum."""
        window = self._window(block.grid, block.filled)
        return self.source.read(window).values.tobytes() if math.prod(window[2:]) else b""

    def classes(self, block: Block, kind: ClassMap | ObjectMap) -> np.ndarray:
        """Return the class or the object of the nearest pixel for each of a block's, or void."""
        from rasterio import Affine
        from rasterio.warp import reproject

        warped = np.full(block.size, kind.invalid)
        window = self._window(block.grid, block.filled)
        if not math.prod(window[2:]):
            return warped
        if self.source.reads_windows:
            values, valid = self.source.read(window)
            by_colours = isinstance(kind, ClassMap) and bool(kind.colours)
            # Tools often mark the background as no-data. The list of classes says if 0 is a class.
            valid = valid | (np.atleast_3d(values) == 0).all(2) & (not by_colours)
            if not valid.any():
                return warped
            values = np.where(np.atleast_3d(valid), np.atleast_3d(values), values[valid][0])
            values = values[..., 0] if values.shape[2] == 1 else values
            stored = self.source.picture(values) if by_colours else values
            classes = kind.masked(kind.read(MaskPart(self.source, stored)), valid)
        else:
            classes = window.cut(kind.read(self.source))
        crs = self.grid.crs and block.grid.crs
        return reproject(
            np.ascontiguousarray(classes),
            warped,
            src_transform=Affine(*self.grid.of_window(window).transform),
            src_crs=self.grid.crs if crs else "EPSG:3857",  # with no CRS, any one serves for both
            dst_transform=Affine(*block.grid.transform),
            dst_crs=crs or "EPSG:3857",
            init_dest_nodata=False,
        )[0]


class MaskPart(FileSource):
    """This is a window of a mask that has been read, under the name of the mask's file."""

    def __init__(self, source: FileSource, values: Raw) -> None:
        super().__init__(source.file)
        self._values = values

    @property
    def header(self) -> Header:
        return Header(np.asarray(self._values).shape[:2])

    def decode(self) -> Raw:
        return self._values

    def stored(self, exact: bool = True) -> Raw:
        return self._values
