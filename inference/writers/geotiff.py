"""Writing GeoTIFFs block by block, on their input's grid."""

from collections.abc import Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any
from xml.etree import ElementTree

import numpy as np

from unite.data.sources import Source
from unite.data.sources.source import Window
from unite.utils.errors import UserError
from unite.utils.files import MAX_PIXELS

TILE = 256  # pixels. A block that is made of whole tiles is compressed only once
SIDECAR = ".aux.xml"  # ends the name of the file in which GDAL keeps what a TIFF cannot hold


def is_huge(source: Source) -> bool:
    """Return whether an image is too large to be held whole."""
    with suppress(UserError):  # which is reported when the image is read
        return source.reads_windows and source.size[0] * source.size[1] > MAX_PIXELS
    return False


def gets_geotiffs(source: Source) -> bool:
    """Return whether an image has a place on the map, or is too large for any other format."""
    with suppress(UserError):
        return source.reads_windows and (source.georeference is not None or is_huge(source))
    return False


class GeoTiff:
    """A tiled and compressed GeoTIFF that is being written. It gets overviews when it is closed.

    Args:
        path: The file.
        source: The image whose size, and whose place on the map if it has one, the file gets.
        name: The description of its bands.
        no_data: What invalid pixels hold in a file of whole numbers. In one of floats, it is NaN.
        classes: For a segmentation, each class's name and colour.
    """

    def __init__(
        self,
        path: Path,
        source: Source,
        name: str,
        no_data: float,
        classes: Sequence[tuple[str, Sequence[int]]] = (),
    ) -> None:
        self._path, self._source, self._name = path, source, name
        self._no_data, self._classes = no_data, classes
        self._file: Any = None

    def __enter__(self) -> "GeoTiff":
        return self

    def write(self, window: Window, values: np.ndarray, valid: np.ndarray) -> None:
        """Write the H×W or H×W×C values of one window. The first gives the file its type."""
        bands = np.moveaxis(np.atleast_3d(values), 2, 0)
        bands = bands.view(np.uint8) if bands.dtype == bool else bands
        self._file = self._file or self._open(len(bands), bands.dtype)
        bands = np.where(valid, bands, bands.dtype.type(self._file.nodata))
        rows = window.top, window.top + window.height
        self._file.write(bands, window=(rows, (window.left, window.left + window.width)))

    def _open(self, n_bands: int, dtype: np.dtype) -> Any:
        import rasterio

        (height, width), place = self._source.size, self._source.georeference
        is_float = dtype.kind == "f"
        file = rasterio.open(
            *(self._path, "w", "GTiff", width, height, n_bands),
            crs=place.crs or None if place else None,
            transform=rasterio.Affine(*place.transform) if place else None,
            dtype=dtype,
            nodata=np.nan if is_float else np.array(self._no_data).astype(dtype).item(),
            tiled=True,
            blockxsize=TILE,
            blockysize=TILE,
            compress="deflate",
            zlevel=3,
            predictor=3 if is_float else 1,
            bigtiff="if_safer",
        )
        file.descriptions = [self._name] * n_bands
        if self._classes:
            file.write_colormap(1, {i: tuple(rgb) for i, (_, rgb) in enumerate(self._classes)})
            file.update_tags(1, **{f"CLASS_{i}": name for i, (name, _) in enumerate(self._classes)})
        return file

    def __exit__(self, error: object, *_: object) -> None:
        from rasterio.enums import Resampling

        if self._file is None:
            return
        with self._file as file:
            n_levels = ((max(file.shape) - 1) // (2 * TILE)).bit_length()
            if n_levels and not error:
                # The nearest pixel keeps each class's share. The commonest would lose thin things.
                file.build_overviews([2 << level for level in range(n_levels)], Resampling.nearest)


def write_class_names(path: Path, class_names: Sequence[str]) -> None:
    """Write the sidecar from which GDAL and QGIS take the names of a raster's values."""
    root = ElementTree.Element("PAMDataset")
    band = ElementTree.SubElement(root, "PAMRasterBand", band="1")
    categories = ElementTree.SubElement(band, "CategoryNames")
    for name in class_names:
        ElementTree.SubElement(categories, "Category").text = name
    path.write_bytes(ElementTree.tostring(root, "utf-8"))


def without_sidecars(files: Mapping[str, str]) -> list[str]:
    """Return the files but for GDAL's sidecars, which a GIS rewrites when it only shows a map."""
    return [file for file in files.values() if not file.endswith(f".tif{SIDECAR}")]
