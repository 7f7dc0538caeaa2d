"""What images hold, in brief, and which of them are the same image.

Two files are the same image if their bytes are equal, or if one is the other saved again, in
another quality, format or size. A *look* tells the second: it is an image's mean grey level, and 15
sums over its thumbnail with random signs. Looks are about as far apart as their thumbnails, but
they are small enough to store in a checkpoint, and no picture can be made from one.
"""

import io
import os
import time
from contextlib import suppress
from hashlib import sha256, shake_128
from pathlib import Path
from typing import NamedTuple, cast
from zipfile import BadZipFile

import numpy as np
import torch
from appdirs import user_cache_dir
from PIL import ExifTags, Image, ImageOps

from unite.data.frames import Frames
from unite.data.scenes.blocks import Block
from unite.data.sources import FileSource, Source, source_at
from unite.data.sources.photos import as_rgb
from unite.data.workers import read_each
from unite.utils.atomic import replacing
from unite.utils.errors import RunError, UserError
from unite.utils.isolation import memo

SIDE = 16  # of a thumbnail
LOOK = 16  # numbers in a look. All are 0 where the look is not known

_ROW = np.dtype([("digest", "<u8"), ("look", "<i2", LOOK), ("thumbnail", "u1", SIDE**2)])
_SECONDS_WORTH_SAVING = 2
_LOOK_SIDE = 24
_FILLED_SIDE = 256  # to which an image with invalid pixels is shrunk before they are filled
_BITS = np.unpackbits(np.frombuffer(shake_128(b"look").digest(2 * _LOOK_SIDE**2), np.uint8))
_SIGNS = 2.0 * _BITS.reshape(LOOK, -1)[1:] - 1
# Resizing changes the outermost cells most, so they count for less.
_WEIGHTS = np.pad(np.ones((_LOOK_SIDE - 2,) * 2), 1, constant_values=0.2)
_STEPS = 100  # of a look's numbers, in one grey level
# Saving again moves a look by at most these grey levels, plus this share of the image's contrast.
_NOISE, _NOISE_BY_CONTRAST = 1.0, 0.07
_CROWD, _CLEAR = 4, 3  # an original is three times as near as the fourth nearest image
_NAMED = 0.2  # of that noise. Within it, the image that has the same name is taken
_N_COMPARED = 2**23  # pairs of looks at a time


class Contents(NamedTuple):
    """One row for each image."""

    digests: np.ndarray  # uint64, of the file's bytes, and so the same wherever it lies
    looks: np.ndarray
    thumbnails: np.ndarray  # N×256 grey levels


def contents_of(frames: Frames) -> Contents:
    """Read the images, except those that this call, or a slow earlier one, has read unchanged."""
    images = [
        cast(Block, frames.source(index)) if frames.has_blocks else frames.root / frames.name(index)
        for index in range(len(frames))
    ]
    keys, known = list(map(_key, images)), memo("image rows")
    if not all(key in known for key in keys):
        folder = _digest(os.fsencode((frames.root / frames.name(0)).parent))
        store = Path(user_cache_dir("unite"), "images", f"looks-{folder:016x}.npz")
        with suppress(OSError, ValueError, KeyError, BadZipFile), np.load(store) as saved:
            known.update(zip(saved["keys"].tolist(), map(bytes, saved["rows"]), strict=True))
        started = time.monotonic()
        new = {key: image for key, image in zip(keys, images, strict=True) if key not in known}
        known.update(zip(new, read_each(_row, [*new.values()], "looking for copies"), strict=True))
        if time.monotonic() - started > _SECONDS_WORTH_SAVING:
            with suppress(UserError, RunError), replacing(store) as partial:
                rows = np.stack([np.frombuffer(known[key], np.uint8) for key in keys])
                np.savez(partial, keys=np.array(keys, np.uint64), rows=rows)
    table = np.frombuffer(b"".join(known[key] for key in keys), _ROW)
    return Contents(table["digest"], table["look"], table["thumbnail"])


def nearest_looks(
    looks: np.ndarray, originals: np.ndarray, stems: np.ndarray, original_stems: np.ndarray
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Find the original that each look may be a copy of.

    Return its index or -1, the distance to it, and whether it is sure. It is not sure among many
    originals that look about as alike, as a fixed camera's do. An equal name counts as evidence.
    """
    index, distance = np.full(len(looks), -1), np.full(len(looks), np.inf)
    is_sure = np.zeros(len(looks), bool)
    queries, candidates = (_by_brightness(rows) for rows in (looks, originals))
    a, b = looks / _STEPS, originals[candidates] / _STEPS
    noise = _NOISE + _NOISE_BY_CONTRAST * np.linalg.norm(a[:, 1:], axis=1)
    step = max(_N_COMPARED // max(len(b), 1), 1)
    for part in (queries[start : start + step] for start in range(0, len(queries), step)):
        reach = _CLEAR * noise[part].max()
        low, high = b[:, 0].searchsorted([a[part[0], 0] - reach, a[part[-1], 0] + reach])
        if low == high:
            continue
        distances = torch.cdist(torch.from_numpy(a[part]), torch.from_numpy(b[low:high])).numpy()
        named = np.nonzero(stems[part, None] == original_stems[candidates[low:high]])
        distances[named] /= np.where(distances[named] < _NAMED * noise[part][named[0]], 100, 1)
        near, places = torch.from_numpy(distances).topk(min(_CROWD, high - low), largest=False)
        distance[part] = least = near[:, 0].numpy()
        index[part] = np.where(least <= noise[part], candidates[low + places[:, 0].numpy()], -1)
        is_sure[part] = (_CLEAR * least <= near[:, -1].numpy()) | (high - low < _CROWD)
    return index, distance, is_sure & (index >= 0)


def _by_brightness(looks: np.ndarray) -> np.ndarray:
    known = np.flatnonzero(looks.any(1))
    return known[looks[known, 0].argsort(kind="stable")]


def thumbnail(source: Source, side: int) -> np.ndarray:
    """Return a readable image, upright, as `side`×`side` grey levels."""
    return np.asarray(_in_grey(source)[0].resize((side, side), Image.Resampling.BILINEAR))


def _in_grey(source: Source, content: bytes = b"") -> tuple[Image.Image, Image.Image]:
    """Return the upright image in grey, and a small exact copy. `content` is the file's bytes."""
    box = None
    if is_jpeg := content[:2] == b"\xff\xd8":  # which decodes far faster at a smaller size
        image: Image.Image = Image.open(io.BytesIO(content), formats=["JPEG"])
        # The smaller size is rounded up, and `box` is the part of it that the image covers.
        box = (image.draft("L", (3 * SIDE, 3 * SIDE)) or (None, None))[1]
    else:
        raw, valid = source.decode_masked()
        image = as_rgb(raw, source, isinstance(raw, np.ndarray) or source.header.deep, valid)
        if valid is not None:
            image = _of_valid_pixels(image.convert("L"), valid, source)
    grey = image if image.mode == "L" else image.convert("L")
    small = grey.resize((3 * _LOOK_SIDE,) * 2, Image.Resampling.BILINEAR, box)
    if is_jpeg and image.getexif().get(ExifTags.Base.Orientation, 1) != 1:
        grey, small = map(ImageOps.exif_transpose, (grey, small))
    return grey, small


def _of_valid_pixels(grey: Image.Image, valid: np.ndarray, source: Source) -> Image.Image:
    """Crop an image to its valid pixels, and fill the gaps that remain from the nearest of those.

    With one colour in the gaps, any two tiles at the edge of a mosaic would look alike.
    """
    from scipy import ndimage  # which takes long to import

    alpha = Image.fromarray(valid).convert("L")
    if not (box := alpha.getbbox()):
        raise UserError(f"{source} has no valid pixel, so it cannot be compared. Remove it.")
    both = Image.merge("LA", (grey, alpha)).crop(box)
    both.thumbnail((_FILLED_SIDE,) * 2, Image.Resampling.BOX)  # in which a gap has no weight
    levels, weights = np.asarray(both).transpose(2, 0, 1)
    gaps = weights < weights.max() / 2
    nearest = ndimage.distance_transform_edt(gaps, return_distances=False, return_indices=True)
    return Image.fromarray(levels[tuple(nearest)])


def _look(small: Image.Image) -> np.ndarray:
    levels = np.asarray(small.convert("F").resize((_LOOK_SIDE,) * 2, Image.Resampling.BILINEAR))
    mean = np.average(levels, weights=_WEIGHTS)
    sums = _SIGNS @ (_WEIGHTS * (levels - mean)).ravel() / np.sqrt(_SIGNS.size)
    return (_STEPS * np.array([1 + mean, *sums])).round().clip(-(2**15), 2**15 - 1)


def _key(image: Path | Block) -> int:
    """Return a number that changes whenever the image may have."""
    if isinstance(image, Block):
        place = repr((image.name, image.window, image.filled, image.size))
        return _digest(os.fsencode(place) + image.scene.source.version())
    return _digest(os.fsencode(image) + source_at(image).version())


def _row(image: Path | Block) -> bytes:
    source = image if isinstance(image, Block) else source_at(image)
    content, row = b"", np.zeros((), _ROW)
    try:
        if isinstance(source, FileSource) and source.page is None:
            content = source.file.read_bytes()
        else:  # a page or a block is identified by its pixels, since its file may be very large
            content = b"page" + np.asarray(source.decode()).tobytes()
        grey, small = _in_grey(source, content)
        row["thumbnail"] = np.asarray(grey.resize((SIDE, SIDE), Image.Resampling.BILINEAR)).ravel()
        row["look"] = _look(small)
    except Exception:  # which is reported when the frame is read
        content += os.fsencode(image.name)
    row["digest"] = _digest(content)
    return row.tobytes()


def _digest(content: bytes) -> int:
    return int.from_bytes(sha256(content).digest()[:8], "little")
