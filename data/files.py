"""Read images, arrays and text, with errors that name the file."""

import os
import re
import warnings
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from importlib import import_module
from math import inf
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image, ImageOps

from unite.data.sources import tiff
from unite.utils.errors import UserError
from unite.utils.extras import require

MAX_PIXELS = 120_000_000
IMAGE_SUFFIXES = frozenset(
    ".avif .bmp .gif .jfif .jpeg .jpg .pfm .pgm .png .ppm .tif .tiff .webp .exr .heic .heif".split()  # noqa: SIM905
)
LABEL_SUFFIXES = IMAGE_SUFFIXES | {".npy", ".npz"}  # .npz is here to be refused, not overlooked
VIDEO_SUFFIXES = frozenset(
    ".264 .265 .3g2 .3gp .asf .avi .divx .dv .f4v .flv .h264 .h265 .hevc .ivf .m2t .m2ts "  # noqa: SIM905
    ".m2v .m4v .mjpeg .mjpg .mkv .mov .mp4 .mpe .mpeg .mpg .mts .mxf .ogv .qt .ts .vob .webm "
    ".wmv .y4m".split()
)
# The packages that are installed only for data with such files.
READERS = {".exr": "OpenEXR", ".heic": "pillow-heif", ".heif": "pillow-heif"}
READERS |= dict.fromkeys(tiff.SUFFIXES, "tifffile")

_EXR_CHANNELS = ("z", "depth", "y", "v", "rgb", "rgba", "r")  # in order of preference


@contextmanager
def reading(path: Path, kind: str, remedy: str = "Replace the file") -> Iterator[None]:
    """Turn a failure to read `path` as `kind` into a UserError that suggests `remedy`."""
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore", Image.DecompressionBombWarning)  # we use MAX_PIXELS
            yield
    except (UserError, MemoryError, ImportError):
        raise
    except FileNotFoundError:
        raise UserError(f"{path} does not exist. Check the path, or restore the file.") from None
    except PermissionError:
        raise UserError(f"{path} may not be read. Make it readable.") from None
    except Image.DecompressionBombError:
        raise _too_large(path) from None
    except Exception as error:  # decoders raise a dozen kinds for a damaged file
        reason = f"it has no {error}" if isinstance(error, KeyError) else error
        raise UserError(f"{path} cannot be read as {kind} ({reason}). {remedy}.") from None


def files_under(folder: Path, suffixes: Collection[str], depth: float = inf) -> Iterator[str]:
    """Yield the relative paths with these suffixes, in order. Follow links; skip hidden names."""
    seen = set()
    for parent, folders, names in os.walk(folder, onerror=refuse_unlistable, followlinks=True):
        seen.add(real := os.path.realpath(parent))
        folders[:] = sorted(
            name
            for name in folders
            if not name.startswith(".") and os.path.realpath(f"{real}/{name}") not in seen
        )
        prefix = f"{Path(parent).relative_to(folder).as_posix()}/".removeprefix("./")
        if prefix.count("/") + 1 >= depth:
            folders.clear()
        for name in sorted(names):
            if not name.startswith(".") and os.path.splitext(name)[1].lower() in suffixes:
                yield prefix + name


def read_text(path: Path, limit: int = -1) -> str:
    """Return at most `limit` characters of the file, with every line ending as a newline."""
    with reading(path, "UTF-8 text", "Save it as UTF-8"), path.open(encoding="utf-8-sig") as file:
        return file.read(limit)


def read_lines(path: Path) -> dict[int, str]:
    """Return the stripped lines that are not blank, by line number."""
    lines = enumerate(read_text(path).split("\n"), start=1)
    return {number: line.strip() for number, line in lines if line.strip()}


def is_array(path: Path) -> bool:
    return path.suffix.lower() in (".npy", ".exr")


def read_array(path: Path) -> np.ndarray:
    if path.suffix.lower() == ".exr":
        return _read_exr(path)
    with reading(path, "a NumPy array of numbers", "Write it again with numpy.save"):
        mapped = np.lib.format.open_memmap(path, mode="r")  # reads the header; never unpickles
        if mapped.dtype.kind not in "biuf":
            raise ValueError(f"it holds {mapped.dtype}")
        if np.prod(sorted(mapped.shape)[-2:]) > MAX_PIXELS or mapped.size > 4 * MAX_PIXELS:
            raise _too_large(path)
        return np.array(mapped, mapped.dtype.newbyteorder("="), order="C")


def _read_exr(path: Path) -> np.ndarray:
    library = optional("OpenEXR", path)
    with reading(path, "an EXR file", "Save it again, with the values in a channel called Z"):
        path.open("rb").close()  # gives the usual error for a missing or unreadable file
        first, last = library.File(str(path), header_only=True).header()["dataWindow"]
        if np.prod(last - first + 1.0) > MAX_PIXELS:
            raise _too_large(path)
        channels = library.File(str(path)).channels()
        by_end = {name.rpartition(".")[2].lower(): channel for name, channel in channels.items()}
        if {"x", "y", "z"} <= by_end.keys():  # as a renderer writes normals
            return np.stack([by_end[axis].pixels for axis in "xyz"], -1).astype(np.float32)
        known = [by_end[name] for name in _EXR_CHANNELS if name in by_end]
        if not known and len(channels) > 1:
            raise ValueError(f"it has the channels {', '.join(channels)}")
        return (known or list(channels.values()))[0].pixels.astype(np.float32)


def optional(module: str, path: object) -> Any:
    """Import the optional package that reads the file `path`."""
    require(module, needed_by=path)
    return import_module(module)


def upright(stored: np.ndarray, orientation: int) -> np.ndarray:
    """Rotate and flip an array by an EXIF orientation, as a viewer does with a photo."""
    values = stored.swapaxes(0, 1) if orientation > 4 else stored
    down, across = (-1 if orientation in flipped else 1 for flipped in ((3, 4, 7, 8), (2, 3, 6, 7)))
    return np.ascontiguousarray(values[::down, ::across])


@contextmanager
def open_tiff(path: Path) -> Iterator[Any]:
    """Open a TIFF file or a page of a stack and check its size, without decoding it."""
    with reading(path, "an image", "Save it again as PNG"), tiff.open_page(path) as page:
        if page.imagelength * page.imagewidth > MAX_PIXELS or page.size > 4 * MAX_PIXELS:
            raise _too_large(path)
        yield page


def read_tiff(path: Path, exact: bool = False) -> Image.Image | np.ndarray:
    """Return a TIFF file or page upright: as H×W×C bands if no picture can hold them as they are.

    Pillow decodes palettes, inks and single bits, and LZW and JPEG where imagecodecs is missing.
    `exact` refuses a file whose values would not come back as they were saved.
    """
    with open_tiff(path) as page:
        if exact and tiff.is_lossy(page):
            raise _lossy(path, "TIFF")
        plain = tiff.holds_plain_values(page)
        if not plain or (values := tiff.decode(page)) is None:
            # Pillow drops the low bytes of colours, and misreads or drops other bands.
            several, deep = page.samplesperpixel > 1, np.max(page.bitspersample) > 8
            if plain and several and deep and (exact or page.planarconfig != 1):
                raise _needs_codecs(path)
            try:
                with Image.open(tiff.file_of(path)) as image:
                    image.seek(page.index)
                    image.load()
                    ImageOps.exif_transpose(image, in_place=True)
                    lost_bytes = plain and several and deep
                    if lost_bytes and np.percentile(np.asarray(image)[..., :3], 99) < 64:
                        raise _needs_codecs(path)  # the picture is in the bytes that were dropped
                    return image
            except Image.UnidentifiedImageError:
                if plain:
                    raise _needs_codecs(path) from None
                raise
        values = upright(values, tiff.orientation_of(page))
        if values.shape[2:] == (2,) and any(page.extrasamples) and values.dtype != np.uint8:
            values = values[..., 0]  # grey with alpha
        if values.ndim == 2:
            return _grey_picture(values)
        colours = values.shape[2] - any(page.extrasamples[-1:])  # all bands but alpha
        return Image.fromarray(values) if values.dtype == np.uint8 and colours in (1, 3) else values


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


def _tiff_picture(path: Path, exact: bool) -> Image.Image:
    """Return a TIFF file or page as a picture, which has 8 bits if it has several bands."""
    bands = read_tiff(path, exact)
    if isinstance(bands, Image.Image):
        return bands
    if bands.dtype == np.uint8 and bands.shape[2] <= 4:
        return Image.fromarray(bands)
    if bands.shape[2] > 2 and (plane := one_channel(bands)) is not None:
        with reading(path, "an image"):
            return _grey_picture(plane)
    if exact:
        raise UserError(
            f"{path} has {bands.shape[2]} channels of {bands.dtype}. Save it with one channel."
        )
    white = 1 if bands.dtype.kind == "f" else np.iinfo(bands.dtype).max
    levels = np.nan_to_num(bands[..., :3] * (255 / white)).round().clip(0, 255)
    return Image.fromarray(levels.astype(np.uint8))


@contextmanager
def open_picture(path: Path) -> Iterator[Image.Image]:
    """Open an image file and check its size. Only a TIFF file or page is decoded at once."""
    if tiff.is_tiff(path):
        yield _tiff_picture(path, exact=False)
        return
    heic = path.suffix.lower() in (".heic", ".heif")
    opener = optional("pillow_heif", path).HeifImageFile if heic else Image.open
    with reading(path, "an image", "Save it again as PNG"), opener(path) as image:
        if image.width * image.height > MAX_PIXELS:
            raise _too_large(path)
        yield image


def read_picture(path: Path, exact: bool = False) -> Image.Image:
    """Return the image in the file's colour mode, rotated upright as a viewer shows it.

    `exact` refuses a file whose values would not come back as they were saved.
    """
    if tiff.is_tiff(path):
        return _tiff_picture(path, exact)
    with open_picture(path) as image:
        if exact and _is_lossy(image, path):
            raise _lossy(path, image.format)
        if exact and len(image.getbands()) > 1 and ";16" in str(getattr(image, "tile", "")):
            raise UserError(f"{path} has several 16-bit channels. Save it with one channel.")
        ImageOps.exif_transpose(image, in_place=True)
        image.load()
        return image


def has_deep_colours(image: Image.Image) -> bool:
    """Return whether an image that is not yet decoded is a PNG with 16-bit colours."""
    return image.format == "PNG" and bool(re.search("RGBA?;16B", str(getattr(image, "tile", ""))))


def read_photo(path: Path) -> Image.Image | np.ndarray:
    """Return an upright picture, or H×W×C integers for a PNG with 16-bit colours."""
    with open_picture(path) as image:
        if is_deep := has_deep_colours(image):
            # Pillow keeps one byte of each value. Read in the other byte order, it is the low one.
            tiles: list[Any] = getattr(image, "tile", [])
            make = getattr(tiles[0], "_make", tuple)  # Pillow 10 has plain tuples
            tiles[0] = make([*tiles[0][:3], tiles[0][3].replace("16B", "16L")])
        ImageOps.exif_transpose(image, in_place=True)
        image.load()
    if is_deep:
        return np.asarray(read_picture(path), np.uint16) << 8 | np.asarray(image)
    return image


def read_channels(path: Path) -> np.ndarray:
    """Return H×W×3 values from a picture, or from an array with its channels first or last.

    They are bytes or floats, or 16-bit integers from a TIFF file.
    """
    if is_array(path):
        values = read_array(path)
        if values.ndim == 3 and values.shape[0] == 3 and values.shape[2] > 4:
            values = values.transpose(1, 2, 0)
    else:
        image = read_tiff(path) if tiff.is_tiff(path) else read_picture(path)
        if isinstance(image, np.ndarray):
            deep = image.dtype == np.uint16 and image.shape[2] in (3, 4)
            return image[..., :3] if deep else three_channels(image, path)
        values = np.asarray(image.convert("RGBA") if image.mode == "P" else image)
    return three_channels(values, path)


def three_channels(values: np.ndarray, path: Path, keep_fourth: bool = False) -> np.ndarray:
    """Check that `values` are 3 or 4 channels of bytes or floats. Drop a fourth by default."""
    if (
        values.shape[2:] not in ((3,), (4,))
        or not values.size
        or not (values.dtype == "B" or values.dtype.kind == "f")
    ):
        raise UserError(
            f"{path} holds {values.dtype} of shape {values.shape}. "
            "Save it as 8-bit RGB, or as H×W×3 floats."
        )
    return values if keep_fourth else values[..., :3]


def one_channel(values: np.ndarray) -> np.ndarray | None:
    """Return H×W values from one channel, or from equal channels (ignoring alpha); else None."""
    if values.ndim == 3 and values.shape[0] == 1 and values.shape[2] > 4:
        values = values[0]
    if values.ndim == 3 and 1 <= values.shape[2] <= 4:
        if values.shape[2] > 2 and (values[..., 1:3] != values[..., :1]).any():
            return None
        values = values[..., 0]
    return values if values.ndim == 2 and values.size else None


def _is_lossy(image: Image.Image, path: Path) -> bool:
    if image.format == "WEBP":
        return b"VP8L" not in path.read_bytes()  # the lossless chunk's name
    return (
        image.format in ("JPEG", "MPO", "AVIF", "HEIF") or image.info.get("compression") == "jpeg"
    )


def refuse_unlistable(error: Exception) -> None:
    """Raise a UserError for a folder that cannot be listed. A missing folder counts as empty."""
    if isinstance(error, OSError) and not isinstance(error, FileNotFoundError | NotADirectoryError):
        raise UserError(f"{error.filename} cannot be listed: {error.strerror}. Make it readable.")


def _lossy(path: Path, form: str | None) -> UserError:
    return UserError(f"{path} is a lossy {form}, which blurs its values. Export it again as PNG.")


def _needs_codecs(path: Path) -> UserError:
    return UserError(f"{path} needs one more package to decompress. Run: pip install imagecodecs")


def _too_large(path: Path) -> UserError:
    return UserError(f"{path} has over {MAX_PIXELS // 10**6} megapixels. Shrink it, or cut it up.")
