"""Say where an image lies on a map, and how large its pixels are on the ground."""

import math
from dataclasses import dataclass, replace
from functools import cache, lru_cache
from pathlib import Path
from typing import Any

import numpy as np

from unite.utils.files import optional
from unite.utils.logs import log

_EQUATOR_RADIUS, _ECCENTRICITY_SQUARED = 6378137.0, 0.00669437999014  # of WGS 84


@dataclass(frozen=True)
class Georeference:
    """The place of a grid of pixels on a map.

    Args:
        crs: The coordinate reference system as WKT. It is empty if the file names none.
        transform: (a, b, c, d, e, f), as `affine.Affine` takes them. The top left corner of a pixel
            is at x = a * column + b * row + c and y = d * column + e * row + f.
    """

    crs: str
    transform: tuple[float, ...]

    @staticmethod
    def of(dataset: Any, file: Path) -> "Georeference | None":
        """Return the place of a file that rasterio has opened as `dataset`, if it has one."""
        if dataset.transform.is_identity or dataset.transform.is_degenerate:
            if dataset.gcps[0]:
                _warn_of_control_points(file.parent)
            return None
        return Georeference(dataset.crs.to_wkt() if dataset.crs else "", dataset.transform[:6])

    def place(self, row: float, column: float) -> tuple[float, float]:
        """Return the map's x and y for a place in the grid."""
        a, b, c, d, e, f = self.transform
        return a * column + b * row + c, d * column + e * row + f

    def of_window(self, window: tuple[float, ...]) -> "Georeference":
        """Return the georeference of a window, which starts with its top row and left column."""
        a, b, _, d, e, _ = self.transform
        x, y = self.place(*window[:2])
        return replace(self, transform=(a, b, x, d, e, y))

    def resampled(self, size: tuple[int, int], new_size: tuple[int, int]) -> "Georeference":
        """Return the georeference of the same area, once its height and width are `new_size`."""
        a, b, c, d, e, f = self.transform
        down, across = size[0] / new_size[0], size[1] / new_size[1]
        return replace(self, transform=(a * across, b * down, c, d * across, e * down, f))

    def pixel_metres(self, size: tuple[int, int]) -> tuple[float, float] | None:
        """Return a pixel's height and width on the ground, in the middle of an image of `size`.

        These are true metres, also for a CRS in degrees, in feet or in Web Mercator. Without a CRS,
        or where the middle is not on the Earth, the result is None.
        """
        steps = self.ground_steps(np.array([size[0] / 2]), np.array([size[1] / 2]))[:, 0]
        down, across = np.linalg.norm(steps, axis=1).tolist()
        measured = (down, across) if math.isfinite(down + across) else None
        if (stated_steps := self.stated_steps()) is None:
            return measured
        down, across = np.linalg.norm(stated_steps, axis=1).tolist()
        # A projection such as UTM is so nearly true that its round numbers are kept.
        if not measured or np.allclose(measured, (down, across), rtol=0.005, atol=0):
            return down, across
        return measured

    def stated_steps(self) -> np.ndarray | None:
        """Return the 2×3 steps of one pixel down and across, in the metres of a projected CRS."""
        if not self.crs or (crs := _parsed(self.crs)).is_geographic:
            return None
        a, b, _, d, e, _ = self.transform
        return crs.units_factor[1] * np.array([[b, e, 0], [a, d, 0]])

    def ground_steps(self, rows: np.ndarray, columns: np.ndarray) -> np.ndarray:
        """Return the 2×N×3 steps of one pixel down and across at N places, in true metres.

        They are vectors in space, which holds at the poles too. Off the Earth they are NaN.
        """
        rows = np.add.outer([0.5, 0, -0.5, 0], rows)
        columns = np.add.outer([0, 0.5, 0, -0.5], columns)
        longitudes, latitudes = np.radians(self.degrees(rows, columns))
        radii = _EQUATOR_RADIUS / np.sqrt(1 - _ECCENTRICITY_SQUARED * np.sin(latitudes) ** 2)
        from_axis = radii * np.cos(latitudes)
        along_axis = radii * (1 - _ECCENTRICITY_SQUARED) * np.sin(latitudes)
        ends = np.dstack(
            [from_axis * np.cos(longitudes), from_axis * np.sin(longitudes), along_axis]
        )
        return ends[:2] - ends[2:]

    def degrees(self, rows: Any, columns: Any) -> np.ndarray:
        """Return the longitudes and the latitudes of places in the grid, or NaN where unknown."""
        unknown = np.full((2, *np.shape(rows)), np.nan)
        if not self.crs:
            return unknown
        crs, (x, y) = _parsed(self.crs), self.place(rows, columns)
        from rasterio.warp import transform

        try:
            degrees = np.reshape(
                transform(crs, "EPSG:4326", np.ravel(x), np.ravel(y)), unknown.shape
            )
        except Exception:  # as for a site's own grid. GDAL's errors have no public class
            return unknown
        return np.where(np.abs(degrees[1]) <= 90 + 1e-6, degrees, unknown)


@cache  # once for a folder of them
def _warn_of_control_points(folder: Path) -> None:
    log.warning(
        "An image in %s is placed only by control points, so it counts as having no place on the "
        "map. To give it one, run gdalwarp on it.",
        folder,
    )


@lru_cache(maxsize=64)
def _parsed(wkt: str) -> Any:
    return optional("rasterio", "A georeferenced image").CRS.from_wkt(wkt)
