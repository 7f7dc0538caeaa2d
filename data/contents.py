"""What images hold, in brief: a digest that identifies each, and a thumbnail to compare it by."""

import io
import os
import time
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from hashlib import sha256
from pathlib import Path
from typing import NamedTuple
from zipfile import BadZipFile

import numpy as np
from appdirs import user_cache_dir
from PIL import Image, ImageOps

from unite.data.photos import as_rgb, file_version, note_header, read_header, read_raw
from unite.data.tiff import file_of
from unite.utils.atomic import replacing
from unite.utils.errors import RunError, UserError
from unite.utils.isolation import cached_for_the_call
from unite.utils.progress import track

SIDE = 16  # of a thumbnail

_ROW = 8 + 1 + SIDE**2  # bytes: the digest, whether the image could be read, and the thumbnail
_CHUNK = 64  # images that one thread reads at a time
_SECONDS_WORTH_SAVING = 2


class Contents(NamedTuple):
    """One row for each image."""

    digests: np.ndarray  # uint64, of the file's bytes, and so the same wherever it lies
    readable: np.ndarray
    thumbnails: np.ndarray  # N×256 grey levels


def contents_of(paths: Sequence[Path]) -> Contents:
    """Read the images, except those that this call, or a slow earlier one, has read unchanged."""
    keys, known = list(map(_key, paths)), _known()
    folder = _digest(os.fsencode(paths[0].parent)).hex()
    store = Path(user_cache_dir("unite"), "images", f"{folder}.npz")
    if not all(key in known for key in keys):
        with suppress(OSError, ValueError, KeyError, BadZipFile), np.load(store) as saved:
            known.update(zip(saved["keys"].tolist(), map(bytes, saved["rows"]), strict=True))
    started = time.monotonic()
    new = [(key, path) for key, path in zip(keys, paths, strict=True) if key not in known]
    chunks = [new[start : start + _CHUNK] for start in range(0, len(new), _CHUNK)]
    with ThreadPoolExecutor(min(os.cpu_count() or 1, 8)) as pool:
        results = pool.map(lambda chunk: {key: _row(path) for key, path in chunk}, chunks)
        for _ in track(chunks, "looking for copies", "step"):
            known.update(next(results))
    rows = np.frombuffer(b"".join(known[key] for key in keys), np.uint8).reshape(-1, _ROW)
    if time.monotonic() - started > _SECONDS_WORTH_SAVING:
        with suppress(UserError, RunError), replacing(store) as partial:
            np.savez(partial, keys=np.array(keys, np.uint64), rows=rows)
    return Contents(rows[:, :8].copy().view("<u8")[:, 0], rows[:, 8] > 0, rows[:, 9:])


def thumbnail(path: Path, side: int, content: bytes = b"") -> np.ndarray | None:
    """Return the upright image as `side`×`side` grey levels, or None if it cannot be read."""
    try:
        if content[:2] == b"\xff\xd8":  # a JPEG, which decodes far faster at a smaller size
            image: Image.Image = Image.open(io.BytesIO(content), formats=["JPEG"])
            note_header(path, image)
            image.draft("L", (3 * side, 3 * side))
            ImageOps.exif_transpose(image, in_place=True)
        else:
            raw = read_raw(path)
            is_deep = isinstance(raw, np.ndarray) or read_header(path).deep
            image = as_rgb(raw, path, stretch=is_deep)
        grey = image if image.mode == "L" else image.convert("L")
        return np.asarray(grey.resize((side, side), Image.Resampling.BILINEAR))
    except Exception:  # which is reported when the frame is read
        return None


@cached_for_the_call
def _known() -> dict[int, bytes]:
    return {}


def _key(path: Path) -> int:
    """Return a number that changes whenever the file may have."""
    return int.from_bytes(_digest(os.fsencode(path) + file_version(path)), "little")


def _row(path: Path) -> bytes:
    content = b""
    if file_of(path) == path:
        with suppress(OSError):
            content = path.read_bytes()
    else:  # a page is identified by its pixels, since its stack may be very large
        with suppress(UserError):
            content = b"page" + np.asarray(read_raw(path)).tobytes()
    small = thumbnail(path, SIDE, content)
    if small is None:
        return _digest(content + os.fsencode(path.name)) + bytes(1 + SIDE**2)
    return _digest(content) + b"\1" + small.tobytes()


def _digest(content: bytes) -> bytes:
    return sha256(content).digest()[:8]
