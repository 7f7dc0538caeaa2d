"""Index the files of one split compactly, and record the problems met in finding them."""

import os
from array import array
from collections.abc import Mapping, Sequence
from itertools import chain
from pathlib import Path

from unite.data.sources import source_at
from unite.utils.files import refuse_unlistable

_KEY = "\0"  # where a pattern has the frame's key; no path can hold it
_Pattern = tuple[str, tuple[tuple[str, tuple[str, ...]], ...]]  # the image; each task's files


class FileIndex:
    """Store each frame as a key, such as its stem, and a pattern of paths that frames share.

    So millions of frames take about 30 bytes each, and no Python objects that loader workers would
    copy. Paths are relative to `root`, with forward slashes.
    """

    def __init__(self, root: Path) -> None:
        self.root = root
        self.problems: list[str] = []  # any one of them stops a run
        self.missing: list[str] = []  # files, which stop a run unless bad frames are skipped
        self.n_incomplete = 0  # the frames left out because of a missing file
        self.warnings: list[str] = []
        self.left_out: dict[str, str] = {}  # by file, the reason why it is not used
        self.untouched: set[tuple[str, str]] = set()  # images, and files that only predict them
        self._keys, self._ends, self._pattern_of = bytearray(), array("Q", [0]), array("I")
        self._patterns: list[_Pattern] = []
        self._numbers: dict[_Pattern, int] = {}
        self._listings: dict[str, frozenset[str]] = {}

    def __len__(self) -> int:
        return len(self._pattern_of)

    def add(self, key: str, image: str, labels: Mapping[str, Sequence[str]]) -> None:
        """Add a frame, or count it as incomplete if one of its files is missing.

        A task's files are its label and whatever else decoding needs; none means unlabelled.
        """
        tasks = tuple(
            (task, tuple(name.replace(key, _KEY) for name in names))
            for task, names in labels.items()
            if names
        )
        files = [image, *(name for names in labels.values() for name in names)]
        if not all([self.require(name) for name in files]):  # noqa: C419
            self.n_incomplete += 1
        else:
            pattern = (image.replace(key, _KEY), tasks)
            if pattern not in self._numbers:
                self._numbers[pattern] = len(self._patterns)
                self._patterns.append(pattern)
            self._pattern_of.append(self._numbers[pattern])
            self._keys += os.fsencode(key)
            self._ends.append(len(self._keys))

    def image(self, index: int) -> str:
        return self._patterns[self._pattern_of[index]][0].replace(_KEY, self._key(index))

    def labels(self, index: int) -> dict[str, list[str]]:
        key, (_, tasks) = self._key(index), self._patterns[self._pattern_of[index]]
        return {task: [name.replace(_KEY, key) for name in names] for task, names in tasks}

    def listing(self, folder: str) -> frozenset[str]:
        """Return the file names in `folder`. One listing is far cheaper than a look-up per file."""
        if folder not in self._listings:
            try:
                with os.scandir(self.root / folder) as entries:
                    self._listings[folder] = frozenset(e.name for e in entries if e.is_file())
            except (OSError, ValueError) as error:
                refuse_unlistable(error)
                self._listings[folder] = frozenset()
        return self._listings[folder]

    def forget_listings(self) -> None:
        self._listings.clear()

    def exists(self, name: str) -> bool:
        folder, _, file = name.rpartition("/")
        return file in self.listing(folder) or os.path.isfile(source_at(self.root / name).file)

    def require(self, name: str, where: str = "") -> bool:
        """Return whether the file exists. If it does not, record it in `missing`."""
        if not (exists := self.exists(name)):
            self.missing.append(
                f"{where}{self.root / name} does not exist. Restore it, or leave its image out."
            )
        return exists

    def first_of(self, *names: str) -> str:
        """Return the first name that exists, also trying upper-case suffixes; else `names[0]`."""
        capitals = (stem + suffix.upper() for stem, suffix in map(os.path.splitext, names))
        return next(filter(self.exists, chain(names, capitals)), names[0])

    def _key(self, index: int) -> str:
        return os.fsdecode(bytes(self._keys[self._ends[index] : self._ends[index + 1]]))
