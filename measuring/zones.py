"""Laying zones, such as a trial's plots, on images."""

from collections.abc import Sequence
from functools import cached_property, partial
from hashlib import sha256
from pathlib import Path
from typing import Any

import numpy as np

from unite.data.scenes.blocks import reprojected
from unite.data.sources import Size, Source
from unite.data.sources.georeference import Georeference
from unite.measuring.units import Scale
from unite.measuring.zone_files import read_zones
from unite.measuring.zone_sums import ZoneSums
from unite.utils.errors import UserError
from unite.utils.files import reading
from unite.utils.logs import log

_DEGREES = "EPSG:4326"
_LEAST_PIXELS = 16  # of a typical zone. Smaller ones, in a GeoJSON with no CRS, are in degrees
_LONGEST_EDGE = 100  # in metres. A longer one is divided, since it bends in another CRS
_METRES_IN_A_DEGREE = 111_000
_TOUCH = 1e-6  # in pixels. A zone that has less in an image only touches its edge


class Zones:
    """This holds the zones of a file, and lays them on images.

    Raises:
        UserError: If the file cannot be read, or holds no polygon.
    """

    def __init__(self, path: Path) -> None:
        self.path, self._file = path, read_zones(path)
        facts = [polygon.wkb for polygon in self._file.polygons], *self._file[1:]
        self.digest = sha256(repr(facts).encode()).hexdigest()  # a shapefile is several files
        self._is_shown = np.zeros(len(self._file.names), bool)
        self._n_bare, self._why_bare = 0, ""  # of the images that show no zone

    def on(self, source: Source, scale: Scale, names: Sequence[str]) -> ZoneSums:
        """Return the empty sums of the zones that an image shows, for the classes `names`."""
        indices, polygons = self._shown(source)
        labels = [(self._file.names[n], self._file.numbers[n]) for n in indices]
        return ZoneSums(polygons, labels, scale, names)

    def note(self, source: Source) -> None:
        """Note which zones an image shows, for `check`."""
        indices, _ = self._shown(source)
        self._is_shown[indices] = True
        if not len(indices):
            self._n_bare, self._why_bare = self._n_bare + 1, self._why_bare or self._why_not(source)

    def check(self) -> None:
        """Warn of the noted images that show no zone, and of the zones that none of them shows.

        Raises:
            UserError: If no image shows any zone.
        """
        is_shown = self._is_shown
        if self._n_bare and not is_shown.any():
            raise UserError(f"No zone of {self.path} lies on any image. {self._why_bare}")
        if self._n_bare:
            log.warning("%d of the images show no zone. %s", self._n_bare, self._why_bare)
        if is_shown.any() and not is_shown.all():
            log.warning(
                "%d of the %d zones lie on none of these images, such as %s.",
                *((~is_shown).sum(), len(is_shown), self._file.names[is_shown.argmin()]),
            )

    def _shown(self, source: Source) -> tuple[np.ndarray, np.ndarray]:
        """Return the indices of the zones that an image shows, and their polygons in its pixels."""
        import shapely

        if self._misfit(source):
            return np.zeros(0, int), np.zeros(0, object)
        if source.georeference and not self._file.is_labelme:
            with reading(self.path, f"zones on {source}", "Check the CRS of both"):
                indices, polygons = self._from_map(source.georeference, source.size)
        else:
            indices, polygons = np.arange(len(self._in_pixels)), self._in_pixels
        inside = shapely.intersection(polygons, shapely.box(0, 0, *source.size[::-1]))
        is_shown = shapely.area(inside) > _TOUCH
        return indices[is_shown], polygons[is_shown]

    @cached_property
    def _in_pixels(self) -> np.ndarray:
        """The polygons for an image that is no map. QGIS puts such an image below y = 0."""
        import shapely

        polygons = self._file.polygons
        if self._file.is_labelme or np.median(shapely.get_coordinates(polygons)[:, 1]) >= 0:
            return polygons
        return shapely.transform(polygons, lambda points: points * (1, -1))

    @cached_property
    def _may_be_pixels(self) -> bool:
        """Whether the coordinates may be pixels. A GeoJSON file with no CRS claims degrees."""
        import shapely

        if self._file.crs in (_DEGREES, "EPSG:4979") and self.path.suffix.lower().endswith("json"):
            return bool(np.median(shapely.area(self._file.polygons)) >= _LEAST_PIXELS)
        return not self._file.crs

    @cached_property
    def _tree(self) -> Any:
        import shapely

        return shapely.STRtree(self._file.polygons)

    @cached_property
    def _tree_in_degrees(self) -> Any:
        import shapely

        convert = partial(reprojected, crs=self._file.crs, new_crs=_DEGREES)
        return shapely.STRtree(shapely.transform(self._divided, convert))

    @cached_property
    def _divided(self) -> np.ndarray:
        import shapely
        from rasterio import CRS

        polygons = self._file.polygons
        is_in_degrees = CRS.from_user_input(self._file.crs).is_geographic
        longest = _LONGEST_EDGE / (_METRES_IN_A_DEGREE if is_in_degrees else 1)
        return shapely.segmentize(polygons, np.maximum(longest, shapely.length(polygons) / 1000))

    def _differs_in_crs(self, place: Georeference) -> bool:
        from rasterio import CRS

        crs = self._file.crs
        return bool(crs and place.crs) and CRS.from_user_input(crs) != CRS.from_wkt(place.crs)

    def _from_map(self, place: Georeference, size: Size) -> tuple[np.ndarray, np.ndarray]:
        """Return the indices of the zones near a map, and their polygons in its pixels."""
        import shapely

        crs, (left, bottom, right, top) = self._file.crs, _bounds(place, size)
        is_converted = self._differs_in_crs(place)
        if is_converted:  # only nearby zones are converted, since a CRS may not reach others
            from rasterio.warp import transform_bounds

            left, bottom, right, top = transform_bounds(
                place.crs, _DEGREES, left, bottom, right, top
            )
            if not left < right:  # it crosses the date line
                left, right = -360, 360
        near = shapely.box(left, bottom, right, top)
        indices = np.sort((self._tree_in_degrees if is_converted else self._tree).query(near))
        polygons = self._tree.geometries[indices]
        if is_converted:
            convert = partial(reprojected, crs=crs, new_crs=place.crs)
            polygons = shapely.transform(self._divided[indices], convert)
        a, b, c, d, e, f = place.transform
        inverse = np.linalg.inv([[a, d], [b, e]])
        polygons = shapely.transform(polygons, lambda points: (points - (c, f)) @ inverse)
        return indices, shapely.make_valid(polygons, method="structure", keep_collapsed=False)

    def _misfit(self, source: Source) -> str:
        """Return why the zones' coordinates cannot be those of an image, or else ""."""
        if (size := self._file.size) and size != source.size:
            return (
                f"The zones were drawn on an image of {size[0]}×{size[1]} pixels, and {source} has "
                f"{source.size[0]}×{source.size[1]}. Draw them on an image of that size."
            )
        if not (source.georeference or self._may_be_pixels):
            return (
                f"The zones are on a map, and {source} has no place on one. Give a GeoTIFF, or "
                "draw the zones on the image in LabelMe."
            )
        return ""

    def _why_not(self, source: Source) -> str:
        """Say why an image shows no zone."""
        import shapely

        if misfit := self._misfit(source):
            return misfit
        zones, (height, width) = shapely.total_bounds(self._file.polygons), source.size
        if self._file.is_labelme or not (place := source.georeference):
            return (
                f"In pixels, the zones span {_span(zones)}, and {source} spans "
                f"{_span((0, 0, width, height))}. Zones on a map need a GeoTIFF."
            )
        image, system = _bounds(place, source.size), "the image's coordinates"
        remedy = "Save the zones with their CRS. For zones in pixels, use LabelMe."
        if self._file.crs:
            remedy = "Check the CRS of both, and that x and y are not swapped."
        if self._differs_in_crs(place):
            from rasterio.warp import transform_bounds

            zones = shapely.total_bounds(self._tree_in_degrees.geometries)
            image, system = transform_bounds(place.crs, _DEGREES, *image), "longitude and latitude"
        spans = f"the zones span {_span(zones)}, and {source} spans {_span(image)}"
        return f"In {system}, {spans}. {remedy}"


def _bounds(place: Georeference, size: Size) -> tuple[float, ...]:
    """Return the least x and y of an image on its map, and then the greatest."""
    x, y = zip(
        *(place.place(row, column) for row in (0, size[0]) for column in (0, size[1])), strict=True
    )
    return min(x), min(y), max(x), max(y)


def _span(bounds: Sequence[float]) -> str:
    left, bottom, right, top = bounds
    return f"x {left:.8g} to {right:.8g} and y {bottom:.8g} to {top:.8g}"
