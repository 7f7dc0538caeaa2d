"""A split of a data set: images with their labels as stored."""

import os
from abc import ABC, abstractmethod
from bisect import bisect
from collections.abc import Iterable, Mapping, Sequence, Sized
from dataclasses import dataclass
from hashlib import sha256
from itertools import accumulate
from pathlib import Path

import numpy as np
from PIL import Image

from unite.data.camera import Camera
from unite.data.index import FileIndex
from unite.data.labels import LabelKind
from unite.data.photos import Header, Raw, Size, as_rgb, photo_doubts, read_header, read_raw
from unite.utils.errors import UserError


@dataclass(frozen=True)
class Frame:
    image: Image.Image
    labels: dict[str, np.ndarray]  # without the tasks that the image is unlabelled for


class Frames(ABC):
    problems: Sequence[str] = ()  # found without reading a frame
    missing: Sequence[str] = ()  # likewise, but each only cost its frame
    n_incomplete = 0  # those frames, which are not among these
    warnings: Sequence[str] = ()
    format = ""  # in words, where it was recognised
    may_hold_points = False
    encoded_as_set = False  # whether the files' encoding is the kinds' own, or the layout's

    @abstractmethod
    def __len__(self) -> int: ...

    @abstractmethod
    def name(self, index: int) -> str:
        """The image's path under the data set's root, with forward slashes."""

    @abstractmethod
    def labelled(self, index: int) -> Mapping[str, str]:
        """The name of the image's label, for each task that it has one for."""

    @abstractmethod
    def header(self, index: int) -> Header: ...

    @abstractmethod
    def image(self, index: int) -> Image.Image: ...

    def raw(self, index: int) -> Raw:
        """The image as its file holds it."""
        return self.image(index)

    def camera(self, index: int) -> Camera | None:
        return None

    def doubts(self, index: int) -> list[str]:
        """Likely mistakes in a frame, and their remedies, in words that fit any such frame."""
        return []

    @abstractmethod
    def label(self, index: int, task: str, kind: LabelKind, size: Size | None) -> np.ndarray:
        """`size` is the image's, if that is known."""

    def examine(self, index: int) -> tuple[Image.Image, list[str]]:
        """The image, and the doubts about it."""
        return self.image(index), self.doubts(index)

    def read(self, index: int, kinds: Mapping[str, LabelKind]) -> Frame:
        image, labelled = self.image(index), self.labelled(index)
        size = (image.height, image.width)
        return Frame(
            image,
            {t: self.label(index, t, kind, size) for t, kind in kinds.items() if t in labelled},
        )

    def label_files(self, index: int) -> Iterable[str]:
        return self.labelled(index).values()

    def files(self, index: int) -> list[Path]:
        """The image's, and then all that its labels are read from."""
        return []

    def parts(self, index: int) -> dict[Path, bytes]:
        """For those of its `files` that hold other frames' labels too, what they say of it."""
        return {}

    def fingerprint(self, with_labels: bool = True) -> str:
        """Changes with the files' names and their order, but not with where they are mounted."""
        digest = sha256()
        for index in range(len(self)):
            labels = sorted(self.label_files(index)) if with_labels else []
            digest.update(os.fsencode("\0".join([self.name(index), *labels, "\n"])))
        return f"{len(self)} images, {digest.hexdigest()[:12]}"


class FileFrames(Frames):
    """A layout with an encoding of its own overrides `read_label`."""

    encoded_as_set = True

    def __init__(self, index: FileIndex) -> None:
        index.forget_listings()
        self.index = index
        self.problems = list(dict.fromkeys(index.problems))
        self.warnings = list(dict.fromkeys(index.warnings))
        self.missing, self.n_incomplete = list(dict.fromkeys(index.missing)), index.n_incomplete

    def __len__(self) -> int:
        return len(self.index)

    def name(self, index: int) -> str:
        return self.index.image(index)

    def labelled(self, index: int) -> Mapping[str, str]:
        return {task: names[0] for task, names in self.index.labels(index).items()}

    def files(self, index: int) -> list[Path]:
        labels = (name for _, names in sorted(self.index.labels(index).items()) for name in names)
        return [self.index.root / name for name in (self.name(index), *labels)]

    def image(self, index: int) -> Image.Image:
        return as_rgb(self.raw(index), self.index.root / self.name(index))

    def header(self, index: int) -> Header:
        return read_header(self.index.root / self.name(index))

    def raw(self, index: int) -> Raw:
        return read_raw(self.index.root / self.name(index))

    def label(self, index: int, task: str, kind: LabelKind, size: Size | None) -> np.ndarray:
        paths = [self.index.root / name for name in self.index.labels(index)[task]]
        label = self.read_files(index, task, kind, paths, size)
        if size and label.shape[:2] != size:
            turned = " once upright as its EXIF data says" if label.shape[1::-1] == size else ""
            raise UserError(
                f"{paths[0]} is {label.shape[0]}×{label.shape[1]}, but its image "
                f"{self.name(index)} is {size[0]}×{size[1]}{turned}. Save both at one size"
                f"{', or set LABELS.ORIENTATION to stored' * bool(turned and self.format)}."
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
        self.frames, self.indices, self.may_hold_points = frames, indices, frames.may_hold_points

    def __len__(self) -> int:
        return len(self.indices)

    def name(self, index: int) -> str:
        return self.frames.name(int(self.indices[index]))

    def labelled(self, index: int) -> Mapping[str, str]:
        return self.frames.labelled(int(self.indices[index]))

    def label_files(self, index: int) -> Iterable[str]:
        return self.frames.label_files(int(self.indices[index]))

    def files(self, index: int) -> list[Path]:
        return self.frames.files(int(self.indices[index]))

    def parts(self, index: int) -> dict[Path, bytes]:
        return self.frames.parts(int(self.indices[index]))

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
    """The frames as a run takes them, with their labels under the tasks' names.

    Several tasks may read the same files. With `stretch`, each image fills the range of a byte.
    """

    def __init__(self, frames: Frames, labels_of: Mapping[str, str], stretch: bool = False) -> None:
        super().__init__(frames, range(len(frames)))
        self._labels_of, self._stretch, self.format = labels_of, stretch, frames.format
        self.problems, self.warnings = frames.problems, frames.warnings
        self.missing, self.n_incomplete = frames.missing, frames.n_incomplete

    def image(self, index: int) -> Image.Image:
        return as_rgb(self.frames.raw(index), Path(self.name(index)), self._stretch)

    def examine(self, index: int) -> tuple[Image.Image, list[str]]:
        raw = self.frames.raw(index)
        doubts = [*photo_doubts(raw, self._stretch), *self.frames.doubts(index)]
        return as_rgb(raw, Path(self.name(index)), self._stretch), doubts

    def labelled(self, index: int) -> Mapping[str, str]:
        names = self.frames.labelled(index)
        return {task: names[own] for task, own in self._labels_of.items() if own in names}

    def label(self, index: int, task: str, kind: LabelKind, size: Size | None) -> np.ndarray:
        return self.frames.label(index, self._labels_of[task], kind.stored_as, size)


class WithoutClasses(Subset):
    """The same frames, with some of each task's classes void."""

    def __init__(self, frames: Frames, classes: Mapping[str, Sequence[int]]) -> None:
        super().__init__(frames, range(len(frames)))
        self._classes = classes

    def label(self, index: int, task: str, kind: LabelKind, size: Size | None) -> np.ndarray:
        label, void = self.frames.label(index, task, kind, size), self._classes.get(task)
        return np.where(np.isin(label, void), kind.invalid, label) if void else label


class Joined(Frames):
    """One split after another."""

    def __init__(self, parts: Sequence[Frames]) -> None:
        self._parts, self._starts = parts, list(accumulate(map(len, parts), initial=0))

    def _place(self, index: int) -> tuple[Frames, int]:
        part = bisect(self._starts, index) - 1
        return self._parts[part], index - self._starts[part]

    def __len__(self) -> int:
        return self._starts[-1]

    def name(self, index: int) -> str:
        part, own = self._place(index)
        return part.name(own)

    def labelled(self, index: int) -> Mapping[str, str]:
        part, own = self._place(index)
        return part.labelled(own)

    def header(self, index: int) -> Header:
        part, own = self._place(index)
        return part.header(own)

    def image(self, index: int) -> Image.Image:
        part, own = self._place(index)
        return part.image(own)

    def label(self, index: int, task: str, kind: LabelKind, size: Size | None) -> np.ndarray:
        part, own = self._place(index)
        return part.label(own, task, kind, size)


def hold_out(frames: Frames, share: float) -> tuple[Frames, Frames]:
    """Split into the rest and a held-out share.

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
    """Up to `count` indices, far apart, since neighbours often show one scene."""
    return sorted({k * len(frames) // count for k in range(count)})
