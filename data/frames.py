"""Define a split of a data set: its images, with their labels as stored."""

import os
from abc import ABC, abstractmethod
from bisect import bisect
from collections.abc import Callable, Mapping, Sequence, Sized
from contextlib import nullcontext, suppress
from dataclasses import dataclass
from functools import lru_cache
from hashlib import sha256
from itertools import accumulate
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
from PIL import Image

from unite.data.geometry.camera import Camera
from unite.data.index import FileIndex
from unite.data.labels import ClassMap, LabelKind, ObjectMap
from unite.data.labels.object_map import of_classes
from unite.data.scenes.blocks import Block
from unite.data.sources import FileSource, Size, Source, source_at
from unite.data.sources.bands import BANDS, DEPTH, Bands, reads_bands
from unite.data.sources.photos import examine_rgb, read_rgb
from unite.utils.errors import UserError
from unite.utils.files import RASTER_DRIVERS, TIFF_SUFFIXES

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
    has_blocks = False  # whether each source is a `Block` of a scene, and its name no file's
    bands: Bands | None = None  # the inputs beyond RGB, which `label` reads as the task BANDS
    stretch = False  # whether `image` fills the range of a byte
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
    def source(self, index: int) -> Source:
        """Return the image as its file holds it, without reading it yet."""

    def image(self, index: int) -> Image.Image:
        """Return the image as the 8-bit RGB that the network sees."""
        if isinstance(source := self.source(index), Block):
            return source.input(self.stretch).image
        return read_rgb(source, self.stretch)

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
        if isinstance(source := self.source(index), Block):
            image, doubts = self.image(index), source.scene.doubts(self.stretch, self.bands)
        else:
            image, doubts = examine_rgb(source, self.stretch, reads_bands(self.bands))
        if self.bands:
            self.label(index, BANDS, self.bands, (image.height, image.width))  # for its errors
        return image, doubts + self.doubts(index)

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

    def grouping(self, index: int) -> bytes:
        """Return what tells this frame's objects apart, as far as its `parts` leave that out."""
        return b""

    def point_rows(self, index: int) -> Sequence["Row"]:
        """Return the rows of points.csv that label this frame."""
        return ()


class FileFrames(Frames):
    """Read frames from a `FileIndex`. A layout with a special encoding overrides `read_label`.

    A layout that numbers the classes in its own way gives `classes`, which then reads its masks.
    """

    def __init__(self, index: FileIndex, classes: ClassMap | None = None) -> None:
        self._class_map, self.encoded_as_set = classes, classes is None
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

    def source(self, index: int) -> Source:
        return source_at(self.root / self.name(index))

    def label(self, index: int, task: str, kind: LabelKind, size: Size | None) -> np.ndarray:
        source = source_at(self.root / self.labelled(index)[task])
        kind = self._class_map if self._class_map and isinstance(kind, ClassMap) else kind
        label = self.read_label(index, task, kind, source, size)
        if size and label.shape[:2] != size:
            turned = " once upright as its EXIF data says" if label.shape[1::-1] == size else ""
            hint = ", or set LABELS.ORIENTATION to stored" if turned and self.format else ""
            raise UserError(
                f"{source} is {label.shape[0]}×{label.shape[1]}, but its image "
                f"{self.name(index)} is {size[0]}×{size[1]}{turned}. Save both at one size{hint}."
            )
        # Without `size`, a fault of the image is left for its own reader to report.
        with nullcontext() if size else suppress(UserError):
            gaps = _gaps(image := self.root / self.name(index), source_at(image).version())
            if gaps is not None and gaps.shape == label.shape[:2]:
                return kind.masked(label, ~gaps)
        return label

    def read_label(
        self, index: int, task: str, kind: LabelKind, source: FileSource, size: Size | None
    ) -> np.ndarray:
        return kind.read(source)

    def companions(self, index: int, task: str) -> list[Path]:
        """Return the other files that decoding a label needs, such as a camera."""
        return [self.root / name for name in self.index.labels(index)[task][1:]]


@lru_cache(maxsize=1)  # for the frame's other labels
def _gaps(image: Path, version: bytes) -> np.ndarray | None:
    """Return where an image has no data, and so no label counts; or None if that is nowhere."""
    may_have_gaps = image.suffix.lower() in (*TIFF_SUFFIXES, *RASTER_DRIVERS, ".pfm", ".png")
    return source_at(image).gaps() if may_have_gaps else None


def _of_the_original(method: str) -> Callable[..., Any]:
    """Return a method of `Subset` that asks the frames which it was taken from."""

    def ask(subset: "Subset", index: int, *arguments: Any) -> Any:
        frames, position = subset.original(index)
        return getattr(frames, method)(position, *arguments)

    return ask


class Subset(Frames):
    """Present the frames at `indices`, or by default all of them, for a subclass to change."""

    def __init__(self, frames: Frames, indices: Sequence[int] | np.ndarray | None = None) -> None:
        self.frames, self.indices = frames, range(len(frames)) if indices is None else indices
        self.bands, self.stretch = frames.bands, frames.stretch
        self.root, self.left_out = frames.root, frames.left_out
        self.may_hold_points, self.has_blocks = frames.may_hold_points, frames.has_blocks
        self.description_files = frames.description_files

    def __len__(self) -> int:
        return len(self.indices)

    def original(self, index: int) -> tuple[Frames, int]:
        """Return the frames that one of these was taken from, and its index there."""
        return self.frames, int(self.indices[index])

    name = _of_the_original("name")
    labelled = _of_the_original("labelled")
    source = _of_the_original("source")
    label = _of_the_original("label")
    camera = _of_the_original("camera")
    doubts = _of_the_original("doubts")
    files = _of_the_original("files")
    label_files = _of_the_original("label_files")
    parts = _of_the_original("parts")
    grouping = _of_the_original("grouping")
    point_rows = _of_the_original("point_rows")


class Countable(NamedTuple):
    """This says which classes of the label `seg` have objects that count for a task."""

    class_map: ClassMap
    classes: Sequence[int]


class ForTasks(Subset):
    """Present frames as a run needs them, with their labels under the tasks' names.

    Several tasks may read the same files. With `stretch`, each image fills the range of a byte.
    A task that is in `countable` gets only the objects of those classes.
    """

    def __init__(
        self,
        frames: Frames,
        labels_of: Mapping[str, str],
        stretch: bool = False,
        bands: Bands | None = None,
        countable: Mapping[str, Countable] | None = None,
    ) -> None:
        super().__init__(frames)
        self._countable = countable or {}
        self._labels_of, self.stretch, self.bands = labels_of, stretch, bands
        self.format = frames.format
        self.problems, self.warnings = frames.problems, frames.warnings
        self.missing, self.n_incomplete = frames.missing, frames.n_incomplete

    def labelled(self, index: int) -> Mapping[str, str]:
        names = self.frames.labelled(index)
        return {task: names[label] for task, label in self._labels_of.items() if label in names}

    def label(self, index: int, task: str, kind: LabelKind, size: Size | None) -> np.ndarray:
        if not isinstance(kind, Bands):
            label = self.frames.label(index, self._labels_of[task], kind.stored_as, size)
            return self._counted(index, task, label) if isinstance(kind, ObjectMap) else label
        source, metres = self.source(index), None
        if isinstance(source, Block):
            return np.asarray(source.input(self.stretch, kind).bands)
        if DEPTH in kind.names and DEPTH in self.frames.labelled(index):
            metres = self.frames.label(index, DEPTH, kind.depth, size or source.size)
        return kind.read(source, metres)

    def _counted(self, index: int, task: str, ids: np.ndarray) -> np.ndarray:
        """Return the objects that count. With no segmentation to tell their classes, all do."""
        if task not in self._countable or "seg" not in self.frames.labelled(index):
            return ids
        class_map, countable = self._countable[task]
        classes = self.frames.label(index, "seg", class_map, (ids.shape[0], ids.shape[1]))
        return of_classes(ids, classes, countable, int(class_map.invalid))


class WithoutClasses(Subset):
    """Present the same frames, with the listed classes of each task made void."""

    def __init__(self, frames: Frames, classes: Mapping[str, Sequence[int]]) -> None:
        super().__init__(frames)
        self._classes = classes

    def label(self, index: int, task: str, kind: LabelKind, size: Size | None) -> np.ndarray:
        label, void = self.frames.label(index, task, kind, size), self._classes.get(task)
        return np.where(np.isin(label, void), kind.invalid, label) if void else label


class Joined(Subset):
    """Concatenate several splits of one data set."""

    def __init__(self, splits: Sequence[Frames]) -> None:
        self._splits, self._starts = splits, list(accumulate(map(len, splits), initial=0))
        super().__init__(splits[0], range(self._starts[-1]))

    def original(self, index: int) -> tuple[Frames, int]:
        split = bisect(self._starts, index) - 1
        return self._splits[split], index - self._starts[split]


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
