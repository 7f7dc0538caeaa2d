"""Filling in the report's template, which escapes everything."""

import math
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

import jinja2
import numpy as np

from unite.reports import charts
from unite.reports.examples import Examples
from unite.reports.gains import Run, all_tasks

_MOST_CLASSES = 150


def render_page(
    runs: Sequence[Run], gains: Mapping[str, Mapping[str, float]], examples: Mapping[str, Examples]
) -> str:
    """The runs without `examples` are baselines."""
    environment = jinja2.Environment(
        loader=jinja2.FileSystemLoader(Path(__file__).parent),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters["number"] = _number
    tasks = all_tasks(runs)
    settings = _by_key(run.record["run"] | run.settings for run in runs)
    differing = {key: row for key, row in settings.items() if row.count(row[0]) < len(row)}
    # These are equal wherever a run has those classes at all.
    differing = {key: row for key, row in differing.items() if not key.endswith("CLASS_NAMES")}
    return environment.get_template("page.html").render(
        runs=runs,
        tasks=tasks,
        colour=charts.colour,
        gains=_by_key(gains.get(run.name, {}) for run in runs),
        metrics=list(_metric_rows(runs)),
        settings=settings,
        differing=differing,
        class_iou={
            name: _by_key(run.details.get(name, {}).get("class_iou", {}) for run in runs)
            for name, task in tasks.items()
            if task.class_names
        },
        confusion=_confusion,
        curves=charts.curves(runs),
        distributions=charts.distributions(runs),
        examples=examples,
        mixing=charts.mixing,
    )


def _by_key(columns: Iterable[Mapping[str, Any]]) -> dict[str, list[Any]]:
    """A table's rows, with None where a column lacks the key."""
    columns = list(columns)
    return {key: [c.get(key) for c in columns] for column in columns for key in column}


def _confusion(details: Mapping[str, Any]) -> dict[str, list[float]]:
    """Each label's shares, for the commonest classes only where there are too many to read."""
    counts, names = np.array(details["confusion"]), list(details["class_iou"])
    shown = np.sort(np.argsort(-counts.sum(1), kind="stable")[:_MOST_CLASSES])
    shares = counts / counts.sum(1, keepdims=True).clip(min=1)
    return {names[row]: shares[row, shown].tolist() for row in shown}


def _metric_rows(runs: Sequence[Run]) -> Iterable[dict[str, Any]]:
    for name, task in all_tasks(runs).items():
        for metric in (*task.reported, f"{name}_loss"):
            values, larger = (
                [run.metrics.get(metric) for run in runs],
                metric in task.larger_is_better,
            )
            known = [value for value in values if value is not None and math.isfinite(value)]
            best = (max if larger else min)(known) if len(known) > 1 else math.nan
            yield {"task": name, "name": metric, "larger": larger, "cells": values, "best": best}


def _number(value: float | None, form: str = "") -> str:
    if value is None or not math.isfinite(value):
        return "−"
    return format(value, form or (".2f" if abs(value) >= 10 else ".3f"))
