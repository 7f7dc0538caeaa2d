"""Define what every format of the user's folder offers: its splits, classes and masks."""

import os
import re
import unicodedata
from abc import ABC, abstractmethod
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from functools import cached_property
from pathlib import Path
from typing import Any, ClassVar, NamedTuple

import numpy as np

from unite.data.files import IMAGE_SUFFIXES, files_under, read_lines, refuse_unlistable
from unite.data.index import FileIndex
from unite.data.labels import ClassMap
from unite.data.labels.class_map import VOID
from unite.data.sources import Size
from unite.utils.errors import UserError
from unite.utils.yaml_files import load_yaml

LABEL_FORMAT = "label format"  # the role in which formats are registered
BACKGROUND, IGNORED = "background", "__ignore__"

_ROLES = {
    "train": "train(ing)?",
    "val": "val(id(ation)?)?",
    "test": "test(ing|-dev)?",
    "both": "trainval",
}
_HELD_OUT = re.compile(
    r"(?i)(?<![a-z])(mini|e)?(val(id(ation)?|uation)?|test|dev|h[oe]ld.?out)(?![a-z])"
)
_NUMBER_FIRST = r"(?P<number>\d+)\s*[,:;=\t]\s*(?P<name>.+)"
_NUMBER_LAST = r"(?P<name>.+?)\s*[,;=\t]\s*(?P<number>\d+)"
_NUMBER_AND_SPACE = r"(?P<number>\d+)[.)]? +(?P<name>.+)"
_HEADER = re.compile(r"(?i)((id|idx|index|number|value|pixel|class|label|name)[\W_]*){2,}")
_VOID_NAME = re.compile(r"(?i)_*(void|ignored?|unlabell?ed)_*")


class Entry(NamedTuple):
    """An entry names one image of a data set, and its label file."""

    image: str  # relative to the root, as `label` is
    key: str  # the image's path in its folder, without the suffix. Label files are named after it
    label: str = ""  # the file that holds its segmentation, if it has one


class Point(NamedTuple):
    x: float  # in pixels, from the image's left edge
    y: float
    name: str  # of its class. Empty if the user skipped the point


class Format(ABC):
    """A format reads the data set in the folder `root`, as one annotation tool writes it.

    Formats that store shapes derive from `LabelFormat`, and the others from `MaskFormat`.
    """

    role: ClassVar[str] = LABEL_FORMAT
    title: ClassVar[str]
    has_masks: ClassVar[bool] = True  # if False, masks lie in a folder, like other tasks' labels
    surely_upright: ClassVar[bool] = False  # whether its tool is known to obey EXIF
    may_hold_points: ClassVar[bool] = False

    def __init__(self, root: Path) -> None:
        self.root = root

    @abstractmethod
    def find_splits(self) -> Mapping[str, str]:
        """Return each split's file or folder, or nothing if `root` is not in this format."""

    @cached_property
    def splits(self) -> Mapping[str, str]:
        return self.find_splits()

    @abstractmethod
    def entries(self, split: str, index: FileIndex) -> Iterable[Entry]:
        """Return the entries of a split. Warnings and problems are added to `index`."""

    @abstractmethod
    def stated_classes(self) -> Iterable[str]:
        """Return the class names that the data set states, if any, in index order."""

    @abstractmethod
    def mask(self, image: str, path: Path, kind: ClassMap, size: Size, void: bool) -> np.ndarray:
        """Return an entry's mask. With `void`, pixels that no shape covers are unlabelled."""

    def points(self, path: Path) -> list[Point]:
        """Return the points of a label file that holds only points. Its mask is then all void."""
        return []

    def outlines(self, image: str, path: Path, size: Size) -> Iterable[Any]:
        """Return the x, y points of each of an entry's shapes, in pixels, without drawing them."""
        return ()

    def part(self, image: str, path: Path) -> bytes | None:
        """Return this image's part of a label file that several images share; else None."""
        return None

    def description_files(self) -> Iterable[str]:
        """Return the files that it reads besides its entries', such as lists of classes or splits.

        They are paths under the root, and need not exist. Any file that is neither one of these
        nor an entry's is reported as unused.
        """
        return ["class_names.txt"]

    def lists_classes(self) -> bool:
        """Return whether the classes come from a list, not from the labels that happen to occur."""
        return bool(self.class_names)

    @cached_property
    def class_names(self) -> tuple[str, ...]:
        return tidy_names(self.stated_classes())

    @cached_property
    def background(self) -> int | None:
        return next((i for i, n in enumerate(self.class_names) if n.lower() == BACKGROUND), None)

    def splits_for(self, role: str) -> list[str]:
        """Return the splits with this role.

        Those with no role train too, but beside a training split not if their name suggests that
        they are held out, as `minival` does.
        """
        named = [name for name in self.splits if role_of(name) == role]
        if role != "train":
            return named
        without_role = [name for name in self.splits if not role_of(name)]
        return named + [name for name in without_role if not (named and _HELD_OUT.search(name))]

    def peers_of(self, split: str) -> list[str]:
        """Return the splits that are read together with this one, and itself."""
        peers = self.splits_for(role_of(split) or "train")
        return peers if split in peers else [split]

    def splits_before(self, split: str) -> list[str]:
        """Return the splits that keep an image which this one lists too.

        Those are its earlier peers. A split with no role may list all images, so it also leaves
        out those of validation and test.
        """
        peers = self.peers_of(split)
        held_out = [] if role_of(split) else [*self.splits_for("val"), *self.splits_for("test")]
        return [*peers[: peers.index(split)], *held_out]

    def note_role(self, index: FileIndex, split: str) -> None:
        """Warn if a split whose name gives no role is trained on beside a training split."""
        if not role_of(split) and any(role_of(name) == "train" for name in self.splits):
            index.warnings.append(
                f"{self.root / self.splits[split]} is not named after a split, so it is trained "
                "on. If it should not be, name it val2 or test2, or move it away."
            )

    @property
    def splits_in_use(self) -> list[str]:
        """Return the splits that define the classes and tasks: train and val, or else test."""
        return [*self.splits_for("train"), *self.splits_for("val")] or self.splits_for("test")


def role_of(name: str) -> str:
    """Return `train`, `val`, `test`, `both` or "" for a name such as `valid` or `train2017`."""
    number = r"[-_ ]?(\d*|\(\d+\))"
    fitting = (
        role for role, pattern in _ROLES.items() if re.fullmatch(f"(?i)({pattern}){number}", name)
    )
    return next(fitting, "")


def tidy_names(names: Iterable[str]) -> tuple[str, ...]:
    """Normalise class names. LabelMe's `_background_` is renamed, and `__ignore__` is dropped."""
    return tuple(tidy_name(name) for name in names if name != IGNORED)


def tidy_name(name: object) -> str:
    """Normalise a class name's accents and outer spaces, and LabelMe's `_background_`."""
    text = unicodedata.normalize("NFC", str(name)).strip()
    return BACKGROUND if text.strip("_") == BACKGROUND else text


def name_of_class(name: object, number: object) -> str:
    """Return the name that a file gives a class, or `class_NUMBER` if it gives none."""
    return ("" if name is None else str(name).strip()) or f"class_{number}"


def as_unquoted(name: str) -> str:
    """Return what a class name becomes where YAML reads it unquoted, as a master does: 007 is 7."""
    if re.fullmatch(r"class_\d+", name):  # it had no name
        return "None"
    if re.fullmatch(r"(?i)[-+.]?\d[\w.+-]{0,30}|true|false|null|~", name):
        with suppress(ValueError):
            return str(load_yaml(name, "A class name"))
    return name


def places_of_classes(names: Iterable[str], among: Sequence[str]) -> list[int | None]:
    """Return each name's index in `among`, or None. Match exactly first, then loosely.

    A stored run may hold the lines of a numbered list, whose numbers then give the order.
    """
    names = list(names)
    if set(among).isdisjoint(names):
        among = list(numbered_classes(among).values()) or among
    exact = {tidy_name(name): place for place, name in enumerate(among)}
    tidy = list(map(tidy_name, names))
    places = [exact.get(name) for name in tidy]
    for respell, respell_among in ((str.casefold,) * 2, (as_unquoted, str), (str, as_unquoted)):
        taken = set(places)
        free = {respell_among(name): at for name, at in exact.items() if at not in taken}
        places = [
            free.pop(respell(name), None) if place is None else place
            for name, place in zip(tidy, places, strict=True)
        ]
    return places


def listed_names(path: Path) -> tuple[str, ...]:
    """Return the class names in a file, one per line, or nothing if there is no such file."""
    return tuple(listed_classes(path).values())


def listed_classes(path: Path) -> dict[int, str]:
    """Return the classes in a file by their numbers, which are their positions unless stated."""
    if not path.exists():
        return {}
    lines = list(read_lines(path).values())
    if not (classes := numbered_classes(lines) or dict(enumerate(tidy_names(lines)))):
        raise UserError(f"{path} is empty. It needs one class name a line.")
    return classes


def numbered_classes(lines: Sequence[str]) -> dict[int, str]:
    """Return the classes of lines such as `2,pallet` in order, or nothing if they are not so."""
    if lines and _HEADER.fullmatch(lines[0]):
        lines = lines[1:]
    for pattern in (_NUMBER_FIRST, _NUMBER_LAST, _NUMBER_AND_SPACE):
        rows = [row for line in lines if (row := re.fullmatch(pattern, line))]
        classes = {int(row["number"]): tidy_name(row["name"].strip("\"'")) for row in rows}
        if not rows or len(set(classes.values())) < len(lines):
            continue
        classes = {
            number: name
            for number, name in sorted(classes.items())
            if name != IGNORED and not (number == VOID and _VOID_NAME.fullmatch(name))
        }
        # In `10 mph` and `50 cents` the number is part of the name.
        if pattern != _NUMBER_AND_SPACE or 0 in classes or max(classes, default=0) == len(classes):
            return classes
    return {}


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


def stems_under(index: FileIndex, folder: str, suffixes: Collection[str]) -> dict[str, str]:
    """Return the files with these suffixes in `folder` and below, as `by_stem` does."""
    return by_stem(index, folder, files_under(index.root / folder, suffixes))


def joined(*parts: str) -> str:
    """Join the parts of a path with slashes, leaving out empty parts."""
    return "/".join(filter(None, parts))
