"""How well a model's shares and counts agree with the labels', image by image."""

import math
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from unite.data.frames import Frames
from unite.data.points.masks import DENSE
from unite.tasks.task import ROWS, MetricState, Task
from unite.tasks.totals import fit_errors

SHARE, COUNT = "share", "count"
# Each figure's title in a table, and its format.
COLUMNS = {
    (SHARE, "true"): ("True share %", ".3g"),
    (SHARE, "error"): ("Share error %", ".1f"),
    (SHARE, "bias"): ("Share bias %", "+.1f"),
    (COUNT, "true"): ("True count", ",.0f"),
    (COUNT, "error"): ("Count error %", ".1f"),
    (COUNT, "bias"): ("Count bias %", "+.1f"),
}

# A row for each class that an image has: the image's index, height, width and labelled pixels,
# the class, and `Task.amounts`. They are integers, and so are the same on any number of slots.
_AMOUNTS = f"amount{ROWS}"
_LEAST_OF_A_BLOCK = 0.1  # that is labelled. The rest is padding, or outside the area of interest


class Pairs(NamedTuple):
    """These are a class's true and predicted shares or counts, with an entry for each image."""

    true: np.ndarray
    predicted: np.ndarray
    pixels: np.ndarray | None  # that each share is a share of


def amount_state(
    task: Task,
    predictions: Mapping[str, Tensor],
    labels: Mapping[str, Tensor],
    indices: Iterable[int],
) -> MetricState:
    """Measure the predictions and the labels of a batch, whose images have these indices."""
    names = [name for name in (task.name, task.classes_from) if name in predictions]
    tables = [np.empty((0, 9), np.int64)]
    for row, index in enumerate(indices):
        is_labelled = task.valid(labels[task.name][row : row + 1])[0].cpu().numpy()
        if not (n_labelled := np.count_nonzero(is_labelled)):
            continue
        predicted, true = (
            {name: of[name][row].cpu().numpy() for name in names} for of in (predictions, labels)
        )
        if (amounts := task.amounts(predicted, true, is_labelled)) is not None:
            classes = np.union1d(0, np.flatnonzero(amounts.any(1)))  # an empty image needs a row
            image = np.tile([index, *is_labelled.shape, n_labelled], (len(classes), 1))
            tables.append(np.column_stack([image, classes, amounts[classes]]))
    return {_AMOUNTS: torch.from_numpy(np.concatenate(tables))}


class HeldOut:
    """These are one task's amounts in the scored images whose labels show them.

    Points, and a mask that is mostly void, say neither how much there is nor how many.

    Args:
        name: The task's.
        tasks: All tasks of the model.
        blocks: An evaluator's state.
        frames: The scored frames.
    """

    def __init__(
        self,
        name: str,
        tasks: Mapping[str, Task],
        blocks: Sequence[Mapping[str, MetricState]],
        frames: Frames,
    ) -> None:
        self._task = tasks[name]
        self._has_objects = any(task.classes_from == name for task in tasks.values())
        tables = [block[name][_AMOUNTS].numpy() for block in blocks if block]
        rows = np.concatenate([np.empty((0, 9), np.int64), *tables])
        least = _LEAST_OF_A_BLOCK if frames.has_blocks else DENSE
        with_points = [i for i in np.unique(rows[:, 0]).tolist() if frames.point_rows(i)]
        is_dense = rows[:, 3] >= least * rows[:, 1] * rows[:, 2]
        self._rows = rows = rows[is_dense & ~np.isin(rows[:, 0], with_points)]
        _, firsts, self._images = np.unique(rows[:, 0], return_index=True, return_inverse=True)
        self._sizes, self._pixels = rows[firsts, 1:3], rows[firsts, 3]

    def by_class(self) -> Iterator[tuple[str, dict[str, Pairs]]]:
        """Yield each class that is labelled or predicted, with its shares, its counts or both."""
        for number, name in enumerate(self._task.measured_classes):
            amounts, is_of_class = np.zeros((4, len(self._pixels))), self._rows[:, 4] == number
            amounts[:, self._images[is_of_class]] = self._rows[is_of_class, 5:].T
            pairs = {}
            if amounts[:2].any():
                pairs[SHARE] = Pairs(
                    amounts[0] / self._pixels, amounts[1] / self._pixels, self._pixels
                )
            if amounts[2:].any() and not self._has_objects:
                pairs[COUNT] = Pairs(amounts[2], amounts[3], None)
            if pairs and number not in self._task.unscored:
                yield name, pairs

    def summary(self) -> dict[str, Any]:
        """Return what a checkpoint keeps, whose size does not grow with the number of images."""
        sizes, n_images = np.unique(self._sizes, axis=0).tolist(), len(self._pixels)
        return {
            "images": n_images,
            "size": sizes[0] if len(sizes) == 1 else None,
            "mean_pixels": int(self._pixels.sum()) // max(n_images, 1),
            "classes": {
                name: {measure: _figures(pairs) for measure, pairs in by_measure.items()}
                for name, by_measure in self.by_class()
            },
        }


def held_out_by_task(
    tasks: Mapping[str, Task], blocks: Sequence[Mapping[str, MetricState]], frames: Frames
) -> dict[str, HeldOut]:
    """Return the amounts of each task that has any."""
    return {n: HeldOut(n, tasks, blocks, frames) for n, t in tasks.items() if t.measured_classes}


def with_measures(details: Mapping[str, Any], held_out: Mapping[str, HeldOut]) -> dict[str, Any]:
    """Add `measures` to the tasks' details."""
    return dict(details) | {
        name: details[name] | {"measures": amounts.summary()} for name, amounts in held_out.items()
    }


def _figures(pairs: Pairs) -> dict[str, Any]:
    """Return the totals, and in percent of the true one the summed errors and their balance."""
    weights = 1.0 if pairs.pixels is None else 100 * pairs.pixels / pairs.pixels.sum()
    true, predicted = weights * pairs.true, weights * pairs.predicted
    percent = 100 / true.sum() if true.any() else math.nan
    model = fit_errors(*pairs)
    return {
        "true": float(true.sum()),
        "predicted": float(predicted.sum()),
        "error": float(percent * abs(predicted - true).sum()),
        "bias": float(percent * (predicted - true).sum()),
        "images": int(np.count_nonzero(true)),
        "error_model": model and model._asdict(),
    }


def stored_measures(details: Mapping[str, Any]) -> dict[str, Any]:
    """Return the `measures` of each task that has them. Earlier releases stored none."""
    return {name: of["measures"] for name, of in details.items() if "measures" in of}


def measure_scores(details: Mapping[str, Any]) -> dict[str, dict[str, Any]]:
    """Return the figures for users, by task, class and measure."""
    return {
        task: {
            name: {
                measure: {key: value for key, value in figures.items() if key != "error_model"}
                for measure, figures in by_measure.items()
            }
            for name, by_measure in measures["classes"].items()
        }
        for task, measures in stored_measures(details).items()
    }


def measure_table(by_run: Mapping[str, Mapping[str, Any]]) -> list[list[str]]:
    """Return one task's `measure_scores` as texts: a heading, and a row for each class and run."""
    measures = {m for classes in by_run.values() for of in classes.values() for m in of}
    columns = {key: column for key, column in COLUMNS.items() if key[0] in measures}
    rows = [["", "", *(title for title, _ in columns.values())]]
    for name in dict.fromkeys(name for classes in by_run.values() for name in classes):
        for run, classes in by_run.items():
            rows.append([name, run])
            for (measure, key), (_, form) in columns.items():
                value = classes.get(name, {}).get(measure, {}).get(key)
                rows[-1].append("-" if value is None or math.isnan(value) else format(value, form))
    return rows
