"""Turn paths and images into sources.

Records and arguments name a page as if its stack were a folder, as in `stack.tif/0003.tif`. Only
`source_at` reads such a name, and only `TiffPage` writes one.
"""

import os
from pathlib import Path

import numpy as np
from PIL import Image, ImageOps

from unite.data.sources.arrays import ARRAY_SUFFIXES, ArrayFile
from unite.data.sources.pictures import PictureFile
from unite.data.sources.raster import RasterFile, RasterPage
from unite.data.sources.source import ArraySource, FileSource, Source
from unite.data.sources.tiff import TiffPage, count_pages, is_for_gdal, is_tiff
from unite.utils.files import RASTER_DRIVERS, TIFF_SUFFIXES


def source_at(path: Path) -> FileSource:
    """Return the source that a file's path or a page's name stands for. It need not exist."""
    suffix = path.suffix.lower()
    if suffix in TIFF_SUFFIXES:
        stack = path.parent
        if stack.suffix.lower() in TIFF_SUFFIXES and path.stem.isdecimal() and stack.is_file():
            return tiff_page(stack, int(path.stem))
        if is_tiff(path):
            return tiff_page(path)
    if suffix in RASTER_DRIVERS:
        return RasterFile(path)
    return ArrayFile(path) if suffix in ARRAY_SUFFIXES else PictureFile(path)


def tiff_page(file: Path, page: int | None = None) -> TiffPage:
    """Return the source of a TIFF file or of one of its pages, with the reader that it needs."""
    return (RasterPage if is_for_gdal(file, page or 0) else TiffPage)(file, page)


def sources_in(path: Path) -> list[FileSource]:
    """Return the pages of a TIFF stack, or the one source of any other file or of a page's name.

    A damaged file counts as one image, so that its fault is reported when it is read.
    """
    source = source_at(path)
    if isinstance(source, TiffPage) and source.page is None and (count := count_pages(path)) > 1:
        return [tiff_page(path, page) for page in range(count)]
    return [source]


def as_source(image: str | os.PathLike[str] | Image.Image | np.ndarray) -> Source:
    """Return the source of a path, a PIL image or an array, as a caller of the API gives it."""
    if isinstance(image, str | os.PathLike):
        return source_at(Path(image).expanduser())
    if isinstance(image, Image.Image):
        return ArraySource(ImageOps.exif_transpose(image) or image, "The image")
    return ArraySource(np.asarray(image))
