"""A run's classes: from the settings, or else from the data set."""

from collections import Counter
from collections.abc import Mapping
from itertools import zip_longest
from pathlib import Path
from typing import Any

from yacs.config import CfgNode

from data.labels import VOID
from data.layouts.folder import CLASS_FILE
from experiments.datasets import DATASETS, root_of
from utils.errors import UserError
from utils.tasks import TASKS


def find_class_names(values: Mapping[str, Any]) -> list[str]:
    """`values` are flat settings. The data set is looked at only if they name no classes."""
    counts = zip_longest(values["MTL.TASKS"], values["MTL.N_OUTPUT_PER_TASK"])
    wanted = [count for task, count in counts if task and TASKS[task].has_classes]
    if not wanted:
        return values["CLASS_NAMES"]
    dataset, path = values["DATASET_NAME"], values["DATASET_DIR"]
    if names := values["CLASS_NAMES"]:
        source = "CLASS_NAMES"
    elif names := list(_stated(dataset, path)):
        source = str(Path(path, CLASS_FILE))
    elif wanted[0]:
        names, source = (
            [f"class {i}" for i in range(min(wanted[0], VOID + 1))],
            "MTL.N_OUTPUT_PER_TASK",
        )
    else:
        raise UserError(
            f"{root_of(dataset, path) / CLASS_FILE} does not exist, so the classes are unknown. "
            "Write one name a line there, or set CLASS_NAMES or MTL.N_OUTPUT_PER_TASK."
        )
    if not 2 <= len(names) <= VOID:
        raise UserError(
            f"{source} gives {'only one class' if len(names) < 2 else 'too many classes'}. "
            f"Give 2 to {VOID}, the background among them, and in a file one a line."
        )
    name, uses = Counter(names).most_common(1)[0]
    if uses > 1:
        raise UserError(f"{source} has {name!r} {uses} times. Give each class its own name.")
    return names


def check_class_names(cfg: CfgNode) -> None:
    """Refuse a data set whose classes are not the settings', which may be a checkpoint's."""
    if not any(TASKS[task].has_classes for task in cfg.MTL.TASKS):
        return
    stated = _stated(cfg.DATASET_NAME, cfg.DATASET_DIR)
    for index, (theirs, ours) in enumerate(zip_longest(stated, cfg.CLASS_NAMES) if stated else ()):
        if theirs != ours:
            raise UserError(
                f"Class {index} of this {cfg.DATASET_NAME} data set is {theirs!r}, but CLASS_NAMES "
                f"has {ours!r}. Use data with the model's classes; if only the names differ, add "
                "--set 'CLASS_NAMES=[]'."
            )


def _stated(dataset: str, path: str) -> tuple[str, ...]:
    return tuple(DATASETS[dataset].class_names(Path(path) if path else None))
