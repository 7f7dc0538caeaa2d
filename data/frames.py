"""Define a split of a data set: its images, with their labels as stored."""

import os
from abc import ABC, abstractmethod
from bisect import bisect
from collections.abc import Mapping, Sequence, Sized
from dataclasses import dataclass
from hashlib import sha256
from itertools import accumulate
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np
from PIL import Image

from unite.data.geometry.camera import Camera
from unite.data.index import FileIndex
from unite.data.labels import LabelKind
from unite.data.sources import ArraySource, Header, Size, Source, source_at
from unite.data.sources.bands import BANDS, DEPTH, Bands
from unite.data.sources.photos import examine_rgb, read_rgb
from unite.utils.errors import UserError

if TYPE_CHECKING:
    from unite.data.points.table import Row


@dataclass(frozen=True)
class Frame:
    """A frame is one image with its labels, which are not yet decoded."""

    image: Image.Image
    labels: dict[str, np.ndarray]  # without the tasks that the image is unlabelled for


class Frames(ABC):
    """This is the base class of a split: a sequence of frames that are read on demand."""

    problems: Sequence[str] = ()  # found without reading a frame
    missing: Sequence[str] = ()  # messages about missing files, whose frames are left out
    n_incomplete = 0  # how many frames were left out for a missing file
    warnings: Sequence[str] = ()
    format = ""  # the format's name for the user, if it was recognised
    may_hold_points = False
    bands: Bands | None = None  # the inputs beyond RGB, which `label` reads as the task BANDS
    encoded_as_set = False  # True if the label kinds set the files' encoding, not the layout
    root = Path()  # the folder that the names start from
    description_files: Sequence[str] = ()  # that are read besides the frames' own, such as lists
    left_out: Mapping[str, str] = {}  # files that the reader knows of and does not use, with why

    @abstractmethod
    def __len__(self) -> int: ...

    @abstractmethod
    def name(self, index: int) -> str:
        """Return the image's path under the data set's root, with forward slashes."""

    @abstractmethod
    def labelled(self, index: int) -> Mapping[str, str]:
        """Return the name of the image's label, for each task that it has one for."""

    @abstractmethod
    def header(self, index: int) -> Header: ...

    @abstractmethod
    def image(self, index: int) -> Image.Image: ...

    def source(self, index: int) -> Source:
        """Return the image as its file holds it, before conversion to 8-bit RGB."""
        return ArraySource(self.image(index), self.name(index))

    def camera(self, index: int) -> Camera | None:
        return None

    def doubts(self, index: int) -> list[str]:
        """Return a frame's likely mistakes and their remedies, worded to fit any frame."""
        return []

    @abstractmethod
    def label(self, index: int, task: str, kind: LabelKind, size: Size | None) -> np.ndarray:
        """Return a task's label as stored. `size` is the image's size, if it is known."""

    def examine(self, index: int) -> tuple[Image.Image, list[str]]:
        """Return the image, and the likely mistakes in its frame."""
        return self.image(index), self.doubts(index)

    def read(self, index: int, kinds: Mapping[str, LabelKind]) -> Frame:
        image, labelled = self.image(index), self.labelled(index)
        size = (image.height, image.width)
        present = {task: kind for task, kind in kinds.items() if task in labelled or task == BANDS}
        return Frame(image, {t: self.label(index, t, kind, size) for t, kind in present.items()})

    def label_files(self, index: int) -> dict[str, list[Path]]:
        """Return the files that each label is read from, by the data set's name for the label."""
        return {}

    def files(self, index: int) -> list[Path]:
        """Return the image's file, and then every file that its labels are read from."""
        return []

    def parts(self, index: int) -> dict[Path, bytes]:
        """Return this frame's part of each of its `files` that it shares with other frames."""
        return {}

    def point_rows(self, index: int) -> Sequence["Row"]:
        """Return the rows of points.csv that label this frame."""
        return ()


class FileFrames(Frames):
    """Read frames from a `FileIndex`. A layout with a special encoding overrides `read_label`."""

    encoded_as_set = True

    def __init__(self, index: FileIndex) -> None:
        index.forget_listings()
        self.index, self.root, self.left_out = index, index.root, index.left_out
        self.problems = list(dict.fromkeys(index.problems))
        self.warnings = list(dict.fromkeys(index.warnings))
        self.missing, self.n_incomplete = list(dict.fromkeys(index.missing)), index.n_incomplete

    def __len__(self) -> int:
        return len(self.index)

    def name(self, index: int) -> str:
        return self.index.image(index)

    def labelled(self, index: int) -> Mapping[str, str]:
        return {task: names[0] for task, names in self.index.labels(index).items()}

    def label_files(self, index: int) -> dict[str, list[Path]]:
        labels = sorted(self.index.labels(index).items())
        return {
            task: [source_at(self.root / name).file for name in names] for task, names in labels
        }

    def files(self, index: int) -> list[Path]:
        labels = (path for paths in self.label_files(index).values() for path in paths)
        return [source_at(self.root / self.name(index)).file, *labels]

    def image(self, index: int) -> Image.Image:
        return read_rgb(self.source(index))

    def header(self, index: int) -> Header:
        return self.source(index).header

    def source(self, index: int) -> Source:
        return source_at(self.index.root / self.name(index))

    def label(self, index: int, task: str, kind: LabelKind, size: Size | None) -> np.ndarray:
        paths = [self.index.root / name for name in self.index.labels(index)[task]]
        label = self.read_files(index, task, kind, paths, size)
        if size and label.shape[:2] != size:
            turned = " once upright as its EXIF data says" if label.shape[1::-1] == size else ""
            hint = ", or set LABELS.ORIENTATION to stored" if turned and self.format else ""
            raise UserError(
                f"{paths[0]} is {label.shape[0]}×{label.shape[1]}, but its image "
                f"{self.name(index)} is {size[0]}×{size[1]}{turned}. Save both at one size{hint}."
            )
        return label

    def read_files(
        self, index: int, task: str, kind: LabelKind, paths: Sequence[Path], size: Size | None
    ) -> np.ndarray:
        return self.read_label(task, kind, paths, size)

    def read_label(
        self, task: str, kind: LabelKind, paths: Sequence[Path], size: Size | None
    ) -> np.ndarray:
        return kind.read(paths[0])


class Subset(Frames):
    def __init__(self, frames: Frames, indices: Sequence[int] | np.ndarray) -> None:
        self.frames, self.indices = frames, indices
        self.may_hold_points, self.bands = frames.may_hold_points, frames.bands
        self.root, self.left_out = frames.root, frames.left_out
        self.description_files = frames.description_files

    def __len__(self) -> int:
        return len(self.indices)

    def name(self, index: int) -> str:
        return self.frames.name(int(self.indices[index]))

    def labelled(self, index: int) -> Mapping[str, str]:
        return self.frames.labelled(int(self.indices[index]))

    def label_files(self, index: int) -> dict[str, list[Path]]:
        return self.frames.label_files(int(self.indices[index]))

    def files(self, index: int) -> list[Path]:
        return self.frames.files(int(self.indices[index]))

    def parts(self, index: int) -> dict[Path, bytes]:
        return self.frames.parts(int(self.indices[index]))

    def point_rows(self, index: int) -> Sequence["Row"]:
        return self.frames.point_rows(int(self.indices[index]))

    def source(self, index: int) -> Source:
        return self.frames.source(int(self.indices[index]))

    def image(self, index: int) -> Image.Image:
        return self.frames.image(int(self.indices[index]))

    def header(self, index: int) -> Header:
        return self.frames.header(int(self.indices[index]))

    def camera(self, index: int) -> Camera | None:
        return self.frames.camera(int(self.indices[index]))

    def examine(self, index: int) -> tuple[Image.Image, list[str]]:
        return self.frames.examine(int(self.indices[index]))

    def label(self, index: int, task: str, kind: LabelKind, size: Size | None) -> np.ndarray:
        return self.frames.label(int(self.indices[index]), task, kind, size)


class ForTasks(Subset):
    """Present frames as a run needs them, with their labels under the tasks' names.

    Several tasks may read the same files. With `stretch`, each image fills the range of a byte.
    """

    def __init__(
        self,
        frames: Frames,
        labels_of: Mapping[str, str],
        stretch: bool = False,
        bands: Bands | None = None,
    ) -> None:
        super().__init__(frames, range(len(frames)))
        self._labels_of, self._stretch, self.bands = labels_of, stretch, bands
        self.format = frames.format
        self.problems, self.warnings = frames.problems, frames.warnings
        self.missing, self.n_incomplete = frames.missing, frames.n_incomplete

    def image(self, index: int) -> Image.Image:
        return read_rgb(self.frames.source(index), self._stretch)

    def examine(self, index: int) -> tuple[Image.Image, list[str]]:
        reads_bands = bool(self.bands and self.bands.reads_the_image)
        image, doubts = examine_rgb(self.frames.source(index), self._stretch, reads_bands)
        if self.bands:
            self._read_bands(index, self.bands)  # for its errors
        return image, doubts + self.frames.doubts(index)

    def labelled(self, index: int) -> Mapping[str, str]:
        names = self.frames.labelled(index)
        return {task: names[source] for task, source in self._labels_of.items() if source in names}

    def label(self, index: int, task: str, kind: LabelKind, size: Size | None) -> np.ndarray:
        if isinstance(kind, Bands):
            return self._read_bands(index, kind)
        return self.frames.label(index, self._labels_of[task], kind.stored_as, size)

    def _read_bands(self, index: int, bands: Bands) -> np.ndarray:
        size = self.header(index).size
        has_depth = DEPTH in bands.names and DEPTH in self.frames.labelled(index)
        metres = self.frames.label(index, DEPTH, bands.depth, size) if has_depth else None
        return bands.stacked(self.frames.source(index), metres)


class WithoutClasses(Subset):
    """Present the same frames, with the listed classes of each task made void."""

    def __init__(self, frames: Frames, classes: Mapping[str, Sequence[int]]) -> None:
        super().__init__(frames, range(len(frames)))
        self._classes = classes

    def label(self, index: int, task: str, kind: LabelKind, size: Size | None) -> np.ndarray:
        label, void = self.frames.label(index, task, kind, size), self._classes.get(task)
        return np.where(np.isin(label, void), kind.invalid, label) if void else label


class Joined(Frames):
    """Concatenate several splits into one."""

    def __init__(self, parts: Sequence[Frames]) -> None:
        self._parts, self._starts = parts, list(accumulate(map(len, parts), initial=0))
        self.bands, self.root = parts[0].bands, parts[0].root

    def _place(self, index: int) -> tuple[Frames, int]:
        part = bisect(self._starts, index) - 1
        return self._parts[part], index - self._starts[part]

    def __len__(self) -> int:
        return self._starts[-1]

    def name(self, index: int) -> str:
        part, offset = self._place(index)
        return part.name(offset)

    def labelled(self, index: int) -> Mapping[str, str]:
        part, offset = self._place(index)
        return part.labelled(offset)

    def label_files(self, index: int) -> dict[str, list[Path]]:
        part, offset = self._place(index)
        return part.label_files(offset)

    def parts(self, index: int) -> dict[Path, bytes]:
        part, offset = self._place(index)
        return part.parts(offset)

    def header(self, index: int) -> Header:
        part, offset = self._place(index)
        return part.header(offset)

    def point_rows(self, index: int) -> Sequence["Row"]:
        part, offset = self._place(index)
        return part.point_rows(offset)

    def image(self, index: int) -> Image.Image:
        part, offset = self._place(index)
        return part.image(offset)

    def label(self, index: int, task: str, kind: LabelKind, size: Size | None) -> np.ndarray:
        part, offset = self._place(index)
        return part.label(offset, task, kind, size)


def hold_out(frames: Frames, share: float) -> tuple[Frames, Frames]:
    """Split the frames in two, and return the remaining ones and the held-out share.

    The choice depends on the images' names alone, so every seed and trial holds out the same.
    """
    if len(frames) < 2:
        raise UserError(
            "Holding out a share (TRAIN.HOLDOUT) needs at least two training images. Add some, "
            "or give a validation split."
        )
    count = min(max(round(share * len(frames)), 1), len(frames) - 1)
    hashes = (sha256(os.fsencode(frames.name(i))).digest()[:8] for i in range(len(frames)))
    order = np.fromiter(hashes, "S8", len(frames)).argsort(kind="stable")
    return Subset(frames, np.sort(order[count:])), Subset(frames, np.sort(order[:count]))


def spread(frames: Sized, count: int) -> list[int]:
    """Return up to `count` evenly spaced indices, since neighbours often show the same scene."""
    return sorted({k * len(frames) // count for k in range(count) if len(frames)})
