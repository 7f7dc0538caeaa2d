"""Writing GeoTIFFs block by block, on their input's grid."""

import struct
import warnings
import zlib
from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from functools import lru_cache
from pathlib import Path
from typing import Any
from xml.etree import ElementTree

import numpy as np
from tifffile import TiffFile

from unite.data.marks.checksums import MARK, Rows
from unite.data.marks.pixels import NOT_YET, mark_tiff
from unite.data.sources import Source
from unite.data.sources.source import Window
from unite.utils.errors import RunError, UserError
from unite.utils.files import MAX_PIXELS

TILE = 256  # pixels. A block that is made of whole tiles is compressed only once
_SIDECAR = ".aux.xml"  # ends the name of the file in which GDAL keeps what a TIFF cannot hold


def is_huge(source: Source) -> bool:
    """Return whether an image is too large to be held whole."""
    with suppress(UserError):  # which is reported when the image is read
        return source.reads_windows and source.size[0] * source.size[1] > MAX_PIXELS
    return False


def gets_geotiffs(source: Source) -> bool:
    """Return whether an image has a place on the map, or is too large for any other format."""
    with suppress(UserError):
        return source.georeference is not None or is_huge(source)
    return False


def geotiff_files(
    stems: Mapping[str, str], source: Source, with_classes: Collection[str] = ()
) -> dict[str, str]:
    """Return a GeoTIFF for each key of `stems`, and the sidecars that those need.

    The sidecars come first, so that a GeoTIFF never appears without its class names or its CRS.
    """
    files = {key: f"{stem}.tif" for key, stem in stems.items()}
    with_sidecars = files if _crs_for_sidecar(source) else with_classes
    return {key + _SIDECAR: files[key] + _SIDECAR for key in with_sidecars} | files


def without_sidecars(files: Mapping[str, str]) -> list[str]:
    """Return the files but for GDAL's sidecars, which a GIS rewrites when it only shows a map."""
    return [file for file in files.values() if not file.endswith(f".tif{_SIDECAR}")]


class GeoTiff:
    """A tiled and compressed GeoTIFF that is being written. It gets overviews when it is closed.

    Args:
        paths: Where to write each of the `geotiff_files`.
        key: This file's key among them.
        source: The image whose size, and whose place on the map if it has one, the file gets.
        name: The description of its bands.
        no_data: What invalid pixels hold in a file of whole numbers. In one of floats, it is NaN.
        classes: For a segmentation, each class's name and colour.
    """

    def __init__(
        self,
        paths: Mapping[str, Path],
        key: str,
        source: Source,
        name: str,
        no_data: float,
        classes: Sequence[tuple[str, Sequence[int]]] = (),
    ) -> None:
        self._path, self._sidecar = paths[key], paths.get(key + _SIDECAR)
        self._source, self._name = source, name
        self._no_data, self._classes = no_data, classes
        self._file: Any = None
        self._rows = Rows(source.size[0])

    def __enter__(self) -> "GeoTiff":
        return self

    def write(self, window: Window, values: np.ndarray, valid: np.ndarray) -> None:
        """Write the H×W or H×W×C values of one window. The first gives the file its type."""
        bands = np.moveaxis(np.atleast_3d(values), 2, 0)
        bands = bands.view(np.uint8) if bands.dtype == bool else bands
        rows = window.top, window.top + window.height
        with self._gdal_errors():
            self._file = self._file or self._open(len(bands), bands.dtype)
            bands = np.where(valid, bands, bands.dtype.type(self._file.nodata))
            self._file.write(bands, window=(rows, (window.left, window.left + window.width)))
        self._rows.add(window.top, np.moveaxis(bands, 0, 2))

    def _open(self, n_bands: int, dtype: np.dtype) -> Any:
        import rasterio

        (height, width), place = self._source.size, self._source.georeference
        is_float = dtype.kind == "f"
        with warnings.catch_warnings():
            warnings.simplefilter("ignore", rasterio.errors.NotGeoreferencedWarning)
            file = rasterio.open(
                *(self._path, "w", "GTiff", width, height, n_bands),
                crs=place.crs or None if place else None,
                transform=rasterio.Affine(*place.transform) if place else None,
                dtype=dtype,
                nodata=np.nan if is_float else np.array(self._no_data).astype(dtype).item(),
                photometric="minisblack",  # or else a fourth band of bytes would count as alpha
                tiled=True,
                blockxsize=TILE,
                blockysize=TILE,
                compress="deflate",
                zlevel=3,
                predictor=3 if is_float else 1,
                bigtiff="if_safer",
            )
        file.descriptions = [self._name] * n_bands
        file.update_tags(**{MARK: NOT_YET})
        if self._classes:
            file.write_colormap(1, {i: tuple(rgb) for i, (_, rgb) in enumerate(self._classes)})
            file.update_tags(1, **{f"CLASS_{i}": name for i, (name, _) in enumerate(self._classes)})
        return file

    def __exit__(self, error: object, *_: object) -> None:
        from rasterio.enums import Resampling

        if self._file is None:
            return
        n_levels = ((max(self._source.size) - 1) // (2 * TILE)).bit_length()
        with self._gdal_errors(), self._file as file:
            if error:
                return
            if n_levels:
                # The nearest pixel keeps each class's share. The commonest would lose thin things.
                file.build_overviews([2 << level for level in range(n_levels)], Resampling.nearest)
        if not _is_whole(self._path, 1 + n_levels):
            raise self._cannot_write("it was cut short")
        mark_tiff(self._path, self._rows.checksum)
        if self._sidecar:
            names = [name for name, _ in self._classes]
            self._sidecar.write_bytes(_sidecar_text(_crs_for_sidecar(self._source), names))

    @contextmanager
    def _gdal_errors(self) -> Iterator[None]:
        from rasterio.errors import RasterioError

        try:
            yield
        except RasterioError as error:
            raise self._cannot_write(error.__cause__ or error) from error

    def _cannot_write(self, reason: object) -> RunError:
        return RunError(
            f"Cannot write the {self._name} GeoTIFF of {self._source}: {reason}. Check that the "
            "disk has room, and run the command again."
        )


def _is_whole(path: Path, n_pages: int) -> bool:
    """Check every tile's checksum, since rasterio reports no write that fails in closing a file."""
    with suppress(ValueError, IndexError, struct.error, zlib.error), TiffFile(path) as file:
        for page in file.pages:
            places = page.dataoffsets, page.databytecounts
            tiles: Any = file.filehandle.read_segments(*places, buffersize=2**22)
            for tile, _ in tiles:
                zlib.decompress(tile or b"")
        return len(file.pages) == n_pages
    return False


def _crs_for_sidecar(source: Source) -> str:
    """Return an image's CRS if a TIFF's own tags cannot hold it, as for a rotated pole."""
    crs = source.georeference.crs if source.georeference else ""
    return crs if crs and not _fits_in_tags(crs) else ""


@lru_cache
def _fits_in_tags(crs: str) -> bool:
    import rasterio

    with rasterio.MemoryFile() as memory:
        place = {"crs": crs, "transform": rasterio.Affine.scale(2)}
        memory.open(driver="GTiff", width=1, height=1, count=1, dtype="uint8", **place).close()
        with memory.open() as file:
            return len(file.files) == 1


def _sidecar_text(crs: str, class_names: Sequence[str]) -> bytes:
    """Return the XML from which GDAL and QGIS take a CRS, and the names of a raster's values."""
    root = ElementTree.Element("PAMDataset")
    if crs:
        ElementTree.SubElement(root, "SRS").text = crs
    if class_names:
        band = ElementTree.SubElement(root, "PAMRasterBand", band="1")
        categories = ElementTree.SubElement(band, "CategoryNames")
        for name in class_names:
            ElementTree.SubElement(categories, "Category").text = name
    return ElementTree.tostring(root, "utf-8")
