"""Read NYU Depth v2, in the three layouts that multi-task code bases ship it in."""

from collections.abc import Sequence
from pathlib import Path, PurePosixPath

from unite.data.frames import FileFrames, Frames
from unite.data.geometry.camera import Camera
from unite.data.index import FileIndex
from unite.data.labels import ClassMap
from unite.utils.errors import UserError
from unite.utils.files import files_under, read_lines, read_stems

TASKS = ("seg", "normal", "depth")
CLASS_NAMES = (
    "wall", "floor", "cabinet", "bed", "chair", "sofa", "table", "door", "window", "bookshelf",
    "picture", "counter", "blinds", "desk", "shelves", "curtain", "dresser", "pillow", "mirror",
    "floor mat", "clothes", "ceiling", "books", "refrigerator", "television", "paper", "towel",
    "shower curtain", "box", "whiteboard", "person", "night stand", "toilet", "sink", "lamp",
    "bathtub", "bag", "otherstructure", "otherfurniture", "otherprop",
)  # fmt: skip
ARRAYS_CLASS_NAMES = (
    "bed", "books", "ceiling", "chair", "floor", "furniture", "objects", "picture", "sofa", "table",
    "tv", "wall", "window",
)  # fmt: skip
# The Kinect's colour camera, as the data set's toolbox gives it in camera_params.m.
CAMERA = Camera(518.858, 519.470, 325.582, 253.736, (480, 640), "NYUv2's camera")

_LIST_OF_TASK = {"seg": "seg", "normal": "normal_mask", "depth": "depth"}
_LIST_OF_SPLIT = {"train": "training", "val": "testing"}
_MT_FILES = {
    "seg": ("segmentation", ".png"),
    "normal": ("normals", ".npy", ".png"),
    "depth": ("depth", ".npy"),
}
_ARRAYS_FOLDER = {"seg": "label", "normal": "normal", "depth": "depth"}


class _KinectFrames(FileFrames):
    def camera(self, index: int) -> Camera | None:
        """Return the camera of a whole frame. A copy of another size may be cropped."""
        return CAMERA if self.source(index).size == CAMERA.size else None


def class_names(root: Path | None) -> tuple[str, ...]:
    return ARRAYS_CLASS_NAMES if root and _layout(root) == "arrays" else CLASS_NAMES


def open_nyud(root: Path, split: str, tasks: Sequence[str]) -> Frames:
    if (layout := _layout(root)) is None:
        raise UserError(
            f"{root} holds none of list/training_seg.txt, gt_sets/train.txt and train/image/0.npy. "
            "Give DATASET_DIR the folder that holds one, or set DATASET_NAME to folder."
        )
    openers = {"lists": _open_lists, "mt": _open_mt, "arrays": _open_arrays}
    return openers[layout](root, split, tasks)


def _layout(root: Path) -> str | None:
    signs = {"list": "lists", "gt_sets": "mt", "train/image": "arrays", "val/image": "arrays"}
    return next((layout for name, layout in signs.items() if (root / name).is_dir()), None)


def _open_lists(root: Path, split: str, tasks: Sequence[str]) -> Frames:
    """Join the tasks' lists by image, in the order of the images' names."""
    index = FileIndex(root)
    paths = {t: root / "list" / f"{_LIST_OF_SPLIT[split]}_{_LIST_OF_TASK[t]}.txt" for t in tasks}
    lists = {task: _read_list(index, path, task) for task, path in paths.items()}
    for image in sorted({image for labels in lists.values() for image in labels}):
        for task, labels in lists.items():
            if labels and image not in labels:
                index.problems.append(
                    f"{paths[task]} lacks {image}, which another task's list has. "
                    "List the same images for every task."
                )
        files = {task: lists[task][image] for task in tasks if image in lists[task]}
        if all(files.values()):
            index.add(PurePosixPath(image).stem, image, files)
        else:
            index.n_incomplete += 1
    return _KinectFrames(index)


def _read_list(index: FileIndex, path: Path, task: str) -> dict[str, list[str]]:
    if not path.is_file():
        index.problems.append(f"{path} does not exist. Restore it, or drop {task} from MTL.TASKS.")
        return {}
    if not (lines := read_lines(path)):
        index.problems.append(f"{path} is empty. It needs a line IMAGE LABEL for each image.")
    labels: dict[str, list[str]] = {}
    for number, line in lines.items():
        where, words = f"{path}, line {number}: ", line.replace("\\", "/").split()
        if len(words) != 2:
            index.problems.append(
                f"{where}expected IMAGE LABEL, two paths without spaces, got {line[:200]!r}."
            )
            continue
        image, label = (PurePosixPath(word.lstrip("/")).as_posix() for word in words)
        has_image = index.require(image, where)
        files = [label] if index.require(label, where) and has_image else []
        if labels.setdefault(image, files) != files:
            index.problems.append(f"{where}{image} already has another label. Drop one line.")
    return labels


def _open_mt(root: Path, split: str, tasks: Sequence[str]) -> Frames:
    index = FileIndex(root)

    def find(stem: str, folder: str, *suffixes: str) -> str:
        return index.first_of(*(f"{folder}/{stem}{suffix}" for suffix in suffixes))

    for stem in read_stems(root, f"gt_sets/{split}.txt"):
        labels = {task: [find(stem, *_MT_FILES[task])] for task in tasks}
        index.add(stem, find(stem, "images", ".jpg", ".png"), labels)
    return _KinectFrames(index, ClassMap(len(CLASS_NAMES), ignore_label=0, offset=1))


def _open_arrays(root: Path, split: str, tasks: Sequence[str]) -> Frames:
    index = FileIndex(root)
    names = sorted(files_under(root / split / "image", {".npy"}), key=lambda n: (len(n), n))
    if not names:
        raise UserError(f"{root / split / 'image'} holds no .npy file. Restore the split.")
    for name in names:
        labels = {task: [f"{split}/{_ARRAYS_FOLDER[task]}/{name}"] for task in tasks}
        index.add(name, f"{split}/image/{name}", labels)
    return FileFrames(index, ClassMap(len(ARRAYS_CLASS_NAMES), ignore_label=-1))
