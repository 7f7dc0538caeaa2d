"""One experiment, trained for each task alone and with each fusion, at several seeds."""

import json
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from yacs.config import CfgNode

from experiments import sets
from experiments.experiment import Overrides, load_experiment
from experiments.reporting import describe_run
from experiments.run_config import check_resume, describe
from experiments.schema import PER_TASK, SCHEMA
from experiments.settings import command_line_layer, flatten
from modules.fusions import FUSIONS
from modules.unite_layer import CONTEXT_SOURCES
from utils.checkpoint import read_checkpoint
from utils.errors import UserError
from utils.jobs import run_jobs
from utils.outputs import replacing
from utils.report.summary import summarise
from utils.results import to_json
from utils.run_folder import RunFolder, find_checkpoint

_PART_OF_THE_RESULT = ("MTL.WEIGHT_PER_TASK", "SPEED.PRECISION", "RUN.length")


def run_comparison(
    command: Sequence[str],
    experiment: Path,
    folder: Path,
    out: Path,
    assignments: Sequence[str],
    epochs: int | None,
    n_seeds: int,
    n_jobs: int,
) -> dict[str, Any]:
    """`command` starts unite. Runs that `out` already holds are resumed, or left as they are."""
    given = Overrides(
        command_line_layer(assignments).parsed(), {"epochs": epochs} if epochs else None
    )
    cfg = load_experiment(experiment, folder, given).cfg
    if len(cfg.MTL.TASKS) < 2:
        raise UserError(f"MTL.TASKS is {cfg.MTL.TASKS}. A comparison needs two tasks or more.")
    sets.validation_samples(cfg)  # a mistake in the data's place is then told once, and at once
    models, jobs = _models(cfg), {}
    for name, changes in models.items():
        for seed in range(n_seeds):  # side by side, their orders of images fill a cache together
            run, own = RunFolder(out / f"{name}-{seed}"), [*assignments, *changes]
            wanted = replace(given, settings=command_line_layer(own).parsed(), seed=seed)
            config = describe(load_experiment(experiment, folder, wanted), wanted)
            if run.complete_checkpoints():
                check_resume(run, config, also_fixed=_PART_OF_THE_RESULT)
                if _is_finished(run):
                    continue
            elif run.config.exists():  # it would remember its earlier options
                with run.claim(resume=True):
                    run.reset()
            jobs[run.path.name] = [
                *(*command, "train", f"--out={run.path}", f"--seed={seed}"),
                *(f"--set={assignment}" for assignment in own),
                *([f"--epochs={epochs}"] if epochs else []),
                *(["--resume"] if run.path.exists() else []),
                *("--", str(experiment)),
            ]
    run_jobs(jobs, n_jobs)
    paths = {name: [out / f"{name}-{seed}" for seed in range(n_seeds)] for name in models}
    summary = summarise(
        {
            name: [describe_run(p.name, find_checkpoint(p)) for p in own]
            for name, own in paths.items()
        }
    )
    with replacing(out / "comparison.json") as path:
        path.write_text(to_json(summary, indent=2), encoding="utf-8")
    return summary


def _models(cfg: CfgNode) -> dict[str, list[str]]:
    """By name, what each changes. `none` is left out, since it is the single tasks over again."""
    models, values = {}, flatten(cfg)
    for index, task in enumerate(cfg.MTL.TASKS):
        alone = {key: [values[key][index]] for key in ("MTL.TASKS", *PER_TASK)}
        alone["MODEL.INIT_WEIGHTS"] = SCHEMA["MODEL.INIT_WEIGHTS"].default
        models[task] = [
            f"{key}={json.dumps(own, ensure_ascii=False)}" for key, own in alone.items()
        ]
    for name in reversed(FUSIONS):
        if name == "unite":
            for source in CONTEXT_SOURCES:
                models[f"unite-{source}"] = ["MODEL.FUSION=unite", f"MODEL.CONTEXT_FROM={source}"]
        elif name != "none":
            models[name] = [f"MODEL.FUSION={name}"]
    return models


def _is_finished(run: RunFolder) -> bool:
    record = read_checkpoint(find_checkpoint(run.path)).record
    validated = [entry["step"] for entry in record["history"] if entry["kind"] == "validation"]
    return record["run"]["steps"] in validated
