"""Reading images, arrays and text, with errors that name the file."""

import os
import warnings
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from pathlib import Path

import numpy as np
from PIL import Image, ImageOps

from unite.utils.errors import UserError

MAX_PIXELS = 120_000_000
# Pillow cannot open the last three. They count so that such a photo is refused, not overlooked.
IMAGE_SUFFIXES = frozenset(
    ".avif .bmp .gif .jfif .jpeg .jpg .pfm .pgm .png .ppm .tif .tiff .webp .exr .heic .heif".split()  # noqa: SIM905
)


@contextmanager
def reading(path: Path, kind: str, remedy: str = "Replace the file") -> Iterator[None]:
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore", Image.DecompressionBombWarning)  # MAX_PIXELS rules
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
        raise UserError(f"{path} cannot be read as {kind} ({error}). {remedy}.") from None


def files_under(folder: Path, suffixes: Collection[str]) -> Iterator[str]:
    """Relative paths at any depth, in order. Links are followed; hidden names are left out."""
    seen = set()
    for parent, folders, names in os.walk(folder, onerror=refuse_unlistable, followlinks=True):
        seen.add(real := os.path.realpath(parent))
        folders[:] = sorted(
            name
            for name in folders
            if not name.startswith(".") and os.path.realpath(f"{real}/{name}") not in seen
        )
        prefix = f"{Path(parent).relative_to(folder).as_posix()}/".removeprefix("./")
        for name in sorted(names):
            if not name.startswith(".") and os.path.splitext(name)[1].lower() in suffixes:
                yield prefix + name


def read_text(path: Path, limit: int = -1) -> str:
    """At most `limit` characters, with every line ending as a newline."""
    with reading(path, "UTF-8 text", "Save it as UTF-8"), path.open(encoding="utf-8-sig") as file:
        return file.read(limit)


def read_lines(path: Path) -> dict[int, str]:
    """The lines that are not blank, stripped, by their numbers."""
    lines = enumerate(read_text(path).split("\n"), start=1)
    return {number: line.strip() for number, line in lines if line.strip()}


def is_array(path: Path) -> bool:
    return path.suffix.lower() == ".npy"


def read_array(path: Path) -> np.ndarray:
    with reading(path, "a NumPy array of numbers", "Write it again with numpy.save"):
        mapped = np.lib.format.open_memmap(path, mode="r")  # reads the header; never unpickles
        if mapped.dtype.kind not in "biuf":
            raise ValueError(f"it holds {mapped.dtype}")
        if np.prod(sorted(mapped.shape)[-2:]) > MAX_PIXELS or mapped.size > 4 * MAX_PIXELS:
            raise _too_large(path)
        return np.array(mapped, mapped.dtype.newbyteorder("="), order="C")


def read_picture(path: Path, exact: bool = False) -> Image.Image:
    """The file's pixels in their own mode, upright as a viewer shows them.

    `exact` refuses a file whose values would not come back as they were saved.
    """
    with reading(path, "an image", "Save it again as PNG"), Image.open(path) as image:
        if image.width * image.height > MAX_PIXELS:
            raise _too_large(path)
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
    """H×W×3 values from a picture, or from an array with its channels first or last."""
    if is_array(path):
        values = read_array(path)
        if values.ndim == 3 and values.shape[0] == 3 and values.shape[2] > 4:
            values = values.transpose(1, 2, 0)
    else:
        image = read_picture(path)
        values = np.asarray(image.convert("RGBA") if image.mode == "P" else image)
    return _three_channels(values, path)


def _three_channels(values: np.ndarray, path: Path) -> np.ndarray:
    if (
        values.shape[2:] not in ((3,), (4,))
        or not values.size
        or not (values.dtype == "B" or values.dtype.kind == "f")
    ):
        raise UserError(
            f"{path} holds {values.dtype} of shape {values.shape}. "
            "Save it as 8-bit RGB, or as H×W×3 floats."
        )
    return values[..., :3]


def one_channel(values: np.ndarray) -> np.ndarray | None:
    """H×W values from one channel, or from equal ones with any alpha dropped; else None."""
    if values.ndim == 3 and values.shape[0] == 1 and values.shape[2] > 4:
        values = values[0]
    if values.ndim == 3 and 1 <= values.shape[2] <= 4:
        if values.shape[2] > 2 and (values[..., 1:3] != values[..., :1]).any():
            return None
        values = values[..., 0]
    return values if values.ndim == 2 and values.size else None


def read_rgb(path: Path) -> Image.Image:
    return as_rgb(read_channels(path) if is_array(path) else read_picture(path), path)


def as_rgb(image: Image.Image | np.ndarray, path: Path) -> Image.Image:
    """Floats may span 0..1 or 0..255. `path` names the image in errors."""
    if isinstance(image, np.ndarray):
        values = _three_channels(image, path)
    elif image.mode.startswith(("I", "F")):  # Pillow would clip these
        values = np.asarray(image)
    else:
        with reading(path, "an RGB image", "Save it again as PNG"):
            image = image.convert("RGBA") if "transparency" in image.info else image
            return image if image.mode == "RGB" else image.convert("RGB")
    if values.dtype != np.uint8:
        low, high = values.min(), values.max()
        white = 65535 if values.dtype.kind != "f" else 1 if high < 1.1 else 255
        if not -0.1 * white < low <= high < 1.1 * white:  # resampling may overshoot a little
            raise UserError(f"{path} holds values from {low} to {high}. Save it as 8-bit RGB.")
        values = (values * np.float32(255 / white)).round().clip(0, 255).astype(np.uint8)
    return Image.fromarray(values).convert("RGB")


def _is_lossy(image: Image.Image, path: Path) -> bool:
    if image.format == "WEBP":
        return b"VP8L" not in path.read_bytes()  # the lossless chunk's name
    return image.format in ("JPEG", "MPO", "AVIF") or image.info.get("compression") == "jpeg"


def refuse_unlistable(error: Exception) -> None:
    """A folder that is absent is only empty."""
    if isinstance(error, OSError) and not isinstance(error, FileNotFoundError | NotADirectoryError):
        raise UserError(f"{error.filename} cannot be listed: {error.strerror}. Make it readable.")


def _too_large(path: Path) -> UserError:
    return UserError(f"{path} has over {MAX_PIXELS // 10**6} megapixels. Shrink it, or cut it up.")
