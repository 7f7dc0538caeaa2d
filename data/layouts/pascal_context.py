"""PASCAL-Context with VOC's 21 classes and distilled normals, in the PASCAL_MT layout."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np

from data.augment import nearest_pixels
from data.files import reading
from data.frames import FileFrames, Frames, Size
from data.index import FileIndex
from data.labels import ClassMap, LabelKind
from data.layouts.stems import read_stems

TASKS = ("seg", "normal")
CLASS_NAMES = (
    "background", "aeroplane", "bicycle", "bird", "boat", "bottle", "bus", "car", "cat", "chair",
    "cow", "dining table", "dog", "horse", "motorbike", "person", "potted plant", "sheep", "sofa",
    "train", "tv monitor",
)  # fmt: skip
# The PASCAL-Context label ids on which the ASTMT benchmark counts a normal as valid.
NORMAL_CLASSES = (
    3, 4, 6, 9, 10, 11, 13, 15, 17, 18, 22, 23, 29, 30, 33, 34, 36, 37, 38, 39, 41, 43, 46, 49, 50,
    51, 53, 55, 56, 59, 61, 62, 65, 66, 68, 69, 72, 73, 78, 83, 84, 85, 87, 88, 95, 96, 101, 104,
    105, 107, 111, 113, 115, 122, 124, 135, 141, 142, 143, 146, 150, 154, 157, 158, 159, 165, 172,
    174, 181, 183, 184, 191, 193, 195, 197, 199, 202, 213, 215, 216, 219, 220, 223, 225, 228, 230,
    232, 233, 238, 239, 242, 243, 246, 250, 251, 252, 255, 260, 261, 263, 269, 272, 273, 275, 281,
    283, 284, 285, 286, 287, 288, 290, 291, 292, 293, 295, 304, 307, 309, 310, 314, 315, 319, 323,
    329, 330, 331, 336, 342, 345, 349, 350, 351, 352, 355, 357, 368, 370, 371, 374, 379, 380, 383,
    384, 397, 401, 403, 405, 407, 408, 411, 412, 413, 414, 417, 419, 421, 423, 427, 429, 430, 432,
    440, 441, 442, 443, 444, 446, 454, 457,
)  # fmt: skip

_CLASSES = ClassMap(len(CLASS_NAMES))


def open_pascal_context(root: Path, split: str, tasks: Sequence[str]) -> Frames:
    index = FileIndex(root)
    for stem in read_stems(root, f"ImageSets/Context/{split}.txt"):
        labels = {
            "seg": [
                index.first_of(f"semseg/VOC12/{stem}.png", f"semseg/pascal-context/{stem}.png")
            ],
            "normal": [
                index.first_of(f"normals_distill/{stem}.png"),
                f"pascal-context/trainval/{stem}.mat",
            ],
        }
        index.add(stem, index.first_of(f"JPEGImages/{stem}.jpg"), {t: labels[t] for t in tasks})
    return _PascalContext(index)


class _PascalContext(FileFrames):
    encoded_as_set = False

    def read_label(self, kind: LabelKind, paths: Sequence[Path], size: Size | None) -> np.ndarray:
        if isinstance(kind, ClassMap):
            return _resized(_CLASSES.read(paths[0]), size)
        from scipy.io import loadmat

        normals = _resized(kind.read(paths[0]), size)
        with reading(paths[1], "a MATLAB file with a LabelMap"), paths[1].open("rb") as file:
            context = _resized(loadmat(file)["LabelMap"], normals.shape[:2])
        return kind.masked(normals, np.isin(context, NORMAL_CLASSES))


def _resized(label: np.ndarray, size: Sequence[int] | None) -> np.ndarray:
    """The benchmark's loader resizes a label to its image. This takes the nearest pixel."""
    for axis, length in enumerate(size or ()):
        if label.shape[axis] != length:
            label = label.take(nearest_pixels(label.shape[axis], length), axis)
    return label
