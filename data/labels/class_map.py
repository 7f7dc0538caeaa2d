"""Read masks of class indices."""

from collections.abc import Collection
from dataclasses import dataclass, replace
from functools import cache, cached_property
from pathlib import Path
from typing import NamedTuple

import numpy as np
from PIL import Image

from unite.data.labels.kind import LabelKind
from unite.data.labels.object_map import AS_OBJECTS, looks_like_objects
from unite.data.marks.pixels import palette_without_mark
from unite.data.sources import FileSource
from unite.data.sources.arrays import one_channel
from unite.data.sources.source import Raw
from unite.utils.errors import UserError
from unite.utils.logs import log

VOID = 255  # a decoded class map's invalid pixels, whatever the files use
MAX_CLASSES = 4096

_WIDE_VOID = 2**15 - 1  # replaces VOID for over 255 classes; torch cannot compute on uint16
_WRONG = 2**15
_MOST_COLOURS = 256  # a mask with more was smoothed


class InColoursError(UserError):
    """A mask is in colours, and nothing says which class each colour is."""


class Palette(NamedTuple):
    """A palette holds the colour of each index of one mask file."""

    path: Path
    colours: tuple[tuple[int, ...], ...]


def palette_of(image: Image.Image, path: Path) -> Palette:
    """Return the palette of an image of the mode P, which was read from `path`."""
    channels = palette_without_mark(image)
    return Palette(path, tuple(zip(channels[::3], channels[1::3], channels[2::3], strict=True)))


def colours_remedy(colours: Collection[tuple[int, ...]]) -> str:
    """Return the advice to list these colours, with the setting ready to paste."""
    if len(colours) > _MOST_COLOURS:
        return (
            f"There are over {_MOST_COLOURS} colours. Export the masks without smoothing, and "
            "give each class's colour in LABELS.COLORS."
        )
    return (
        f"Set 'LABELS.COLORS={[list(colour) for colour in sorted(colours)]}', with the colours "
        "put in the order of the classes. Or save masks with one class index a pixel."
    )


@cache  # once for a folder of masks
def _warn_of_no_data(folder: Path, value: float, number: int) -> None:
    log.warning(
        "A mask in %s declares %g as its no-data value, but that is also class %d, and is read as "
        "the class. If such pixels have no label, set IGNORE_LABEL to that value.",
        *(folder, value, number),
    )


@dataclass(frozen=True)
class ClassMap(LabelKind):
    """Read H×W class indices, with `invalid` for void: uint8, or int16 for over 255 classes.

    A pixel's value is its number in the file, or its colour's position in `colours`. The first of
    these that applies gives its class: `value_map`, `ignore_label`, the value less `offset`.
    Values below `offset` are void, as are those mapped to `ignore_label` or −1.

    With `palette`, a file whose palette has those colours in another order is read by its colours.
    """

    n_classes: int
    ignore_label: int | None = VOID
    offset: int = 0
    value_map: tuple[tuple[int, int], ...] = ()
    colours: tuple[tuple[int, ...], ...] = ()
    remedy: str = "Renumber the file"  # for a value that is no class
    colours_from: str = "LABELS.COLORS"
    palette: Palette | None = None

    @cached_property
    def invalid(self) -> np.ndarray:  # type: ignore[override]
        wide = self.n_classes > VOID
        return np.array(_WIDE_VOID, np.int16) if wide else np.array(VOID, np.uint8)

    def read(self, source: FileSource) -> np.ndarray:
        image, valid = source.stored_masked()
        if valid is None or self._is_a_class(source):
            return self._decoded(self._values(image, source), source)
        classes = np.full(valid.shape, self.invalid)
        if valid.any():
            classes[valid] = self._decoded(self._values(image, source, valid), source).ravel()
        return classes

    def _is_a_class(self, source: FileSource) -> bool:
        """Return whether a file's no-data value is a class, as a rasterised background often is."""
        if (value := source.no_data) is None:
            return False
        if self.colours and source.header.n_bands >= 3:
            value = self.colours.index(grey) if (grey := (value,) * 3) in self.colours else np.nan
        number = int(self._classes(np.array([value]))[0])
        if is_class := number not in (self.invalid, _WRONG):
            _warn_of_no_data(source.file.parent, source.no_data, number)
        return is_class

    def _decoded(self, values: np.ndarray, source: FileSource) -> np.ndarray:
        if values.dtype == self.invalid.dtype == np.uint8:
            as_decoded = (self.ignore_label, self.offset, self.value_map) == (VOID, 0, ())
            if as_decoded and (values + 1).max() <= self.n_classes:  # VOID wraps to 0
                return values.copy()
            classes = self._classes(np.arange(256)).take(values)
        else:
            present, positions = np.unique(values, return_inverse=True)
            classes = self._classes(present)[positions].reshape(values.shape)
        if classes.max() == _WRONG:
            void = "" if self.ignore_label is None else f" and {self.ignore_label} is void"
            hint = f" It {AS_OBJECTS}" if looks_like_objects(values) else ""
            raise UserError(
                f"{source} holds the value {values[classes == _WRONG].max():g}, but the classes "
                f"are {self.offset}..{self.offset + self.n_classes - 1}{void}. {self.remedy}.{hint}"
            )
        return classes.astype(self.invalid.dtype)

    def without_meant_voids(self) -> "ClassMap | None":
        """Return a copy in which only `ignore_label` is void, to count those pixels.

        Return None unless there is a value map that omits `ignore_label`, perhaps by mistake.
        """
        if not self.value_map or self.ignore_label in dict(self.value_map):
            return None
        meant = [*range(self.offset), *dict(self.value_map)]
        return replace(self, value_map=tuple((value, 0) for value in meant))

    def count(self, stored: np.ndarray) -> np.ndarray:
        return np.bincount(stored.ravel(), minlength=self.n_classes)[: self.n_classes]

    def _classes(self, values: np.ndarray) -> np.ndarray:
        """Return each value's class, or `invalid` for void, or _WRONG if it is neither."""
        shifted = values.astype(np.float64) - self.offset
        classes = np.where(np.isin(shifted, range(self.n_classes)), shifted, _WRONG)
        classes[np.isin(values, range(self.offset)) | (values == self.ignore_label)] = self.invalid
        for value, target in self.value_map:
            is_class = 0 <= target < self.n_classes
            is_void = target in (self.ignore_label, -1)
            classes[values == value] = target if is_class else self.invalid if is_void else _WRONG
        return classes.astype(np.uint16)

    def _values(
        self, image: Raw, source: FileSource, valid: np.ndarray | None = None
    ) -> np.ndarray:
        """Return each pixel's value, or with `valid` one column of the values of those pixels."""
        if isinstance(image, np.ndarray):
            pixels = image
        else:
            if image.mode == "P" and not self.colours:
                self._refuse_reindexed_greys(image, source)
            pixels = np.asarray(image.convert("RGBA") if self.colours else image)
            if image.mode == "P" and self.palette and not self.colours:
                pixels = self._reindexed(pixels, palette_of(image, source.file), self.palette)
        if valid is not None:
            pixels = pixels[valid][:, None]
        if (
            pixels.shape[2:] in ((2,), (4,))
            and np.ptp(pixels[..., -1])
            and (pixels[..., :-1] == pixels[0, 0, :-1]).all()
        ):
            raise UserError(
                f"{source} has its shapes only in its transparency. Flatten it to grey."
            )
        in_colour = pixels.shape[2:] in ((3,), (4,))
        if self.colours and in_colour:
            return self._positions(pixels[..., :3], source)
        if (values := one_channel(pixels)) is not None:
            return values.astype(np.uint8) if values.dtype == bool else values
        if in_colour:
            packed = np.unique(pixels[..., :3].astype(int) @ [1 << 16, 1 << 8, 1])
            some = packed[: _MOST_COLOURS + 1].tolist()
            colours = [(value >> 16, value >> 8 & 255, value & 255) for value in some]
            raise InColoursError(f"{source} is in colours. {colours_remedy(colours)}")
        raise UserError(f"{source} has the shape {pixels.shape}. Save masks as H×W class indices.")

    def _reindexed(self, pixels: np.ndarray, palette: Palette, usual: Palette) -> np.ndarray:
        """Return the indices that the pixels' colours have in the usual palette.

        A palette of unrelated colours only shows the classes differently, so its indices stay.
        """
        if palette.colours == usual.colours[: len(palette.colours)]:
            return pixels
        sound = np.flatnonzero(self._classes(np.arange(len(usual.colours))) != _WRONG).tolist()
        index_of = {usual.colours[index]: index for index in reversed(sound)}
        used = np.flatnonzero(np.bincount(pixels.ravel())[: len(palette.colours)]).tolist()
        changed = {
            index: palette.colours[index]
            for index in used
            if usual.colours[index : index + 1] != (palette.colours[index],)
        }
        moved = {index: index_of[colour] for index, colour in changed.items() if colour in index_of}
        if len(moved) == len(changed):
            table = np.arange(256, dtype=np.uint8)
            table[list(moved)] = list(moved.values())
            return table[pixels]
        # A palette with fewer entries than there are classes holds only its own file's colours.
        is_trimmed = len(palette.colours) < self.n_classes
        if is_trimmed or any(any(changed[index]) for index in moved):  # black says little
            colours = {*usual.colours[: self.n_classes], *changed.values()}
            raise UserError(
                f"{palette.path} and {usual.path} have palettes that disagree, so their indices "
                f"may not be the classes. {colours_remedy(colours)}"
            )
        return pixels

    def _positions(self, pixels: np.ndarray, source: FileSource) -> np.ndarray:
        pack = np.array([1 << 16, 1 << 8, 1])
        table, packed = np.array(self.colours) @ pack, pixels @ pack
        order = table.argsort()
        positions = order[table.searchsorted(packed, sorter=order).clip(max=len(table) - 1)]
        if (strange := table[positions] != packed).any():
            raise UserError(
                f"{source} holds the colour {pixels[strange][0].tolist()}, which "
                f"{self.colours_from} lacks. Add it, or export the mask without smoothing."
            )
        return positions.astype(np.uint8) if len(table) <= 256 else positions

    def _refuse_reindexed_greys(self, image: Image.Image, source: FileSource) -> None:
        """Refuse a grey palette whose indices are not the classes, as PNG optimisers write it."""
        palette = np.array(image.getpalette()).reshape(-1, 3)
        greys, used = palette[:, 0], np.flatnonzero(image.histogram()[: len(palette)])
        if (
            (palette == greys[:, None]).all()
            and (greys[used] != used).any()
            and not (self.n_classes == 2 and greys[:2].tolist() == [0, 255])
            and self._classes(greys).max() != _WRONG
        ):
            raise UserError(
                f"{source} has a palette of greys that differ from its indices, so either could be "
                "the classes. Save it as a plain grey PNG, or list the greys in LABELS.COLORS."
            )
