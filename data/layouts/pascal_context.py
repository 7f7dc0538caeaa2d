"""Read PASCAL-Context with the labels of its five-task benchmark, in the PASCAL_MT layout."""

from collections.abc import Callable, Sequence
from pathlib import Path

import numpy as np

from unite.data.frames import FileFrames, Frames
from unite.data.index import FileIndex
from unite.data.labels import VOID, ClassMap, LabelKind
from unite.data.sampling.augment import nearest_pixels
from unite.data.sources import FileSource, Size, source_at
from unite.data.sources.photos import read_rgb
from unite.utils.files import read_stems, reading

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

CLASSES = {
    "seg": CLASS_NAMES,
    "parts": ("background", "head", "torso", "upper arm", "lower arm", "upper leg", "lower leg"),
    "saliency": ("background", "salient"),
    "context": tuple(f"label {number}" for number in range(460)),
}
LABELS = dict.fromkeys(CLASSES, "seg") | {"normal": "normal"}

_PERSON = 15
_PART_OF = {
    name: part
    for part, names in enumerate(
        (
            "hair head lear lebrow leye mouth nose rear rebrow reye",
            "neck torso",
            "luarm ruarm",
            "lhand llarm rhand rlarm",
            "luleg ruleg",
            "lfoot llleg rfoot rlleg",
        ),
        start=1,
    )
    for name in names.split()
}


def open_pascal_context(root: Path, split: str, tasks: Sequence[str]) -> Frames:
    index = FileIndex(root)
    for stem in read_stems(root, f"ImageSets/Context/{split}.txt"):
        context = [f"pascal-context/trainval/{stem}.mat"]
        files = {  # by task: the possible paths of each file that its label needs
            "seg": [[f"semseg/VOC12/{stem}.png", f"semseg/pascal-context/{stem}.png"]],
            "normal": [[f"normals_distill/{stem}.png"], context],
            "parts": [[f"human_parts/{stem}.mat"]],
            "saliency": [[f"sal_distill/{stem}.png"]],
            "context": [context],
        }
        labels = {task: [index.first_of(*names) for names in files[task]] for task in tasks}
        index.add(stem, index.first_of(f"JPEGImages/{stem}.jpg"), labels)
    return _PascalContext(index, ClassMap(len(CLASS_NAMES)))


class _PascalContext(FileFrames):
    def read_label(
        self, index: int, task: str, kind: LabelKind, source: FileSource, size: Size | None
    ) -> np.ndarray:
        label = _resized(_READERS.get(task, kind.read)(source), size)
        for path in self.companions(index, task):
            valid = np.isin(_resized(_context(source_at(path)), label.shape[:2]), NORMAL_CLASSES)
            label = kind.masked(label, valid)
        return label


def _context(source: FileSource) -> np.ndarray:
    from scipy.io import loadmat

    with reading(source.file, "a MATLAB file with a LabelMap"), source.file.open("rb") as file:
        if (ids := loadmat(file)["LabelMap"]).max() >= len(CLASSES["context"]):
            raise ValueError(f"it holds the label {ids.max()}")
        return ids.astype(np.int16)


def _parts(source: FileSource) -> np.ndarray:
    """Read the human parts. As in the benchmark, an image that has none is unlabelled."""
    from scipy.io import loadmat

    with reading(source.file, "a MATLAB file of PASCAL-Part"), source.file.open("rb") as file:
        objects = loadmat(file, struct_as_record=False)["anno"].item().objects.ravel()
        parts = [p for one in objects if one.class_ind.item() == _PERSON for p in one.parts.ravel()]
        label = np.zeros(parts[0].mask.shape, "B") if parts else np.full((1, 1), VOID, "B")
        for part in parts:
            label[part.mask > 0] = _PART_OF[part.part_name.item()]
        return label


_READERS: dict[str, Callable[[FileSource], np.ndarray]] = {
    "parts": _parts,
    "saliency": lambda source: (np.asarray(read_rgb(source).convert("L")) > 127).astype(np.uint8),
    "context": _context,
}


def _resized(label: np.ndarray, size: Sequence[int] | None) -> np.ndarray:
    """Resize a label to its image, as the benchmark's loader does, taking the nearest pixel."""
    for axis, length in enumerate(size or ()):
        if label.shape[axis] != length:
            label = label.take(nearest_pixels(label.shape[axis], length), axis)
    return label
