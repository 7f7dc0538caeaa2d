"""Read a folder that is just photos, with no `images/` in it. Its labels are usually points."""

from collections.abc import Iterable, Mapping

from unite.data.formats.base import Entry
from unite.data.formats.matching import UNLABELLED
from unite.data.formats.paths import by_stem, output_folders, role_of
from unite.data.formats.plain import BUILT_IN_TASKS, Plain, label_folders
from unite.data.index import FileIndex
from unite.utils.files import IMAGE_SUFFIXES, files_under


class Photos(Plain):
    """The photos lie in the folder itself, or in subfolders, which may be named like splits.

    Any folder with an image would fit, so this is not registered, and is only the last resort.
    """

    title = "a folder of photos"

    def find_splits(self) -> Mapping[str, str]:
        splits = {_split_of(name): None for name in self._images()}
        index = FileIndex(self.root)  # whose problems are found again when a split is opened
        return {split: split for split in sorted(splits) if self.entries(split, index)}

    def entries(self, split: str, index: FileIndex) -> list[Entry]:
        names = [name for name in self._images() if _split_of(name) == split]
        skipped = tuple(f"{folder}/" for folder in (UNLABELLED, *self._label_folders(split)))
        inner = (name.removeprefix(f"{split}/") for name in names if not name.startswith(skipped))
        return [Entry(path, key) for key, path in by_stem(index, split, inner).items()]

    def has_files(self, task: str) -> bool:
        """Return whether a task has a folder of labels. One of JPEGs has photos instead."""
        return any(self._label_folders(split, [task]) for split in self.splits_in_use)

    def _label_folders(self, split: str, tasks: Iterable[str] = BUILT_IN_TASKS) -> list[str]:
        named = (folder for task in tasks for folder in label_folders(self.root, split, task))
        return [f for f in named if not any(files_under(self.root / f, (".jpg", ".jpeg")))]

    def _images(self) -> list[str]:
        names = list(files_under(self.root, IMAGE_SUFFIXES))
        outputs = tuple(output_folders(self.root, names))
        return [name for name in names if not name.startswith(outputs)]


def _split_of(name: str) -> str:
    folder, slash, _ = name.partition("/")
    return folder if slash and role_of(folder) else ""
