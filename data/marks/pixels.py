"""Mark predicted PNGs, arrays and GeoTIFFs, and check those marks."""

import struct
import warnings
from pathlib import Path
from zlib import crc32

import numpy as np
from PIL import Image
from tifffile import TiffFile

from unite.data.marks.checksums import MARK, Rows, as_text, stated_in
from unite.utils.files import optional

NOT_YET = as_text(0)  # holds the place of a GeoTIFF's checksum

_START = 2**16  # bytes of a PNG, which hold its palette and its comment
_PNG_HEADER = 33  # bytes
# A mask's mark is three unused colours of its palette, which more editors keep than a comment.
_IN_PALETTE, _SIGN = slice(3 * 252, 3 * 255), b"unite"
_BLACK = bytes(9)
# An array has no room for a checksum. Its mark is a padded header, which no saving keeps.
_ARRAY_START, _ARRAY_HEADER = b"\x93NUMPY\x01\x00", 19 * 64 - 10
_MARKED_ARRAY = _ARRAY_START + struct.pack("<H", _ARRAY_HEADER)
_GDAL_METADATA = 42112  # the TIFF tag
_STRIP_ROWS = 256


def mark(path: Path) -> None:
    """Mark a task's PNG or array, which has just been written. Other files stay as they are."""
    if path.suffix == ".png":
        path.write_bytes(_marked_png(path))
    elif path.suffix == ".npy" and (content := path.read_bytes()).startswith(_ARRAY_START):
        header, _, values = content[len(_MARKED_ARRAY) :].partition(b"\n")
        if len(header) < _ARRAY_HEADER:
            path.write_bytes(_MARKED_ARRAY + header.ljust(_ARRAY_HEADER - 1) + b"\n" + values)


def mark_tiff(path: Path, checksum: str) -> None:
    """Put the checksum in place of NOT_YET. GDAL would move the tags, and crash on a full disk."""
    with TiffFile(path, mode="r+") as file:
        tag = file.pages.first.tags[_GDAL_METADATA]
        item = f'"{MARK}">{NOT_YET}'.encode()
        file.filehandle.seek(tag.valueoffset)
        end = file.filehandle.read(tag.count).index(item) + len(item)
        file.filehandle.seek(tag.valueoffset + end - len(NOT_YET))
        file.filehandle.write(checksum.encode())


def _marked_png(path: Path) -> bytes:
    content = path.read_bytes()
    with Image.open(path) as image:
        checksum, palette = _checksum(image), bytearray(image.getpalette() or ())
    if palette[_IN_PALETTE] == _BLACK:
        plain = _chunk(b"PLTE", bytes(palette))
        palette[_IN_PALETTE] = _SIGN + checksum.to_bytes(4, "big")
        return content.replace(plain, _chunk(b"PLTE", bytes(palette)), 1)
    comment = _chunk(b"tEXt", f"Comment\0{MARK}={as_text(checksum)}".encode())
    return content[:_PNG_HEADER] + comment + content[_PNG_HEADER:]


def _chunk(kind: bytes, content: bytes) -> bytes:
    length, checksum = struct.pack(">I", len(content)), struct.pack(">I", crc32(kind + content))
    return length + kind + content + checksum


def _checksum(image: Image.Image) -> int:
    return crc32(image.tobytes())


def palette_without_mark(image: Image.Image) -> bytes:
    """Return an image's palette, as the red, green and blue of one colour after another."""
    palette = bytearray(image.getpalette() or ())
    if palette[_IN_PALETTE].startswith(_SIGN):
        palette[_IN_PALETTE] = _BLACK
    return bytes(palette)


def check_png(path: Path) -> bool | None:
    with path.open("rb") as file:
        if _SIGN not in (start := file.read(_START)):  # which also begins the comment
            return None
    with Image.open(path) as image:
        checksum, palette = _checksum(image), bytes(image.getpalette() or ())
    if palette[_IN_PALETTE].startswith(_SIGN):
        return palette[_IN_PALETTE] == _SIGN + checksum.to_bytes(4, "big")
    return stated == as_text(checksum) if (stated := stated_in(start)) else None


def check_array(path: Path) -> bool | None:
    with path.open("rb") as file:
        return file.read(len(_MARKED_ARRAY)) == _MARKED_ARRAY or None


def check_tiff(path: Path) -> bool | None:
    with TiffFile(path) as file:
        stated = stated_in(str(file.pages.first.tags.valueof(_GDAL_METADATA)).encode())
    if not stated:
        return None
    rasterio = optional("rasterio", path)
    warnings.simplefilter("ignore", rasterio.errors.NotGeoreferencedWarning)
    with rasterio.open(path) as raster:
        rows = Rows(raster.height)
        for top in range(0, raster.height, _STRIP_ROWS):
            window = (top, min(top + _STRIP_ROWS, raster.height)), (0, raster.width)
            rows.add(top, np.moveaxis(raster.read(window=window), 0, 2))
    return rows.checksum == stated


def save_without_mark(path: Path, new_path: Path) -> None:
    """Save the values of a PNG or of an array again."""
    if path.suffix.lower() == ".npy":
        with new_path.open("wb") as file:
            return np.save(file, np.load(path))
    with Image.open(path) as image:
        if image.mode == "P":
            image.putpalette(palette_without_mark(image))
        image.save(new_path)
