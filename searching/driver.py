"""Hand a search's trials to worker processes, until all trials have ended."""

import logging
import shutil
import warnings
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from functools import partial
from multiprocessing.connection import wait
from pathlib import Path
from typing import Any

import optuna

from unite.searching import outcome, worker
from unite.searching.search_file import SearchFile
from unite.searching.study import DIVERGED, FAILED, Study, stored_identity
from unite.settings.layers import flatten
from unite.settings.migrations import settings_of_a_begun_search
from unite.utils.atomic import PARTIAL, write_text
from unite.utils.devices import usable_gpus
from unite.utils.errors import RunError, UserError
from unite.utils.locks import locked
from unite.utils.processes import Ended, Worker, refuse_parts_of_this_process, share_of_the_machine
from unite.utils.stop_signal import catching_signals

log = logging.getLogger("unite")

_JOURNAL, _LOCK = "optuna.log", ".search-lock"


def run_search(
    path: Path, folder: Path, out: Path, settings: dict[str, Any], jobs: int, tpe: bool
) -> dict[str, Any]:
    """Run or resume the search file `path` in `out`, and return its summary.

    `folder` holds the model's code. With `jobs=0`, there is one worker for each GPU, or one in all.
    """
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
        if (folder / "model_def.py").is_file() and not out.resolve().is_relative_to(folder):
            log.info("To train best.yaml with the code in %s, copy it into that folder.", folder)
        with _claimed(out := out.resolve()):
            study = Study(out / _JOURNAL, search, tpe)
            _Driver(search, study, out).run(min(jobs, search.searcher.most_at_once or jobs))
            trials = study.trials()
            if all(trial["state"] == FAILED and not trial["curve"] for trial in trials):
                _forget(out, len(trials))
                raise UserError(f"Every trial failed. The first: {trials[0]['reason']}")
            return outcome.conclude(search, trials, out)


class _Driver:
    def __init__(self, search: SearchFile, study: Study, out: Path) -> None:
        self._search, self._study, self._out = search, study, out
        self._waiting = [trial for trial in study.trials() if "state" not in trial]
        self._total = len(study.trials()) + sum(study.n_to_come())
        self._workers: dict[int, Worker] = {}  # by seat
        self._running: dict[Worker, dict[str, Any]] = {}
        self._restarted: set[int] = set()

    def run(self, n_seats: int) -> None:
        if n_ended := len(self._study.trials()) - len(self._waiting):
            log.info("%d of the %d trials have ended already.", n_ended, self._total)
        with catching_signals() as stop:
            try:
                while self._fill(n_seats):
                    ready = wait([process.pipe for process in self._running], timeout=0.2)
                    if stop.received:
                        raise RunError("Stopped by a signal. Give the same command to go on.")
                    for process in [process for process in self._running if process.pipe in ready]:
                        self._hear(process, process.receive())
            finally:
                for process in self._workers.values():
                    process.stop()
                for process in self._workers.values():
                    process.join()

    def _fill(self, n_seats: int) -> bool:
        """Start trials on the free seats (worker places), and return whether any is running."""
        while len(self._running) < n_seats and (self._waiting or any(self._study.n_to_come())):
            trial = self._waiting.pop(0) if self._waiting else self._study.draw()
            run = self._out / outcome.folder_name(trial["trial"])
            try:
                recipe = self._search.recipe(trial["settings"], as_trial=True)
            except UserError as error:
                self._end(trial, FAILED, reason=str(error))
                continue
            write_text(run.with_suffix(".yaml"), recipe)
            seat = next(s for s in range(n_seats) if self._workers.get(s) not in self._running)
            if seat not in self._workers:
                self._workers[seat] = Worker(
                    partial(worker.serve, self._search.folder),
                    share_of_the_machine(seat, n_seats),
                    quiet=True,  # each trial has its log
                )
            self._workers[seat].send((run.with_suffix(".yaml"), run))
            self._running[self._workers[seat]] = trial
            log.info("Trial %d of %d: %s", trial["trial"], self._total, outcome.in_words(trial))
        return bool(self._running)

    def _hear(self, process: Worker, message: Any) -> None:
        """Handle one message from a worker."""
        if isinstance(message, Ended):
            message = worker.DIED, str(message.error)
        kind, content = message
        if kind == worker.SCORED:
            return process.send(self._study.judge(self._running[process]["trial"], content))
        trial = self._running.pop(process)
        if kind == worker.HALTED:
            reason = content.rpartition(". ")[0] if "--resume" in content else content
            raise RunError(f"Trial {trial['trial']}: {reason}. Give the same command to go on.")
        if kind in (worker.FAILED, worker.DIED):  # the process may have lost the use of its GPU
            process.stop()
            process.join()
            self._workers = {seat: w for seat, w in self._workers.items() if w is not process}
        if kind == worker.ENDED:
            self._end(trial, length=content)
        elif kind == worker.DIED and trial["trial"] not in self._restarted:
            log.warning("Trial %d starts once more. %s", trial["trial"], content)
            self._restarted.add(trial["trial"])
            self._waiting.append(trial)
        else:
            self._end(trial, DIVERGED if kind == worker.DIVERGED else FAILED, reason=content)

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
