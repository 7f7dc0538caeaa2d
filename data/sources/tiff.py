"""Read TIFF files and the pages of a stack, and tell which of them only GDAL reads rightly."""

import logging
import math
from functools import cached_property, lru_cache
from importlib.util import find_spec
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import tifffile
from PIL import ExifTags, Image, ImageOps
from tifffile import PHOTOMETRIC, TIFF

from unite.data.sources.arrays import one_channel, upright
from unite.data.sources.microscopes import Calibration, calibration_of
from unite.data.sources.photos import usual_bands
from unite.data.sources.sidecars import sidecar_of
from unite.data.sources.source import (
    FileSource,
    Header,
    Pixels,
    Raw,
    Window,
    is_alpha,
    lossy,
    without_nan,
)
from unite.utils.errors import UserError
from unite.utils.files import MAX_PIXELS, reading

_LOSSY = ("JPEG", "OJPEG", "JPEG_LOSSY", "ALT_JPEG")
_LARGE = 2**24  # pixels, from which reading by windows is better, though it is not needed
_GEO_TAGS = ("ModelPixelScaleTag", "ModelTiepointTag", "ModelTransformationTag")
_PILLOW_COMPRESSIONS = (
    "NONE",
    "PACKBITS",
    "LZW",
    "JPEG",
    "OJPEG",
    "ADOBE_DEFLATE",
    "DEFLATE",
    "ZSTD",
)

# tifffile objects to some no-data values, which only GDAL reads here.
logging.getLogger("tifffile").addFilter(lambda record: "GDAL_NODATA" not in record.getMessage())


class Form(NamedTuple):
    """This is what the tags say about one image of a file."""

    indices: tuple[int, ...]  # of its page among all in the file, or of a page for each channel
    header: Header
    bits: int  # of each value
    is_plain: bool  # whether it holds greys, RGB or bands, as opposed to a palette, inks or bits
    is_inverted: bool  # whether 0 is shown as white
    is_lossy: bool
    has_alpha: bool  # whether the last band is marked so
    suits_tifffile: bool
    reason_for_gdal: str  # is empty if tifffile or Pillow reads it rightly


class TiffPage(FileSource):
    """This source is one page of a TIFF stack, or without `page` a TIFF file of one image."""

    def __init__(self, file: Path, page: int | None = None) -> None:
        super().__init__(file)
        if page is not None:
            self.name, self.page = f"{file}/{page:04d}.tif", page

    @cached_property
    def _form(self) -> Form:
        with reading(self.name, "an image", "Save it again as PNG"):
            forms, number = _forms(self.file), self.page or 0
        if self.page is None and len(forms) > 1:
            raise UserError(
                f"{self} is a stack of {len(forms)} pages, where one image is needed. Name "
                f"one page, as in {TiffPage(self.file, 0)}, or save each page as a file."
            )
        if number >= len(forms):
            raise UserError(
                f"{self.file} has no page {number:04d}: its pages are 0 to {len(forms) - 1}. "
                "Give a stack of images and its labels the same number of pages."
            )
        return forms[number]

    @property
    def header(self) -> Header:
        return self._form.header

    def calibration(self) -> Calibration | None:
        """Return the size that a microscope's metadata gives to the stored pixels, if it does."""
        return calibration_of(self.file, self._form.indices[0]) if is_tiff(self.file) else None

    def has_plain_values(self) -> bool:
        """Return whether it holds greys, RGB or bands, as opposed to a palette, inks or bits."""
        return self._form.is_plain

    def read(self, window: Window | None = None) -> Pixels:
        with reading(self.name, "an image", "Save it again as PNG"):
            values = self._by_tifffile() if self._form.suits_tifffile else self._values_by_pillow()
        alpha = values[..., -1] if self._has_alpha() and values.ndim == 3 else None
        # Some programs write an alpha band of zeros, and mean nothing by it.
        marks = alpha is not None and alpha.any() and is_alpha(alpha)
        values, valid = without_nan(values, values[..., -1] > 0 if marks else None)
        return Pixels(window.cut(values), window.cut(valid)) if window else Pixels(values, valid)

    def decode(self) -> Raw:
        return self.decode_masked()[0]

    def decode_masked(self) -> tuple[Raw, np.ndarray | None]:
        if self._is_left_to_pillow():
            return self._by_pillow(), None
        values, valid = self.read()
        return self.picture(values), None if valid.all() else valid

    def picture(self, values: np.ndarray) -> Raw:
        if self._form.bits < 8:
            values = values * (255 // (2**self._form.bits - 1))
        if self._form.is_inverted and values.dtype == np.uint8:
            values = ~values
        image = self._as_image(values, exact=False)
        return image if isinstance(image, Image.Image) else usual_bands(image)

    def stored(self, exact: bool = True) -> Raw:
        """Return a picture. Unless `exact`, return H×W×C bands if no picture can hold them."""
        return self.stored_masked(exact)[0]

    def stored_masked(self, exact: bool = True) -> tuple[Raw, np.ndarray | None]:
        if exact and self._form.is_lossy:
            raise lossy(self, "TIFF")
        if self._is_left_to_pillow():
            return self._by_pillow(), None
        values, valid = self.read()
        has_palette = self.header.has_palette and values.dtype == np.uint8
        image = self.picture(values) if has_palette else self._as_image(values, exact)
        # A label that was drawn on a transparent layer has its background there.
        is_drawn = self._has_alpha() and not self.georeference
        return image, None if is_drawn or valid.all() else valid

    def _is_left_to_pillow(self) -> bool:
        return not self._form.is_plain

    def _has_alpha(self) -> bool:
        return self._form.has_alpha

    def _as_image(self, values: np.ndarray, exact: bool) -> Raw:
        if values.shape[2:] == (2,) and self._has_alpha() and values.dtype != np.uint8:
            values = values[..., 0]  # grey with alpha
        if values.ndim == 3:
            n_bands = values.shape[2]
            n_colours = n_bands - self._has_alpha()
            if values.dtype == np.uint8 and (n_colours in (1, 3) or (exact and n_bands <= 4)):
                return Image.fromarray(values)
            if not exact:
                return values
            if n_bands == 2 or (plane := one_channel(values)) is None:
                raise UserError(
                    f"{self} has {n_bands} channels of {values.dtype}. Save it with one channel."
                )
            values = plane
        with reading(self.name, "an image", "Save it again as PNG"):
            return _grey_picture(values)

    def _by_tifffile(self) -> np.ndarray:
        """Return the upright H×W or H×W×C values as they are stored."""
        with tifffile.TiffFile(self.file) as stack:
            pages = [stack.pages[index].aspage() for index in self._form.indices]
            planes = [page.asarray(maxworkers=1) for page in pages]
        if pages[0].axes.startswith("S"):
            planes = [np.moveaxis(plane, 0, -1) for plane in planes]
        return upright(np.dstack(planes) if planes[1:] else planes[0], self.header.orientation)

    def _values_by_pillow(self) -> np.ndarray:
        """Return the values as they are stored, where Pillow gives them as they are shown."""
        values, form = np.asarray(self._by_pillow()), self._form
        if form.is_inverted:
            values = ~values
        return values // (255 // (2**form.bits - 1)) if form.is_plain and form.bits < 8 else values

    def _by_pillow(self) -> Image.Image:
        """Decode palettes, inks and single bits, and the usual forms of LZW and JPEG."""
        index = self._form.indices[0]
        with reading(self.name, "an image", "Save it again as PNG"), Image.open(self.file) as image:
            image.seek(index)
            image.load()
            ImageOps.exif_transpose(image, in_place=True)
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
    return len(_forms_if_sound(path)) or 1


def is_for_gdal(path: Path, page: int) -> bool:
    """Return whether a page needs rasterio, or is large and can have it."""
    if page >= len(forms := _forms_if_sound(path)):
        return False
    form = forms[page]
    is_large = (form.is_plain or form.is_lossy) and math.prod(form.header.size) >= _LARGE
    return bool(form.reason_for_gdal or (is_large and find_spec("rasterio")))


def _forms_if_sound(path: Path) -> tuple[Form, ...]:
    try:
        return _forms(path)
    except MemoryError:
        raise
    except Exception:  # tifffile raises many kinds for a damaged file, which is reported later
        return ()


def _grey_picture(values: np.ndarray) -> Image.Image:
    """Return H×W values as a picture, in the one of Pillow's modes that holds them."""
    if values.dtype.kind == "f":
        with np.errstate(over="ignore"):  # of a no-data value
            return Image.fromarray(values.astype(np.float32, copy=False))
    if values.dtype.itemsize == 1:
        return Image.fromarray(values.view(np.uint8))
    narrowed = values if values.dtype == np.uint16 else values.astype(np.int32, casting="same_kind")
    # The greatest number is the usual no-data value.
    if (
        values.dtype.itemsize > 2
        and (values[narrowed != values] != np.iinfo(values.dtype).max).any()
    ):
        raise ValueError("its values do not fit in 32 bits")
    return Image.fromarray(narrowed)


def _forms(path: Path) -> tuple[Form, ...]:
    """Describe each image in a file."""
    status = path.stat()
    version = (status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns)
    return _list_forms(path.absolute(), version, sidecar_of(path))


@lru_cache(maxsize=1024)  # or else reading a stack would take the square of its length
def _list_forms(path: Path, version: tuple[int, ...], sidecar: str) -> tuple[Form, ...]:
    with tifffile.TiffFile(path) as stack:
        pages, full_size = list[Any](), 0
        reason = f"is described by {sidecar}" if sidecar else ""
        for index in range(len(stack.pages)):
            page = stack.pages[index].aspage()
            size = page.imagelength * page.imagewidth
            # Slide scanners and libvips may leave a pyramid's levels unmarked.
            is_level = size < full_size and (page.is_tiled or stack.is_svs or stack.is_ndpi)
            if page.is_mask:
                reason = "has a mask band"
            elif not (page.is_reduced or is_level):
                pages.append(page)
                full_size = full_size or size
        # tifffile only logs it when the chain of pages points beyond the end of the file.
        stack.filehandle.seek(stack.pages.next_page_offset or 0)
        if any(stack.filehandle.read(stack.tiff.offsetsize)) or not len(stack.pages):
            raise ValueError(f"it breaks off after {len(pages)} pages")
        stated = (stack.imagej_metadata or {}).get("images", 0)
        if len(stack.pages) == 1 and stated > stack.pages.first.samplesperpixel:
            raise UserError(
                f"{path} is an ImageJ stack that lists only the first of its {stated} pages. "
                "Save it as an image sequence, or as BigTIFF."
            )
        images = _by_image(stack, pages or [stack.pages.first])
        return tuple(_form_of(channels, reason) for channels in images)


def _by_image(stack: Any, pages: list[Any]) -> list[list[Any]]:
    """Group the pages that ImageJ's metadata calls the channels of one image."""
    count = (stack.imagej_metadata or {}).get("channels", 1)
    if (
        not isinstance(count, int)
        or count < 1
        or len(pages) % count
        or pages[0].samplesperpixel > 1
    ):
        count = 1
    return [pages[start : start + count] for start in range(0, len(pages), count)]


def _form_of(channels: list[Any], reason_for_gdal: str) -> Form:
    page = channels[0]
    if page.imagedepth > 1:
        raise ValueError(f"it is a volume of {page.imagedepth} slices in one page")
    orientation = page.tags.valueof(ExifTags.Base.Orientation.value, 1)
    orientation = int(orientation) if orientation in range(1, 9) else 1
    size, bits = (page.imagelength, page.imagewidth), int(np.max(page.bitspersample))
    has_alpha, is_single = any(page.extrasamples[-1:]), len(channels) == 1
    is_bitmap = bits == 1 and page.samplesperpixel == 1
    is_inverted = page.photometric == PHOTOMETRIC.MINISWHITE and not is_bitmap and is_single
    is_plain = page.photometric in (PHOTOMETRIC.MINISBLACK, PHOTOMETRIC.RGB) and not is_bitmap
    is_plain = is_plain or is_inverted or not is_single
    compression = getattr(page.compression, "name", "")
    has_codecs = page.compression in TIFF.DECOMPRESSORS and page.predictor in TIFF.UNPREDICTORS
    has_codecs &= compression != "ZSTD"  # which tifffile lists even where it lacks the library
    suits_tifffile = is_plain and bits in (8, 16, 32, 64) and has_codecs
    header = Header(
        size[::-1] if orientation > 4 else size,
        orientation,
        deep=bits > 8,
        n_bands=len(channels) * page.samplesperpixel,
        has_palette=page.photometric == PHOTOMETRIC.PALETTE and is_single,
        masked=is_plain and (has_alpha or page.sampleformat == tifffile.SAMPLEFORMAT.IEEEFP),
    )
    if any(name in page.tags for name in _GEO_TAGS):
        reason_for_gdal = "is georeferenced"
    elif "GDAL_NODATA" in page.tags:
        reason_for_gdal = "has a no-data value"
    elif "colorinterp" in page.tags.valueof("GDAL_METADATA", "") and header.n_bands > 1:
        reason_for_gdal = "names the colours of its bands"
    elif math.prod(size) > MAX_PIXELS or math.prod(size) * header.n_bands > 4 * MAX_PIXELS:
        reason_for_gdal = "is too large to be read whole"
    elif not (suits_tifffile or (is_single and _suits_pillow(page, compression, is_plain))):
        reason_for_gdal = (
            f"holds {header.n_bands} × {bits} bits a pixel, with the compression {compression}"
        )
    indices = tuple(channel.index for channel in channels)
    is_lossy = compression in _LOSSY
    return Form(
        indices,
        header,
        bits,
        is_plain,
        is_inverted,
        is_lossy,
        has_alpha,
        suits_tifffile,
        reason_for_gdal,
    )


def _suits_pillow(page: Any, compression: str, is_plain: bool) -> bool:
    """Return whether a page is in one of the forms that Pillow reads exactly."""
    is_sparse, file = not all(page.databytecounts), page.parent
    if is_sparse or (file.is_bigtiff and file.byteorder == ">"):
        return False
    if not is_plain:
        return not compression.startswith("LERC")
    if compression not in _PILLOW_COMPRESSIONS:
        return False
    bits, is_rgb = page.bitspersample, page.photometric == PHOTOMETRIC.RGB
    if bits in (2, 4, 8) and page.sampleformat == tifffile.SAMPLEFORMAT.UINT:
        if page.samplesperpixel == (3 if is_rgb else 1):
            return bits == 8 or not is_rgb
        has_alpha = page.extrasamples in (((1,), (2,)) if is_rgb else ((2,),))
        return has_alpha and bits == 8 and page.planarconfig == 1
    if page.samplesperpixel > 1 or page.photometric != PHOTOMETRIC.MINISBLACK:
        return False
    forms = ("u12", "u16", "i16", "u32", "i32", "f32") if file.byteorder == "<" else ("u16",)
    return page.dtype is not None and f"{page.dtype.kind}{bits}" in forms
