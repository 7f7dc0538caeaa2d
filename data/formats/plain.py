"""Read plain folders: SPLIT/images/STEM.jpg, with masks in SPLIT/seg/."""

from collections.abc import Iterable, Mapping
from pathlib import Path

from unite.data.files import LABEL_SUFFIXES, files_under
from unite.data.formats.base import Entry, Export, by_stem, joined, listed_names, split_folders
from unite.data.index import FileIndex


class Plain(Export):
    title = "plain folders of masks"
    has_masks = False

    @classmethod
    def find_splits(cls, root: Path) -> Mapping[str, str]:
        return image_folders(root)

    def has_own_masks(self) -> bool:
        folders = (self.root / folder.replace("images", "seg") for folder in self.splits.values())
        return any(any(files_under(folder, LABEL_SUFFIXES)) for folder in folders)

    def entries(self, split: str, index: FileIndex) -> Iterable[Entry]:
        names = files_under(self.root / self.splits[split], LABEL_SUFFIXES)
        return [Entry(path, key) for key, path in by_stem(index, self.splits[split], names).items()]

    def own_classes(self) -> Iterable[str]:
        return listed_names(self.root / "class_names.txt")


def image_folders(root: Path) -> dict[str, str]:
    """Return each split's folder that holds images: SPLIT/images, images/SPLIT, or images."""
    inside = {split: joined(split, "images") for split in split_folders(root) if split}
    outside = {split: joined("images", split) for split in split_folders(root / "images")}
    for folders in (inside, outside):
        if in_use := {
            s: f for s, f in folders.items() if any(files_under(root / f, LABEL_SUFFIXES))
        }:
            return in_use
    return {}
