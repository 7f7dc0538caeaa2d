"""The table of data sets, and how settings open each."""

from collections.abc import Callable, Collection
from dataclasses import dataclass
from pathlib import Path

from yacs.config import CfgNode

from data import nyud, rooms
from data.frames import Frames
from utils.errors import UserError


@dataclass(frozen=True)
class DataSet:
    class_names: tuple[str, ...]
    tasks: Collection[str]
    open: Callable[[CfgNode, str], Frames]  # from the settings, and "train" or "val"


def _root(cfg: CfgNode) -> Path:
    if not cfg.DATASET_DIR:
        raise UserError(
            f"DATASET_DIR is not set, and {cfg.DATASET_NAME} needs it. "
            "Add --set DATASET_DIR=FOLDER, or put it among the hyperparameters."
        )
    if not Path(cfg.DATASET_DIR).is_dir():
        raise UserError(f"DATASET_DIR {cfg.DATASET_DIR} is not a folder. Correct the path.")
    return Path(cfg.DATASET_DIR)


def _open_nyud(cfg: CfgNode, split: str) -> Frames:
    return nyud.open_nyud(_root(cfg), split, cfg.MTL.TASKS)


def _open_rooms(cfg: CfgNode, split: str) -> Frames:
    n_images = cfg.ROOMS.N_TRAIN if split == "train" else cfg.ROOMS.N_VAL
    return rooms.Rooms(split, n_images, tuple(cfg.ROOMS.SIZE))


DATASETS = {
    "nyud": DataSet(nyud.CLASS_NAMES, nyud.LIST_OF_TASK, _open_nyud),
    "rooms": DataSet(rooms.CLASS_NAMES, rooms.TASKS, _open_rooms),
}
