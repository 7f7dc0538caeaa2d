"""The tables of a report's page."""

import math
from collections.abc import Iterable, Mapping, Sequence
from datetime import datetime
from typing import Any, NamedTuple

import numpy as np

from unite.data.splits.seen import training_difference
from unite.reports import charts
from unite.reports.changes import Changes
from unite.reports.examples import Examples
from unite.reports.gains import Run, all_tasks
from unite.reports.opening import opening
from unite.reports.templates import render
from unite.tasks import Task
from unite.tasks.class_scores import COLUMNS, class_scores, labelled_in_words
from unite.tasks.colours import class_colours
from unite.tasks.intervals import stored_intervals
from unite.tasks.overall import OVERALL, UNIT, overall
from unite.tasks.seg import confusion_cells
from unite.utils.text import interval_in_words

_MOST_CLASSES = 150


class Stored(NamedTuple):
    """Why a page has to show the scores that training stored, and when each run was saved."""

    reason: str
    saved_at: Mapping[str, datetime]


def render_page(
    runs: Sequence[Run],
    gains: Mapping[str, Mapping[str, float]],
    examples: Mapping[str, Examples],
    changes: Mapping[str, Changes],
    mismatch: str,
    stored: Stored | None,
) -> str:
    """Return the report's HTML. A run that has no entry in `examples` is shown as a baseline.

    `mismatch` says how the runs' own validations differ, if they do. Scores from those then share
    no table and no chart.
    """
    tasks = all_tasks(runs)
    settings = _by_key(run.record["run"] | run.settings for run in runs)
    differing = {key: row for key, row in settings.items() if row.count(row[0]) < len(row)}
    # Class names have a table of their own.
    differing = {key: row for key, row in differing.items() if not key.endswith("CLASS_NAMES")}
    groups = [[run] for run in runs] if stored and mismatch else [runs]
    return render(
        "page.html",
        runs=runs,
        tasks=tasks,
        stored=stored,
        mismatch=mismatch,
        colours={run.name: charts.colour(position) for position, run in enumerate(runs)},
        colour=charts.colour,
        openings={
            r.name: opening(r, examples[r.name].extremes) for r in runs if r.name in examples
        },
        groups=list(map(_score_tables, groups)),
        gains=_by_key(gains.get(run.name, {}) for run in runs),
        settings=settings,
        differing=differing,
        training_data=_training_data(*runs),
        class_colours=class_colours,
        class_columns=COLUMNS,
        labelled_in_words=labelled_in_words,
        changes=changes,
        units=_units(tasks),
        confusion=_confusion,
        curves=charts.curves(runs, validated_alike=not mismatch),
        distributions=charts.distributions(runs, scored_alike=len(groups) == 1),
        examples=examples,
        mixing=charts.mixing,
    )


def _training_data(first: Run, *others: Run) -> list[str]:
    """Say how each later run's training images and labels differ from the first run's."""
    differences = {run.name: training_difference(first.record, run.record) for run in others}
    lines = []
    for name, found in differences.items():
        line = f"{name} trained on {found.n_second:,} images, "
        line += f"and {first.name} on {found.n_first:,}."
        if found.common is not None:
            relabelled = "not known" if found.relabelled is None else f"{found.relabelled:,}"
            line += (
                f" In common: {found.common:,}. Added: {found.added:,}. Removed: "
                f"{found.removed:,}. In common, but with other labels: {relabelled}."
            )
        elif found.differs:
            line += " The data differs, but the checkpoints do not record where."
        elif found.relabelled is None:
            line += " The checkpoints do not record whether those are the same."
        lines.append(line)
    if lines and all(not d.differs and d.relabelled == 0 for d in differences.values()):
        return [f"Every run trained on the same {found.n_first:,} images and labels."]
    return lines


def _score_tables(runs: Sequence[Run]) -> dict[str, Any]:
    """Return the rows of metrics and of classes, for runs that were scored alike."""
    classes = {}
    for name, task in all_tasks(runs).items():
        if task.class_names:
            with_task = [run for run in runs if name in run.details]
            rows = _by_key(class_scores(run.details[name]) for run in with_task)
            classes[name] = (with_task, rows)
    return {"runs": runs, "metrics": list(_metric_rows(runs)), "classes": classes}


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
            intervals = [_interval(run, metric) for run in runs]
            yield _row(name, metric, values, intervals, metric in task.larger_is_better)
    common = {name: task for name, task in tasks.items() if all(name in r.tasks for r in joint)}
    if joint[1:] and len(common) > 1:
        values = [overall(common.values(), r.metrics) if len(r.tasks) > 1 else None for r in runs]
        intervals = [_interval(r, OVERALL) if r.tasks.keys() == common.keys() else "" for r in runs]
        yield _row(", ".join(common), OVERALL, values, intervals, larger=True)


def _interval(run: Run, metric: str) -> str:
    ends = stored_intervals(run.details).get(metric)
    return interval_in_words(ends).removeprefix("95% interval ") if ends else ""


def _row(
    task: str, metric: str, values: Sequence[Any], intervals: Sequence[str], larger: bool
) -> dict[str, Any]:
    known = [value for value in values if value is not None and math.isfinite(value)]
    best = (max if larger else min)(known) if len(known) > 1 else math.nan
    row = {"task": task, "name": metric, "larger": larger, "best": best}
    return row | {"cells": values, "intervals": intervals}
