"""Read Pascal VOC's layout, which CVAT's masks and LabelMe's converter have too."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from functools import cached_property

import numpy as np

from unite.data.formats.base import Entry
from unite.data.formats.class_names import listed_names
from unite.data.formats.masks import MaskFormat
from unite.data.formats.matching import (
    UNLABELLED,
    match_labels,
    match_names,
    report_orphans,
    report_undrawn,
)
from unite.data.formats.paths import by_stem, names_in, role_of, split_suffix, stems_under
from unite.data.index import FileIndex
from unite.data.labels import VOID, ClassMap
from unite.data.labels.object_map import VOC_VOID_COLOUR, renumbered, stored_numbers
from unite.data.layouts.pascal_context import CLASS_NAMES
from unite.data.sources import FileSource, Size
from unite.utils.errors import UserError
from unite.utils.files import (
    IMAGE_SUFFIXES,
    LABEL_SUFFIXES,
    files_under,
    read_lines,
    reading,
)
from unite.utils.parts import register

_LISTS, _MASKS = "ImageSets/Segmentation", ("SegmentationClassPNG", "SegmentationClass")
_OBJECTS = ("SegmentationObjectPNG", "SegmentationObject")
Colour = tuple[int, ...]


@register("voc")
class Voc(MaskFormat):
    title = "Pascal VOC or CVAT's masks"

    def find_splits(self) -> Mapping[str, str]:
        if not (self.root / _MASKS[1]).is_dir():
            return {}
        names = [name for name in names_in(self.root / _LISTS) if name.endswith(".txt")]
        lists = {name.removesuffix(".txt"): f"{_LISTS}/{name}" for name in names}
        filled = {split: name for split, name in lists.items() if read_lines(self.root / name)}
        return filled or {"": ""}

    @cached_property
    def _colours(self) -> dict[str, Colour]:
        path = self.root / "labelmap.txt"
        if not path.exists():
            return {}
        colours: dict[str, Colour] = {}
        for number, line in read_lines(path).items():
            if not line.startswith("#"):
                with reading(path, f"a label map at line {number}", "Write it as name:r,g,b::"):
                    name, colour, *_ = line.rsplit(":", 3)
                    channels = colour.split(",") if colour.strip() else _usual_colour(len(colours))
                    red, green, blue = map(int, channels)
                colours[name.strip()] = (red, green, blue)
        return colours

    def stated_classes(self) -> Iterable[str]:
        named = [name for name, colour in self._colours.items() if not _is_void(name, colour)]
        return named or listed_names(self.root / "class_names.txt") or CLASS_NAMES

    def description_files(self) -> Iterable[str]:
        return [*filter(None, self.splits.values()), "labelmap.txt", "class_names.txt"]

    @cached_property
    def _folder(self) -> str:
        return next(name for name in _MASKS if (self.root / name).is_dir())

    def _mask_names(self, folder: str = "") -> list[str]:
        names = list(files_under(self.root / (folder or self._folder), LABEL_SUFFIXES))
        return [name for name in names if name.lower().endswith(".png")] or names

    def mask_files(self) -> Sequence[str]:
        return [] if self._colours else [f"{self._folder}/{name}" for name in self._mask_names()]

    def _listed(self, split: str) -> list[str]:
        lines = read_lines(self.root / self.splits[split]).values()
        return [split_suffix(line.strip('"').replace("\\", "/") + ".png")[0] for line in lines]

    def _keys(self, split: str) -> list[str]:
        """Return a list's stems, without those that belong to another list."""
        taken = {key for name in self.splits_before(split) for key in self._listed(name)}
        return [key for key in dict.fromkeys(self._listed(split)) if key not in taken]

    def entries(self, split: str, index: FileIndex) -> Iterable[Entry]:
        masks = by_stem(index, self._folder, self._mask_names())
        images = stems_under(index, "JPEGImages", IMAGE_SUFFIXES)
        if not images:
            raise UserError(
                f"{self.root / 'JPEGImages'} is missing or holds no image. Put the images there, "
                "or export with the images."
            )
        labels, orphans = match_labels(images, masks)
        if self.splits[split]:
            listed = self._keys(split)
            stem_of = match_names(listed, images)
            keys = [stem_of.get(key, key) for key in listed]
        else:
            key_of = {path: key for key, path in labels.items()}
            keys = [key_of[path] for path in masks.values() if path in key_of]
        if split in self.splits_for("train")[:1]:  # all splits share the folder
            named = {masks.get(key) for key in keys}  # these are reported as missing images
            report_orphans(index, [path for path in orphans if path not in named])
        if self._colours and (role_of(split) != "test" or any(key in labels for key in keys)):
            # CVAT lists a frame with no shapes, but writes no mask for it.
            aside = {split_suffix(name)[0] for name in index.listing(UNLABELLED)}
            keys = [k for k in keys if k in images or k.rpartition("/")[2] not in aside]
            undrawn = {key: images[key] for key in keys if key in images and key not in labels}
            report_undrawn(index, self.root / self.splits[split], undrawn.values(), len(keys))
            labels |= dict.fromkeys(undrawn, "labelmap.txt")
        for key in keys:
            label = labels.get(key) or masks.get(key, f"{self._folder}/{key}.png")
            yield Entry(images.get(key, f"JPEGImages/{key}.jpg"), key, label)

    @cached_property
    def _object_masks(self) -> dict[str, str]:
        """Return the masks of objects, by their stems, which are those of the classes' masks."""
        folder = next((name for name in _OBJECTS if (self.root / name).is_dir()), _OBJECTS[1])
        return {split_suffix(name)[0]: f"{folder}/{name}" for name in self._mask_names(folder)}

    def has_objects(self) -> bool:
        return bool(self._object_masks)

    def object_files(self, entry: Entry, index: FileIndex) -> list[str]:
        if entry.label == "labelmap.txt":
            return [entry.label]
        stem = split_suffix(entry.label.partition("/")[2])[0]
        return [self._object_masks[stem]] if stem in self._object_masks else []

    def objects(
        self, image: str, labels: Sequence[FileSource], size: Size, void: bool
    ) -> np.ndarray:
        is_empty = labels[0].file.suffix == ".txt"
        numbers = np.zeros(size, int) if is_empty else stored_numbers(labels[0])
        if not (numbers == VOID - 1).any():  # or else 255 is one more object
            numbers = np.where(numbers == VOID, -1, numbers)
        return renumbered(np.where(numbers == 0, -1, numbers) if void else numbers)

    def read_mask(self, source: FileSource, kind: ClassMap) -> np.ndarray:
        if source.file.suffix.lower() in (".npy", ".exr"):
            return replace(kind, value_map=((-1, -1), *kind.value_map)).read(source)
        header = source.header
        is_coloured = bool(self._colours) if header.has_palette else header.n_bands >= 3
        if kind.colours or not is_coloured:
            return kind.read(source)
        palette = [colour for name, colour in self._colours.items() if not _is_void(name, colour)]
        palette = palette or [_usual_colour(number) for number in range(kind.n_classes)]
        if len(set(palette)) < len(palette):
            twins = [name for name, colour in self._colours.items() if palette.count(colour) > 1]
            raise UserError(
                f"{self.root / 'labelmap.txt'} gives {twins[0]} and {twins[1]} a colour that "
                "another label has too. Give each label its own, and export again."
            )
        colours = tuple(dict.fromkeys([*palette, VOC_VOID_COLOUR]))
        void = ((len(palette), -1),) if len(colours) > len(palette) else ()
        listing = "labelmap.txt" if self._colours else "Pascal VOC's palette"
        return replace(
            kind, colours=colours, value_map=(*void, *kind.value_map), colours_from=listing
        ).read(source)


def _is_void(name: str, colour: Colour) -> bool:
    return colour == VOC_VOID_COLOUR and name in ("ignored", "void")


def _usual_colour(number: int) -> Colour:
    """Return a class's VOC colour: its bits go to red, green and blue in turn, top bits first."""
    return tuple(
        sum((number >> (3 * turn + channel) & 1) << (7 - turn) for turn in range(8))
        for channel in range(3)
    )
