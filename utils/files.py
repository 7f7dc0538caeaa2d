"""Find files and read text, with errors that name the file."""

import os
import warnings
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from hashlib import sha256
from importlib import import_module
from math import inf
from pathlib import Path
from typing import Any

from PIL import Image

from unite.utils.errors import UserError
from unite.utils.extras import require
from unite.utils.parts import place_in_plugin

MAX_PIXELS = 120_000_000
TIFF_SUFFIXES = (".tif", ".tiff", ".svs")
# GDAL's drivers for other rasters. A folder is not searched for .vrt, since it may hold the tiles.
RASTER_DRIVERS = {".jp2": "JP2OpenJPEG", ".vrt": "VRT"}
IMAGE_SUFFIXES = frozenset(
    ".avif .bmp .gif .jfif .jp2 .jpeg .jpg .pfm .pgm .png .ppm .webp .exr .heic .heif".split()  # noqa: SIM905
).union(TIFF_SUFFIXES)
LABEL_SUFFIXES = IMAGE_SUFFIXES | {".npy", ".npz"}  # .npz is here to be refused, not overlooked
VIDEO_SUFFIXES = frozenset(
    ".264 .265 .3g2 .3gp .asf .avi .divx .dv .f4v .flv .h264 .h265 .hevc .ivf .m2t .m2ts "  # noqa: SIM905
    ".m2v .m4v .mjpeg .mjpg .mkv .mov .mp4 .mpe .mpeg .mpg .mts .mxf .ogv .qt .ts .vob .webm "
    ".wmv .y4m".split()
)


@contextmanager
def reading(path: Path | str, kind: str, remedy: str = "Replace the file") -> Iterator[None]:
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
        raise too_large(path) from None
    except Exception as error:  # decoders raise a dozen kinds for a damaged file
        reason = f"it has no {error}" if isinstance(error, KeyError) else error
        if place := place_in_plugin(error):
            remedy = f"The {type(error).__name__} arose in {place}. Correct that code, or the file"
        raise UserError(f"{path} cannot be read as {kind} ({reason}). {remedy}.") from None


def files_under(
    folder: Path, suffixes: Collection[str] | None, depth: float = inf
) -> Iterator[str]:
    """Yield the relative paths with these suffixes, or any. Follow links; skip hidden names."""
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
            fits = suffixes is None or os.path.splitext(name)[1].lower() in suffixes
            if fits and not name.startswith("."):
                yield prefix + name


def read_text(path: Path, limit: int = -1) -> str:
    """Return at most `limit` characters of the file, with every line ending as a newline."""
    with reading(path, "UTF-8 text", "Save it as UTF-8"), path.open(encoding="utf-8-sig") as file:
        return file.read(limit)


def sha256_of(path: Path) -> str:
    """Return the hash of a file's bytes in hexadecimal, without holding them all in memory."""
    digest = sha256()
    with path.open("rb") as file:
        while block := file.read(2**20):
            digest.update(block)
    return digest.hexdigest()


def read_lines(path: Path) -> dict[int, str]:
    """Return the stripped lines that are not blank, by line number."""
    lines = enumerate(read_text(path).split("\n"), start=1)
    return {number: line.strip() for number, line in lines if line.strip()}


def optional(module: str, path: object) -> Any:
    """Import the optional package that reads the file `path`."""
    require(module, needed_by=path)
    return import_module(module)


def refuse_unlistable(error: Exception) -> None:
    """Raise a UserError for a folder that cannot be listed. A missing folder counts as empty."""
    if isinstance(error, OSError) and not isinstance(error, FileNotFoundError | NotADirectoryError):
        raise UserError(f"{error.filename} cannot be listed: {error.strerror}. Make it readable.")


def too_large(path: object) -> UserError:
    """Return the error for an image of more than MAX_PIXELS."""
    return UserError(
        f"{path} has over {MAX_PIXELS // 10**6} megapixels, and would have to be read whole. "
        "Shrink it, or cut it up. A map or a scan is read in windows if it is a TIFF."
    )


def read_stems(root: Path, name: str) -> list[str]:
    """Return the stems in the file that lists a split's frames, each once."""
    if not (root / name).is_file():
        raise UserError(
            f"{root / name} does not exist. DATASET_DIR must be the folder that holds {name}."
        )
    if not (stems := list(dict.fromkeys(read_lines(root / name).values()))):
        raise UserError(f"{root / name} is empty. It needs a line with each image's stem.")
    return stems
