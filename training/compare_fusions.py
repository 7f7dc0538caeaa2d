"""One experiment, trained for each task alone and with each fusion, at several seeds."""

import json
from dataclasses import replace
from pathlib import Path
from typing import Any

from yacs.config import CfgNode

from unite.inference.checkpoint import read_without_weights
from unite.inference.choosing import find_checkpoint, resume_point
from unite.inference.run_folder import RunFolder
from unite.modules.fusion.table import FUSIONS
from unite.modules.fusion.unite_layer import CONTEXT_SOURCES
from unite.reports.assemble import describe_run
from unite.reports.summary import summarise
from unite.settings import splits
from unite.settings.experiment import Overrides, load_experiment
from unite.settings.layers import flatten
from unite.settings.schema import PER_TASK, RESULT, SCHEMA, has
from unite.training.jobs import run_jobs
from unite.training.run_config import check_resume, describe, settings_to_keep
from unite.utils.errors import UserError
from unite.utils.results import to_json
from unite.utils.trial_folders import INSTALLED, own_command
from unite.utils.whole_files import write_text

_PART_OF_THE_RESULT = (*(key for key in SCHEMA if has(key, RESULT)), "RUN.length")


def run_comparison(
    experiment: Path,
    folder: Path,
    out: Path,
    settings: dict[str, Any],
    epochs: int | None,
    n_seeds: int,
    n_jobs: int,
) -> dict[str, Any]:
    """Runs that `out` already holds are resumed, or left as they are."""
    given = Overrides(settings, {"epochs": epochs} if epochs else None)
    cfg = load_experiment(experiment, folder, given).cfg
    if len(cfg.MTL.TASKS) < 2:
        raise UserError(f"MTL.TASKS is {cfg.MTL.TASKS}. A comparison needs two tasks or more.")
    splits.validation_samples(cfg)  # a mistake in the data's place is then told once, and at once
    models, jobs = _models(cfg), {}
    for name, changes in models.items():
        for seed in range(n_seeds):  # side by side, their orders of images fill a cache together
            run, own = RunFolder(out / f"{name}-{seed}"), settings | changes
            wanted = replace(given, settings=own, seed=seed)
            config = describe(load_experiment(experiment, folder, wanted), wanted)
            if checkpoint := resume_point(run)[1]:
                if kept := settings_to_keep(run, load_experiment(experiment, folder, wanted).cfg):
                    wanted = wanted.on_top_of(Overrides(kept))
                    config = describe(load_experiment(experiment, folder, wanted), wanted)
                check_resume(run, config, also_fixed=_PART_OF_THE_RESULT)
                if _is_finished(checkpoint):
                    continue
            elif run.config.exists():  # it would remember its earlier options
                with run.claim(resume=True):
                    run.reset()
            jobs[run.path.name] = [
                *(*own_command(), "train", f"--out={run.path}", f"--seed={seed}"),
                *(f"--set={key}={_as_text(value)}" for key, value in own.items()),
                *([f"--epochs={epochs}"] if epochs else []),
                *(["--resume"] if run.path.exists() else []),
                *("--", _as_named(experiment, folder)),
            ]
    run_jobs(jobs, n_jobs)
    paths = {name: [out / f"{name}-{seed}" for seed in range(n_seeds)] for name in models}
    summary = summarise(
        {
            name: [describe_run(p.name, find_checkpoint(p)) for p in own]
            for name, own in paths.items()
        }
    )
    write_text(out / "comparison.json", to_json(summary, indent=2))
    return summary


def _models(cfg: CfgNode) -> dict[str, dict[str, Any]]:
    """By name, what each changes. `none` is left out, since it is the single tasks over again."""
    models, values = dict[str, dict[str, Any]](), flatten(cfg)
    for index, task in enumerate(cfg.MTL.TASKS):
        listed = ("MTL.TASKS", *(key for key in SCHEMA if has(key, PER_TASK)))
        models[task] = {key: [values[key][index]] for key in listed}
        if len(cfg.MODEL.INIT_WEIGHTS) > 2:
            models[task]["MODEL.INIT_WEIGHTS"] = SCHEMA["MODEL.INIT_WEIGHTS"].default
    for name in reversed(FUSIONS):
        if name in models:
            raise UserError(f"The task {name} is named as a fusion is. Rename it to compare.")
        if name == "unite":
            for source in CONTEXT_SOURCES:
                models[f"unite-{source}"] = {"MODEL.FUSION": name, "MODEL.CONTEXT_FROM": source}
        elif name != "none":
            models[name] = {"MODEL.FUSION": name}
    return models


def _as_text(value: Any) -> str:
    return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)


def _as_named(experiment: Path, folder: Path) -> str:
    """An installed recipe that was named without its folder keeps its paths' start that way."""
    by_name = folder == Path.cwd() and experiment.is_relative_to(INSTALLED)
    return str(experiment.relative_to(INSTALLED) if by_name else experiment)


def _is_finished(checkpoint: Path) -> bool:
    record = read_without_weights(checkpoint).record
    validated = [entry["step"] for entry in record["history"] if entry["kind"] == "validation"]
    return record["run"]["steps"] in validated
