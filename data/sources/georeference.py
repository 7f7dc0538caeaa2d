"""Say where an image lies on a map, and how large its pixels are on the ground."""

import math
from dataclasses import dataclass, replace
from functools import cache, lru_cache
from pathlib import Path
from typing import Any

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
        if not self.crs:
            return None
        crs, row, column = _parsed(self.crs), size[0] / 2, size[1] / 2
        a, b, _, d, e, _ = self.transform
        places = [self.place(row, column), self.place(row + 1, column), self.place(row, column + 1)]
        measured = _ground_distances(crs, places)
        if crs.is_geographic:
            return measured
        unit = crs.units_factor[1]
        stated = (unit * math.hypot(b, e), unit * math.hypot(a, d))
        # A projection such as UTM is so nearly true that its round numbers are kept.
        if not measured or all(
            abs(m / s - 1) < 0.005 for m, s in zip(measured, stated, strict=True)
        ):
            return stated
        return measured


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


def _ground_distances(crs: Any, places: list[tuple[float, float]]) -> tuple[float, float] | None:
    """Return the metres from the first of three nearby places to the others, if they are known."""
    from rasterio.warp import transform

    try:
        longitudes, latitudes = transform(crs, "EPSG:4326", *zip(*places, strict=True))
    except Exception:  # as for a site's own grid. GDAL's errors have no public class
        return None
    if not all(abs(latitude) <= 90 for latitude in latitudes):
        return None
    latitude = math.radians(latitudes[0])
    flattening = 1 - _ECCENTRICITY_SQUARED * math.sin(latitude) ** 2
    east = _EQUATOR_RADIUS * math.cos(latitude) / flattening**0.5  # metres in a radian
    north = _EQUATOR_RADIUS * (1 - _ECCENTRICITY_SQUARED) / flattening**1.5
    down, across = (
        math.hypot(
            east * math.radians(math.remainder(longitudes[n] - longitudes[0], 360)),
            north * math.radians(latitudes[n] - latitudes[0]),
        )
        for n in (1, 2)
    )
    return down, across
