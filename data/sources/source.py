"""Define a source, which stands for one image wherever it comes from."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

import numpy as np
from PIL import Image

from unite.data.sources.georeference import Georeference
from unite.utils.errors import UserError

Size = tuple[int, int]  # height, width
Raw = Image.Image | np.ndarray  # with the file's own range. A picture keeps its palette and mode


class Header(NamedTuple):
    """A header holds what is known about an image without decoding it."""

    size: Size  # once upright
    orientation: int = 1  # EXIF's number. 1 is upright, and from 5 on the sides are swapped
    deep: bool = False  # whether it may have over 8 bits
    n_bands: int = 3
    has_palette: bool = False
    masked: bool = False  # whether it may have invalid pixels. A photo's alpha does not count


class Window(NamedTuple):
    """A window is a rectangle inside the upright image, in pixels."""

    top: int
    left: int
    height: int
    width: int

    def cut(self, image: Raw) -> np.ndarray:
        """Return this window's part of a whole image or label."""
        bottom, right = self.top + self.height, self.left + self.width
        if isinstance(image, Image.Image):
            return np.asarray(image.crop((self.left, self.top, right, bottom)))
        return image[self.top : bottom, self.left : right]


class Pixels(NamedTuple):
    """These are the pixels of one window."""

    values: np.ndarray  # H×W or H×W×C, with the file's own bands and range
    valid: np.ndarray  # H×W booleans


class Source(ABC):
    """A source is one upright image, which is read on demand.

    A subclass gives `header`, and `decode` if the image is decoded whole. One that can read a
    window alone also overrides `read`, `sample` and `picture`, and sets `reads_windows`.

    Args:
        name: What messages and records call the image.
        file: The file that holds the image, perhaps with others, or None if no file does.
    """

    georeference: Georeference | None = None  # its place on a map
    reads_windows = False  # whether `read` decodes only the window that it is asked for

    def __init__(self, name: str, file: Path | None = None) -> None:
        self.name, self.file = name, file

    def __str__(self) -> str:
        return self.name

    @property
    @abstractmethod
    def header(self) -> Header:
        """Return what is known without decoding, or raise a UserError if the file is damaged."""

    @property
    def size(self) -> Size:
        return self.header.size

    @abstractmethod
    def decode(self) -> Raw:
        """Return the whole image in its own range, for conversion to RGB.

        Bands after the fourth may be left out. Nothing is cached, so a source takes little memory.

        Raises:
            UserError: If the image cannot be read.
        """

    def read(self, window: Window | None = None) -> Pixels:
        """Read pixels with all their bands.

        Args:
            window: The part to read. By default it is the whole image.

        Returns:
            The values, and which pixels are valid. NaN, a no-data value, a mask and full
            transparency mark those that are not.

        Raises:
            UserError: If the image cannot be read.
        """
        image = self.decode()
        values, valid = without_nan(np.asarray(image), opaque(image))
        return Pixels(window.cut(values), window.cut(valid)) if window else Pixels(values, valid)

    def decode_masked(self) -> tuple[Raw, np.ndarray | None]:
        """Return `decode`'s image, and which pixels are valid if the file marks some as not."""
        return self.decode(), None

    def gaps(self) -> np.ndarray | None:
        """Return where `decode`'s image is invalid, or None if it is nowhere."""
        valid = self.read().valid if self.header.masked else None
        return None if valid is None or valid.all() else ~valid

    def sample(self) -> Pixels:
        """Read enough pixels from all over the image to judge its range, in no special order."""
        return self.read()

    def picture(self, values: np.ndarray) -> Raw:
        """Return values from `read` in the form that `decode` gives, if it `reads_windows`."""
        return values


class ArraySource(Source):
    """This source is an upright array or PIL image that is already in memory."""

    def __init__(self, image: Raw, name: str = "The array", file: Path | None = None) -> None:
        super().__init__(name, file)
        self._image = image

    @property
    def header(self) -> Header:
        image = self._image
        if isinstance(image, Image.Image):
            size, n_bands = (image.height, image.width), len(image.getbands())
            return Header(size, 1, is_deep(image), n_bands, image.mode == "P", image.mode == "F")
        if image.ndim not in (2, 3):
            raise wrong_shape(image, self)
        height, width, n_bands = np.atleast_3d(image).shape
        deep, masked = image.dtype != np.uint8, image.dtype.kind == "f"
        return Header((height, width), 1, deep, n_bands, masked=masked)

    def decode(self) -> Raw:
        return self._image


class ComputedSource(Source):
    """This source is an RGB image of a known size, which `compute` makes when it is read."""

    def __init__(self, name: str, size: Size, compute: Callable[[], Raw]) -> None:
        super().__init__(name)
        self._size, self._compute = size, compute

    @property
    def header(self) -> Header:
        return Header(self._size)

    def decode(self) -> Raw:
        return self._compute()


class FileSource(Source):
    """This source is an image file, or one page of a stack. It may hold a label."""

    file: Path
    no_data: float | None = None  # the value that the file declares for its invalid pixels
    page: int | None = None  # its number in the stack, or None for a file that is one image

    def __init__(self, file: Path) -> None:
        super().__init__(str(file), file)

    @abstractmethod
    def stored(self, exact: bool = True) -> Raw:
        """Return the values as they are stored, which is how a label is read.

        Args:
            exact: Whether to refuse a file whose values would not come back as they were saved.

        Raises:
            UserError: If the file cannot be read.
        """

    def stored_masked(self, exact: bool = True) -> tuple[Raw, np.ndarray | None]:
        """Return `stored`'s values, and which pixels are valid if the file marks some as not."""
        return self.stored(exact), None

    def joined_files(self) -> list[Path]:
        """Return the other files that hold the image's pixels, as the tiles of a VRT do."""
        return []

    def version(self) -> bytes:
        """Return bytes that change whenever the file may have. A missing file has none."""
        return file_version(self.file)


def file_version(file: Path) -> bytes:
    """Return a file's size and the time of its last change, or nothing if it is missing."""
    try:
        status = file.stat()
    except OSError:
        return b""
    return b"%d %d" % (status.st_size, status.st_ctime_ns)


def without_nan(values: np.ndarray, valid: np.ndarray | None = None) -> Pixels:
    """Return the pixels, of which those with NaN in any band are invalid too."""
    valid = np.broadcast_to(True, values.shape[:2]) if valid is None else valid
    if values.dtype.kind == "f":
        valid = valid & ~np.isnan(np.atleast_3d(values)).any(2)
    return Pixels(values, valid)


def opaque(image: Raw) -> np.ndarray | None:
    """Return where a picture is not fully transparent, or None if it has no real alpha band."""
    if not isinstance(image, Image.Image):
        return None
    if "transparency" in image.info and image.mode in ("RGB", "L", "P"):  # as GDAL saves no-data
        image = image.convert("RGBA")
    if image.mode not in ("RGBA", "LA"):
        return None
    alpha = np.asarray(image.getchannel("A"))
    return alpha > 0 if is_alpha(alpha) and alpha.any() else None


def is_alpha(band: np.ndarray) -> bool:
    """Return whether a band is mostly opaque where it is not transparent, as infrared is not."""
    low, high = np.nanmin(band), np.nanmax(band)
    return bool(np.count_nonzero((band > low) & (band < high)) <= np.count_nonzero(band == high))


def is_deep(image: Image.Image) -> bool:
    """Return whether a picture's mode has over 8 bits."""
    return image.mode.startswith(("I", "F"))


def wrong_shape(values: np.ndarray, source: Source) -> UserError:
    """Return the error for an array that is no image."""
    return UserError(
        f"{source} holds {values.dtype} of shape {values.shape}. "
        "Save it as 8-bit RGB, or as H×W×3 floats."
    )


def lossy(source: Source, form: str | None) -> UserError:
    """Return the error for a label in a lossy format."""
    return UserError(f"{source} is a lossy {form}, which blurs its values. Export it again as PNG.")
