"""Arranging scores for display: with their tasks and units, and class by class."""

from collections.abc import Mapping
from math import isnan
from typing import Any

from unite.building import build
from unite.inference.trained import stored_settings
from unite.storage.checkpoint import read_without_weights
from unite.storage.run_folder import RunFolder
from unite.storage.selection import find_checkpoint
from unite.tasks import Task
from unite.tasks.class_scores import class_scores
from unite.tasks.intervals import stored_intervals


def as_results(
    metrics: Mapping[str, Any], details: Mapping[str, Any], tasks: Mapping[str, Task]
) -> dict[str, Any]:
    """Return a model's scores in the format that `evaluate` returns."""
    classes = {name: class_scores(of) for name, of in details.items() if "class_iou" in of}
    return {
        **metrics,
        "intervals": stored_intervals(details),
        "tasks": {name: task.kind for name, task in tasks.items()},
        "class_iou": {name: details[name]["class_iou"] for name in classes},
        "never_predicted": {
            name: [key for key, of in scores.items() if of["pixels"] and isnan(of["precision"])]
            for name, scores in classes.items()
        },
        "classes": classes,
    }


def last_results(run: RunFolder) -> dict[str, Any]:
    """Return the scores of a run that has just ended, in the format that `evaluate` returns."""
    checkpoint = read_without_weights(find_checkpoint(run.path))
    record, tasks = checkpoint.record, build.tasks(stored_settings(checkpoint))
    return as_results(record["metrics"], record["details"], tasks) | {"step": record["step"]}
