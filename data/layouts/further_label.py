"""Read one label that joins a data set's main format, in that data set's class numbers."""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

import numpy as np

from unite.data.formats import overhang
from unite.data.formats.base import Entry, Format
from unite.data.formats.class_names import BACKGROUND, IGNORED, tidy_name
from unite.data.formats.label_format import LabelFormat
from unite.data.labels import ClassMap
from unite.data.sources import Size, source_at
from unite.utils.errors import UserError


@dataclass(frozen=True)
class FurtherLabel:
    """This is one image's label in a further format, or in a further folder."""

    reader: Format
    entry: Entry  # as that reader names it
    file: str  # from the main format's root
    role: str  # that its place gives it
    is_correction: bool

    @property
    def path(self) -> Path:
        return self.reader.root / self.entry.label

    @property
    def is_upright(self) -> bool:
        return self.is_correction or self.reader.surely_upright

    @property
    def part(self) -> bytes | None:
        return self.reader.part(self.entry.image, self.path)

    @cached_property
    def class_names(self) -> Sequence[str]:
        """Return the classes of its shapes, or all those that a mask may have."""
        if not isinstance(self.reader, LabelFormat):
            return self.reader.class_names
        with suppress(UserError):  # reported when the frame is read
            shapes = self.reader.shapes_of(self.entry.image, self.path)
            return sorted({tidy_name(shape.name) for shape in shapes} - {IGNORED})
        return []

    def mask(self, classes: Sequence[str], kind: ClassMap, size: Size, void: bool) -> np.ndarray:
        """Return the mask in the numbers of the data set's `classes`."""
        numbers = {
            key: n for fold in (str.casefold, str) for n, key in enumerate(map(fold, classes))
        }
        uncovered = kind.invalid if void else numbers.get(BACKGROUND, kind.invalid)

        def number_of(name: str) -> np.ndarray | int:
            if (number := numbers.get(name, numbers.get(name.casefold()))) is not None:
                return number
            if name.casefold() in (BACKGROUND, IGNORED):
                return kind.invalid
            raise UserError(lacking_class(self.path, name))

        reader, image = self.reader, self.entry.image
        if isinstance(reader, LabelFormat):
            if reader.points(self.path):
                return np.full(size, kind.invalid)
            overhang.refuse_far(overhang.extent_of(reader, image, self.path, size))
            mask = np.full(size, uncovered, kind.invalid.dtype)
            for shape, patch in reader.patches(image, self.path, size):
                patch.paint(mask, int(number_of(tidy_name(shape.name))))
            return mask
        own = ClassMap(len(reader.class_names))
        stored = reader.mask(image, source_at(self.path), own, size, False)
        table = np.full(int(own.invalid) + 1, kind.invalid)
        for number in np.flatnonzero(own.count(stored)).tolist():
            is_background = number == reader.background
            table[number] = uncovered if is_background else number_of(reader.class_names[number])
        return table[stored]

    def objects(self, size: Size, void: bool) -> np.ndarray:
        return self.reader.objects(self.entry.image, [source_at(self.path)], size, void)


def lacking_class(path: Path, name: str) -> str:
    return (
        f"{path} has the class {name!r}, which CLASS_NAMES lacks. Correct the name, add it there, "
        "or if a run was trained without it, train a new one."
    )
