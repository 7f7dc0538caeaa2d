"""The tables of a report's page."""

import math
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np

from unite.data.splits.seen import training_difference
from unite.reports import charts
from unite.reports.examples import Examples
from unite.reports.gains import Run, all_tasks
from unite.reports.opening import opening
from unite.reports.templates import render
from unite.tasks import Instances, Task
from unite.tasks.class_scores import COLUMNS, class_scores, labelled_in_words
from unite.tasks.colours import class_colours
from unite.tasks.intervals import stored_intervals
from unite.tasks.measures import measure_scores, measure_table
from unite.tasks.objects import scores as object_scores
from unite.tasks.overall import OVERALL, UNIT, overall
from unite.tasks.seg import confusion_cells
from unite.utils.text import interval_in_words

_MOST_CLASSES = 150


def render_page(
    runs: Sequence[Run],
    gains: Mapping[str, Mapping[str, float]],
    examples: Mapping[str, Examples],
    mismatch: str,
    why_stored: str,
) -> str:
    """Return the report's HTML. A run that has no entry in `examples` is shown as a baseline.

    `mismatch` says how the runs' own validations differ, if they do. Scores from those then share
    no table and no chart. `why_stored` says why the runs could not be scored anew, if so.
    """
    tasks = all_tasks(runs)
    settings = _by_key(run.record["run"] | run.settings for run in runs)
    differing = {key: row for key, row in settings.items() if row.count(row[0]) < len(row)}
    # Class names have a table of their own.
    differing = {key: row for key, row in differing.items() if not key.endswith("CLASS_NAMES")}
    groups = [[run] for run in runs] if why_stored and mismatch else [runs]
    return render(
        "page.html",
        runs=runs,
        tasks=tasks,
        why_stored=why_stored,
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
        object_columns=object_scores.COLUMNS,
        labelled_in_words=labelled_in_words,
        units=_units(tasks),
        confusion=_confusion,
        curves=charts.curves(runs, validated_alike=not mismatch),
        distributions=charts.distributions(runs, scored_alike=len(groups) == 1),
        examples=examples,
        against_true={name: _against_true(runs, examples, name) for name in tasks},
        mixing=charts.mixing,
        cosines=charts.cosines,
    )


def _against_true(
    runs: Sequence[Run], examples: Mapping[str, Examples], task: str
) -> dict[str, str]:
    """Return a task's charts of predicted against true amounts, for the runs scored just now."""
    shown = {i: examples[run.name].amounts for i, run in enumerate(runs) if run.name in examples}
    return charts.predicted_against_true({i: of[task] for i, of in shown.items() if task in of})


def _training_data(first: Run, *others: Run) -> list[str]:
    """Say how each later run's training images and labels differ from the first run's."""
    lines, is_the_same = [], True
    for run in others:
        difference = training_difference(first.record, run.record)
        n_first, n_second, differs, common, relabelled = difference
        is_the_same &= not differs and relabelled == 0
        line = f"{run.name} trained on {n_second:,} images, and {first.name} on {n_first:,}."
        if common is not None:
            line += (
                f" In common: {common:,}. Added: {n_second - common:,}. Removed: "
                f"{n_first - common:,}. In common, but with other labels: "
                f"{'not known' if relabelled is None else format(relabelled, ',')}."
            )
        elif differs:
            line += " The data differs, but the checkpoints do not record where."
        else:
            line += " The checkpoints do not record whether those are the same."
        lines.append(line)
    if lines and is_the_same:
        return [f"Every run trained on the same {n_first:,} images and labels."]
    return lines


def _score_tables(runs: Sequence[Run]) -> dict[str, Any]:
    """Return the rows of each table of scores, for runs that were scored alike."""
    classes, objects, measures = {}, {}, {}
    scores = {run.name: measure_scores(run.details) for run in runs}
    for name, task in all_tasks(runs).items():
        with_task = [run for run in runs if name in run.details]
        if isinstance(task, Instances):
            by_run = {run.name: run.details[name]["objects"] for run in with_task}
            objects[name] = object_scores.object_rows(by_run)
        if by_run := {run: of[name] for run, of in scores.items() if of.get(name)}:
            measures[name] = measure_table(by_run)
        if task.class_names:
            rows = _by_key(class_scores(run.details[name]) for run in with_task)
            classes[name] = (with_task, rows)
    metrics = list(_metric_rows(runs))
    tables = {"classes": classes, "objects": objects, "measures": measures}
    return {"runs": runs, "metrics": metrics, **tables}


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
