"""The tables of a report's page."""

import math
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np

from unite.reports import charts
from unite.reports.changes import Changes
from unite.reports.examples import Examples
from unite.reports.gains import Run, all_tasks
from unite.reports.templates import render
from unite.tasks import Task
from unite.tasks.class_scores import COLUMNS, class_scores, labelled_in_words
from unite.tasks.colours import class_colours
from unite.tasks.overall import OVERALL, UNIT, overall
from unite.tasks.seg import confusion_cells

_MOST_CLASSES = 150


def render_page(
    runs: Sequence[Run],
    gains: Mapping[str, Mapping[str, float]],
    examples: Mapping[str, Examples],
    changes: Mapping[str, Changes],
) -> str:
    """Return the report's HTML. A run that has no entry in `examples` is shown as a baseline."""
    tasks = all_tasks(runs)
    settings = _by_key(run.record["run"] | run.settings for run in runs)
    differing = {key: row for key, row in settings.items() if row.count(row[0]) < len(row)}
    # Class names have a table of their own.
    differing = {key: row for key, row in differing.items() if not key.endswith("CLASS_NAMES")}
    classes = {
        name: {run.name: class_scores(run.details[name]) for run in runs if name in run.details}
        for name, task in tasks.items()
        if task.class_names
    }
    return render(
        "page.html",
        runs=runs,
        tasks=tasks,
        colour=charts.colour,
        gains=_by_key(gains.get(run.name, {}) for run in runs),
        metrics=list(_metric_rows(runs)),
        settings=settings,
        differing=differing,
        classes=classes,
        classes_by_name={name: _by_key(by_run.values()) for name, by_run in classes.items()},
        class_colours=class_colours,
        class_columns=COLUMNS,
        labelled_in_words=labelled_in_words,
        changes=changes,
        units=_units(tasks),
        confusion=_confusion,
        curves=charts.curves(runs),
        distributions=charts.distributions(runs),
        examples=examples,
        mixing=charts.mixing,
    )


def _units(tasks: Mapping[str, Task]) -> dict[str, str]:
    """Return each metric's unit in words."""
    units = {key: task.unit_of(key) for task in tasks.values() for key in task.reported}
    return units | {f"{name}_loss": "the mean loss of a pixel" for name in tasks} | {OVERALL: UNIT}


def _by_key(columns: Iterable[Mapping[str, Any]]) -> dict[str, list[Any]]:
    """Turn columns into a table's rows, with None where a column lacks the key."""
    columns = list(columns)
    return {key: [c.get(key) for c in columns] for column in columns for key in column}


def _confusion(details: Mapping[str, Any]) -> dict[str, list[float]]:
    """Return the row-normalised confusion matrix, for at most the commonest _MOST_CLASSES."""
    (labels, predictions, pixels), names = confusion_cells(details), list(details["class_iou"])
    totals = np.bincount(labels, pixels, len(names))
    rows = {}
    for row in (shown := np.sort(np.argsort(-totals, kind="stable")[:_MOST_CLASSES])):
        counts = np.bincount(predictions[labels == row], pixels[labels == row], len(names))
        rows[names[row]] = (counts[shown] / max(totals[row], 1)).tolist()
    return rows


def _metric_rows(runs: Sequence[Run]) -> Iterable[dict[str, Any]]:
    tasks = all_tasks(runs)
    joint = [run for run in runs if len(run.tasks) > 1]
    for name, task in tasks.items():
        for metric in (*task.reported, f"{name}_loss"):
            values = [run.metrics.get(metric) for run in runs]
            yield _row(name, metric, values, metric in task.larger_is_better)
    common = {name: task for name, task in tasks.items() if all(name in r.tasks for r in joint)}
    if joint[1:] and len(common) > 1:
        values = [overall(common.values(), r.metrics) if len(r.tasks) > 1 else None for r in runs]
        yield _row(", ".join(common), OVERALL, values, larger=True)


def _row(task: str, metric: str, values: Sequence[Any], larger: bool) -> dict[str, Any]:
    known = [value for value in values if value is not None and math.isfinite(value)]
    best = (max if larger else min)(known) if len(known) > 1 else math.nan
    return {"task": task, "name": metric, "larger": larger, "cells": values, "best": best}
