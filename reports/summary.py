"""Several seeds of several models, as means and spreads."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import replace
from statistics import fmean, stdev
from typing import Any

from scipy.special import stdtrit

from unite.reports.gains import Run, first_difference, multi_task_gains
from unite.utils.errors import UserError

_GAIN = "delta_m"


def summarise(models: Mapping[str, Sequence[Run]]) -> dict[str, Any]:
    """What comparison.json holds. Each seed's Δm is against the single-task models' means."""
    if unlike := first_difference([run for runs in models.values() for run in runs]):
        raise UserError(f"{unlike} Give --out a new folder.")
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
            scores[name][_GAIN] = _spread([gain["Δm"] for gain in gains.values()])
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
    """Against the single tasks of the same seed, which saw the same images in the same order."""
    differences: dict[str, list[float]] = {}
    for run, *baselines in zip(runs, *alone, strict=True):
        for baseline in baselines:
            (key,) = (task.headline for task in baseline.tasks.values())
            differences.setdefault(key, []).append(run.metrics[key] - baseline.metrics[key])
        gain = multi_task_gains([run], baselines)[run.name]["Δm"]
        differences.setdefault(_GAIN, []).append(gain)
    return {key: _interval(values) for key, values in differences.items()}


def _interval(values: Sequence[float]) -> dict[str, Any]:
    """Student's, at 95%."""
    own, n = _spread(values), len(values)
    reach = float(stdtrit(n - 1, 0.975)) * own["sd"] / math.sqrt(n)
    return own | {"low": own["mean"] - reach, "high": own["mean"] + reach}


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
    paired = {name: row["paired"] for name, row in summary["models"].items() if row["paired"]}
    against = [["Against the single tasks of the same seed", *table[0][2:]]]
    against += [[name, *(_range(row[key], key) for key in keys)] for name, row in paired.items()]
    return f"{_aligned(table)}\n\n{_aligned(against)}\n\nIn brackets is the 95% interval."


def _aligned(table: Sequence[Sequence[str]]) -> str:
    widths = [max(map(len, column)) for column in zip(*table, strict=True)]
    lines = [table[0], ["-" * width for width in widths], *table[1:]]
    return "\n".join(f"| {' | '.join(map(str.ljust, line, widths))} |" for line in lines)


def _range(interval: Mapping[str, float], metric: str) -> str:
    digits = 3 if metric != _GAIN and abs(interval["mean"]) < 0.1 else 2
    mean, low, high = (f"{interval[key]:+.{digits}f}" for key in ("mean", "low", "high"))
    return mean + "%" * (metric == _GAIN) + f" [{low}, {high}]" * math.isfinite(interval["sd"])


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
