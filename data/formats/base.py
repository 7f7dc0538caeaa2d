"""What every form of the user's own folder offers: its splits, its classes and its masks."""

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
    image: str  # under the root, as the label is
    key: str  # the image's path in its folder, less the suffix. Other labels are named so
    label: str = ""  # the file that holds its segmentation, if the export has one for it


class Point(NamedTuple):
    x: float  # in pixels, from the image's left edge
    y: float
    name: str  # of its class. Empty if it was asked about, and skipped


class Export(ABC):
    """`splits` maps the export's own name for each to the file or folder that it is read from."""

    title: ClassVar[str]
    has_masks: ClassVar[bool] = True  # else they are files in a folder, as other tasks' labels are
    surely_upright: ClassVar[bool] = False  # whether its tool is known to obey EXIF
    may_hold_points: ClassVar[bool] = False
    packages: ClassVar[tuple[str, ...]] = ()  # that only it needs

    def __init__(self, root: Path, splits: Mapping[str, str]) -> None:
        self.root, self.splits = root, splits

    @classmethod
    @abstractmethod
    def find_splits(cls, root: Path) -> Mapping[str, str]:
        """Empty if the folder is not of this form."""

    @abstractmethod
    def entries(self, split: str, index: FileIndex) -> Iterable[Entry]:
        """Warnings and problems go to `index`."""

    @abstractmethod
    def own_classes(self) -> Iterable[str]:
        """In the order of their indices. Empty if the export states none."""

    def read(self, image: str, path: Path, kind: ClassMap, size: Size, void: bool) -> np.ndarray:
        """An entry's mask. With `void`, what no shape covers is unlabelled."""
        mask = self.read_mask(path, kind)
        if void and self.background is None:
            raise UserError(
                f"LABELS.UNCOVERED is void, but no class of {self.root} is called {BACKGROUND}. "
                "Leave it out, or make a value void with LABELS.VALUE_MAP."
            )
        return kind.masked(mask, mask != self.background) if void else mask

    def points(self, path: Path) -> list[Point]:
        """Those of an entry's file that holds nothing but points. Its mask is then all void."""
        return []

    def part(self, image: str, path: Path) -> bytes | None:
        """All that an entry's file says of it, if that file holds other images' labels too."""
        return None

    def lists_classes(self) -> bool:
        """If not, its classes are those that happen to be labelled."""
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
        """By `role_of`. With no split that is named for training, the unnamed ones are."""
        named = [name for name in self.splits if role_of(name) == role]
        named = [role] if role in named else named
        others = [name for name in self.splits if not role_of(name)]
        return named or (others if role == "train" else [])

    @property
    def splits_in_use(self) -> list[str]:
        """Those that say what its classes and tasks are. A test split does only on its own."""
        return [*self.splits_for("train"), *self.splits_for("val")] or self.splits_for("test")


def role_of(name: str) -> str:
    """`train`, `val`, `test`, `both` or nothing, for a name such as `valid` or `train2017`."""
    fitting = (role for role, own in _ROLES.items() if re.fullmatch(rf"(?i)({own})_?\d*", name))
    return next(fitting, "")


def tidy_names(names: Iterable[str]) -> tuple[str, ...]:
    """With LabelMe's two special names taken as they are meant."""
    return tuple(tidy_name(name) for name in names if name != IGNORED)


def tidy_name(name: object) -> str:
    text = unicodedata.normalize("NFC", str(name)).strip()
    return BACKGROUND if text.strip("_") == BACKGROUND else text


def places_of_classes(names: Iterable[str], among: Sequence[str]) -> list[int | None]:
    """Where each is `among` those: as it is written, or else whatever its case."""
    exact = {tidy_name(name): place for place, name in enumerate(among)}
    tidy = list(map(tidy_name, names))
    loose = {name.casefold(): place for name, place in exact.items() if name not in tidy}
    return [exact[name] if name in exact else loose.pop(name.casefold(), None) for name in tidy]


def listed_names(path: Path) -> tuple[str, ...]:
    """One a line. Empty if there is no such file."""
    if not path.exists():
        return ()
    if not (names := tidy_names(read_lines(path).values())):
        raise UserError(f"{path} is empty. It needs one class name a line.")
    return names


def names_in(folder: Path, folders: bool = False) -> list[str]:
    """Its files or its folders, in order, less the hidden ones and a Mac's zip litter."""
    try:
        with os.scandir(folder) as entries:
            found = [entry.name for entry in entries if entry.is_dir() == folders]
    except OSError as error:
        refuse_unlistable(error)
        return []
    return sorted(name for name in found if not name.startswith((".", "__MACOSX")))


def split_folders(root: Path) -> list[str]:
    """Those that are named as splits; else the root itself, as the empty name."""
    return [n for n in names_in(root, folders=True) if role_of(n) or n == "default"] or [""]


def images_in(folder: Path) -> Iterator[str]:
    return (name for name in names_in(folder) if split_suffix(name)[1] in IMAGE_SUFFIXES)


def split_suffix(name: str) -> tuple[str, str]:
    """The rest, with accents as macOS does not write them, and the suffix in lower case."""
    stem, suffix = os.path.splitext(name)
    return unicodedata.normalize("NFC", stem), suffix.lower()


def by_stem(index: FileIndex, folder: str, names: Iterable[str]) -> dict[str, str]:
    """Those files of `folder`, as paths under the root."""
    files: dict[str, str] = {}
    for name in names:
        path = joined(folder, name)
        if (first := files.setdefault(split_suffix(name)[0], path)) != path:
            index.problems.append(
                f"{index.root / first} and {name} have one stem. Rename or remove one."
            )
    return files


def joined(*parts: str) -> str:
    return "/".join(filter(None, parts))
