"""Several seeds of several models, as means and spreads."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import replace
from statistics import fmean, stdev
from typing import Any

from unite.reports.gains import Run, multi_task_gains, refuse_unlike
from unite.utils.errors import UserError

_GAIN = "delta_m"


def summarise(models: Mapping[str, Sequence[Run]]) -> dict[str, Any]:
    """What comparison.json holds. Each seed's Δm is against the single-task models' means."""
    refuse_unlike([run for runs in models.values() for run in runs])
    _refuse_other_training([run for runs in models.values() for run in runs])
    scores, baselines = {}, []
    for name, runs in models.items():
        headlines = [task.headline for task in runs[0].tasks.values()]
        scores[name] = {key: _spread([run.metrics[key] for run in runs]) for key in headlines}
        if len(headlines) == 1:
            means = {key: scores[name][key]["mean"] for key in headlines}
            baselines.append(replace(runs[0], record={"metrics": means}))
    for name, runs in models.items():
        if len(runs[0].tasks) > 1:
            gains = multi_task_gains(runs, baselines)
            scores[name][_GAIN] = _spread([gain["Δm"] for gain in gains.values()])
    return {
        "seeds": [run.record["run"]["seed"] for run in next(iter(models.values()))],
        "models": {
            name: {"trained_parameters": runs[0].n_trained, "metrics": scores[name]}
            for name, runs in models.items()
        },
    }


def _refuse_other_training(runs: Sequence[Run]) -> None:
    first: dict[tuple[str, ...], Run] = {}
    for run in runs:
        other = first.setdefault(tuple(run.tasks), run)
        if other.record["training_set"] != run.record["training_set"]:
            raise UserError(
                f"{other.name} and {run.name} were trained on different files. "
                "Give --out a new folder."
            )


def as_markdown(summary: Mapping[str, Any]) -> str:
    keys = list(dict.fromkeys(key for row in summary["models"].values() for key in row["metrics"]))
    table = [["Model", "Trained parameters", *("Δm" if key == _GAIN else key for key in keys)]]
    for name, row in summary["models"].items():
        cells = (_cell(row["metrics"][key], key) if key in row["metrics"] else "" for key in keys)
        table.append([name, f"{row['trained_parameters']:,}", *cells])
    widths = [max(map(len, column)) for column in zip(*table, strict=True)]
    table.insert(1, ["-" * width for width in widths])
    return "\n".join(f"| {' | '.join(map(str.ljust, line, widths))} |" for line in table)


def _spread(values: Sequence[float]) -> dict[str, Any]:
    known = len(values) > 1 and all(map(math.isfinite, values))
    return {
        "mean": fmean(values),
        "sd": stdev(values) if known else math.nan,
        "values": list(values),
    }


def _cell(spread: Mapping[str, float], metric: str) -> str:
    digits = 3 if abs(spread["mean"]) < 10 and metric != _GAIN else 2
    mean = f"{spread['mean']:+.2f}%" if metric == _GAIN else f"{spread['mean']:.{digits}f}"
    return mean if math.isnan(spread["sd"]) else f"{mean} ± {spread['sd']:.{digits}f}"
