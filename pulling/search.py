"""The table, page and best recipe of a search that ran on a master."""

import math
from collections.abc import Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from statistics import fmean
from typing import Any

from yacs.config import CfgNode

from unite.building import build
from unite.building.datasets import DATASETS
from unite.building.resolve import resolve
from unite.inference.trained import stored_settings
from unite.pulling.trial import PulledTrial, full_length
from unite.searching import outcome
from unite.searching.driver import quiet_optuna
from unite.searching.search_file import HOLDOUT
from unite.searching.spaces import find_spaces
from unite.settings.hyperparameters import read_hyperparameters
from unite.settings.layers import flatten, nest
from unite.settings.loop import LoopConfig, read_loop_config
from unite.settings.mounts import on_the_host
from unite.settings.schema import SCHEMA
from unite.utils.errors import UserError
from unite.utils.yaml_files import to_yaml

# What a recipe takes from the experiment. Its storage and environment may hold passwords.
_KEPT = (
    *("name", "entrypoint", "min_validation_period", "min_checkpoint_period", "scheduling_unit"),
    *("perform_initial_validation", "reproducibility", "log_policies"),
)


def write_search(
    config: Mapping[str, Any], trials: Sequence[PulledTrial], out: Path
) -> dict[str, Any]:
    """Write the files that `unite search` leaves, and return what search.json holds."""
    loop, is_grid = read_loop_config(config), config["searcher"]["name"] == "grid"
    spaces = find_spaces(config["hyperparameters"], is_grid, "the experiment")
    cfg = _example_settings(config, trials)
    share = cfg.TRAIN.HOLDOUT if cfg else 0
    description = outcome.Description(
        name=str(config["name"]),
        loop=loop,
        headlines=[task.headline for task in build.tasks(cfg).values()] if cfg else [],
        scored_on=f"a {share:.0%} hold-out" if share else "the validation set",
        spaces=spaces,
    )
    rows = [_as_local_trial(trial, loop, list(spaces)) for trial in trials]
    lengths = [full_length(trial.hyperparameters, loop, trial.history) for trial in trials]
    mean_length = fmean([length for length in lengths if length < math.inf] or [0])
    with quiet_optuna():
        summary = outcome.write_summary(description, rows, mean_length, out)
    if best := outcome.winner(summary):
        trial = next(trial for trial in trials if trial.number == best["trial"])
        outcome.write_best(summary, to_yaml(_recipe(config, trial)), False, out)
    return summary


def _example_settings(config: Mapping[str, Any], trials: Sequence[PulledTrial]) -> CfgNode | None:
    """Return one trial's settings: a checkpoint's, or else as far as this machine can tell them."""
    for trial in trials:
        if trial.checkpoint:
            return stored_settings(trial.checkpoint, with_network=False)
    with suppress(UserError):
        layers = read_hyperparameters(_mapped(config, trials[0]), Path.cwd()).layers
        if not any(layer.parsed().get("PLUGINS") for layer in layers):  # which no one here named
            return resolve(layers)
    return None


def _mapped(config: Mapping[str, Any], trial: PulledTrial) -> dict[str, Any]:
    return on_the_host(trial.hyperparameters, config.get("bind_mounts") or [])


def _as_local_trial(
    trial: PulledTrial, loop: LoopConfig, searched: Sequence[str]
) -> dict[str, Any]:
    values = flatten(trial.hyperparameters)
    scored = [entry for entry in trial.scores if loop.sort_key(entry) < math.inf]
    return {
        "trial": trial.number,
        "state": trial.state,
        "reason": trial.reason,
        "settings": {key: values[key] for key in searched},
        "curve": trial.scores,
        "last_report": trial.history[-1] if trial.history else None,
        "best": min(scored, key=loop.sort_key, default={}),
    }


def _recipe(config: Mapping[str, Any], trial: PulledTrial) -> dict[str, Any]:
    """Return an experiment that trains the trial's settings here, on its hold-out too."""
    values = flatten(_mapped(config, trial))
    if trial.checkpoint:  # which has the config file's settings too, so that file is not needed
        settings = flatten(trial.checkpoint.settings)
        from_the_data = DATASETS[settings["DATASET_NAME"]].defaults
        values = {key: value for key, value in values.items() if key.islower() and key != "config"}
        for key, value in settings.items():
            if key in from_the_data or key not in SCHEMA or value != SCHEMA[key].default:
                values[key] = value
    values.pop(HOLDOUT, None)
    searcher = {
        key: config["searcher"][key] for key in ("metric", "smaller_is_better", "max_length")
    }
    accumulation = config["optimizations"]["aggregation_frequency"]
    return {key: config[key] for key in _KEPT if key in config} | {
        "hyperparameters": nest(values),
        "searcher": {"name": "single"} | searcher,
        "optimizations": {"aggregation_frequency": accumulation},
    }
