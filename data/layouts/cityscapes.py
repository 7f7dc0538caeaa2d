"""Read Cityscapes, as its four archives unpack."""

import json
from collections.abc import Sequence
from pathlib import Path

import numpy as np
from torchvision.datasets import Cityscapes

from unite.data.frames import FileFrames, Frames
from unite.data.index import FileIndex
from unite.data.labels import ClassMap, LabelKind, ObjectMap
from unite.data.labels.depth_map import read_depth_values
from unite.data.labels.object_map import renumbered, stored_numbers
from unite.data.sources import FileSource, Size
from unite.utils.errors import UserError
from unite.utils.files import files_under, read_text, reading

TASKS = ("seg", "instances", "depth")
CLASS_NAMES = tuple(c.name for c in Cityscapes.classes if not c.ignore_in_eval)
COUNTABLE = tuple(c.name for c in Cityscapes.classes if c.has_instances and not c.ignore_in_eval)

CLASSES = ClassMap(
    len(CLASS_NAMES),
    value_map=tuple((c.id, c.train_id) for c in Cityscapes.classes),
    remedy="Restore the file from the gtFine archive",
)
_UNSCORED = [c.id for c in Cityscapes.classes if c.ignore_in_eval]
_COUNTABLE = [c.id for c in Cityscapes.classes if c.has_instances]
_IMAGE_END = "_leftImg8bit.png"
_FILES = {
    "seg": {"gtFine": "_gtFine_labelIds.png"},
    "instances": {"gtFine": "_gtFine_instanceIds.png"},
    "depth": {"disparity": "_disparity.png", "camera": "_camera.json"},
}


def open_cityscapes(root: Path, split: str, tasks: Sequence[str]) -> Frames:
    index, images = FileIndex(root), f"leftImg8bit/{split}"
    names = [
        n for n in files_under(root / images, {".png"}) if n.lower().endswith(_IMAGE_END.lower())
    ]
    if not names:
        raise UserError(
            f"{root / images} holds no CITY/*{_IMAGE_END}. "
            "DATASET_DIR must be the folder that holds leftImg8bit."
        )
    for task in tasks:
        for folder in _FILES[task]:
            if not (root / folder / split).is_dir():
                raise UserError(
                    f"{root / folder / split} does not exist. Unpack the {folder} archive, "
                    f"or drop {task} from MTL.TASKS."
                )
    for name in names:
        key = name[: -len(_IMAGE_END)]
        labels = {
            task: [index.first_of(f"{top}/{split}/{key}{end}") for top, end in _FILES[task].items()]
            for task in tasks
        }
        index.add(key, f"{images}/{name}", labels)
    return _Cityscapes(index, CLASSES)


def read_objects(
    source: FileSource, countable: Sequence[int] = _COUNTABLE, void: Sequence[int] = _UNSCORED
) -> np.ndarray:
    """Read a file of `instanceIds`, in which an object is 1000 times its class plus its number.

    Any other pixel has only its class. If that is `countable`, the pixel is in a crowd.
    """
    numbers = stored_numbers(source)
    in_object = numbers >= 1000
    classes = np.where(in_object, numbers // 1000, numbers)
    is_void = np.isin(classes, void) | np.isin(numbers, countable)
    return renumbered(np.where(is_void, -1, numbers * in_object))


class _Cityscapes(FileFrames):
    def read_label(
        self, index: int, task: str, kind: LabelKind, source: FileSource, size: Size | None
    ) -> np.ndarray:
        if isinstance(kind, ClassMap):
            return kind.read(source)
        if isinstance(kind, ObjectMap):
            return read_objects(source)
        (path,) = self.companions(index, task)
        with reading(path, "a camera with extrinsic.baseline and intrinsic.fx"):
            camera = json.loads(read_text(path))
            scale = float(camera["extrinsic"]["baseline"]) * float(camera["intrinsic"]["fx"])
        stored = read_depth_values(source)
        if stored.dtype.itemsize == 1:
            raise UserError(f"{source} has 8 bits, not 16. Restore it from its archive.")
        disparity = (stored.astype(np.float32) - 1) / 256
        return np.divide(scale, disparity, out=np.zeros_like(disparity), where=disparity > 0)
