"""Summarising several models over several seeds, as means and standard deviations."""

import math
from collections.abc import Mapping, Sequence
from statistics import fmean, stdev
from typing import Any

from scipy.special import stdtrit

from unite.data.splits.seen import training_difference
from unite.reports.gains import Run, first_difference, gains_over, headline_scores
from unite.utils.errors import UserError

GAIN = "delta_m"


def summarise(models: Mapping[str, Sequence[Run]]) -> dict[str, Any]:
    """Return the content of comparison.json. Each seed's Δm is against the single-task means."""
    every_run = [run for runs in models.values() for run in runs]
    if mismatch := first_difference(every_run):
        raise UserError(f"{mismatch} Give --out a new folder.")
    _refuse_other_training(every_run)
    singles = [runs for runs in models.values() if len(runs[0].tasks) == 1]
    alone = [headline_scores(*of_seed) for of_seed in zip(*singles, strict=True)]
    means = {key: fmean(scores[key] for scores in alone) for key in alone[0]}
    summaries = {}
    for name, runs in models.items():
        scores = {key: [run.metrics[key] for run in runs] for key in headline_scores(runs[0])}
        paired = {}
        if len(scores) > 1:
            pairs = list(zip(runs, alone, strict=True))  # one seed gives one order of the images
            paired = {key: [run.metrics[key] - base[key] for run, base in pairs] for key in means}
            paired[GAIN] = [gains_over(run, base)["Δm"] for run, base in pairs]
            scores[GAIN] = [gains_over(run, means)["Δm"] for run in runs]
        summaries[name] = {
            "trained_parameters": runs[0].n_trained,
            "metrics": {key: _spread(values) for key, values in scores.items()},
            "paired": {key: _interval(values) for key, values in paired.items()},
        }
    return {"seeds": [run.record["run"]["seed"] for run in singles[0]], "models": summaries}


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
