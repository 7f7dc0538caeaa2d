"""Read Cityscapes as CVAT writes it, with the user's classes."""

import re
from collections.abc import Iterable, Mapping
from functools import cached_property

import numpy as np

from unite.data.formats.base import Entry
from unite.data.formats.masks import MaskFormat
from unite.data.formats.matching import match_labels, report_orphans, report_undrawn
from unite.data.formats.paths import names_in, role_of, stems_under
from unite.data.index import FileIndex
from unite.data.labels import ClassMap
from unite.data.layouts import cityscapes
from unite.data.sources import FileSource
from unite.utils.errors import UserError
from unite.utils.files import IMAGE_SUFFIXES, read_lines
from unite.utils.parts import register

_CLASSES, _END = "label_colors.txt", "_gtFine_labelIds"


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

    def read_mask(self, source: FileSource, kind: ClassMap) -> np.ndarray:
        return (kind if self._names else cityscapes.CLASSES).read(source)
