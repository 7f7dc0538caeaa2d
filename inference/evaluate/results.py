"""Arranging scores for display: with their tasks and units, and class by class."""

import math
from collections.abc import Mapping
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
    kinds = {name: task.kind for name, task in tasks.items()}
    return {**metrics, "intervals": stored_intervals(details), "tasks": kinds, **_by_class(details)}


def _by_class(details: Mapping[str, Any]) -> dict[str, Any]:
    """Return each segmentation's figures by class, and the labelled classes it never predicts."""
    results: dict[str, Any] = {"class_iou": {}, "never_predicted": {}, "classes": {}}
    for name, task_details in details.items():
        if "class_iou" in task_details:
            results["classes"][name] = scores = class_scores(task_details)
            results["class_iou"][name] = task_details["class_iou"]
            results["never_predicted"][name] = [
                key for key, of in scores.items() if of["pixels"] and math.isnan(of["precision"])
            ]
    return results


def last_results(run: RunFolder) -> dict[str, Any]:
    """Return the scores of a run that has just ended, in the format that `evaluate` returns."""
    checkpoint = read_without_weights(find_checkpoint(run.path))
    record, tasks = checkpoint.record, build.tasks(stored_settings(checkpoint))
    return as_results(record["metrics"], record["details"], tasks) | {"step": record["step"]}
