"""Hand a search's trials to worker processes, until all trials have ended."""

import shutil
import warnings
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from functools import partial
from pathlib import Path
from typing import Any

import optuna

from unite.building.experiment import Overrides
from unite.searching import outcome
from unite.searching.search_file import SearchFile
from unite.searching.study import DIVERGED, FAILED, Study, stored_identity
from unite.settings.arguments import Settings
from unite.settings.layers import flatten
from unite.settings.migrations import settings_of_a_begun_search
from unite.storage.checkpoint import read_without_weights
from unite.storage.experiment_file import find_experiment
from unite.storage.run_folder import RunFolder
from unite.storage.selection import find_checkpoint
from unite.training.jobs import Job, run_in_workers, train_job
from unite.utils.atomic import PARTIAL, write_text
from unite.utils.devices import usable_gpus
from unite.utils.errors import Diverged, RunError, UserError
from unite.utils.locks import locked
from unite.utils.logs import log
from unite.utils.processes import (
    Crashed,
    Died,
    Ended,
    refuse_parts_of_this_process,
)

_JOURNAL, _LOCK = "optuna.log", ".search-lock"


def run_search(place: Path, out: Path, stated: Settings, jobs: int, tpe: bool) -> dict[str, Any]:
    """Run or resume in `out` the search of a file or around a run, and return its summary.

    With `jobs=0`, there is one worker for each GPU, or one in all.
    """
    if place.is_dir() and not RunFolder(place).has_begun():
        raise UserError(
            f"{place} has no plan to search around yet. Train on it, and give that run."
        )
    path, folder, settings = find_experiment(place, stated)
    with quiet_optuna():
        if identity := stored_identity(out / _JOURNAL):
            settings = settings_of_a_begun_search(identity) | settings
        search = SearchFile(path, folder, settings)
        if not (out / _JOURNAL).exists():  # a search that has begun goes on as it is
            search.check_as_a_master_would()
        if tpe and search.is_grid:
            raise UserError(f"{path} is a grid, whose trials are fixed. Leave out --tpe.")
        refuse_parts_of_this_process(flatten(search.example.cfg))
        jobs = jobs or usable_gpus() or 1
        has_code = not place.is_dir() and (folder / "model_def.py").is_file()
        if has_code and not out.resolve().is_relative_to(folder):
            log.info("To train best.yaml with the code in %s, copy it into that folder.", folder)
        with _claimed(out := out.resolve()):
            study = Study(out / _JOURNAL, search, tpe)
            at_once = min(jobs, search.searcher.most_at_once or jobs)
            run_in_workers(_Driver(search, study, out).next_job, at_once)
            trials = study.trials()
            if all(trial["state"] == FAILED and not trial["curve"] for trial in trials):
                _forget(out, len(trials))
                raise UserError(f"Every trial failed. The first: {trials[0]['reason']}")
            return outcome.conclude(search, trials, out)


class _Driver:
    """Makes a job of each trial that has not ended, and tells the study how it went."""

    def __init__(self, search: SearchFile, study: Study, out: Path) -> None:
        self._search, self._study, self._out = search, study, out
        self._waiting = [trial for trial in study.trials() if "state" not in trial]
        self._total = len(study.trials()) + sum(study.n_to_come())
        self._restarted: set[int] = set()
        if n_ended := len(study.trials()) - len(self._waiting):
            log.info("%d of the %d trials have ended already.", n_ended, self._total)

    def next_job(self) -> Job | None:
        while self._waiting or any(self._study.n_to_come()):
            trial = self._waiting.pop(0) if self._waiting else self._study.draw()
            run = self._out / outcome.folder_name(trial["trial"])
            try:
                recipe = self._search.recipe(trial["settings"], as_trial=True)
            except UserError as error:
                self._end(trial, FAILED, reason=str(error))
                continue
            write_text(path := run.with_suffix(".yaml"), recipe)
            log.info("Trial %d of %d: %s", trial["trial"], self._total, outcome.in_words(trial))
            return Job(
                work=partial(train_job, path, self._search.folder, RunFolder(run), Overrides()),
                on_end=partial(self._on_end, trial, run),
                answer=partial(self._study.judge, trial["trial"]),
            )
        return None

    def _on_end(self, trial: dict[str, Any], run: Path, ended: Ended) -> None:
        number, reason = trial["trial"], str(ended.error).partition("\nTraceback")[0]
        match ended.error:
            case None:
                record = read_without_weights(find_checkpoint(run)).record
                self._end(trial, length=record["run"]["steps"])
            case Died() if number not in self._restarted:
                log.warning("Trial %d starts once more. %s", number, reason)
                self._restarted.add(number)
                self._waiting.append(trial)
            case Diverged():
                self._end(trial, DIVERGED, reason=reason)
            case UserError() | Died() | Crashed():
                self._end(trial, FAILED, reason=reason)
            case _:  # such as a full disk, which is not the trial's fault
                reason = reason.rpartition(". ")[0] if "--resume" in reason else reason
                raise RunError(f"Trial {number}: {reason}. Give the same command to go on.")

    def _end(self, trial: dict[str, Any], state: str = "", **more: Any) -> None:
        ended, metric = self._study.end(trial["trial"], state, **more), self._search.loop.metric
        how = ended.get("reason") or f"Its best {metric} is {ended['best'][metric]:.4g}."
        log.info("Trial %d %s. %s", trial["trial"], ended["state"], how)


def _forget(out: Path, n_trials: int) -> None:
    """Delete the trials and the journal, so that a search with no score at all starts afresh."""
    for run in (out / outcome.folder_name(number + 1) for number in range(n_trials)):
        run.with_suffix(".yaml").unlink(missing_ok=True)
        shutil.rmtree(run, ignore_errors=True)
    (out / _JOURNAL).unlink()


def _claimed(out: Path) -> AbstractContextManager[None]:
    """Lock `out` for this search. Refuse a folder that holds something else."""
    names = {path.name for path in out.glob("*") if not path.name.startswith(PARTIAL)}
    if _JOURNAL not in names and names - {_LOCK}:
        raise UserError(f"{out} is not empty, and has no {_JOURNAL}. Give --out a new folder.")
    return locked(out / _LOCK, f"{out} is still being searched. Stop that search first.")


@contextmanager
def quiet_optuna() -> Iterator[None]:
    level = optuna.logging.get_verbosity()
    optuna.logging.set_verbosity(optuna.logging.ERROR)
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore", optuna.exceptions.ExperimentalWarning)
            yield
    finally:
        optuna.logging.set_verbosity(level)
