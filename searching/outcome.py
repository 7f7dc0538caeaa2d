"""Write a search's results: its table, its best recipe, and which settings mattered."""

import json
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from statistics import fmean
from typing import Any

import optuna
from optuna.importance import PedAnovaImportanceEvaluator, get_param_importances

from unite.building import build
from unite.reports.search_page import render_search
from unite.searching.search_file import SearchFile
from unite.searching.spaces import Space
from unite.searching.study import CANCELLED, FINISHED, RUNNING, STOPPED
from unite.settings.loop import LoopConfig
from unite.storage.checkpoint import read_without_weights
from unite.storage.selection import find_checkpoint
from unite.tasks.intervals import stored_intervals
from unite.utils.atomic import write_text
from unite.utils.errors import RunError, UserError
from unite.utils.logs import log
from unite.utils.text import interval_in_words, short, to_json

_LEAST_TRIALS, _GOOD_SHARE = 8, 0.25  # for estimating the settings' importance
Trial = Mapping[str, Any]


def folder_name(number: int) -> str:
    return f"trial-{number:03}"


def in_words(trial: Trial) -> str:
    """Return the trial's settings as one line of `key=value` pairs."""
    return "  ".join(f"{key}={_shown(value)}" for key, value in trial["settings"].items())


def _shown(value: Any) -> str:
    return short(value) if isinstance(value, str | float) else json.dumps(value)


@dataclass(frozen=True)
class Description:
    """This holds what a search's table and page need to know besides its trials."""

    name: str
    loop: LoopConfig
    headlines: Sequence[str]  # each task's main metric
    scored_on: str
    spaces: Mapping[str, Space]


def conclude(search: SearchFile, trials: Sequence[Trial], out: Path) -> dict[str, Any]:
    """Write the files of a local search that has ended, and return what search.json holds."""
    headlines = [task.headline for task in build.tasks(search.example.cfg).values()]
    description = Description(search.name, search.loop, headlines, search.scored_on, search.spaces)
    lengths = [_full_length(search, trial) for trial in trials if "length" in trial]
    summary = write_summary(description, trials, fmean(lengths or [0]), out)
    if not (best := winner(summary)):
        first = summary["trials"][0]
        raise RunError(
            f"No trial ended well; {out / 'search.html'} has the reasons. Trial "
            f"{first['trial']}: {first['reason']}"
        )
    recipe = search.recipe(best["settings"], as_trial=False)
    write_best(summary, recipe, search.frees_hold_out, out)
    return summary


def write_summary(
    search: Description, trials: Sequence[Trial], full_length: float, out: Path
) -> dict[str, Any]:
    """Write search.json and search.html, and return what the first holds.

    `full_length` is the mean number of steps of a trial that nothing stops.
    """
    loop = search.loop
    rows = [_row(trial, list(dict.fromkeys([loop.metric, *search.headlines]))) for trial in trials]
    rows.sort(key=lambda row: _rank(row, loop.metric, loop.smaller_is_better))
    ended = [row for row in rows if row["state"] not in (RUNNING, CANCELLED)]
    summary = {
        "name": search.name,
        "metric": loop.metric,
        "smaller_is_better": loop.smaller_is_better,
        "scored_on": search.scored_on,
        "steps": sum(row["steps"] for row in rows),
        "steps_in_full": round(len(rows) * full_length),
        "importance": _importance(search.spaces, ended),
        "trials": rows,
    }
    write_text(out / "search.json", to_json(summary, indent=2))
    scales = {key: getattr(space.distribution, "log", None) for key, space in search.spaces.items()}
    if intervals := _with_intervals(rows[0], loop.metric, out):
        log.info("%s", intervals)
    page = render_search(summary | {"intervals": intervals}, table_rows(summary), scales)
    write_text(out / "search.html", page)
    return json.loads(to_json(summary))


def winner(summary: Mapping[str, Any]) -> Trial | None:
    """Return the best trial's row, or None if no trial has ended well."""
    first = summary["trials"][0]
    return first if first["state"] in (FINISHED, STOPPED) else None


def write_best(summary: Mapping[str, Any], recipe: str, frees_hold_out: bool, out: Path) -> None:
    """Write the winner's `recipe` as best.yaml, under a comment that says where it came from."""
    best, metric = summary["trials"][0], summary["metric"]
    comment = (
        f"# The settings of trial {best['trial']}, whose {metric} was "
        f"{best['metrics'][metric]:.4g} on {summary['scored_on']}.\n"
    )
    if frees_hold_out:
        comment += "# This recipe trains on those images too.\n"
    write_text(out / "best.yaml", comment + recipe)


def _with_intervals(row: Trial, metric: str, out: Path) -> str:
    """Describe a trial's headline scores with their intervals, if it still has that checkpoint."""
    with suppress(UserError):
        record = read_without_weights(find_checkpoint(out / row["run"], best=True)).record
        scores = [
            f"{key} {short(record['metrics'][key])} ({interval_in_words(ends)})"
            for key, ends in stored_intervals(record["details"]).items()
        ]
        if scores and record["metrics"].get(metric) == row["metrics"][metric]:
            return f"Trial {row['trial']} scores {', '.join(scores)}."
    return ""


def _row(trial: Trial, shown: Sequence[str]) -> dict[str, Any]:
    last = trial.get("last_report") or (trial["curve"] or [{"step": 0, "epoch": 0}])[-1]
    return {
        "trial": trial["trial"],
        "run": folder_name(trial["trial"]),
        "state": trial["state"],
        "reason": trial.get("reason", ""),
        "steps": last["step"],
        "epochs": last["epoch"],
        "metrics": {key: trial["best"].get(key) for key in shown},
        "settings": trial["settings"],
        "curve": [[entry["epoch"], entry.get(shown[0])] for entry in trial["curve"]],
    }


def _rank(row: Trial, metric: str, smaller: bool) -> tuple[float, ...]:
    """Return a row's sort key. A stopped trial comes after those that trained for longer."""
    if row["state"] not in (FINISHED, STOPPED):
        return 2 if row["state"] == RUNNING else 3, row["trial"]
    score = row["metrics"][metric] * (1 if smaller else -1)
    return (0, score) if row["state"] == FINISHED else (1, -row["epochs"], score)


def _full_length(search: SearchFile, trial: Trial) -> float:
    """Return the steps that the trial would have trained, if not stopped before `max_time`."""
    rungs, last = search.searcher.brackets[0].rungs, trial["curve"][-1]
    unit = last["step"] / last["epoch"] if search.searcher.time_metric == "epochs" else 1
    return min(trial["length"], rungs[-1] * unit) if rungs else trial["length"]


def _importance(spaces: Mapping[str, Space], rows: Sequence[Trial]) -> dict[str, float]:
    """Estimate each setting's importance from ranks alone, as stopped trials had less time."""
    if len(rows) < _LEAST_TRIALS or len(spaces) < 2:
        return {}
    ranked = optuna.create_study()
    for place, row in enumerate(rows):
        params = {key: spaces[key].param(value) for key, value in row["settings"].items()}
        distributions = {key: space.distribution for key, space in spaces.items()}
        ranked.add_trial(
            optuna.create_trial(params=params, distributions=distributions, value=place)
        )
    evaluator = PedAnovaImportanceEvaluator(target_quantile=_GOOD_SHARE)
    return {k: float(v) for k, v in get_param_importances(ranked, evaluator=evaluator).items()}


def table_rows(summary: Mapping[str, Any]) -> list[list[str]]:
    """Return the search's table as rows of text, with the header first."""
    first = summary["trials"][0]
    table = [["Trial", "State", "Epochs", *first["metrics"], *first["settings"]]]
    for row in summary["trials"]:
        scores = ("" if value is None else short(value) for value in row["metrics"].values())
        start = [str(row["trial"]), row["state"], f"{row['epochs']:.3g}"]
        table.append([*start, *scores, *map(_shown, row["settings"].values())])
    return table
