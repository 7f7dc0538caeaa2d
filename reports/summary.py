"""Summarising several models over several seeds, as means and standard deviations."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import replace
from statistics import fmean, stdev
from typing import Any

from scipy.special import stdtrit

from unite.data.splits.seen import training_difference
from unite.reports.gains import Run, first_difference, multi_task_gains
from unite.utils.errors import UserError

GAIN = "delta_m"


def summarise(models: Mapping[str, Sequence[Run]]) -> dict[str, Any]:
    """Return the content of comparison.json. Each seed's Δm is against the single-task means."""
    if mismatch := first_difference([run for runs in models.values() for run in runs]):
        raise UserError(f"{mismatch} Give --out a new folder.")
    _refuse_other_training([run for runs in models.values() for run in runs])
    scores, baselines = {}, []
    for name, runs in models.items():
        headlines = [task.headline for task in runs[0].tasks.values()]
        scores[name] = {key: _spread([run.metrics[key] for run in runs]) for key in headlines}
        if len(headlines) == 1:
            means = {key: scores[name][key]["mean"] for key in headlines}
            baselines.append(replace(runs[0], record={"metrics": means}))
    paired: dict[str, dict[str, Any]] = {name: {} for name in models}
    alone = [runs for runs in models.values() if len(runs[0].tasks) == 1]
    for name, runs in models.items():
        if len(runs[0].tasks) > 1:
            paired[name] = _paired(runs, alone)
            gains = multi_task_gains(runs, baselines)
            scores[name][GAIN] = _spread([gain["Δm"] for gain in gains.values()])
    return {
        "seeds": [run.record["run"]["seed"] for run in next(iter(models.values()))],
        "models": {
            name: {
                "trained_parameters": runs[0].n_trained,
                "metrics": scores[name],
                "paired": paired[name],
            }
            for name, runs in models.items()
        },
    }


def _paired(runs: Sequence[Run], alone: Sequence[Sequence[Run]]) -> dict[str, Any]:
    """Return the intervals of each run's differences from the single-task runs of its seed.

    Runs with the same seed saw the same images in the same order.
    """
    differences: dict[str, list[float]] = {}
    for run, *baselines in zip(runs, *alone, strict=True):
        for baseline in baselines:
            (key,) = (task.headline for task in baseline.tasks.values())
            differences.setdefault(key, []).append(run.metrics[key] - baseline.metrics[key])
        gain = multi_task_gains([run], baselines)[run.name]["Δm"]
        differences.setdefault(GAIN, []).append(gain)
    return {key: _interval(values) for key, values in differences.items()}


def _interval(values: Sequence[float]) -> dict[str, Any]:
    """Return the values' mean and spread, with the mean's 95% Student's t interval."""
    spread, n = _spread(values), len(values)
    margin = float(stdtrit(n - 1, 0.975)) * spread["sd"] / math.sqrt(n)
    return spread | {"low": spread["mean"] - margin, "high": spread["mean"] + margin}


def _refuse_other_training(runs: Sequence[Run]) -> None:
    first: dict[tuple[str, ...], Run] = {}
    for run in runs:
        reference = first.setdefault(tuple(run.tasks), run)
        if training_difference(reference.record, run.record).differs:
            raise UserError(
                f"{reference.name} and {run.name} were trained on different files. "
                "Give --out a new folder."
            )


def _spread(values: Sequence[float]) -> dict[str, Any]:
    known = len(values) > 1 and all(map(math.isfinite, values))
    return {
        "mean": fmean(values),
        "sd": stdev(values) if known else math.nan,
        "values": list(values),
    }
