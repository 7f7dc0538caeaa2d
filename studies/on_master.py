"""Training a study's runs on a master: submit what can start, wait, pull, and repeat.

The master's own scheduler shares out the slots. The experiments' labels are the only state.
"""

import json
import tempfile
from collections.abc import Sequence
from pathlib import Path
from time import monotonic, sleep
from typing import NamedTuple

from determined.experimental import client

from unite.data.splits.seen import scored_alike, training_difference
from unite.pulling.checkpoints import Downloader
from unite.pulling.experiment import unreachable
from unite.pulling.trial import PulledTrial, pull_trial
from unite.storage.run_folder import PULLED, RunFolder
from unite.studies.folder import (
    CANCELLED,
    DIVERGED,
    FAILED,
    FINISHED,
    RUNNING,
    WAITING,
    StudyFolder,
)
from unite.studies.identity import data_of
from unite.studies.runs import PlannedRun
from unite.studies.submitting import config_of, labels_to_look_for, submit
from unite.studies.upload import Upload, write_upload
from unite.training.failures import MISTAKE
from unite.training.master import ENDED_TRIAL, first_request, later_requests
from unite.utils.errors import UserError
from unite.utils.logs import log

_SHORTEST_WAIT, _LONGEST_WAIT = 0.1, 20  # seconds between two looks at the master
_STATE = client.ExperimentState
_ENDED = (_STATE.COMPLETED, _STATE.CANCELED, _STATE.ERROR)
_DELETED = (_STATE.DELETING, _STATE.DELETED, _STATE.DELETE_FAILED)
_RETRY = (
    "To try a trial again as it was, give `det experiment continue NUMBER`. To have it submitted "
    "anew, with the mounts and the image as they are now, give `det experiment archive NUMBER`. "
    "Then repeat this command."
)


def train_on_master(
    runs: Sequence[PlannedRun], folder: StudyFolder, address: str
) -> list[Exception]:
    """Train the runs that `folder` lacks on a master, pull them, and return the user's mistakes.

    Each run's state goes to `folder`. A run that fails stops only those that start from it.
    """
    wanted = [run for run in runs if not folder.has_ended(run.name)]
    if not wanted:
        return []
    for place in (RunFolder(folder.path / run.name) for run in wanted):
        if place.saves() and not (place.path / PULLED).exists():
            raise UserError(
                f"{place.path} was begun on this machine. Finish it without --master, or move it "
                "elsewhere."
            )
    with first_request(address, "experiments") as master:
        master.list_experiments(labels=labels_to_look_for(wanted[0])[:1])
    log.info("If you stop this command, the trials go on. Give it again to go on from there.")
    with tempfile.TemporaryDirectory(prefix="unite-") as temporary, later_requests(address):
        upload = write_upload(wanted[0], Path(temporary, "code"))
        _Rounds(master, address, folder, upload).repeat_for(wanted)
    ends = [folder.runs[run.name] for run in wanted]
    if any(end["state"] in (FAILED, CANCELLED) for end in ends):
        log.info(_RETRY)
    return [UserError(end["reason"]) for end in ends if MISTAKE in end["reason"]]


class _End(NamedTuple):
    """How a run ended on the master."""

    state: str
    trial: int = 0  # its number, if other runs can start from it


class _Rounds:
    def __init__(
        self, master: client.Determined, address: str, folder: StudyFolder, upload: Upload
    ) -> None:
        self._master, self._address, self._folder, self._upload = master, address, folder, upload
        self._waiting: list[PlannedRun] = []
        self._running: dict[PlannedRun, client.Experiment] = {}
        self._ended: dict[PlannedRun, _End] = {}

    def repeat_for(self, runs: Sequence[PlannedRun]) -> None:
        for run in runs:
            self._add(run)
        last_change = monotonic()
        while self._waiting or self._running:
            self._submit_what_can_start()
            if self._pull_what_has_ended():
                last_change = monotonic()
            elif self._running:
                quiet = monotonic() - last_change
                sleep(min(max(quiet / 20, _SHORTEST_WAIT), _LONGEST_WAIT))

    def _add(self, run: PlannedRun) -> None:
        """Follow a run, and if the master lacks it, also those that it starts from.

        So a run that finished on this machine is trained again if a trial needs its weights.
        """
        if self._folder.runs[run.name]["state"] == DIVERGED:
            self._ended[run] = _End(DIVERGED)
            return
        if run in self._waiting or run in self._running or self._follow_if_submitted(run):
            return
        for start in run.starts:
            self._add(start)
        self._waiting.append(run)
        self._note(run, WAITING)

    def _follow_if_submitted(self, run: PlannedRun) -> bool:
        """Look for the newest experiment that holds a run. Archiving withdraws a failed trial."""
        for label in labels_to_look_for(run):
            for experiment in reversed(self._master.list_experiments(labels=[label])):
                if experiment.state in _DELETED:
                    continue
                if not experiment.archived or _is_completed(_trial_of(run, experiment)):
                    log.info("%s is in experiment %d.", run.name, experiment.id)
                    self._follow(run, experiment)
                    return True
        return False

    def _follow(self, run: PlannedRun, experiment: client.Experiment) -> None:
        self._running[run] = experiment
        self._note(run, RUNNING)

    def _submit_what_can_start(self) -> None:
        """Submit the runs whose starts have finished. Those that differ only in seed are a grid."""
        grids: dict[str, list[PlannedRun]] = {}
        for run in list(self._waiting):
            ends = {start.name: self._ended[start] for start in run.starts if start in self._ended}
            if lost := next((name for name, end in ends.items() if not end.trial), None):
                how = "did not run" if ends[lost].state == CANCELLED else ends[lost].state
                self._end(run, _End(CANCELLED), f"It starts from {lost}, which {how}.")
            elif len(ends) < len(set(run.starts)):
                continue
            elif not self._follow_if_submitted(run):  # as another machine may have done by now
                trials = [self._ended[start].trial for start in run.starts]
                grids.setdefault(json.dumps(config_of(run, trials, self._upload)), []).append(run)
            self._waiting.remove(run)
        for config, runs in grids.items():
            experiment = submit(self._master, json.loads(config), runs, self._upload)
            names = ", ".join(run.name for run in runs)
            log.info("Submitted %s as experiment %d.", names, experiment.id)
            for run in runs:
                self._follow(run, experiment)

    def _pull_what_has_ended(self) -> bool:
        """Pull each run whose trial has ended, and return whether there was one."""
        n_ended = len(self._ended)
        for run, experiment in list(self._running.items()):
            experiment.reload()
            trial = _trial_of(run, experiment)
            if not (experiment.state in _ENDED or (trial and trial.state in ENDED_TRIAL)):
                continue
            del self._running[run]
            if trial is None:
                self._end(run, _End(CANCELLED), f"Experiment {experiment.id} ended before it.")
            elif self._folder.has_ended(run.name):  # only its weights on the master are needed
                self._end(run, _End(FINISHED, trial.id) if _has_weights(trial) else _End(FAILED))
            else:
                self._pull(run, experiment, trial)
        return len(self._ended) > n_ended

    def _pull(self, run: PlannedRun, experiment: client.Experiment, trial: client.Trial) -> None:
        config, place = experiment.config or {}, RunFolder(self._folder.path / run.name)
        origin = {"master": self._address, "experiment": experiment.id}
        self._folder.make_room(run.name, origin)
        downloader = Downloader(config.get("bind_mounts") or [], only_best_and_last=True)
        pulled = pull_trial(trial, config, place, origin, downloader)
        state, reason = CANCELLED if pulled.state == RUNNING else pulled.state, pulled.reason
        can_start_others = state == FINISHED
        if state == FINISHED and pulled.failed_downloads:
            state = FAILED
            reason = unreachable(config["checkpoint_storage"], pulled.failed_downloads)
        elif state == FINISHED and (reason := _flaw(run, pulled)):
            state, can_start_others = FAILED, False
            reason += f" To train it again, give `det experiment delete {experiment.id}`."
        if state != FINISHED:
            reason = f"Trial {trial.id} of experiment {experiment.id}. {reason}".strip()
        self._end(run, _End(state, trial.id if can_start_others else 0), reason)

    def _end(self, run: PlannedRun, end: _End, reason: str = "") -> None:
        self._ended[run] = end
        self._note(run, end.state, reason)
        n_left = len(self._waiting) + len(self._running)
        log.info("%s: %s. %s", run.name, end.state, reason or f"{n_left} to go.")

    def _note(self, run: PlannedRun, state: str, reason: str = "") -> None:
        if not self._folder.has_ended(run.name):
            self._folder.note(run.name, state, reason)


def _trial_of(run: PlannedRun, experiment: client.Experiment) -> client.Trial | None:
    """Return a run's trial. A grid makes its trials in any order, and not all at once."""
    trials = experiment.list_trials()
    return next((trial for trial in trials if (trial.hparams or {}).get("SEED") == run.seed), None)


def _is_completed(trial: client.Trial | None) -> bool:
    return trial is not None and trial.state == client.TrialState.COMPLETED


def _has_weights(trial: client.Trial) -> bool:
    """Return whether a trial trained to its end. With no log policy, a diverged one completes."""
    return _is_completed(trial) and not list(trial.iter_metrics("divergence"))


def _flaw(run: PlannedRun, pulled: PulledTrial) -> str:
    """Say why a completed trial's checkpoint does not hold the run's result, or return ""."""
    cfg = run.experiment.cfg
    if not pulled.checkpoint or pulled.checkpoint.record["step"] < pulled.history[-1]["step"]:
        return "The master has deleted its last checkpoint."
    record = pulled.checkpoint.record
    if record["step"] < record["run"]["steps"] and not cfg.TRAIN.PATIENCE:
        return f"It ended at step {record['step']} of {record['run']['steps']}."
    if run.has_data and cfg.DATASET_DIR:
        data = data_of(cfg)
        if not scored_alike(record, data) or training_difference(record, data).differs:
            return f"It had other data than {cfg.DATASET_DIR} has on this machine."
    return ""
