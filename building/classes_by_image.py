"""Find which classes and labels each training image of the user's data has."""

from collections.abc import Mapping
from contextlib import suppress
from functools import partial

import numpy as np

from unite.building.datasets import Values, own_folder
from unite.building.named_tasks import complete_tasks, make_task
from unite.data.frames import Frames
from unite.data.labels import OBJECTS, VOID, ClassMap
from unite.data.workers import read_each
from unite.tasks import Task
from unite.utils.errors import UserError
from unite.utils.isolation import memo


def classes_by_image(values: Values, frames: Frames) -> np.ndarray:
    """Return a boolean row for each frame: which labels it has, and then which classes.

    All of the folder's labels count, so that runs of different tasks hold out the same images.
    """
    folder = own_folder(values)
    named = [key.split(".")[1] for key in values if key.startswith("TASKS.")]
    labels = sorted(filter(folder.has_labels, {"seg", "normal", "depth", *named} - {OBJECTS}))
    if folder.has_object_masks():  # other objects come from the files of `seg`
        labels.append(OBJECTS)
    kinds = {name: kind for name in labels if (kind := _class_map(values, name))}
    every = folder.open("train", labels)
    row_of = {every.name(index): index for index in range(len(every))}
    if (key := (repr((folder, labels, kinds)), *row_of)) not in (known := memo("classes")):
        read = partial(_row, every, labels, kinds)
        known[key] = np.array(list(read_each(read, range(len(every)), "counting classes", 16)))
    return known[key][[row_of[frames.name(index)] for index in range(len(frames))]]


def _class_map(values: Values, name: str) -> ClassMap | None:
    task = segmentation_task(values, name)
    return task.label_kind if task and isinstance(task.label_kind, ClassMap) else None


def segmentation_task(values: Values, name: str) -> Task | None:
    """Return the task that reads a label's classes, if it has any. The run need not have it."""
    if values.get(f"TASKS.{name}.KIND", name) != "seg":
        return None
    alone = {**values, "MTL.TASKS": [name], "MTL.N_OUTPUT_PER_TASK": [VOID]}  # if none are named
    with suppress(UserError):  # which a run of that task reports
        complete_tasks(alone)
        return make_task(alone, name)
    return None


def _row(
    frames: Frames, labels: list[str], kinds: Mapping[str, ClassMap], index: int
) -> np.ndarray:
    labelled = frames.labelled(index)
    columns = [np.array([name in labelled for name in labels], bool)]
    for name, kind in kinds.items():
        columns.append(np.zeros(kind.n_classes, bool))
        with suppress(UserError):  # reported or skipped later, when the frame is read
            if name in labelled:
                columns[-1] = kind.count(frames.label(index, name, kind, None)) > 0
    return np.concatenate(columns)
