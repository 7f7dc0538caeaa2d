"""Training a study's runs on this machine, a few at a time."""

import time
from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from typing import Any

from unite.building import build
from unite.building.experiment import Overrides
from unite.building.unused import without_effect
from unite.settings.layers import flatten
from unite.settings.migrations import upgrade_settings
from unite.settings.schema import FREE, has, setting_of
from unite.storage.checkpoint import read_without_weights
from unite.storage.run_folder import RunFolder
from unite.storage.selection import resume_point
from unite.studies.folder import (
    CANCELLED,
    DIVERGED,
    FAILED,
    FINISHED,
    RUNNING,
    WAITING,
    StudyFolder,
)
from unite.studies.identity import code_of
from unite.studies.runs import PlannedRun, naming_the_row
from unite.training.earlier_run import start_from
from unite.training.jobs import Job, run_in_workers, train_job
from unite.training.optimiser import make_weighting
from unite.training.starting_weights import StartingWeights
from unite.utils.errors import Diverged, UserError
from unite.utils.logs import log, quiet_log
from unite.utils.processes import Ended


def train_here(runs: Sequence[PlannedRun], folder: StudyFolder, at_once: int) -> list[Exception]:
    """Train or resume the runs that have neither finished nor diverged, and return their errors.

    Each run's state goes to `folder`. A run that fails stops only those that start from it.
    """
    _try_to_start([run for run in runs if not RunFolder(folder.path / run.name).has_begun()])
    queue = _Queue(runs, folder)
    try:
        run_in_workers(queue.next_job, at_once)
    finally:
        for run in runs:
            if folder.runs[run.name]["state"] == RUNNING:
                folder.note(run.name, WAITING)
    return queue.errors


def _try_to_start(runs: Sequence[PlannedRun]) -> None:
    """Make each row's objective and load its weights, so that a mistake shows before any run."""
    for run in {(run.row, *run.experiment.cfg.MTL.TASKS): run for run in runs}.values():
        cfg = run.experiment.cfg
        with naming_the_row(run.row), quiet_log():
            make_weighting(cfg)
            build.losses_across_tasks(cfg)
            if cfg.TRAIN.START_FROM:
                start_from(cfg, build.network(cfg))
            elif not run.starts and set(cfg.MTL.WEIGHT_PER_TASK) != {"random"}:
                StartingWeights.of(cfg).load_into(build.network(cfg))


class _Queue:
    """Makes a job of each run whose starting runs have finished, and notes how it ended."""

    def __init__(self, runs: Sequence[PlannedRun], folder: StudyFolder) -> None:
        self._folder, self.errors = folder, list[Exception]()
        self._waiting = [run for run in runs if not folder.has_ended(run.name)]
        for run in self._waiting:
            if self._state(run) != WAITING:
                folder.note(run.name, WAITING)
        if n_ended := len(runs) - len(self._waiting):
            log.info("%d of the %d runs have ended already.", n_ended, len(runs))

    def _state(self, run: PlannedRun) -> str:
        return self._folder.runs[run.name]["state"]

    def next_job(self) -> Job | None:
        for run in list(self._waiting):
            unfinished = {s.name: self._state(s) for s in run.starts if self._state(s) != FINISHED}
            lost = {name: how for name, how in unfinished.items() if how not in (WAITING, RUNNING)}
            if unfinished and not lost:
                continue
            self._waiting.remove(run)
            if lost:
                name, how = lost.popitem()
                how = "did not run" if how == CANCELLED else how
                self._folder.note(run.name, CANCELLED, f"It starts from {name}, which {how}.")
                continue
            try:
                if job := self._job(run):
                    return job
            except UserError as error:
                self._on_end(run, time.monotonic(), Ended(error=error))
        return None

    def _job(self, run: PlannedRun) -> Job | None:
        """Return the job that trains a run, or None if its checkpoint shows that it is finished."""
        self._folder.make_room(run.name)
        place = RunFolder(self._folder.path / run.name)
        overrides = _without_idle_options(run)
        if checkpoint := resume_point(place)[1]:
            record = read_without_weights(checkpoint).record
            validated = [e["step"] for e in record["history"] if e["kind"] == "validation"]
            if record["run"]["steps"] in validated:
                self._folder.note(run.name, FINISHED)
                return None
            overrides = replace(overrides, settings=overrides.settings | _as_begun(place))
        elif place.config.exists():  # it would remember its earlier options
            with place.claim(resume=True):
                place.reset()
        if code_of(run.experiment, run.file.folder) != run.code:
            raise UserError("Its plug-in was edited while the study ran. Give the command again.")
        log.info("Starting %s, which logs to its folder. %d wait.", run.name, len(self._waiting))
        self._folder.note(run.name, RUNNING)
        work = partial(train_job, run.file.path, run.file.folder, place, overrides)
        return Job(work, partial(self._on_end, run, time.monotonic()))

    def _on_end(self, run: PlannedRun, started: float, ended: Ended) -> None:
        if ended.error is None:
            log.info("%s took %.1f minutes.", run.name, (time.monotonic() - started) / 60)
            self._folder.note(run.name, FINISHED)
            return
        state = DIVERGED if isinstance(ended.error, Diverged) else FAILED
        log.warning("%s %s. %s", run.name, state, ended.error)
        self._folder.note(run.name, state, str(ended.error).partition("\nTraceback")[0])
        self.errors.append(ended.error)


def _without_idle_options(run: PlannedRun) -> Overrides:
    """Return a run's overrides, less the options of other parts, which a resume may not know."""
    options = [key for key in run.overrides.settings if key.startswith(("OPTIONS.", "TASKS."))]
    idle = without_effect(run.experiment.cfg, options)
    settings = {key: value for key, value in run.overrides.settings.items() if key not in idle}
    return replace(run.overrides, settings=settings)


def _as_begun(place: RunFolder) -> dict[str, Any]:
    """Return the stored settings that a resume must keep, even if they have no effect."""
    stored = upgrade_settings(flatten(place.read_config()))
    fixed = (key for key in stored if setting_of(key) and not has(key, FREE))
    return {key: stored[key] for key in fixed if not key.startswith("TASKS.")}
