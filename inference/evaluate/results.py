"""Scores as a person reads them: with their tasks and units, and class by class."""

from collections.abc import Mapping
from typing import Any

from unite.building import build
from unite.inference.trained import stored_settings
from unite.storage.checkpoint import read_without_weights
from unite.storage.run_folder import RunFolder
from unite.storage.selection import find_checkpoint
from unite.tasks import Task


def by_class(details: Mapping[str, Any]) -> dict[str, Any]:
    """For each segmentation, its classes' IoU, and those with labels but no predicted pixel."""
    found: dict[str, Any] = {"class_iou": {}, "never_predicted": {}}
    for name, own in details.items():
        if "class_iou" in own:
            rows, columns = own["confusion"], zip(*own["confusion"], strict=True)
            counts = zip(own["class_iou"], rows, columns, strict=True)
            found["class_iou"][name] = own["class_iou"]
            found["never_predicted"][name] = [
                c for c, row, said in counts if any(row) and not any(said)
            ]
    return found


def task_kinds(tasks: Mapping[str, Task]) -> dict[str, Any]:
    return {"tasks": {name: task.kind for name, task in tasks.items()}}


def last_results(run: RunFolder) -> dict[str, Any]:
    """Of a run that has just ended, as `evaluate` gives them."""
    checkpoint = read_without_weights(find_checkpoint(run.path))
    record, tasks = checkpoint.record, build.tasks(stored_settings(checkpoint))
    found = record["metrics"] | task_kinds(tasks) | by_class(record["details"])
    return found | {"step": record["step"]}
