"""Planning a study's runs: their settings, their keys, their names and their order."""

import os
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from typing import Any

from unite.building import build
from unite.building.experiment import Experiment, Overrides, experiment_from, read_experiment
from unite.building.unused import without_effect
from unite.modules.fusion.table import ONE_TRUNK
from unite.settings.layers import flatten
from unite.settings.loop import check_one_length
from unite.settings.mounts import in_a_container
from unite.settings.schema import PER_TASK, SCHEMA, has
from unite.storage.experiment_file import ExperimentFile
from unite.studies.definition import Row, Study
from unite.studies.folder import FINISHED, StudyFolder
from unite.studies.identity import code_of, key_of
from unite.training.earlier_run import inherited_settings
from unite.utils.errors import UserError, unknown
from unite.utils.logs import log
from unite.utils.processes import refuse_parts_of_this_process


@dataclass(frozen=True, eq=False)
class PlannedRun:
    """One run that a study needs. Rows that need the same run share one of these."""

    key: str  # what the run is known by, on every machine
    name: str  # of its folder, in the study's
    row: str  # the first row that needs it
    seed: int
    experiment: Experiment  # resolved. With `starts`, MTL.WEIGHT_PER_TASK names their folders
    file: ExperimentFile  # with `overrides`, it resolves to `experiment`
    overrides: Overrides
    starts: tuple["PlannedRun", ...]  # the run that each task starts from, or none at all
    code: dict[str, list[str]]  # the digests of its plug-ins' files, as they were at planning
    has_data: bool  # whether this machine has its data and weights. If not, `key` is `path_key`
    path_key: str  # for a master, its key with the paths of those files in place of their contents


@dataclass(frozen=True)
class Plan:
    """A study's runs, each after those that it starts from, and the table that they fill."""

    runs: list[PlannedRun]
    table: dict[str, Any]  # study.json's `seeds`, `against`, `single` and `rows`


def plan(study: Study, folder: StudyFolder, for_master: bool = False) -> Plan:
    """Resolve and check every run of a study, and find or choose its name in `folder`.

    With `for_master`, the data and the weights need not be on this machine.

    Raises:
        UserError: If a row has a mistake. The message names the row.
    """
    planner = _Planner(study, folder, for_master)
    rows = {
        name: {str(seed): [run.name for run in planner.runs_of(row, seed)] for seed in study.seeds}
        for name, row in study.rows.items()
        if row.shown
    }
    for name, runs in rows.items():
        if (first := next(other for other in rows if rows[other] == runs)) != name:
            log.warning("The rows %s and %s differ in nothing that has an effect.", first, name)
    table = {"seeds": study.seeds, "against": study.against, "single": study.single, "rows": rows}
    return Plan(list(planner.by_key.values()), table)


@contextmanager
def naming_the_row(name: str, source: str = "") -> Iterator[None]:
    """Begin the message of a UserError in the block with a row's name, and the study's file."""
    try:
        yield
    except UserError as error:
        place = f"{source}, row" if source else "Row"
        raise UserError(f"{place} {name}: {str(error).removeprefix('--set: ')}") from None


class _Planner:
    def __init__(self, study: Study, folder: StudyFolder, for_master: bool) -> None:
        self._study, self._folder, self._for_master = study, folder, for_master
        self._config = read_experiment(study.experiment.path)
        self._by_row: dict[tuple[str, int], list[PlannedRun]] = {}
        self._absent: set[str] = set()
        self.by_key: dict[str, PlannedRun] = {}

    def runs_of(self, row: Row, seed: int) -> list[PlannedRun]:
        """Return a row's runs for one seed, after planning those that they start from."""
        if (row.name, seed) not in self._by_row:
            starts = self.runs_of(self._study.rows[row.start_from], seed) if row.start_from else []
            with naming_the_row(row.name, self._study.source):
                runs = [self._run(row, *model, starts) for model in self._models(row, seed)]
            if seed == self._study.seeds[0] and self._study.source:
                _warn_of_unused(row, runs)
            self._by_row[row.name, seed] = runs
        return self._by_row[row.name, seed]

    def _resolve(self, overrides: Overrides) -> Experiment:
        file = self._study.experiment
        return experiment_from(self._config, str(file.path), file.folder, overrides)

    def _models(self, row: Row, seed: int) -> Iterator[tuple[str, Overrides]]:
        """Yield the name that each of a row's runs wants, and its changes to the experiment."""
        study = self._study
        common = Overrides(study.experiment.settings, study.length, seed=seed)
        overrides = row.changes.on_top_of(common)
        if not row.alone:
            yield row.folder_name.format(seed=seed) or f"{row.name}-{seed}", overrides
            return
        values = flatten(self._resolve(overrides).cfg)
        for task in row.by_task.keys() - values["MTL.TASKS"]:
            raise UserError(f"alone: {unknown('the task', task, values['MTL.TASKS'])}")
        listed = ("MTL.TASKS", *(key for key in SCHEMA if has(key, PER_TASK)))
        for index, task in enumerate(values["MTL.TASKS"]):
            settings = {key: [values[key][index]] for key in listed}
            if len(values["MODEL.INIT_WEIGHTS"]) > 2:
                settings["MODEL.INIT_WEIGHTS"] = SCHEMA["MODEL.INIT_WEIGHTS"].default
            of_the_task = row.by_task.get(task, Overrides()).on_top_of(Overrides(settings))
            suffix = "" if row.name == study.single else f"-{row.name}"
            yield f"{task}-{seed}{suffix}", of_the_task.on_top_of(overrides)

    def _run(
        self, row: Row, wanted: str, overrides: Overrides, earlier: Sequence[PlannedRun]
    ) -> PlannedRun:
        experiment = self._resolve(overrides)
        kept = {} if self._study.source else self._folder.settings_kept_by(wanted, experiment.cfg)
        settings = kept | overrides.settings
        if experiment.cfg.TRAIN.START_FROM:
            settings |= inherited_settings(experiment, settings)
        if starts := _starts(experiment, earlier):
            settings["MTL.WEIGHT_PER_TASK"] = [str(self._folder.path / run.name) for run in starts]
            if experiment.cfg.TRAIN.START_FROM:  # the first runs have started from it
                settings["TRAIN.START_FROM"] = ""
        if settings != overrides.settings:
            experiment = self._resolve(overrides := replace(overrides, settings=settings))
        file = self._study.experiment
        if not overrides.length:
            check_one_length(experiment.config, str(file.path))
        refuse_parts_of_this_process(flatten(experiment.cfg))
        path_key, has_data = "", True
        if self._for_master:
            path_key = key_of(experiment, file.folder, [run.path_key for run in starts], False)
            has_data = self._has_data(experiment, starts)
        key = key_of(experiment, file.folder, [run.key for run in starts], has_data)
        if key not in self.by_key:
            seed, code = experiment.seed, code_of(experiment, file.folder)
            name = self._folder.name_run(key, wanted, experiment, kept, code)
            if seed == self._study.seeds[0] and self._folder.runs[name]["state"] != FINISHED:
                build.network(experiment.cfg)  # in which a layer may refuse its options
            resolved = (experiment, file, overrides, starts, code)
            self.by_key[key] = PlannedRun(key, name, row.name, seed, *resolved, has_data, path_key)
        return self.by_key[key]

    def _has_data(self, experiment: Experiment, starts: Sequence[PlannedRun]) -> bool:
        """Return whether this machine has a run's files. A `folder` must be here to be resolved."""
        values = flatten(experiment.cfg)
        if starts:
            values["MTL.WEIGHT_PER_TASK"] = []
        paths = [mount["host_path"] for mount in in_a_container(values)[1] if mount["read_only"]]
        absent = [path for path in paths if not os.path.exists(path)]
        if values["DATASET_NAME"] == "folder" and values["DATASET_DIR"] in absent:
            return True  # and so it is reported as missing
        for path in (path for path in absent if path not in self._absent):
            log.warning("%s is not on this machine, so a change to it would go unnoticed.", path)
        self._absent.update(absent)
        return not absent and all(run.has_data for run in starts)


def _starts(experiment: Experiment, earlier: Sequence[PlannedRun]) -> tuple[PlannedRun, ...]:
    """Return the one of the `earlier` runs that each task's branch starts from."""
    if not earlier:
        return ()
    cfg = experiment.cfg
    by_task = {task: run for run in earlier for task in run.experiment.cfg.MTL.TASKS}
    for task in cfg.MTL.TASKS:
        if task not in by_task:
            raise UserError(f"The row that it starts from has no task {task}. Change start_from.")
        if (backbone := by_task[task].experiment.cfg.MTL.BACKBONE_TYPE) != cfg.MTL.BACKBONE_TYPE:
            raise UserError(
                f"It has the backbone {cfg.MTL.BACKBONE_TYPE}, and the row that it starts from has "
                f"{backbone}. Change start_from."
            )
    starts = tuple(by_task[task] for task in cfg.MTL.TASKS)
    if len(set(starts)) > 1 and cfg.MODEL.SHARED_STAGES:
        raise UserError("Each task brings the stages of its own run. Set MODEL.SHARED_STAGES to 0.")
    if len(set(starts)) > 1 and cfg.MODEL.FUSION == ONE_TRUNK:
        raise UserError(
            f"One trunk cannot start from {len(starts)} runs. Start from another `{ONE_TRUNK}` "
            "row, or leave out start_from."
        )
    return starts


def _warn_of_unused(row: Row, runs: Sequence[PlannedRun]) -> None:
    """Warn of the settings that a row states, and that have no effect on any of its runs."""
    unused = [without_effect(run.experiment.cfg, row.changes.settings) for run in runs]
    for key, reason in unused[0].items():
        if all(key in of_a_run for of_a_run in unused):
            log.warning("In the row %s, %s has no effect %s.", row.name, key, reason)
