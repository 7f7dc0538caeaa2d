"""Each class's scores, from a segmentation's confusion matrix, and why any of them is missing."""

import math
from collections import Counter
from collections.abc import Mapping
from typing import Any

import numpy as np

from unite.data.frames import Frames
from unite.tasks.seg import confusion_cells
from unite.tasks.task import Task

# Each figure's title in a table, and its format.
COLUMNS = {
    "iou": ("IoU %", ".1f"),
    "precision": ("Precision %", ".1f"),
    "recall": ("Recall %", ".1f"),
    "area": ("Predicted/true area", ".2f"),
}

_POINT_PIXELS = 25  # that validation scores around a point


def with_point_counts(
    details: Mapping[str, Any], tasks: Mapping[str, Task], frames: Frames
) -> dict[str, Any]:
    """Add to each segmentation's details how many points of each class the scored frames have."""
    rows = (row for index in range(len(frames)) for row in frames.point_rows(index))
    counts = Counter(row.point.name.casefold() for row in rows)
    return dict(details) | {
        name: details[name] | {"points": [counts[c.casefold()] for c in task.class_names]}
        for name, task in tasks.items()
        if counts and task.class_names and task.reads == "seg"
    }


def class_scores(details: Mapping[str, Any]) -> dict[str, dict[str, Any]]:
    """Return each class's figures, by its name. A `note` explains any that is NaN.

    `iou`, `precision` and `recall` are in percent. `area` is the predicted area over the labelled
    one. A class that has only points has their count as `points`, and others have 0 there.
    """
    (labels, predictions, pixels), n = confusion_cells(details), len(details["class_iou"])
    labelled, predicted = (np.bincount(ids, pixels, n).tolist() for ids in (labels, predictions))
    hits = np.bincount(labels, pixels * (labels == predictions), n).tolist()
    points = details.get("points", [0] * n)
    all_points = 0 < sum(labelled) <= _POINT_PIXELS * sum(points)
    scores = {}
    for i, (name, iou) in enumerate(details["class_iou"].items()):
        counts = iou is not None and not math.isnan(iou)
        only_points = all_points or 0 < labelled[i] <= _POINT_PIXELS * points[i]
        note = _note(labelled[i] > 0, predicted[i] > 0, only_points)
        if i in details.get("unscored", ()):
            note = "a model lacks it, so it is left out"
        scores[name] = {
            "iou": iou if counts else math.nan,
            "precision": 100 * _ratio(hits[i], predicted[i]) if counts else math.nan,
            "recall": 100 * _ratio(hits[i], labelled[i]),
            "area": math.nan if only_points else _ratio(predicted[i], labelled[i]),
            "pixels": int(labelled[i]),
            "points": points[i] if only_points and labelled[i] else 0,
            "note": note,
        }
    return scores


def _ratio(part: float, whole: float) -> float:
    return part / whole if whole else math.nan


def _note(is_labelled: bool, is_predicted: bool, only_points: bool) -> str:
    if not is_labelled:
        return (
            "predicted but never labelled, so it counts as 0"
            if is_predicted
            else "no scored pixel has it, so it is left out"
        )
    notes = ["never predicted"] * (not is_predicted) + ["points give no area"] * only_points
    return ", and ".join(notes)


def labelled_in_words(scores: Mapping[str, Any]) -> str:
    """Return how much of a class was scored, such as "1,200 pixels" or "1 point"."""
    count, unit = (scores["points"], "point") if scores["points"] else (scores["pixels"], "pixel")
    return f"{count:,} {unit}{'' if count == 1 else 's'}"
