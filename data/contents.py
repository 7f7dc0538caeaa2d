"""What images hold, in brief: a digest that identifies each, and a thumbnail to compare it by."""

import io
import os
import time
from collections.abc import Sequence
from contextlib import suppress
from hashlib import sha256
from pathlib import Path
from typing import Any, NamedTuple
from zipfile import BadZipFile

import numpy as np
import torch
from appdirs import user_cache_dir
from PIL import Image, ImageOps
from torch.utils.data import DataLoader

from unite.data.photos import (
    Header,
    as_rgb,
    file_version,
    header_of,
    note_header,
    read_header,
    read_raw,
)
from unite.data.tiff import file_of
from unite.utils.atomic import replacing
from unite.utils.errors import RunError, UserError
from unite.utils.isolation import cached_for_the_call
from unite.utils.progress import track

SIDE = 16  # of a thumbnail

_ROW = 8 + 1 + SIDE**2  # bytes: the digest, whether the image could be read, and the thumbnail
_CHUNK = 64  # images that one process reads at a time
_MOST_WORKERS = 8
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
    # Processes, since a small image's time is spent in Python, which threads cannot share.
    loader: Any = DataLoader(
        [path for _, path in new],  # type: ignore[arg-type]
        _CHUNK,
        num_workers=min(os.cpu_count() or 1, _MOST_WORKERS, len(new) // (2 * _CHUNK)),
        collate_fn=_rows_and_headers,
        generator=torch.Generator(),  # so that it draws nothing from the run's
    )
    results = (result for chunk in loader for result in chunk)
    for (key, path), (row, header) in zip(
        track(new, "looking for copies", "image"), results, strict=True
    ):
        known[key] = row
        if header:
            note_header(path, header)
    rows = np.frombuffer(b"".join(known[key] for key in keys), np.uint8).reshape(-1, _ROW)
    if time.monotonic() - started > _SECONDS_WORTH_SAVING:
        with suppress(UserError, RunError), replacing(store) as partial:
            np.savez(partial, keys=np.array(keys, np.uint64), rows=rows)
    return Contents(rows[:, :8].copy().view("<u8")[:, 0], rows[:, 8] > 0, rows[:, 9:])


def thumbnail(path: Path, side: int) -> np.ndarray | None:
    """Return the upright image as `side`×`side` grey levels, or None if it cannot be read."""
    return _glance(path, side)[0]


def _glance(path: Path, side: int, content: bytes = b"") -> tuple[np.ndarray | None, Header | None]:
    """Return `thumbnail`, and the image's header if that came at no cost."""
    header = None
    try:
        if content[:2] == b"\xff\xd8":  # a JPEG, which decodes far faster at a smaller size
            image: Image.Image = Image.open(io.BytesIO(content), formats=["JPEG"])
            header = header_of(image)
            image.draft("L", (3 * side, 3 * side))
            if header.orientation != 1:
                ImageOps.exif_transpose(image, in_place=True)
        else:
            raw = read_raw(path)
            is_deep = isinstance(raw, np.ndarray) or read_header(path).deep
            image = as_rgb(raw, path, stretch=is_deep)
        grey = image if image.mode == "L" else image.convert("L")
        return np.asarray(grey.resize((side, side), Image.Resampling.BILINEAR)), header
    except Exception:  # which is reported when the frame is read
        return None, None


@cached_for_the_call
def _known() -> dict[int, bytes]:
    return {}


def _key(path: Path) -> int:
    """Return a number that changes whenever the file may have."""
    return int.from_bytes(_digest(os.fsencode(path) + file_version(path)), "little")


def _rows_and_headers(paths: Sequence[Path]) -> list[tuple[bytes, Header | None]]:
    return list(map(_row_and_header, paths))


def _row_and_header(path: Path) -> tuple[bytes, Header | None]:
    content = b""
    if file_of(path) == path:
        with suppress(OSError):
            content = path.read_bytes()
    else:  # a page is identified by its pixels, since its stack may be very large
        with suppress(UserError):
            content = b"page" + np.asarray(read_raw(path)).tobytes()
    small, header = _glance(path, SIDE, content)
    if small is None:
        return _digest(content + os.fsencode(path.name)) + bytes(1 + SIDE**2), None
    return _digest(content) + b"\1" + small.tobytes(), header


def _digest(content: bytes) -> bytes:
    return sha256(content).digest()[:8]
