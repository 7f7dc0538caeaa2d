"""The table of data sets, and how settings open each."""

from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass
from pathlib import Path

from yacs.config import CfgNode

from data import rooms
from data.frames import Frames
from data.layouts import cityscapes, folder, nyud, pascal_context, taskonomy
from utils.errors import UserError
from utils.tasks import TASKS


@dataclass(frozen=True)
class DataSet:
    class_names: Callable[[Path | None], Sequence[str]]  # from its folder; none if it states none
    tasks: Collection[str]
    open: Callable[[CfgNode, str], Frames]  # from the settings, and "train" or "val"
    packages: tuple[str, ...] = ()  # that only it needs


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
) -> Callable[[CfgNode, str], Frames]:
    return lambda cfg, split: open_split(
        root_of(cfg.DATASET_NAME, cfg.DATASET_DIR), split, cfg.MTL.TASKS
    )


def _open_taskonomy(cfg: CfgNode, split: str) -> Frames:
    column = cfg.TASKONOMY.EVALUATE_ON if split == "val" else split
    root = root_of(cfg.DATASET_NAME, cfg.DATASET_DIR)
    return taskonomy.open_taskonomy(root, column, cfg.MTL.TASKS, cfg.TASKONOMY.SPLIT_FILE)


def _open_rooms(cfg: CfgNode, split: str) -> Frames:
    n_images = cfg.ROOMS.N_TRAIN if split == "train" else cfg.ROOMS.N_VAL
    return rooms.Rooms(split, n_images, tuple(cfg.ROOMS.SIZE))


DATASETS = {
    "nyud": DataSet(nyud.class_names, nyud.TASKS, _in_files(nyud.open_nyud)),
    "cityscapes": DataSet(
        lambda _: cityscapes.CLASS_NAMES, cityscapes.TASKS, _in_files(cityscapes.open_cityscapes)
    ),
    "pascal_context": DataSet(
        lambda _: pascal_context.CLASS_NAMES,
        pascal_context.TASKS,
        _in_files(pascal_context.open_pascal_context),
        packages=("scipy",),
    ),
    "taskonomy": DataSet(lambda _: taskonomy.CLASS_NAMES, taskonomy.TASKS, _open_taskonomy),
    "folder": DataSet(folder.class_names, TASKS, _in_files(folder.open_folder)),
    "rooms": DataSet(lambda _: rooms.CLASS_NAMES, rooms.TASKS, _open_rooms),
}
