"""The content of comparison.json: each row's scores, cost and paired differences."""

import math
from collections.abc import Iterator, Mapping, Sequence
from statistics import fmean
from typing import Any

from unite.inference.trained import settings_at
from unite.reports.gains import Run, all_tasks, percent_gained
from unite.studies.cost import count_flops, input_size
from unite.studies.estimates import paired, spread
from unite.studies.results import UNKNOWN, Results, RowResults, other_inference, other_training
from unite.tasks import Task

GAIN = "delta_m"
PACKAGES = {"torch": "torch", "numpy": "NumPy"}  # with other versions, a seed gives other numbers

BySeed = Mapping[int, float]


def compare_rows(results: Results) -> dict[str, Any]:
    """Return the content of comparison.json, which docs/files.md describes."""
    baseline = _baseline(results)
    columns = _columns(results.rows, baseline)
    rows = {row.name: _figures(results, row, baseline, columns) for row in results.rows}
    for key, column in columns.items():
        for name in _clearly_best(rows, results.against.name, key, column["larger_is_better"]):
            rows[name]["best"].append(key)
    return {
        "seeds": results.seeds,
        "models": _models(results, rows),
        "against": results.against.name,
        "baseline": baseline.name if baseline else None,
        "scored_on": _scored_on(results.reference.first_runs),
        "columns": columns,
        "rows": rows,
        "warnings": list(_warnings(results, rows)),
    }


def _baseline(results: Results) -> RowResults | None:
    """Return the row that Δm is measured from: the single tasks if there are any, or `against`."""
    row = results.single or results.against
    return row if len(row.tasks) > 1 and not results.mismatch(row) else None


def _columns(rows: Sequence[RowResults], baseline: RowResults | None) -> dict[str, dict[str, Any]]:
    columns = {}
    for name, task in all_tasks([run for row in rows for run in row.first_runs]).items():
        headings = task.table_columns
        for metric, key in zip(task.metric_names, task.reported, strict=True):
            if metric in headings or key == task.headline or not headings:
                columns[key] = {
                    "task": name,
                    "heading": headings.get(metric, metric),
                    "larger_is_better": key in task.larger_is_better,
                }
    if baseline:
        columns[GAIN] = {"task": "", "heading": "Δm (%)", "larger_is_better": True}
    return columns


def _figures(
    results: Results, row: RowResults, baseline: RowResults | None, columns: Mapping[str, Any]
) -> dict[str, Any]:
    """Return one row's entry. A row that was scored otherwise has no Δm and no differences."""
    against, mismatch = results.against, results.mismatch(row)
    scores = {key: by_seed for key in columns if (by_seed := row.scores(key))}
    differences = {key: _minus(by_seed, against.scores(key)) for key, by_seed in scores.items()}
    if baseline and not mismatch and (gains := _gains(row, baseline)):
        scores[GAIN] = gains
        if baseline is against:
            differences[GAIN] = _gains(row, baseline, seed_by_seed=True)
        else:
            differences[GAIN] = _minus(gains, _gains(against, baseline))
    if mismatch or row is against:
        differences = {}

    def listed(by_seed: BySeed) -> dict[str, list[float]]:
        return {"values": [by_seed.get(seed, math.nan) for seed in results.seeds]}

    return {
        "seeds": list(row.runs),
        "left_out": {str(seed): why._asdict() for seed, why in row.left_out.items()},
        "mismatch": mismatch,
        "versions": {package: results.versions(row, package) for package in PACKAGES},
        **_cost(row.first_runs),
        "metrics": {k: spread([*v.values()]) | listed(v) for k, v in scores.items()},
        "paired": {k: paired([*v.values()]) | listed(v) for k, v in differences.items() if v},
        "best": [],
    }


def _minus(first: BySeed, second: BySeed) -> dict[int, float]:
    return {seed: value - second[seed] for seed, value in first.items() if seed in second}


def _gains(row: RowResults, baseline: RowResults, seed_by_seed: bool = False) -> dict[int, float]:
    """Return each seed's Δm over the baseline's means, or over its scores at the same seed.

    A row that lacks one of the baseline's tasks has none, since a mean of fewer would not compare.
    """
    if not row.tasks.keys() >= baseline.tasks.keys():
        return {}

    def gain(task: Task, seed: int) -> float:
        bases = baseline.scores(task.headline)
        base = bases[seed] if seed_by_seed else spread([*bases.values()])["mean"]
        return percent_gained(task, row.scores(task.headline)[seed], base)

    seeds = [seed for seed in row.runs if seed in baseline.runs or not seed_by_seed]
    return {seed: fmean(gain(task, seed) for task in baseline.tasks.values()) for seed in seeds}


def _cost(runs: Sequence[Run]) -> dict[str, Any]:
    """Return the size of a row's networks together."""
    if not runs:
        return dict.fromkeys(("parameters", "trained_parameters", "flops"), math.nan) | {"size": []}
    settings = [settings_at(run.checkpoint) for run in runs]
    return {
        "parameters": sum(run.n_parameters for run in runs),
        "trained_parameters": sum(run.n_trained for run in runs),
        "flops": sum(map(count_flops, settings)),
        "size": input_size(settings[0]),
    }


def _clearly_best(rows: Mapping[str, Any], against: str, key: str, larger: bool) -> list[str]:
    """Name the rows that have the best mean of a metric, if the intervals bear that out.

    Another row must be clearly better than `against`, and `against` than every other row.
    """
    sign = 1 if larger else -1
    means = {
        name: sign * row["metrics"][key]["mean"]
        for name, row in rows.items()
        if key in row["metrics"] and not row["mismatch"]
        if math.isfinite(row["metrics"][key]["mean"])
    }

    def clear_lead(name: str) -> float:
        difference = rows[name]["paired"].get(key)
        return sign * difference["mean"] if difference and difference["significant"] else 0

    best = [name for name, mean in means.items() if mean == max(means.values())]
    if against not in best:
        return [name for name in best if clear_lead(name) > 0]
    rivals = means.keys() - {against}
    return [against] if rivals and all(clear_lead(name) < 0 for name in rivals) else []


def _models(results: Results, rows: Mapping[str, Any]) -> dict[str, Any]:
    """Return the headline figures of each model. Each of the single tasks is a model."""
    models = {}
    for row in results.rows:
        figures = rows[row.name]
        parts = [(row.name, row.first_runs, figures["trained_parameters"], [GAIN])]
        if row is results.single and row.runs and not row.tasks.keys() & rows.keys():
            parts = [(next(iter(run.tasks)), [run], run.n_trained, []) for run in row.first_runs]
        for name, runs, n_trained, further_keys in parts:
            keys = [*(task.headline for task in all_tasks(runs).values()), *further_keys]
            models[name] = {"trained_parameters": n_trained} | {
                section: {key: figures[section][key] for key in keys if key in figures[section]}
                for section in ("metrics", "paired")
            }
    return models


def _scored_on(runs: Sequence[Run]) -> str:
    """Describe the validation images, and each protocol that one word names."""
    if not runs:
        return ""
    settings = runs[0].settings
    kind = "held-out training" if settings["TRAIN.HOLDOUT"] else "validation"
    protocols = {
        f", with {key} {value}": None
        for task in all_tasks(runs).values()
        for key, value in task.protocol.items()
        if isinstance(value, str)
    }
    return f"{runs[0].n_scored:,} {kind} images ({settings['DATASET_NAME']}){''.join(protocols)}"


def _warnings(results: Results, rows: Mapping[str, Any]) -> Iterator[str]:
    """Yield what a reader must know before trusting a difference."""
    reference = results.reference
    for row in results.rows:
        if row.left_out:
            seeds = ", ".join(f"{seed} ({why.state})" for seed, why in row.left_out.items())
            yield f"The row “{row.name}” lacks the seed{'s' * (len(row.left_out) > 1)} {seeds}."
        if mismatch := rows[row.name]["mismatch"]:
            yield f"The row “{row.name}” is not compared with the others. {mismatch}"
            continue
        if keys := other_inference(reference.first_runs, row.first_runs):
            yield f"The rows “{reference.name}” and “{row.name}” differ in {', '.join(keys)}."
        if other_training(reference.first_runs, row.first_runs):
            yield f"The rows “{reference.name}” and “{row.name}” were trained on different files."
    for package, title in PACKAGES.items():
        users: dict[str, list[str]] = {}
        for name, figures in rows.items():
            for version in figures["versions"][package]:
                users.setdefault(version, []).append(name)
        if len(users) > 1:
            listing = "; ".join(f"{version} in {', '.join(of)}" for version, of in users.items())
            had = "had" if len(users.keys() - {UNKNOWN}) > 1 else "may have had"
            yield (
                f"The runs {had} different versions of {title}, with which one seed gives other "
                f"numbers: {listing}."
            )
