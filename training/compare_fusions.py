"""Train one experiment for each task alone and with each fusion, at several seeds."""

from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

from yacs.config import CfgNode

from unite.building import splits
from unite.building.experiment import Overrides, load_experiment
from unite.modules.fusion.table import FUSIONS
from unite.modules.fusion.unite_layer import CONTEXT_SOURCES
from unite.reports.assemble import describe_run
from unite.reports.summary import summarise
from unite.settings import migrations
from unite.settings.layers import flatten
from unite.settings.schema import PER_TASK, RESULT, SCHEMA, has
from unite.storage.checkpoint import read_without_weights
from unite.storage.run_config import check_resume, describe, settings_to_keep
from unite.storage.run_folder import RunFolder
from unite.storage.selection import find_checkpoint, resume_point
from unite.training.jobs import run_jobs, train_job
from unite.utils.atomic import write_text
from unite.utils.errors import UserError
from unite.utils.logs import log
from unite.utils.processes import refuse_parts_of_this_process
from unite.utils.text import to_json

_PART_OF_THE_RESULT = (*(key for key in SCHEMA if has(key, RESULT)), "RUN.length")


def run_comparison(
    experiment: Path,
    folder: Path,
    settings: dict[str, Any],
    out: Path,
    epochs: int | None,
    n_seeds: int,
    n_jobs: int,
    pretraining: int | None = None,
) -> dict[str, Any]:
    """Train all models in `out`, resuming the runs already there, and return their summary."""
    cfg = load_experiment(experiment, folder, Overrides(settings)).cfg
    if len(cfg.MTL.TASKS) < 2:
        raise UserError(f"MTL.TASKS is {cfg.MTL.TASKS}. A comparison needs two tasks or more.")
    for fusion in FUSIONS:
        refuse_parts_of_this_process(flatten(cfg) | {"MODEL.FUSION": fusion})
    splits.validation_samples(cfg)  # so that a wrong data path is reported once, and early
    settings = _as_begun(out / f"{cfg.MTL.TASKS[0]}-0", cfg) | settings
    models = _models(cfg)
    if settings.get("MODEL.SHORTCUT"):
        log.warning("Only the fusions have the shortcut, so its gain counts as theirs.")
    elif cfg.MODEL.SHORTCUT:
        log.info("The single tasks and `shared` have no shortcut, so no model here has one.")
    if pretraining and cfg.MODEL.SHARED_STAGES:
        raise UserError(
            "With --pretrain, each task brings its own stages. Set MODEL.SHARED_STAGES to 0."
        )

    pretraining_jobs: dict[str, Callable[[], None]] = {}
    main_jobs: dict[str, Callable[[], None]] = {}
    for name, changes in models.items():
        # Seeds that run side by side read the images in different orders, and fill a cache faster.
        for seed in range(n_seeds):
            run_settings = settings | changes
            if pretraining:
                starts = [name] if name in (*cfg.MTL.TASKS, "shared") else cfg.MTL.TASKS
                runs = [out.resolve() / f"{start}-{seed}-first" for start in starts]
                if starts == [name]:
                    pretraining_jobs |= _job(
                        experiment, folder, runs[0], run_settings, pretraining, seed
                    )
                run_settings = run_settings | {"MTL.WEIGHT_PER_TASK": list(map(str, runs))}
            main_jobs |= _job(
                experiment, folder, out / f"{name}-{seed}", run_settings, epochs, seed
            )
    run_jobs(pretraining_jobs, n_jobs)
    run_jobs(main_jobs, n_jobs)
    paths = {name: [out / f"{name}-{seed}" for seed in range(n_seeds)] for name in models}
    summary = summarise(
        {
            name: [describe_run(p.name, find_checkpoint(p)) for p in run_paths]
            for name, run_paths in paths.items()
        }
    )
    write_text(out / "comparison.json", to_json(summary, indent=2))
    return summary


def _job(
    experiment: Path,
    folder: Path,
    path: Path,
    settings: dict[str, Any],
    epochs: int | None,
    seed: int,
) -> dict[str, Callable[[], None]]:
    """Return the function that finishes a run, under its name, unless the run is finished."""
    run = RunFolder(path)
    wanted = Overrides(settings, {"epochs": epochs} if epochs else None, seed=seed)
    loaded = load_experiment(experiment, folder, wanted)
    if checkpoint := resume_point(run)[1]:
        if kept := settings_to_keep(run, loaded.cfg):
            wanted = wanted.on_top_of(Overrides(kept))
            loaded = load_experiment(experiment, folder, wanted)
        check_resume(run, describe(loaded, wanted), also_fixed=_PART_OF_THE_RESULT)
        if _is_finished(checkpoint):
            return {}
    elif run.config.exists():  # it would remember its earlier options
        with run.claim(resume=True):
            run.reset()
    return {path.name: partial(train_job, experiment, folder, RunFolder(path.resolve()), wanted)}


def _as_begun(first: Path, cfg: CfgNode) -> dict[str, Any]:
    """Return the settings that keep all runs like the first, if that one has begun."""
    if not resume_point(run := RunFolder(first))[1]:
        return {"MODEL.SHORTCUT": False}
    config = flatten(run.read_config())
    shortcut = {"MODEL.SHORTCUT": config["MODEL.SHORTCUT"]}
    return migrations.settings_to_compare_with(config, flatten(cfg)) | shortcut


def _models(cfg: CfgNode) -> dict[str, dict[str, Any]]:
    """Return each model's changed settings, by name. `none` would only repeat the single tasks."""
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


def _is_finished(checkpoint: Path) -> bool:
    record = read_without_weights(checkpoint).record
    validated = [entry["step"] for entry in record["history"] if entry["kind"] == "validation"]
    return record["run"]["steps"] in validated
