"""Read images, arrays and text, with errors that name the file."""

import os
import warnings
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from importlib import import_module
from math import inf
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image, ImageOps

from unite.utils.errors import UserError
from unite.utils.extras import require

MAX_PIXELS = 120_000_000
IMAGE_SUFFIXES = frozenset(
    ".avif .bmp .gif .jfif .jpeg .jpg .pfm .pgm .png .ppm .tif .tiff .webp .exr .heic .heif".split()  # noqa: SIM905
)
LABEL_SUFFIXES = IMAGE_SUFFIXES | {".npy", ".npz"}  # .npz is here to be refused, not overlooked
READERS = {".exr": "OpenEXR", ".heic": "pillow-heif", ".heif": "pillow-heif"}  # optional packages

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


@contextmanager
def open_picture(path: Path) -> Iterator[Image.Image]:
    """Open an image file and check its size, without decoding it."""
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
    with open_picture(path) as image:
        if exact and _is_lossy(image, path):
            raise UserError(
                f"{path} is a lossy {image.format}, which blurs its values. Export it again as PNG."
            )
        if exact and len(image.getbands()) > 1 and ";16" in str(getattr(image, "tile", "")):
            raise UserError(f"{path} has several 16-bit channels. Save it with one channel.")
        ImageOps.exif_transpose(image, in_place=True)
        image.load()
        return image


def read_channels(path: Path) -> np.ndarray:
    """Return H×W×3 values from a picture, or from an array with its channels first or last."""
    if is_array(path):
        values = read_array(path)
        if values.ndim == 3 and values.shape[0] == 3 and values.shape[2] > 4:
            values = values.transpose(1, 2, 0)
    else:
        image = read_picture(path)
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


def _too_large(path: Path) -> UserError:
    return UserError(f"{path} has over {MAX_PIXELS // 10**6} megapixels. Shrink it, or cut it up.")
