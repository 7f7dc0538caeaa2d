"""Making a run folder of one trial on a master."""

import json
import math
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from determined.common.api import errors
from determined.experimental import client

from unite.building import build
from unite.inference.trained import stored_settings
from unite.pulling.checkpoints import Downloader
from unite.searching.study import CANCELLED, DIVERGED, FAILED, FINISHED, RUNNING, STOPPED
from unite.settings.loop import LoopConfig, read_loop_config
from unite.settings.schema import RUN_SECTION
from unite.storage.checkpoint import Checkpoint, read_without_weights
from unite.storage.run_folder import PULLED, RunFolder
from unite.storage.selection import write_listing
from unite.training.failures import MISTAKE
from unite.utils.atomic import write_text
from unite.utils.text import with_protocol

_STATES = {
    "COMPLETED": FINISHED,
    "ERROR": FAILED,
    "STOPPING_ERROR": FAILED,
    "CANCELED": CANCELLED,
    "STOPPING_CANCELED": CANCELLED,
    "STOPPING_KILLED": CANCELLED,
}
Entry = dict[str, Any]
_KINDS = ("training", "validation")  # in the order in which a step reports them
_NOT_FINITE = {"NaN": math.nan, "Infinity": math.inf, "-Infinity": -math.inf}


@dataclass(frozen=True)
class PulledTrial:
    """A trial as it stood when it was pulled."""

    number: int
    hyperparameters: Mapping[str, Any]
    state: str
    reason: str  # why it diverged or failed
    history: list[Entry]
    checkpoint: Checkpoint | None  # the newest in its run folder, without its weights
    n_new_checkpoints: int
    failed_downloads: list[str]

    @property
    def scores(self) -> list[Entry]:
        return [entry for entry in self.history if entry["kind"] == "validation"]


def pull_trial(
    trial: client.Trial,
    config: Mapping[str, Any],
    run: RunFolder,
    origin: Mapping[str, Any],
    downloader: Downloader,
) -> PulledTrial:
    """Bring `run` up to date with `trial`.

    Args:
        trial: The trial on the master.
        config: Its experiment's config.
        run: The folder, which may hold an earlier pull of the same trial.
        origin: The master and the experiment, which mark the folder.
        downloader: What fetches the experiment's checkpoints.
    """
    if not (run.path / PULLED).exists():
        write_text(run.path / PULLED, json.dumps(origin))
    run.discard_incomplete()
    loop = read_loop_config(config)
    scores = trial.iter_metrics("validation")
    ranks = {score.steps_completed: loop.sort_key(_numbers(score.metrics)) for score in scores}
    n_new, failed_downloads = downloader.download_new(trial, run, ranks)
    saves = run.saves()
    checkpoint = read_without_weights(saves[-1][1]) if saves else None
    history = read_history(trial, checkpoint.record if checkpoint else None)
    run.write_history(history)
    _write_results(run, history, checkpoint)
    if checkpoint:
        run.write_config(
            checkpoint.settings | {RUN_SECTION: _run_section(checkpoint, loop, origin)}
        )
        write_listing(run, history, build.tasks(stored_settings(checkpoint, with_network=False)))
    log_lines = []
    with suppress(errors.NotFoundException):  # a master may drop old logs
        log_lines = [line.rstrip("\n") for line in trial.iter_logs()]
    if log_lines:
        write_text(run.log, "\n".join(log_lines) + "\n")
    state, reason = _fate(trial, loop, history, log_lines)
    hyperparameters = trial.hparams or {}
    return PulledTrial(
        trial.id, hyperparameters, state, reason, history, checkpoint, n_new, failed_downloads
    )


def _write_results(run: RunFolder, history: list[Entry], checkpoint: Checkpoint | None) -> None:
    """Write the last validation's files. Only a checkpoint that followed it knows its details."""
    last = next((entry for entry in reversed(history) if entry["kind"] == "validation"), {})
    metrics = {k: v for k, v in last.items() if k not in ("kind", "step", "epoch", "outdated")}
    if checkpoint and any(entry is last for entry in checkpoint.record["history"]):
        run.write_results(metrics, checkpoint.record["details"])
    else:
        run.write_results(metrics, {})


def _run_section(
    checkpoint: Checkpoint, loop: LoopConfig, origin: Mapping[str, Any]
) -> dict[str, Any]:
    """Describe the run from its checkpoint, since a master also stores refused changes."""
    run = checkpoint.record["run"]
    return {
        "format": checkpoint.record["format_version"],
        "seed": run["seed"],
        "global_batch_size": run["global_batch_size"],
        "length": f"{run['steps']} batches",
        "accumulation": run["accumulation"] or loop.accumulation,
        "metric": loop.metric,
        "smaller_is_better": loop.smaller_is_better,
        "pulled_from": dict(origin),
        "overrides": {},
        "versions": checkpoint.record["versions"],
    }


def _fate(
    trial: client.Trial, loop: LoopConfig, history: list[Entry], log_lines: list[str]
) -> tuple[str, str]:
    """Return the trial's state in a local search's terms, and the reason if it ended badly.

    A master shows a trial that ASHA stopped as completed, and so too one that diverged under no log
    policy.
    """
    state = _STATES.get(trial.state.name if trial.state else "", RUNNING)
    last_step = history[-1]["step"] if history else 0
    if state in (FINISHED, FAILED):
        for report in trial.iter_metrics("divergence"):
            if report.steps_completed >= last_step:
                said = _last_message(log_lines, "Training diverged.")
                return DIVERGED, said or f"Training diverged at step {report.steps_completed}."
    if state == FAILED:
        said = _last_message(log_lines, MISTAKE) or _last_message(log_lines, "Error: ")
        return FAILED, said or "Its train.log has the cause."
    if state != FINISHED:
        return state, ""
    if all(loop.sort_key(entry) == math.inf for entry in history if entry["kind"] == "validation"):
        return FAILED, f"Its {loop.metric} is not a number."
    if loop.is_halving and last_step < full_length(trial.hparams or {}, loop, history):
        return STOPPED, ""
    return FINISHED, ""


def full_length(
    hyperparameters: Mapping[str, Any], loop: LoopConfig, history: list[Entry]
) -> float:
    """Return a trial's number of steps if nothing stops it, or infinity if that is not known."""
    per_epoch, batch_size = steps_per_epoch(history), int(hyperparameters["global_batch_size"])
    return loop.length.batches(per_epoch, batch_size) or math.inf


def _last_message(log_lines: list[str], start: str) -> str:
    """Return the trial's last message that has `start`."""
    # The master quotes its log policies, and the launcher adds an error of its own.
    foreign = ("log_policies", "retry policy", "ChildFailedError")
    for line in reversed(log_lines):
        if start in line and not any(word in line for word in foreign):
            return line[line.index(start) :]
    return ""


def read_history(trial: client.Trial, record: Mapping[str, Any] | None) -> list[Entry]:
    """Return the trial's reports in order, each step once even if a restart repeated it.

    Args:
        trial: The trial on the master.
        record: What its newest checkpoint records, if one is at hand. That knows three things which
            the master does not: an epoch's exact length, the protocol of the angles, and which
            validations were on data that has changed since.
    """
    reports = {
        (report.steps_completed, kind): report.metrics
        for kind in _KINDS
        for report in sorted(trial.iter_metrics(kind), key=lambda report: report.trial_run_id)
    }
    recorded = {(e["step"], e["kind"]): e for e in record["history"]} if record else {}
    # A report counts only whole epochs. The bound is exact if any report came at an epoch's end.
    bounds = [step // int(m["epochs"]) for (step, _), m in reports.items() if m.get("epochs")]
    per_epoch = steps_per_epoch(list(recorded.values())) or min(bounds, default=math.inf)
    history = {}
    for (step, kind), metrics in reports.items():
        values = _numbers(metrics)
        if kind == "validation" and record:
            values = with_protocol(values, record["settings"]["NORMAL_PROTOCOL"])
        history[step, kind] = {"kind": kind, "step": step, "epoch": step / per_epoch, **values}
    return [entry for _, entry in sorted((history | recorded).items())]


def _numbers(metrics: Mapping[str, Any]) -> Entry:
    """Return a report's results. The master gives a number that is not finite as text."""
    return {
        name: _NOT_FINITE.get(value, value) if isinstance(value, str) else value
        for name, value in metrics.items()
        if name not in ("batches", "epochs")
    }


def steps_per_epoch(history: Sequence[Mapping[str, Any]]) -> int:
    """Return the length of an epoch in `history`, or 0 if it does not tell."""
    return next((round(e["step"] / e["epoch"]) for e in history if e["epoch"]), 0)
