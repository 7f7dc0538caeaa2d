"""Read masks that have a number for each object, and tell them from masks of classes."""

from collections.abc import Collection
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from PIL import Image

from unite.data.labels.kind import LabelKind
from unite.data.sources import FileSource
from unite.data.sources.arrays import one_channel
from unite.utils.errors import UserError

OBJECTS = "instances"  # the name of the label, and of its folder
VOC_VOID_COLOUR = (224, 224, 192)
AS_OBJECTS = (
    "looks like a mask of objects, with a number for each. If it is one, name its folder "
    f"{OBJECTS}, which needs no list of classes."
)

_PACK = np.array([1 << 16, 1 << 8, 1])
_LEAST_PIECE = 0.1  # of the area of its number's largest piece. A smaller one is a speck
_MOST_PASSES = 32  # over a mask's pixels, in counting its pieces
_STRAY_PIXELS = 3  # a colour with no more pixels than this may come from smoothing


@dataclass(frozen=True)
class ObjectMap(LabelKind):
    """Read H×W ids: 0 for the background, the objects from 1 with no gap, and −1 for void.

    In a file, 0 is the background, and negative numbers and NaN are void. In a file of colours,
    black or transparent is the background, and each other colour is an object.

    Args:
        classes: The names of the classes whose objects count. If empty, all do. `of_classes`
            applies them, since a file of objects does not tell their classes.
    """

    classes: tuple[str, ...] = ()
    invalid = np.array(-1, np.int32)

    def read(self, source: FileSource) -> np.ndarray:
        return renumbered(stored_numbers(source))

    def doubt(self, stored: np.ndarray) -> str | None:
        n_numbers, n_pieces = count_pieces(stored)
        if n_pieces >= max(2 * n_numbers, n_numbers + 4):
            return (
                "separate regions count as one object, as if the label were of classes. Give each "
                "object a number or an annotation of its own, or put masks of classes in seg/"
            )
        return None


class Pieces(NamedTuple):
    """These count a mask's different numbers above 0, and the separate regions that they form."""

    n_numbers: int
    n_pieces: int


def count_pieces(numbers: np.ndarray) -> Pieces:
    """Count a mask's numbers and their regions. Specks beside a larger region are left out.

    If many numbers lie all over the mask, as in a photo, only the first of them are counted.
    """
    from scipy import ndimage  # which takes long to import

    ids, counts, n_searched = renumbered(numbers), [], 0
    for number, box in enumerate(ndimage.find_objects(ids), start=1):
        pieces, _ = ndimage.label(ids[box] == number, np.ones((3, 3)))
        areas = np.bincount(pieces.ravel())[1:]
        counts.append(int(np.count_nonzero(areas >= _LEAST_PIECE * areas.max())))
        n_searched += pieces.size
        if n_searched > _MOST_PASSES * ids.size:
            break
    return Pieces(len(counts), sum(counts))


def looks_like_objects(numbers: np.ndarray) -> bool:
    """Return whether a mask has several numbers, each of which is about one region.

    A few numbers must also count up from 1, which tells them from grey levels that show classes.
    """
    if numbers.dtype.kind == "f" and not (np.isfinite(numbers).all() and (numbers % 1 == 0).all()):
        return False
    n_numbers, n_pieces = count_pieces(numbers)
    is_numbered = n_numbers >= 8 or 2 <= n_numbers == numbers.max()
    return bool(is_numbered) and n_pieces <= 1.25 * n_numbers


def renumbered(numbers: np.ndarray) -> np.ndarray:
    """Return int32 ids that count from 1 with no gap, in order. Negative numbers become −1."""
    numbers = _signed(numbers).clip(min=-1)
    if (greatest := max(int(numbers.max()), 0)) > numbers.size + 2**16:  # too large for a table
        return np.union1d(numbers, [-1, 0]).searchsorted(numbers).astype(np.int32) - 1
    is_present = np.zeros(greatest + 2, bool)  # whose last entry is for −1
    is_present[numbers], is_present[0] = True, False
    table = is_present.cumsum(dtype=np.int32)
    table[-1] = -1
    return table[numbers]


def _signed(values: np.ndarray) -> np.ndarray:
    """Return whole numbers as int32 if their type fits in that, or else as int64."""
    if values.dtype == bool:  # Pillow's true is 255
        values = values > 0
    return values.astype(np.int32 if np.can_cast(values.dtype, np.int32) else np.int64, copy=False)


def of_classes(
    ids: np.ndarray, classes: np.ndarray, countable: Collection[int], void: int
) -> np.ndarray:
    """Keep the objects of the countable classes.

    An object becomes background if most of its labelled pixels have other classes. A pixel of a
    countable class that is in no object is void, since it is in one that nobody has outlined.

    Args:
        ids: The objects of all classes.
        classes: The segmentation of the same image.
        countable: The indices of the classes whose objects count.
        void: The segmentation's value for an unlabelled pixel.
    """
    counts, inside = np.isin(classes, list(countable)), ids > 0
    is_other = ~counts & (classes != void)
    votes = np.bincount(ids[inside], counts[inside].astype(int) - is_other[inside], minlength=1)
    kept = np.where(inside & (votes < 0)[ids], 0, ids)
    kept[is_other & (ids < 0)] = 0
    kept[counts & (kept == 0)] = -1
    return renumbered(kept)


def stored_numbers(source: FileSource) -> np.ndarray:
    """Return a file's number for each pixel, with 0 for the background and −1 for void."""
    stored, valid = source.stored_masked()
    if isinstance(stored, Image.Image) and stored.mode == "P":
        numbers = _of_palette(stored)
    else:
        numbers = _of_pixels(np.asarray(stored), valid, source)
    # Tools often mark the background as no-data.
    return numbers if valid is None else np.where(valid | (numbers == 0), numbers, -1)


def _of_palette(image: Image.Image) -> np.ndarray:
    """Return a picture's indices. Programs that shrink PNG files may move black from index 0."""
    indices, table = np.asarray(image), np.arange(256)
    colours = np.full((256, 3), -1)
    palette = np.reshape(image.getpalette() or [], (-1, 3))
    colours[: len(palette)] = palette
    is_black = ~colours.any(1) & (np.array(image.histogram()) > 0)
    if colours[0].any() and is_black.any():
        table = np.where(is_black, 0, table + 1)
    table[(colours == VOC_VOID_COLOUR).all(1)] = -1
    return table[indices]


def _of_pixels(pixels: np.ndarray, valid: np.ndarray | None, source: FileSource) -> np.ndarray:
    if pixels.shape[2:] in ((2,), (4,)) and pixels[..., -1].any():
        if not pixels[..., :-1].any() and not pixels[..., -1].all():
            raise UserError(
                f"{source} has its shapes only in its transparency. Flatten it to grey."
            )
        pixels = pixels * (pixels[..., -1:] > 0)
    if (values := one_channel(pixels)) is None:
        if pixels.dtype == np.uint8 and pixels.shape[2:] in ((3,), (4,)):
            return _of_colours(pixels[..., :3], source)
        raise UserError(
            f"{source} has the shape {pixels.shape}. Save it as H×W, with a number for each object."
        )
    if values.dtype.kind == "f":
        is_number = np.isfinite(values) & (values >= 0) & (True if valid is None else valid)
        values = np.where(is_number | (values == 0), values, -1)
        if (values % 1).any():
            raise UserError(
                f"{source} holds {values[values % 1 > 0][0]:g}, which is no object's number. Save "
                "whole numbers, and resize masks only by nearest neighbour."
            )
    return _signed(values)


def _of_colours(pixels: np.ndarray, source: FileSource) -> np.ndarray:
    numbers = pixels @ _PACK
    colours, areas = np.unique(numbers, return_counts=True)
    remedy = "Save it with a number for each object, and 0 for the background"
    if colours[areas.argmax()] == 255 * _PACK.sum():
        raise UserError(f"{source} is mostly white, which may be an object or none. {remedy}.")
    if np.count_nonzero(areas <= _STRAY_PIXELS) > max(len(areas) / 2, 8):
        raise UserError(
            f"{source} has {len(areas):,} colours, most of them on a pixel or two, as a smoothed "
            f"picture has. {remedy}."
        )
    return np.where(numbers == VOC_VOID_COLOUR @ _PACK, -1, numbers)
