"""Read Ultralytics' semantic layout: YOLO's data.yaml, with a mask for each image."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from functools import cached_property

import numpy as np

from unite.data.formats import yolo_yaml
from unite.data.formats.base import Entry
from unite.data.formats.class_names import BACKGROUND, listed_names
from unite.data.formats.masks import MaskFormat
from unite.data.formats.paths import joined
from unite.data.index import FileIndex
from unite.data.labels import VOID, ClassMap
from unite.data.sources import FileSource
from unite.utils.errors import UserError
from unite.utils.files import IMAGE_SUFFIXES, files_under, reading
from unite.utils.parts import register


@register("ultralytics")
class UltralyticsMasks(MaskFormat):
    """The masks' folder, which `masks_dir` names, takes the place of `images` in each path."""

    title = "Ultralytics' semantic masks"

    def find_splits(self) -> Mapping[str, str]:
        if not yolo_yaml.content(self.root).keys() & {"names", "masks_dir"}:
            return {}
        splits = yolo_yaml.find_splits(self.root)
        has_masks = yolo_yaml.stated_masks(self.root) or yolo_yaml.masks_name(self.root, splits)
        return splits if has_masks else {}

    @cached_property
    def _description(self) -> str:
        return yolo_yaml.description(self.root)

    @cached_property
    def _masks(self) -> str:
        if not (name := yolo_yaml.masks_name(self.root, self.splits)):
            stated = yolo_yaml.stated_masks(self.root)
            folders = yolo_yaml.label_folders(self.root, self.splits, stated) or [stated]
            raise UserError(
                f"{self.root / self._description} has masks_dir, but {self.root / folders[0]} "
                "holds no masks. Put them there, or to read other labels, remove masks_dir."
            )
        return name

    @cached_property
    def _names(self) -> dict[int, str]:
        """Return the classes by number. A single class is 1 in the masks, on a background of 0."""
        names = yolo_yaml.class_names(self.root / self._description)
        return dict(enumerate([BACKGROUND, *names.values()])) if len(names) == 1 else names

    @cached_property
    def _value_map(self) -> tuple[tuple[int, int], ...]:
        """Return the class of each mask value that `label_mapping` or a gap in `names` moves."""
        class_of = {number: position for position, number in enumerate(self._names)}
        values = {number: position for number, position in class_of.items() if number != position}
        remedy = "Map each value to a number of names, or to ignore_label"
        with reading(self.root / self._description, "YAML with a label_mapping", remedy):
            for value, target in (yolo_yaml.content(self.root).get("label_mapping") or {}).items():
                is_void = target == "ignore_label" or int(target) == VOID
                values[int(value)] = -1 if is_void else class_of[int(target)]
        return tuple(values.items())

    def stated_classes(self) -> Iterable[str]:
        return listed_names(self.root / "class_names.txt") or self._names.values()

    def description_files(self) -> Iterable[str]:
        lists = filter(yolo_yaml.is_list, self.splits.values())
        return [self._description, *lists, "class_names.txt"]

    def mask_files(self) -> Sequence[str]:
        splits = {split: self.splits[split] for split in self.splits_in_use}
        folders = yolo_yaml.label_folders(self.root, splits, self._masks)
        return [
            joined(f, name) for f in folders for name in files_under(self.root / f, IMAGE_SUFFIXES)
        ]

    def entries(self, split: str, index: FileIndex) -> Iterable[Entry]:
        return yolo_yaml.entries(self, split, index, self._masks, IMAGE_SUFFIXES)

    def read_mask(self, source: FileSource, kind: ClassMap) -> np.ndarray:
        return replace(kind, value_map=(*self._value_map, *kind.value_map)).read(source)
