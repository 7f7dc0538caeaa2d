"""A split of a data set: images with their labels as stored."""

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from hashlib import sha256
from pathlib import Path

import numpy as np
from PIL import Image

from data.files import read_rgb
from data.labels import LabelKind
from utils.errors import UserError


@dataclass(frozen=True)
class Frame:
    image: Image.Image
    labels: dict[str, np.ndarray]


class Frames(ABC):
    @abstractmethod
    def __len__(self) -> int: ...

    @abstractmethod
    def name(self, index: int) -> str:
        """The image's path under the data set's root, with forward slashes."""

    @abstractmethod
    def read(self, index: int, kinds: Mapping[str, LabelKind]) -> Frame:
        """The image, and the labels of the tasks in `kinds`."""

    def fingerprint(self) -> str:
        """Changes with the images' names and their order, but not with where they are mounted."""
        digest = sha256()
        for index in range(len(self)):
            digest.update(f"{self.name(index)}\n".encode())
        return f"{len(self)} images, {digest.hexdigest()[:12]}"


class FileFrames(Frames):
    """Frames in files under `root`. Each list of `labels` is in the order of `images`."""

    def __init__(
        self, root: Path, images: Sequence[str], labels: Mapping[str, Sequence[str]]
    ) -> None:
        self.root, self.images, self.labels = root, images, labels

    def __len__(self) -> int:
        return len(self.images)

    def name(self, index: int) -> str:
        return self.images[index]

    def read(self, index: int, kinds: Mapping[str, LabelKind]) -> Frame:
        image = read_rgb(self.root / self.images[index])
        labels = {}
        for task, kind in kinds.items():
            path = self.root / self.labels[task][index]
            labels[task] = kind.read(path)
            height, width = labels[task].shape[:2]
            if (width, height) != image.size:
                raise UserError(
                    f"{path} is {height}×{width}, but its image {self.images[index]} is "
                    f"{image.height}×{image.width}. Save both at one size."
                )
        return Frame(image, labels)


class Subset(Frames):
    def __init__(self, frames: Frames, indices: Sequence[int]) -> None:
        self.frames, self.indices = frames, indices

    def __len__(self) -> int:
        return len(self.indices)

    def name(self, index: int) -> str:
        return self.frames.name(self.indices[index])

    def read(self, index: int, kinds: Mapping[str, LabelKind]) -> Frame:
        return self.frames.read(self.indices[index], kinds)


def hold_out(frames: Frames, share: float) -> tuple[Frames, Frames]:
    """Split into the rest and a held-out share.

    The choice depends on the images' names alone, so every seed and trial holds out the same.
    """
    if len(frames) < 2:
        raise UserError(
            "TRAIN.HOLDOUT needs at least two training images. Add some, or set it to 0."
        )
    count = min(max(round(share * len(frames)), 1), len(frames) - 1)
    order = sorted(range(len(frames)), key=lambda i: sha256(frames.name(i).encode()).digest())
    return Subset(frames, sorted(order[count:])), Subset(frames, sorted(order[:count]))
