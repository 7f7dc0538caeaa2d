"""Reading images, arrays and text, with errors that name the file."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import numpy as np
from PIL import Image, ImageOps

from utils.errors import UserError

IMAGE_SUFFIXES = frozenset({".jpg", ".jpeg", ".png", ".bmp", ".tif", ".tiff", ".webp", ".ppm"})


@contextmanager
def _reading(path: Path, kind: str) -> Iterator[None]:
    try:
        yield
    except FileNotFoundError:
        raise UserError(f"{path} does not exist. Check the path, or restore the file.") from None
    except (OSError, ValueError, EOFError, SyntaxError, Image.DecompressionBombError) as error:
        raise UserError(f"{path} cannot be read as {kind} ({error}). Replace the file.") from None


def read_text(path: Path) -> str:
    with _reading(path, "UTF-8 text"):
        return path.read_text(encoding="utf-8-sig")


def read_array(path: Path) -> np.ndarray:
    with _reading(path, "a NumPy array"), path.open("rb") as file:
        return np.lib.format.read_array(file, allow_pickle=False)


def read_picture(path: Path) -> Image.Image:
    """The file's pixels in their own mode, upright as a viewer shows them."""
    with _reading(path, "an image"), Image.open(path) as image:
        ImageOps.exif_transpose(image, in_place=True)
        image.load()
        return image


def read_rgb(path: Path) -> Image.Image:
    image = read_picture(path)
    if image.mode.startswith("I"):  # 16-bit grey, which Pillow would clip at 255
        image = Image.fromarray((np.asarray(image) / 257).round().astype(np.uint8))
    return image.convert("RGB")
