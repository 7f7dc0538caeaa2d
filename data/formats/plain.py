"""Read plain folders: SPLIT/images/STEM.jpg, with masks in SPLIT/seg/ or SPLIT/masks/."""

from collections.abc import Collection, Iterable, Mapping, Sequence
from pathlib import Path

from unite.data.formats.base import Entry
from unite.data.formats.class_names import listed_names
from unite.data.formats.masks import MaskFormat
from unite.data.formats.paths import joined, names_in, split_folders, stems_under
from unite.data.index import FileIndex
from unite.data.labels import OBJECTS
from unite.utils.files import LABEL_SUFFIXES, files_under
from unite.utils.parts import register

MASK_FOLDERS = ("seg", "masks", "annotations", "labels")  # in order of preference
BUILT_IN_TASKS = ("seg", OBJECTS, "normal", "depth", "edge")  # each names its labels' folder


@register("masks")
class Plain(MaskFormat):
    title = "plain folders of masks"
    has_masks = False

    def find_splits(self) -> Mapping[str, str]:
        return image_folders(self.root)

    def has_own_masks(self) -> bool:
        folders = (self.root / beside_images(folder, "seg") for folder in self.splits.values())
        return any(any(files_under(folder, LABEL_SUFFIXES)) for folder in folders)

    def mask_files(self) -> Sequence[str]:
        splits = self.splits_in_use
        folders = dict.fromkeys(f for s in splits for f in label_folders(self.root, s, "seg")[:1])
        return [
            joined(f, name) for f in folders for name in files_under(self.root / f, LABEL_SUFFIXES)
        ]

    def entries(self, split: str, index: FileIndex) -> Iterable[Entry]:
        images = stems_under(index, self.splits[split], LABEL_SUFFIXES)
        return [Entry(path, key) for key, path in images.items()]

    def stated_classes(self) -> Iterable[str]:
        return listed_names(self.root / "class_names.txt")


def image_folders(root: Path) -> dict[str, str]:
    """Return each split's folder that holds images: SPLIT/images, images/SPLIT, or images."""
    inside = {s: joined(s, _spelled(root / s, "images")) for s in split_folders(root) if s}
    images = _spelled(root, "images")
    outside = {split: joined(images, split) for split in split_folders(root / images)}
    folders: dict[str, str] = {}
    for split, folder in (*inside.items(), *outside.items()):
        if (split or not folders) and any(files_under(root / folder, LABEL_SUFFIXES)):
            folders.setdefault(split, folder)
    return folders


def label_folders(
    root: Path, split: str, task: str, suffixes: Collection[str] = LABEL_SUFFIXES
) -> list[str]:
    """Return the folders that hold a task's files for a split, the best first.

    They are SPLIT/TASK, TASK/SPLIT or TASK. For `seg`, each of MASK_FOLDERS may give one.
    """
    folders = []
    for name in MASK_FOLDERS if task == "seg" else (task,):
        outer = _spelled(root, name)
        places = (joined(split, _spelled(root / split, name)), joined(outer, split), outer)
        folders += [place for place in places if any(files_under(root / place, suffixes))][:1]
    return folders


def beside_images(folder: str, name: str) -> str:
    """Return `folder` with its last part called `images` replaced by `name`, if it has one."""
    parts = folder.split("/")
    for position in reversed(range(len(parts))):
        if parts[position].lower() == "images":
            return joined(*parts[:position], name, *parts[position + 1 :])
    return folder


def _spelled(parent: Path, name: str) -> str:
    """Return the name of the folder in `parent` that differs from `name` at most in case."""
    if (parent / name).is_dir():
        return name
    return next((n for n in names_in(parent, folders=True) if n.lower() == name), name)
