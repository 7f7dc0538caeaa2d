"""Read maps, slide scans and TIFF's rarer forms with rasterio, a window at a time."""

import math
import os
import threading
import warnings
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import cached_property, lru_cache
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image

from unite.data.sources.arrays import upright
from unite.data.sources.georeference import Georeference
from unite.data.sources.sidecars import is_sidecar
from unite.data.sources.source import (
    Header,
    Pixels,
    Raw,
    Window,
    file_version,
    is_alpha,
    without_nan,
)
from unite.data.sources.tiff import Form, TiffPage
from unite.utils.errors import UserError
from unite.utils.files import MAX_PIXELS, RASTER_DRIVERS, optional, reading, too_large

# Decoded blocks take this many bytes, where GDAL would take 5% of the machine's memory.
_LEAST_CACHE, _MOST_CACHE = 2**26, 2**28
_CACHED_ROWS = 1024  # of blocks as wide as a file's own, which in a file of strips are whole rows
_SAMPLED = 2**22  # pixels, beyond which a raster is judged by patches of it
_PATCH, _PATCHES = 64, 16  # their side, and their number along each axis


class RasterPage(TiffPage):
    """This source is a TIFF's image as GDAL reads it. Red, green and blue are its first bands."""

    @contextmanager
    def _datasets(self, version: bytes | None = None) -> Iterator[list[Any]]:
        """Open the image with rasterio. It is several datasets if its channels are pages."""
        with reading(self.name, "an image", "Replace it, or check it with gdalinfo"):
            reason, indices = self._reason_and_pages()
            rasterio = optional("rasterio", f"{self} {reason}, so it")
            version = self.version() if version is None else version
            path, stamp = self.file.absolute(), (version, threading.get_ident())
            try:
                yield [_open(path, index, stamp) for index in indices]
            except rasterio.errors.RasterioIOError as error:
                raise error.__cause__ or error from None  # which says what is wrong

    def _reason_and_pages(self) -> tuple[str, tuple[int, ...]]:
        """Return why the image needs rasterio, and the indices of its pages."""
        return self._form.reason_for_gdal, self._form.indices

    @cached_property
    def georeference(self) -> Georeference | None:  # type: ignore[override]
        with self._datasets() as (dataset, *_):
            return Georeference.of(dataset, self.file)

    @cached_property
    def no_data(self) -> float | None:  # type: ignore[override]
        with self._datasets() as (dataset, *_):
            return dataset.nodata

    @property
    def reads_windows(self) -> bool:  # type: ignore[override]
        return self.header.orientation == 1

    @cached_property
    def header(self) -> Header:
        with self._datasets() as datasets:
            dataset, kind = datasets[0], np.dtype(datasets[0].dtypes[0])
            if kind.kind == "c":
                raise ValueError("it holds complex numbers")
            orientation = 1 if self.georeference else self._form.header.orientation
            flags = {flag.name for flag in dataset.mask_flag_enums[0]}
            return Header(
                dataset.shape[::-1] if orientation > 4 else dataset.shape,
                orientation,
                deep=kind.itemsize > 1,
                n_bands=len(datasets) * dataset.count,
                has_palette=self._form.header.has_palette,
                masked=flags != {"all_valid"} or kind.kind == "f" or "alpha" in _colours(dataset),
            )

    def read(self, window: Window | None = None) -> Pixels:
        if self.reads_windows and window:
            return self._read(window, self._alpha)
        if math.prod(self.size) > MAX_PIXELS:
            raise too_large(self)
        whole = self._read(None, self._alpha)
        values, valid = (upright(array, self.header.orientation) for array in whole)
        return Pixels(window.cut(values), window.cut(valid)) if window else Pixels(values, valid)

    def sample(self) -> Pixels:
        return self._sample(self._alpha) if self.reads_windows else self.read()

    def picture(self, values: np.ndarray) -> Raw:
        if not self.header.has_palette:
            return super().picture(values)
        with self._datasets() as (dataset, *_):
            colours = np.array(list(dataset.colormap(1).values()), np.uint8)[:, :3]
        indices = np.atleast_3d(values)[..., 0]
        if indices.dtype != np.uint8:
            return Image.fromarray(colours[indices])
        picture = Image.fromarray(indices)
        picture.putpalette(colours.tobytes())
        return picture

    def _is_left_to_pillow(self) -> bool:
        return False

    def _has_alpha(self) -> bool:
        with self._datasets() as (dataset, *_):
            return _colours(dataset)[-1] == "alpha"

    @cached_property
    def _alpha(self) -> int | None:
        """The number of the band that is marked as alpha, from 1, unless it holds a picture."""
        with self._datasets() as (dataset, *_):
            if "alpha" not in (colours := _colours(dataset)) or dataset.count == 1:
                return None
        number = colours.index("alpha") + 1
        band = self._sample(None).values[..., _order(colours).index(number)]
        return number if is_alpha(band) else None

    def _sample(self, alpha: int | None) -> Pixels:
        """Read a small raster whole. Of a large one, read patches, whatever its overviews hold."""
        with self._datasets() as (dataset, *_):
            size = dataset.shape
        if math.prod(size) <= _SAMPLED:
            return self._read(None, alpha)
        height, width = (min(side, _PATCH) for side in size)
        tops = np.linspace(0, size[0] - height, _PATCHES, dtype=int).tolist()
        lefts = np.linspace(0, size[1] - width, _PATCHES, dtype=int).tolist()
        patches = [self._read(Window(y, x, height, width), alpha) for y in tops for x in lefts]
        sample = Pixels(*map(np.concatenate, zip(*patches, strict=True)))
        values = np.atleast_3d(sample.values)[sample.valid]
        if sample.valid.mean() > 0.05 and (values != values[0]).any():
            return sample
        # The patches have missed the picture, as they may miss a survey along a road.
        step = math.sqrt(math.prod(size) / _SAMPLED)
        return self._read(None, alpha, tuple(math.ceil(side / step) for side in size))

    def _read(
        self, window: Window | None, alpha: int | None, size: tuple[int, ...] | None = None
    ) -> Pixels:
        """Read a window as it is stored, or with `size` its nearest pixels."""
        options: dict[str, Any] = {"out_shape": size}
        if window:
            top, left, height, width = window
            options["window"] = ((top, top + height), (left, left + width))
        with self._datasets() as datasets:
            dataset, order = datasets[0], _order(_colours(datasets[0]))
            pages = [page.read(order, **options) for page in datasets]
            planes = np.concatenate(pages) if pages[1:] else pages[0]
            valid = np.ones(planes.shape[1:], bool)
            if [flag.name for flag in dataset.mask_flag_enums[0]] == ["per_dataset"]:
                valid &= dataset.read_masks(1, **options) > 0
            if alpha:
                valid &= planes[order.index(alpha)] > 0
            if dataset.nodata is not None:
                bands = np.delete(planes, order.index(alpha), 0) if alpha else planes
                valid &= ~_is_no_data(bands, dataset.nodata)
        values = planes[0] if len(planes) == 1 else np.ascontiguousarray(planes.transpose(1, 2, 0))
        return without_nan(values, valid)


class RasterFile(RasterPage):
    """This source is a JPEG 2000 file, or a VRT, which joins other rasters into one."""

    def _reason_and_pages(self) -> tuple[str, tuple[int, ...]]:
        return f"is a {self.file.suffix} file", (0,)

    @cached_property
    def _form(self) -> Form:
        with self._datasets() as (dataset, *_):
            colours, structure = _colours(dataset), dataset.tags(ns="IMAGE_STRUCTURE")
            return Form(
                indices=(0,),
                header=Header(dataset.shape, has_palette=colours[0] == "palette"),
                bits=8 * np.dtype(dataset.dtypes[0]).itemsize,
                is_plain=colours[0] != "palette",
                is_inverted=False,
                is_lossy=structure.get("COMPRESSION_REVERSIBILITY") == "LOSSY",
                has_alpha=colours[-1] == "alpha",
                suits_tifffile=False,
                reason_for_gdal=self._reason_and_pages()[0],
            )

    def joined_files(self) -> list[Path]:
        files = {self.file.resolve(): self.file}
        for joiner in (joiners := [self]):  # a tile may be a VRT too
            with joiner._datasets(file_version(joiner.file)) as (dataset, *_):
                tiles = [Path(name) for name in dataset.files[1:] if not is_sidecar(name)]
            new = {place: tile for tile in tiles if (place := tile.resolve()) not in files}
            joiners += [RasterFile(tile) for tile in new.values() if tile.suffix.lower() == ".vrt"]
            files |= new
        return list(files.values())[1:]

    def version(self) -> bytes:
        return super().version() + self._version_of_tiles

    @cached_property
    def _version_of_tiles(self) -> bytes:
        """This is found only once, since each window asks for it and the tiles may be many."""
        with suppress(UserError):  # which is reported when the image is read
            return b"".join(b" " + file_version(tile) for tile in self.joined_files())
        return b""


def _colours(dataset: Any) -> list[str]:
    return [colour.name for colour in dataset.colorinterp]


def _order(colours: list[str]) -> list[int]:
    """Return the bands' numbers, from 1, with red, green and blue first if the file names them."""
    rgb = [colours.index(name) + 1 for name in ("red", "green", "blue") if name in colours]
    first = rgb if len(rgb) == 3 else []
    return first + [number for number in range(1, len(colours) + 1) if number not in first]


def _is_no_data(planes: np.ndarray, value: float) -> np.ndarray:
    """Return where C×H×W bands hold the value that marks no data."""
    if planes.dtype.kind == "f":  # whose value the file states in rounded decimals
        with np.errstate(over="ignore"):
            marked = np.isclose(planes, planes.dtype.type(value), rtol=5e-7, atol=0)
    else:
        marked = planes == value
    # One band of a real colour may be black or white. A value such as -9999 is never real.
    return marked.all(0) if value == 0 or planes.dtype.kind == "u" else marked.any(0)


@lru_cache(maxsize=32)
def _open(path: Path, index: int, stamp: object) -> Any:
    """Open a file's page, and keep it open so that nearby windows share their decoded blocks.

    `stamp` tells apart the file's versions, and the threads, which must not share a dataset.
    """
    import rasterio

    # To find the files that belong to a tile, GDAL would list its whole folder.
    with warnings.catch_warnings(), rasterio.Env(GDAL_DISABLE_READDIR_ON_OPEN=True):
        warnings.simplefilter("ignore", rasterio.errors.NotGeoreferencedWarning)
        name = f"GTIFF_DIR:{index + 1}:{path}" if index else path
        dataset = rasterio.open(name, driver=RASTER_DRIVERS.get(path.suffix.lower(), "GTiff"))
    if "GDAL_CACHEMAX" not in os.environ:
        pixel_bytes = dataset.count * np.dtype(dataset.dtypes[0]).itemsize + 1  # with its mask
        wanted = _CACHED_ROWS * dataset.block_shapes[0][1] * pixel_bytes
        rasterio.env.set_gdal_config("GDAL_CACHEMAX", min(max(wanted, _LEAST_CACHE), _MOST_CACHE))
    return dataset


if hasattr(os, "register_at_fork"):  # or else two processes would move one position in a file
    os.register_at_fork(before=_open.cache_clear)
