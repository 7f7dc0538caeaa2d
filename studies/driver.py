"""Running a study from its file to its tables."""

import os
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

from unite.building.experiment import Overrides, load_experiment
from unite.storage.experiment_file import ExperimentFile
from unite.studies.definition import Study, default_study, is_study, read_study
from unite.studies.folder import FINISHED, StudyFolder
from unite.studies.local import train_here
from unite.studies.runs import plan
from unite.studies.table_files import write_tables
from unite.utils.errors import RunError, UserError
from unite.utils.logs import log


def run_study(
    file: ExperimentFile,
    out: Path,
    *,
    rows: Sequence[str],
    n_seeds: int | None,
    epochs: int | None,
    pretraining: int | None,
    n_jobs: int,
    master: str | None,
) -> dict[str, Any]:
    """Train what `out` lacks of a study file, or of an experiment's default study, and tabulate it.

    Raises:
        UserError, RunError: After the tables are written, if a run has not finished. The error's
            `result` is then what would have been returned.
    """
    train = partial(train_here, at_once=n_jobs) if master is None else _on(master, n_jobs)
    folder = StudyFolder(out)
    if is_study(file.path):
        study = read_study(file, pretraining)
    else:
        study = _default_study(file, folder, pretraining)
    if rows:
        study = study.with_rows(rows)
    if n_seeds:
        study = replace(study, seeds=list(range(n_seeds)))
    if epochs:
        study = replace(study, length={"epochs": epochs})
        if keeping := [n for n, row in study.rows.items() if row.shown and row.changes.length]:
            log.warning("--epochs does not change the length that %s states.", ", ".join(keeping))
    planned = plan(study, folder, for_master=master is not None)
    with folder.locked():
        folder.begin(planned.table)
        errors = train(planned.runs, folder)
        summary = write_tables(folder.path)
    unfinished = [
        f"{run.name}: {entry['state']}. {entry['reason']}"
        for run in planned.runs
        if (entry := folder.runs[run.name])["state"] != FINISHED
    ]
    if unfinished:
        kind = UserError if any(isinstance(error, UserError) for error in errors) else RunError
        count = f"{len(unfinished)} of {len(planned.runs)} runs did not finish."
        raise kind("\n".join([count, *unfinished]), summary)
    return summary


def _on(master: str, n_jobs: int) -> Callable[..., list[Exception]]:
    """Return the function that trains runs on a master. Weights are then fetched from there too."""
    from unite.studies.on_master import train_on_master  # which imports Determined
    from unite.training.master import master_address

    if n_jobs > 1:
        raise UserError("A master runs as many trials as its slots allow, so leave out --jobs.")
    os.environ["DET_MASTER"] = address = master_address(master)
    return partial(train_on_master, address=address)


def _default_study(file: ExperimentFile, folder: StudyFolder, pretraining: int | None) -> Study:
    """Return an experiment's default study, in which no model has the shortcut unless asked."""
    cfg = load_experiment(file.path, file.folder, Overrides(file.settings)).cfg
    if len(cfg.MTL.TASKS) < 2:
        raise UserError(f"MTL.TASKS is {cfg.MTL.TASKS}. A comparison needs two tasks or more.")
    settings = {"MODEL.SHORTCUT": False} | folder.settings_as_begun(cfg) | file.settings
    if settings["MODEL.SHORTCUT"]:
        log.warning("Only the fusions have the shortcut, so its gain counts as theirs.")
    elif cfg.MODEL.SHORTCUT:
        log.info("The single tasks and `shared` have no shortcut, so no model here has one.")
    study = default_study(file._replace(settings=settings), pretraining)
    for task in study.rows.keys() & cfg.MTL.TASKS:
        raise UserError(f"The task {task} is named as a row is. Rename it to compare.")
    return study
