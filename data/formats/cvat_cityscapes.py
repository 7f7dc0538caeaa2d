"""Read Cityscapes as CVAT writes it, with the user's classes."""

import re
from collections.abc import Iterable, Mapping, Sequence
from functools import cached_property

import numpy as np

from unite.data.formats.base import Entry
from unite.data.formats.masks import MaskFormat
from unite.data.formats.matching import match_labels, report_orphans, report_undrawn
from unite.data.formats.paths import names_in, role_of, stems_under
from unite.data.index import FileIndex
from unite.data.labels import ClassMap
from unite.data.layouts import cityscapes
from unite.data.sources import FileSource, Size
from unite.utils.errors import UserError
from unite.utils.files import IMAGE_SUFFIXES, files_under, read_lines
from unite.utils.parts import register

_CLASSES, _END = "label_colors.txt", "_gtFine_labelIds"
_OBJECTS_END = "_gtFine_instanceIds"


@register("cityscapes")
class CvatCityscapes(MaskFormat):
    title = "CVAT's Cityscapes"

    def find_splits(self) -> Mapping[str, str]:
        images = "leftImg8bit" if (self.root / "leftImg8bit").is_dir() else "imgsFine/leftImg8bit"
        splits = names_in(self.root / "gtFine", folders=True)
        return {split: f"{images}/{split}" for split in splits}

    @cached_property
    def _names(self) -> list[str]:
        """Return the names in label_colors.txt, where a line is `r g b name` or only the name."""
        lines = read_lines(path).values() if (path := self.root / _CLASSES).exists() else ()
        return [re.sub(r"^(\d+\s+){3}", "", line) for line in lines if not line.startswith("#")]

    def stated_classes(self) -> Iterable[str]:
        return self._names or cityscapes.CLASS_NAMES

    def entries(self, split: str, index: FileIndex) -> Iterable[Entry]:
        folder = self.splits[split]
        if not (images := stems_under(index, folder, IMAGE_SUFFIXES)):
            raise UserError(
                f"{self.root / folder} is missing or holds no image. Export with the images."
            )
        images = {stem.removesuffix("_leftImg8bit"): path for stem, path in images.items()}
        folder = f"gtFine/{split}"
        files = stems_under(index, folder, {".png"})
        masks = {s.removesuffix(_END): path for s, path in files.items() if s.endswith(_END)}
        labels, orphans = match_labels(images, masks)
        report_orphans(index, orphans)
        if self._names and (labels or role_of(split) != "test"):  # CVAT omits an empty mask
            undrawn = [path for key, path in images.items() if key not in labels]
            report_undrawn(index, self.root / folder, undrawn, len(images))
            labels = dict.fromkeys(images, _CLASSES) | labels
        for key, path in images.items():
            yield Entry(path, key, labels.get(key, f"{folder}/{key}{_END}.png"))

    def description_files(self) -> Iterable[str]:
        return [_CLASSES]

    def has_objects(self) -> bool:
        return any(_OBJECTS_END in name for name in files_under(self.root / "gtFine", {".png"}))

    def object_files(self, entry: Entry, index: FileIndex) -> list[str]:
        name = entry.label.replace(_END, _OBJECTS_END)
        return [name] if index.exists(name) else []

    def objects(
        self, image: str, labels: Sequence[FileSource], size: Size, void: bool
    ) -> np.ndarray:
        if labels[0].file.name == _CLASSES:
            ids = np.zeros(size, np.int32)
        elif self._names:  # where a shape of any class but the first that is no object is a crowd
            ids = cityscapes.read_objects(labels[0], range(1, len(self._names)), ())
        else:
            ids = cityscapes.read_objects(labels[0])
        return np.where(ids == 0, -1, ids) if void else ids

    def read_mask(self, source: FileSource, kind: ClassMap) -> np.ndarray:
        return (kind if self._names else cityscapes.CLASSES).read(source)
