"""Define what every format of the user's folder offers: its splits, classes and masks."""

import re
from abc import ABC, abstractmethod
from collections.abc import Iterable, Mapping, Sequence
from functools import cached_property
from pathlib import Path
from typing import Any, ClassVar, NamedTuple

import numpy as np

from unite.data import marks
from unite.data.formats.class_names import BACKGROUND, tidy_names
from unite.data.formats.paths import role_of
from unite.data.index import FileIndex
from unite.data.labels import ClassMap, ObjectMap
from unite.data.sources import FileSource, Size

LABEL_FORMAT = "label format"  # the role in which formats are registered

HELD_OUT = re.compile(
    r"(?i)(?<![a-z])(mini|e)?(val(id(ation)?|uation)?|test|dev|h[oe]ld.?out)(?![a-z])"
)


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
    def mask(
        self, image: str, label: FileSource, kind: ClassMap, size: Size, void: bool
    ) -> np.ndarray:
        """Return an entry's mask. With `void`, pixels that no shape covers are unlabelled."""

    def has_objects(self) -> bool:
        """Return whether the format's own files tell objects apart."""
        return False

    def object_files(self, entry: Entry, index: FileIndex) -> list[str]:
        """Return the files that hold an entry's objects, or none if it is unlabelled for them."""
        return []

    def objects(
        self, image: str, labels: Sequence[FileSource], size: Size, void: bool
    ) -> np.ndarray:
        """Return the ids of an entry's objects, of all classes, from its `object_files`."""
        return ObjectMap().read(labels[0])

    def grouping(self, image: str, path: Path) -> bytes:
        """Return what tells an entry's objects apart, as far as its `part` leaves that out."""
        return b""

    def is_untouched(self, image: str, path: Path) -> bool:
        """Return whether an image's label file is a prediction that nobody has corrected."""
        return marks.is_untouched(path)

    def is_prediction(self, image: str, path: Path) -> bool:
        """Return whether an entry's label began as a prediction, corrected or not."""
        return marks.is_prediction(path)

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
        return named + [name for name in without_role if not (named and HELD_OUT.search(name))]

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
