"""NYU Depth v2 with 40 classes, in the list layout of NDDR-CNN and MTL-NAS."""

from collections.abc import Sequence
from pathlib import Path

from data.files import read_text
from data.frames import FileFrames, Frames
from utils.errors import UserError

CLASS_NAMES = (
    "wall", "floor", "cabinet", "bed", "chair", "sofa", "table", "door", "window", "bookshelf",
    "picture", "counter", "blinds", "desk", "shelves", "curtain", "dresser", "pillow", "mirror",
    "floor mat", "clothes", "ceiling", "books", "refrigerator", "television", "paper", "towel",
    "shower curtain", "box", "whiteboard", "person", "night stand", "toilet", "sink", "lamp",
    "bathtub", "bag", "otherstructure", "otherfurniture", "otherprop",
)  # fmt: skip

LIST_OF_TASK = {"seg": "seg", "normal": "normal_mask"}
_LIST_OF_SPLIT = {"train": "training", "val": "testing"}


def open_nyud(root: Path, split: str, tasks: Sequence[str]) -> Frames:
    """Join the tasks' lists by image, in the first list's order."""
    paths = {t: root / "list" / f"{_LIST_OF_SPLIT[split]}_{LIST_OF_TASK[t]}.txt" for t in tasks}
    lists = {task: _read_list(root, path) for task, path in paths.items()}
    images = list(dict.fromkeys(image for labels in lists.values() for image in labels))
    for task, labels in lists.items():
        if absent := [image for image in images if image not in labels]:
            raise UserError(
                f"{paths[task]} lacks {absent[0]}, which another task's list has "
                f"({len(absent)} such images). List the same images for every task."
            )
    return FileFrames(root, images, {t: [lists[t][image] for image in images] for t in tasks})


def _read_list(root: Path, path: Path) -> dict[str, str]:
    if not path.is_file():
        raise UserError(
            f"{path} does not exist. DATASET_DIR must be the folder that holds list/{path.name}."
        )
    labels: dict[str, str] = {}
    for number, line in enumerate(read_text(path).splitlines(), start=1):
        names = [name.lstrip("/") for name in line.replace("\\", "/").split()]
        if not names:
            continue
        where = f"{path}, line {number}"
        if len(names) != 2:
            raise UserError(
                f"{where}: expected IMAGE LABEL, two paths without spaces, got {line!r}."
            )
        for name in names:
            if not (root / name).is_file():
                raise UserError(
                    f"{where}: {root / name} does not exist. Restore it or drop the line."
                )
        if labels.setdefault(names[0], names[1]) != names[1]:
            raise UserError(
                f"{where}: {names[0]} already has another label. Drop one of the lines."
            )
    if not labels:
        raise UserError(f"{path} is empty. It needs a line IMAGE LABEL for each image.")
    return labels
