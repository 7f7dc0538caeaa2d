"""Read the formats that store a mask for each image, by one palette and one list of classes."""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from functools import cached_property

import numpy as np
from PIL import Image

from unite.data.formats.base import Format
from unite.data.formats.class_names import BACKGROUND, listed_classes
from unite.data.index import FileIndex
from unite.data.labels import ClassMap
from unite.data.labels.class_map import InColoursError, Palette, colours_remedy, palette_of
from unite.data.sources import FileSource, Size, source_at
from unite.utils.errors import UserError

_N_PALETTES, _N_COLOURED = 32, 500  # how many masks are read for each purpose
_MOST_COLOURS = 2**12  # that are collected for a message


class MaskFormat(Format):
    """This is the base class of the formats whose labels are pictures or arrays."""

    def read_mask(self, source: FileSource, kind: ClassMap) -> np.ndarray:
        """Read one file. A format overrides this if it numbers or colours its classes itself."""
        return kind.read(source)

    def mask(
        self, image: str, label: FileSource, kind: ClassMap, size: Size, void: bool
    ) -> np.ndarray:
        if (
            label.file.suffix == ".txt"
        ):  # a list of classes stands in for the mask of an empty frame
            fill = kind.invalid if self.background is None else self.background
            mask = np.full(size, fill, kind.invalid.dtype)
        else:
            mask = self._read_like_the_rest(label, kind)
        if void and self.background is None:
            raise UserError(
                f"LABELS.UNCOVERED is void, but no class of {self.root} is called {BACKGROUND}. "
                "Leave it out, or make a value void with LABELS.VALUE_MAP."
            )
        return kind.masked(mask, mask != self.background) if void else mask

    def _read_like_the_rest(self, label: FileSource, kind: ClassMap) -> np.ndarray:
        """Read a mask by the masks' shared palette, and by the numbers of the class list."""
        if self._palettes:
            kind = replace(kind, palette=self._palettes[0])
        numbers = self._class_numbers
        # Points and further labels may add classes, which follow the listed ones.
        if 0 < len(numbers) <= kind.n_classes and not (kind.value_map or kind.colours):
            unlisted = set(range(kind.offset, kind.offset + kind.n_classes)) - {kind.ignore_label}
            no_class = dict.fromkeys(unlisted, -2)
            kind = replace(
                kind,
                value_map=tuple((no_class | {n: i for i, n in enumerate(numbers)}).items()),
                remedy="Add its number to class_names.txt, as in `0,background`, or make it "
                "void with IGNORE_LABEL",
            )
        try:
            return self.read_mask(label, kind)
        except InColoursError:
            if not self.mask_files():
                raise
            raise UserError(self._colours_message) from None

    def mask_files(self) -> Sequence[str]:
        """Return the masks whose palettes and colours should agree, with training's first."""
        return ()

    def note_palettes(self, index: FileIndex) -> None:
        """Warn if the masks' palettes have the same colours in different orders."""
        for palette in self._palettes[1:]:
            first = self._palettes[0]
            if set(palette.colours) <= set(first.colours) and any(
                colour != usual and any(colour)  # palettes are padded with black
                for colour, usual in zip(palette.colours, first.colours, strict=False)
            ):
                index.warnings.append(
                    f"The palettes of {first.path} and {palette.path} have their colours in "
                    "different orders. Masks are read by colour, with the classes in the order of "
                    "the first palette, unless LABELS.COLORS gives the order."
                )
                return

    @cached_property
    def _palettes(self) -> list[Palette]:
        """Return the different palettes of the first masks, with the one of most colours first."""
        palettes: dict[object, Palette] = {}
        for name in self.mask_files()[:_N_PALETTES]:
            with suppress(UserError):  # reported when the frame is read
                source = source_at(self.root / name)
                if source.header.has_palette and isinstance(image := source.stored(), Image.Image):
                    palette = palette_of(image, self.root / name)
                    palettes.setdefault(palette.colours, palette)
        return sorted(palettes.values(), key=lambda palette: -len(set(palette.colours)))

    @cached_property
    def _colours_message(self) -> str:
        """Return the error for masks in colours, with the colours of masks all over the set."""
        masks, colours = self.mask_files(), set[tuple[int, ...]]()
        for name in masks[:: len(masks) // _N_COLOURED + 1]:
            with suppress(UserError):
                if isinstance(image := source_at(self.root / name).stored(), Image.Image):
                    colours.update(_colours_in(image.convert("RGB")))
            if len(colours) >= _MOST_COLOURS:
                break
        remedy = colours_remedy(colours)
        return f"The masks, such as {self.root / masks[0]}, are in colours. {remedy}"

    @cached_property
    def _class_numbers(self) -> list[int]:
        """Return the mask values that class_names.txt states, unless they are just positions."""
        listed = listed_classes(self.root / "class_names.txt")
        in_use = tuple(listed.values()) == self.class_names
        return list(listed) if in_use and list(listed) != list(range(len(listed))) else []


def _colours_in(image: Image.Image) -> list[tuple[int, ...]]:
    counted = image.getcolors(_MOST_COLOURS) or image.getcolors(image.width * image.height) or []
    return [tuple(np.ravel(colour).tolist()) for _, colour in counted[:_MOST_COLOURS]]
