"""Read Cityscapes as CVAT writes it, with the user's classes."""

import re
from collections.abc import Iterable, Mapping
from functools import cached_property
from pathlib import Path

import numpy as np

from unite.data.files import IMAGE_SUFFIXES, files_under, read_lines
from unite.data.formats.base import Entry, Export, by_stem, names_in
from unite.data.index import FileIndex
from unite.data.labels import ClassMap
from unite.data.layouts import cityscapes
from unite.utils.errors import UserError


class CvatCityscapes(Export):
    title = "CVAT's Cityscapes"

    @classmethod
    def find_splits(cls, root: Path) -> Mapping[str, str]:
        images = "leftImg8bit" if (root / "leftImg8bit").is_dir() else "imgsFine/leftImg8bit"
        return {split: f"{images}/{split}" for split in names_in(root / "gtFine", folders=True)}

    @cached_property
    def _names(self) -> list[str]:
        """Return the names in label_colors.txt, where a line is `r g b name` or only the name."""
        lines = (
            read_lines(path).values() if (path := self.root / "label_colors.txt").exists() else ()
        )
        return [re.sub(r"^(\d+\s+){3}", "", line) for line in lines if not line.startswith("#")]

    def own_classes(self) -> Iterable[str]:
        return self._names or cityscapes.CLASS_NAMES

    def entries(self, split: str, index: FileIndex) -> Iterable[Entry]:
        folder = self.splits[split]
        if not (images := by_stem(index, folder, files_under(self.root / folder, IMAGE_SUFFIXES))):
            raise UserError(
                f"{self.root / folder} is missing or holds no image. Export with the images."
            )
        for stem, path in images.items():
            key = stem.removesuffix("_leftImg8bit")
            yield Entry(path, key, f"gtFine/{split}/{key}_gtFine_labelIds.png")

    def read_mask(self, path: Path, kind: ClassMap) -> np.ndarray:
        return (kind if self._names else cityscapes.CLASSES).read(path)
