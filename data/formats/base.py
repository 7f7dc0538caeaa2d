"""Define what every format of the user's folder offers: its splits, classes and masks."""

import os
import re
import unicodedata
from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator, Mapping, Sequence
from functools import cached_property
from pathlib import Path
from typing import ClassVar, NamedTuple

import numpy as np

from unite.data.files import IMAGE_SUFFIXES, read_lines, refuse_unlistable
from unite.data.index import FileIndex
from unite.data.labels import ClassMap
from unite.data.photos import Size
from unite.utils.errors import UserError

BACKGROUND, IGNORED = "background", "__ignore__"

_ROLES = {
    "train": "train(ing)?",
    "val": "val(id(ation)?)?",
    "test": "test(ing|-dev)?",
    "both": "trainval",
}


class Entry(NamedTuple):
    """An entry names one image of an export, and its label file."""

    image: str  # relative to the root, as `label` is
    key: str  # the image's path in its folder, without the suffix. Label files are named after it
    label: str = ""  # the file that holds its segmentation, if the export has one for it


class Point(NamedTuple):
    x: float  # in pixels, from the image's left edge
    y: float
    name: str  # of its class. Empty if the user skipped the point


class Export(ABC):
    """An export is a data set in one format, as an annotation tool writes it.

    `splits` maps the export's name for each split to the file or folder that it is read from.
    """

    title: ClassVar[str]
    has_masks: ClassVar[bool] = True  # if False, masks lie in a folder, like other tasks' labels
    surely_upright: ClassVar[bool] = False  # whether its tool is known to obey EXIF
    may_hold_points: ClassVar[bool] = False
    packages: ClassVar[tuple[str, ...]] = ()  # the optional packages that this format needs

    def __init__(self, root: Path, splits: Mapping[str, str]) -> None:
        self.root, self.splits = root, splits

    @classmethod
    @abstractmethod
    def find_splits(cls, root: Path) -> Mapping[str, str]:
        """Return each split's file or folder, or nothing if `root` is not in this format."""

    @abstractmethod
    def entries(self, split: str, index: FileIndex) -> Iterable[Entry]:
        """Return the entries of a split. Warnings and problems are added to `index`."""

    @abstractmethod
    def own_classes(self) -> Iterable[str]:
        """Return the class names that the export states, if any, in index order."""

    def read(self, image: str, path: Path, kind: ClassMap, size: Size, void: bool) -> np.ndarray:
        """Return an entry's mask. With `void`, pixels that no shape covers are unlabelled."""
        mask = self.read_mask(path, kind)
        if void and self.background is None:
            raise UserError(
                f"LABELS.UNCOVERED is void, but no class of {self.root} is called {BACKGROUND}. "
                "Leave it out, or make a value void with LABELS.VALUE_MAP."
            )
        return kind.masked(mask, mask != self.background) if void else mask

    def points(self, path: Path) -> list[Point]:
        """Return the points of a label file that holds only points. Its mask is then all void."""
        return []

    def part(self, image: str, path: Path) -> bytes | None:
        """Return this image's part of a label file that several images share; else None."""
        return None

    def description_files(self) -> Iterable[str]:
        """Return the files that it reads besides its entries', such as lists of classes or splits.

        They are paths under the root, and need not exist. Any file that is neither one of these
        nor an entry's is reported as unused.
        """
        return [*self.splits.values(), "class_names.txt"]

    def lists_classes(self) -> bool:
        """Return whether the classes come from a list, not from the labels that happen to occur."""
        return bool(self.class_names)

    def read_mask(self, path: Path, kind: ClassMap) -> np.ndarray:
        return kind.read(path)

    @cached_property
    def class_names(self) -> tuple[str, ...]:
        return tidy_names(self.own_classes())

    @cached_property
    def background(self) -> int | None:
        return next((i for i, n in enumerate(self.class_names) if n.lower() == BACKGROUND), None)

    def splits_for(self, role: str) -> list[str]:
        """Return the splits with this role. Training falls back to the splits with no role."""
        named = [name for name in self.splits if role_of(name) == role]
        named = [role] if role in named else named
        without_role = [name for name in self.splits if not role_of(name)]
        return named or (without_role if role == "train" else [])

    @property
    def splits_in_use(self) -> list[str]:
        """Return the splits that define the classes and tasks: train and val, or else test."""
        return [*self.splits_for("train"), *self.splits_for("val")] or self.splits_for("test")


def role_of(name: str) -> str:
    """Return `train`, `val`, `test`, `both` or "" for a name such as `valid` or `train2017`."""
    fitting = (
        role for role, pattern in _ROLES.items() if re.fullmatch(rf"(?i)({pattern})_?\d*", name)
    )
    return next(fitting, "")


def tidy_names(names: Iterable[str]) -> tuple[str, ...]:
    """Normalise class names. LabelMe's `_background_` is renamed, and `__ignore__` is dropped."""
    return tuple(tidy_name(name) for name in names if name != IGNORED)


def tidy_name(name: object) -> str:
    """Normalise a class name's accents and outer spaces, and LabelMe's `_background_`."""
    text = unicodedata.normalize("NFC", str(name)).strip()
    return BACKGROUND if text.strip("_") == BACKGROUND else text


def places_of_classes(names: Iterable[str], among: Sequence[str]) -> list[int | None]:
    """Return each name's index in `among`, or None. Match exactly first, then ignoring case."""
    exact = {tidy_name(name): place for place, name in enumerate(among)}
    tidy = list(map(tidy_name, names))
    loose = {name.casefold(): place for name, place in exact.items() if name not in tidy}
    return [exact[name] if name in exact else loose.pop(name.casefold(), None) for name in tidy]


def listed_names(path: Path) -> tuple[str, ...]:
    """Return the class names in a file, one per line, or nothing if there is no such file."""
    if not path.exists():
        return ()
    if not (names := tidy_names(read_lines(path).values())):
        raise UserError(f"{path} is empty. It needs one class name a line.")
    return names


def names_in(folder: Path, folders: bool = False) -> list[str]:
    """Return the sorted names of a folder's files or folders, except hidden ones and __MACOSX."""
    try:
        with os.scandir(folder) as entries:
            names = [entry.name for entry in entries if entry.is_dir() == folders]
    except OSError as error:
        refuse_unlistable(error)
        return []
    return sorted(name for name in names if not name.startswith((".", "__MACOSX")))


def split_folders(root: Path) -> list[str]:
    """Return the folders that are named like splits, or else [""] for the root itself."""
    return [n for n in names_in(root, folders=True) if role_of(n) or n == "default"] or [""]


def images_in(folder: Path) -> Iterator[str]:
    return (name for name in names_in(folder) if split_suffix(name)[1] in IMAGE_SUFFIXES)


def split_suffix(name: str) -> tuple[str, str]:
    """Return the stem in Unicode NFC (macOS writes accents apart), and the lower-case suffix."""
    stem, suffix = os.path.splitext(name)
    return unicodedata.normalize("NFC", stem), suffix.lower()


def by_stem(index: FileIndex, folder: str, names: Iterable[str]) -> dict[str, str]:
    """Map the stem of each file name in `folder` to its path under the root."""
    files: dict[str, str] = {}
    for name in names:
        path = joined(folder, name)
        if (first := files.setdefault(split_suffix(name)[0], path)) != path:
            index.problems.append(
                f"{index.root / first} and {name} have one stem. Rename or remove one."
            )
    return files


def joined(*parts: str) -> str:
    """Join the parts of a path with slashes, leaving out empty parts."""
    return "/".join(filter(None, parts))
