"""Several seeds of several models, as means and spreads."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import replace
from statistics import fmean, stdev
from typing import Any

from utils.report.comparison import Run, multi_task_gains, refuse_unlike

Row = dict[str, Any]  # `parameters`; and by metric its `mean`, `sd` and `seeds`


def summarise(models: Mapping[str, Sequence[Run]]) -> dict[str, Row]:
    """Each seed's Δm is against the single-task models' means."""
    refuse_unlike([run for runs in models.values() for run in runs])
    rows: dict[str, Row] = {}
    baselines = []
    for name, runs in models.items():
        headlines = [task.headline for task in runs[0].tasks.values()]
        rows[name] = {"parameters": runs[0].n_trained} | {
            metric: _spread([run.metrics[metric] for run in runs]) for metric in headlines
        }
        if len(headlines) == 1:
            means = {metric: rows[name][metric]["mean"] for metric in headlines}
            baselines.append(replace(runs[0], record={"metrics": means}))
    for name, runs in models.items():
        if len(runs[0].tasks) > 1:
            gains = multi_task_gains(runs, baselines)
            rows[name]["Δm"] = _spread([gain["Δm"] for gain in gains.values()])
    return rows


def as_markdown(rows: Mapping[str, Row]) -> str:
    metrics = list(
        dict.fromkeys(key for row in rows.values() for key in row if key != "parameters")
    )
    table = [["Model", "Trained parameters", *metrics]]
    for name, row in rows.items():
        cells = (_cell(row[metric], metric) if metric in row else "" for metric in metrics)
        table.append([name, f"{row['parameters']:,}", *cells])
    widths = [max(map(len, column)) for column in zip(*table, strict=True)]
    table.insert(1, ["-" * width for width in widths])
    return "\n".join(f"| {' | '.join(map(str.ljust, line, widths))} |" for line in table)


def _spread(values: Sequence[float]) -> dict[str, Any]:
    known = len(values) > 1 and all(map(math.isfinite, values))
    return {
        "mean": fmean(values),
        "sd": stdev(values) if known else math.nan,
        "seeds": list(values),
    }


def _cell(spread: Mapping[str, float], metric: str) -> str:
    digits = 3 if abs(spread["mean"]) < 10 and metric != "Δm" else 2
    mean = f"{spread['mean']:+.2f}%" if metric == "Δm" else f"{spread['mean']:.{digits}f}"
    return mean if math.isnan(spread["sd"]) else f"{mean} ± {spread['sd']:.{digits}f}"
