"""The table of data sets, and how settings open each."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from yacs.config import CfgNode

from unite.data import rooms
from unite.data.frames import Frames
from unite.data.layouts import cityscapes, folder, nyud, pascal_context, taskonomy
from unite.utils.errors import UserError

Opener = Callable[[CfgNode, str, Sequence[str]], Frames]


@dataclass(frozen=True)
class DataSet:
    class_names: Callable[[Path | None, str], Sequence[str]]  # of a label, if its folder states any
    labels: Mapping[str, str] | None  # each one's kind of task, by name. None is any
    open: Opener  # from the settings, "train" or "val", and the labels to find
    packages: tuple[str, ...] = ()  # that only it needs
    # For a kind of task that it has no files for, the label to make one from.
    derived: Mapping[str, str] = field(default_factory=lambda: {"edge": "seg"})


def root_of(name: str, path: str) -> Path:
    if not path:
        raise UserError(
            f"DATASET_DIR is not set, and {name} needs it. "
            "Add --set DATASET_DIR=FOLDER, or put it among the hyperparameters."
        )
    if not Path(path).is_dir():
        raise UserError(f"DATASET_DIR {path} is not a folder. Correct the path.")
    return Path(path)


def _in_files(
    open_split: Callable[[Path, str, Sequence[str]], Frames],
) -> Opener:
    return lambda cfg, split, labels: open_split(
        root_of(cfg.DATASET_NAME, cfg.DATASET_DIR), split, labels
    )


def _open_taskonomy(cfg: CfgNode, split: str, labels: Sequence[str]) -> Frames:
    column = cfg.TASKONOMY.EVALUATE_ON if split == "val" else split
    root = root_of(cfg.DATASET_NAME, cfg.DATASET_DIR)
    return taskonomy.open_taskonomy(root, column, labels, cfg.TASKONOMY.SPLIT_FILE)


def _open_rooms(cfg: CfgNode, split: str, labels: Sequence[str]) -> Frames:
    n_images = cfg.ROOMS.N_TRAIN if split == "train" else cfg.ROOMS.N_VAL
    return rooms.Rooms(split, n_images, tuple(cfg.ROOMS.SIZE))


def _plain(layout: Any, opener: Opener) -> DataSet:
    """One whose labels are named as their kinds, with the same classes in every copy."""
    return DataSet(lambda *_: layout.CLASS_NAMES, {task: task for task in layout.TASKS}, opener)


DATASETS = {
    "nyud": replace(_plain(nyud, _in_files(nyud.open_nyud)), class_names=nyud.class_names),
    "cityscapes": _plain(cityscapes, _in_files(cityscapes.open_cityscapes)),
    "pascal_context": DataSet(
        lambda _, label: pascal_context.CLASSES[label],
        pascal_context.LABELS,
        _in_files(pascal_context.open_pascal_context),
        packages=("scipy",),
        derived={"edge": "context"},
    ),
    "taskonomy": _plain(taskonomy, _open_taskonomy),
    "folder": DataSet(folder.class_names, None, _in_files(folder.open_folder), derived={}),
    "rooms": _plain(rooms, _open_rooms),
}
