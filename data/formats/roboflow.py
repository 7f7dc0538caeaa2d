"""Read Roboflow's masks: STEM.jpg beside STEM_mask.png, with the classes in _classes.csv."""

import csv
from collections.abc import Iterable, Mapping
from dataclasses import replace
from functools import cached_property
from pathlib import Path

import numpy as np

from unite.data.formats.base import Entry
from unite.data.formats.class_names import name_of_class
from unite.data.formats.masks import MaskFormat
from unite.data.formats.matching import match_labels, report_orphans
from unite.data.formats.paths import by_stem, images_in, joined, split_folders
from unite.data.index import FileIndex
from unite.data.labels import ClassMap
from unite.data.sources import FileSource
from unite.utils.errors import UserError
from unite.utils.files import read_lines, reading
from unite.utils.parts import register

_CLASSES, _END = "_classes.csv", "_mask"


@register("roboflow")
class RoboflowMasks(MaskFormat):
    title = "Roboflow's masks"

    def find_splits(self) -> Mapping[str, str]:
        folders = split_folders(self.root)
        return {name: name for name in folders if (self.root / name / _CLASSES).is_file()}

    @cached_property
    def _names(self) -> dict[Path, dict[int, str]]:
        """Return the class names, by folder and pixel value."""
        return {self.root / s: _read(self.root / s / _CLASSES) for s in self.splits_in_use}

    @cached_property
    def _order(self) -> list[str]:
        return list(dict.fromkeys(n for names in self._names.values() for n in names.values()))

    def stated_classes(self) -> Iterable[str]:
        return self._order

    def entries(self, split: str, index: FileIndex) -> Iterable[Entry]:
        if (folder := self.root / split) not in self._names:  # a test split adds no class
            listed = _read(folder / _CLASSES).items()
            self._names[folder] = {value: name for value, name in listed if name in self._order}
        files = by_stem(index, split, images_in(self.root / split))
        images = [key for key in files if not key.endswith(_END) or key + _END in files]
        masks = {key.removesuffix(_END): path for key, path in files.items() if key.endswith(_END)}
        labels, orphans = match_labels(images, masks)
        image_paths = {files[key] for key in images}
        report_orphans(index, [path for path in orphans if path not in image_paths])
        return [Entry(files[key], key, labels.get(key, "")) for key in images]

    def description_files(self) -> Iterable[str]:
        return [joined(split, _CLASSES) for split in self.splits]

    def read_mask(self, source: FileSource, kind: ClassMap) -> np.ndarray:
        names = self._names[source.file.parent]
        values = (*((v, self._order.index(name)) for v, name in names.items()), *kind.value_map)
        return replace(kind, value_map=values, remedy=f"Add it to each {_CLASSES}").read(source)


def _read(path: Path) -> dict[int, str]:
    lines, names = read_lines(path), {}
    for number, row in zip(lines, csv.reader(lines.values(), skipinitialspace=True), strict=False):
        if row[0].lower() == "filename":
            raise UserError(f"{path} gives whole images a class. Export masks or polygons.")
        if any(row) and not row[0].lower().startswith("pixel value"):
            with reading(path, f"CSV at line {number}", "Write it as `1, name`, with a comma"):
                names[int(row[0])] = name_of_class(", ".join(filter(None, row[1:])), row[0])
    return dict(sorted(names.items()))
