"""TIFF files, and the pages of a stack. A page is named as if its stack were a folder."""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import lru_cache
from pathlib import Path
from typing import Any

import numpy as np

from unite.utils.errors import UserError
from unite.utils.extras import require

SUFFIXES = (".tif", ".tiff")

_ORIENTATION = 274  # the tag's number


def count_pages(path: Path) -> int:
    """Return how many images a file holds: the pages of a TIFF stack, and 1 for any other file.

    Thumbnails, masks and a pyramid's levels are not pages. A damaged file counts as one image, so
    that its fault is reported when it is read.
    """
    if not is_tiff(path) or file_of(path) != path:
        return 1
    require("tifffile", needed_by=path)
    try:
        return len(_page_indices(path))
    except (MemoryError, ImportError):
        raise
    except Exception:  # tifffile raises many kinds for a damaged file
        return 1


def page_name(name: str, page: int) -> str:
    """Return the name of one page of the stack `name`, which every reader takes as a path."""
    return f"{name}/{page:04d}.tif"


def file_of(path: Path) -> Path:
    """Return the file that holds `path`: its stack if it names a page, and else itself."""
    if not path.name.endswith(".tif"):  # as every `page_name` does
        return path
    is_page = path.parent.suffix.lower() in SUFFIXES and path.parent.is_file()
    return path.parent if is_page else path


def is_tiff(path: Path) -> bool:
    """Return whether `path` is a TIFF file or a page of one, by its name and its first bytes."""
    if path.suffix.lower() not in SUFFIXES:
        return False
    try:
        with file_of(path).open("rb") as file:
            return file.read(2) in (b"II", b"MM")
    except OSError:  # which the reader of other images reports
        return False


@contextmanager
def open_page(path: Path) -> Iterator[Any]:
    """Open the `tifffile.TiffPage` that `path` names, without decoding it.

    Raises:
        UserError: If `path` is a whole stack, or names a page that its stack lacks.
    """
    require("tifffile", needed_by=path)  # a container installs it only for data that needs it
    import tifffile

    file = file_of(path)
    indices = _page_indices(file)
    if file == path and len(indices) > 1:
        raise UserError(
            f"{path} is a stack of {len(indices)} pages, where one image is needed. Name one "
            f"page, as in {page_name(str(path), 0)}, or save each page as a file."
        )
    if file != path and not (path.stem.isdecimal() and int(path.stem) < len(indices)):
        raise UserError(
            f"{file} has no page {path.stem}: its pages are 0 to {len(indices) - 1}. Give a stack "
            "of images and its labels the same number of pages."
        )
    with tifffile.TiffFile(file) as stack:
        yield stack.pages[indices[0 if file == path else int(path.stem)]]


def orientation_of(page: Any) -> int:
    """Return a page's orientation, as EXIF numbers it."""
    orientation = page.tags.valueof(_ORIENTATION, 1)
    return int(orientation) if orientation in range(1, 9) else 1


def holds_plain_values(page: Any) -> bool:
    """Return whether a page holds greys, RGB or bands, as opposed to a palette, inks or bits."""
    from tifffile import PHOTOMETRIC

    plain = page.photometric in (PHOTOMETRIC.MINISBLACK, PHOTOMETRIC.RGB)
    return bool(plain and np.min(page.bitspersample) >= 8)


def is_lossy(page: Any) -> bool:
    """Return whether a page is compressed as JPEG."""
    return getattr(page.compression, "name", "") in ("JPEG", "OJPEG", "JPEG_LOSSY", "ALT_JPEG")


def decode(page: Any) -> np.ndarray | None:
    """Return a page's H×W or H×W×C values as stored, or None if that needs imagecodecs."""
    from tifffile import TIFF

    if page.imagedepth > 1:
        raise ValueError(f"it is a volume of {page.imagedepth} slices in one page")
    if page.compression not in TIFF.DECOMPRESSORS or page.predictor not in TIFF.UNPREDICTORS:
        return None
    try:
        values = page.asarray(maxworkers=1)
    except (ImportError, NotImplementedError):  # as for packed 12-bit values
        return None
    return np.moveaxis(values, 0, -1) if page.axes.startswith("S") else values


def _page_indices(path: Path) -> tuple[int, ...]:
    """Return the place of each page among all the images in the file."""
    status = path.stat()
    return _list_pages(path.absolute(), (status.st_ino, status.st_size, status.st_mtime_ns))


@lru_cache(maxsize=1024)  # or else reading a stack would take the square of its length
def _list_pages(path: Path, version: tuple[int, ...]) -> tuple[int, ...]:
    import tifffile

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
