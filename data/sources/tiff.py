"""Read TIFF files, and the pages of a stack."""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import lru_cache
from pathlib import Path
from typing import Any

import numpy as np
import tifffile
from PIL import ExifTags, Image, ImageOps
from tifffile import PHOTOMETRIC, TIFF

from unite.data.sources.arrays import one_channel, upright
from unite.data.sources.photos import usual_bands
from unite.data.sources.source import FileSource, Header, Raw, lossy
from unite.utils.errors import UserError
from unite.utils.files import MAX_PIXELS, reading, too_large

_LOSSY = ("JPEG", "OJPEG", "JPEG_LOSSY", "ALT_JPEG")


class TiffPage(FileSource):
    """This source is one page of a TIFF stack, or without `page` a TIFF file of one image."""

    def __init__(self, file: Path, page: int | None = None) -> None:
        super().__init__(file)
        if page is not None:
            self.name, self.page = f"{file}/{page:04d}.tif", page

    @contextmanager
    def _opened(self) -> Iterator[Any]:
        """Open the `tifffile.TiffPage` and check its size, without decoding it."""
        with reading(self.name, "an image", "Save it again as PNG"):
            indices, number = _page_indices(self.file), self.page or 0
            if self.page is None and len(indices) > 1:
                raise UserError(
                    f"{self} is a stack of {len(indices)} pages, where one image is needed. Name "
                    f"one page, as in {TiffPage(self.file, 0)}, or save each page as a file."
                )
            if number >= len(indices):
                raise UserError(
                    f"{self.file} has no page {number:04d}: its pages are 0 to {len(indices) - 1}. "
                    "Give a stack of images and its labels the same number of pages."
                )
            with tifffile.TiffFile(self.file) as stack:
                page: Any = stack.pages[indices[number]]
                if page.imagelength * page.imagewidth > MAX_PIXELS or page.size > 4 * MAX_PIXELS:
                    raise too_large(self.name)
                yield page

    @property
    def header(self) -> Header:
        with self._opened() as page:
            orientation, size = _orientation(page), (page.imagelength, page.imagewidth)
            return Header(
                size[::-1] if orientation > 4 else size,
                orientation,
                deep=bool(np.max(page.bitspersample) > 8),
                n_bands=page.samplesperpixel,
                has_palette=page.colormap is not None,
            )

    def has_plain_values(self) -> bool:
        """Return whether it holds greys, RGB or bands, as opposed to a palette, inks or bits."""
        with self._opened() as page:
            return _is_plain(page)

    def decode(self) -> Raw:
        image = self._with_all_bands()
        return image if isinstance(image, Image.Image) else usual_bands(image)

    def _with_all_bands(self) -> Raw:
        return self.stored(exact=False)

    def stored(self, exact: bool = True) -> Raw:
        """Return a picture. Unless `exact`, return H×W×C bands if no picture can hold them."""
        with self._opened() as page:
            if exact and getattr(page.compression, "name", "") in _LOSSY:
                raise lossy(self, "TIFF")
            if (values := _decoded(page)) is None:
                return self._decoded_by_pillow(page, exact)
            values = upright(values, _orientation(page))
            if values.shape[2:] == (2,) and any(page.extrasamples) and values.dtype != np.uint8:
                values = values[..., 0]  # grey with alpha
            if values.ndim == 2:
                return _grey_picture(values)
            n_bands = values.shape[2]
            n_colours = n_bands - any(page.extrasamples[-1:])  # all bands but alpha
            if values.dtype == np.uint8 and (n_colours in (1, 3) or (exact and n_bands <= 4)):
                return Image.fromarray(values)
            if not exact:
                return values
            if n_bands > 2 and (plane := one_channel(values)) is not None:
                return _grey_picture(plane)
        raise UserError(
            f"{self} has {n_bands} channels of {values.dtype}. Save it with one channel."
        )

    def _decoded_by_pillow(self, page: Any, exact: bool) -> Image.Image:
        """Decode palettes, inks and single bits, and LZW and JPEG where imagecodecs is missing."""
        needs_codecs = UserError(
            f"{self} needs one more package to decompress. Run: pip install imagecodecs"
        )
        # Pillow drops the low bytes of colours, and misreads or drops other bands.
        is_plain = _is_plain(page)
        loses_bytes = is_plain and page.samplesperpixel > 1 and np.max(page.bitspersample) > 8
        if loses_bytes and (exact or page.planarconfig != 1):
            raise needs_codecs
        try:
            with Image.open(self.file) as image:
                image.seek(page.index)
                image.load()
                ImageOps.exif_transpose(image, in_place=True)
        except Image.UnidentifiedImageError:
            if is_plain:
                raise needs_codecs from None
            raise
        if loses_bytes and np.percentile(np.asarray(image)[..., :3], 99) < 64:
            raise needs_codecs  # the picture is in the bytes that were dropped
        return image


def is_tiff(path: Path) -> bool:
    """Return whether a file starts as a TIFF file does."""
    try:
        with path.open("rb") as file:
            return file.read(2) in (b"II", b"MM")
    except OSError:  # which the reader of other images reports
        return False


def count_pages(path: Path) -> int:
    """Count a TIFF file's images, without thumbnails, masks and a pyramid's levels."""
    try:
        return len(_page_indices(path))
    except MemoryError:
        raise
    except Exception:  # tifffile raises many kinds for a damaged file, which is reported later
        return 1


def _orientation(page: Any) -> int:
    """Return a page's orientation, as EXIF numbers it."""
    orientation = page.tags.valueof(ExifTags.Base.Orientation.value, 1)
    return int(orientation) if orientation in range(1, 9) else 1


def _is_plain(page: Any) -> bool:
    plain = page.photometric in (PHOTOMETRIC.MINISBLACK, PHOTOMETRIC.RGB)
    return bool(plain and np.min(page.bitspersample) >= 8)


def _decoded(page: Any) -> np.ndarray | None:
    """Return a page's H×W or H×W×C values as stored, or None if Pillow must decode it."""
    if not _is_plain(page):
        return None
    if page.imagedepth > 1:
        raise ValueError(f"it is a volume of {page.imagedepth} slices in one page")
    if page.compression not in TIFF.DECOMPRESSORS or page.predictor not in TIFF.UNPREDICTORS:
        return None
    try:
        values = page.asarray(maxworkers=1)
    except (ImportError, NotImplementedError):  # as for packed 12-bit values
        return None
    return np.moveaxis(values, 0, -1) if page.axes.startswith("S") else values


def _grey_picture(values: np.ndarray) -> Image.Image:
    """Return H×W values as a picture, in the one of Pillow's modes that holds them."""
    if values.dtype.kind == "f":
        return Image.fromarray(values.astype(np.float32, copy=False))
    if values.dtype.itemsize == 1:
        return Image.fromarray(values.view(np.uint8))
    narrowed = values if values.dtype == np.uint16 else values.astype(np.int32, casting="same_kind")
    if values.dtype.itemsize > 2 and (narrowed != values).any():
        raise ValueError("its values do not fit in 32 bits")
    return Image.fromarray(narrowed)


def _page_indices(path: Path) -> tuple[int, ...]:
    """Return the place of each page among all the images in the file."""
    status = path.stat()
    return _list_pages(path.absolute(), (status.st_ino, status.st_size, status.st_mtime_ns))


@lru_cache(maxsize=1024)  # or else reading a stack would take the square of its length
def _list_pages(path: Path, version: tuple[int, ...]) -> tuple[int, ...]:
    with tifffile.TiffFile(path) as stack:
        indices, full_size = list[int](), 0
        for index in range(len(stack.pages)):
            page = stack.pages[index].aspage()
            size = page.imagelength * page.imagewidth
            # Slide scanners and libvips may leave a pyramid's levels unmarked.
            is_level = size < full_size and (page.is_tiled or stack.is_svs or stack.is_ndpi)
            if not (page.is_reduced or page.is_mask or is_level):
                indices.append(index)
                full_size = full_size or size
        # tifffile only logs it when the chain of pages points beyond the end of the file.
        stack.filehandle.seek(stack.pages.next_page_offset or 0)
        if any(stack.filehandle.read(stack.tiff.offsetsize)) or not len(stack.pages):
            raise ValueError(f"it breaks off after {len(indices)} pages")
        stated = (stack.imagej_metadata or {}).get("images", 0)
        if len(stack.pages) == 1 and stated > stack.pages.first.samplesperpixel:
            raise UserError(
                f"{path} is an ImageJ stack that lists only the first of its {stated} pages. "
                "Save it as an image sequence, or as BigTIFF."
            )
    return tuple(indices) or (0,)
