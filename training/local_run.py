"""Train an experiment on this machine, through Determined's own loop, with no master."""

import errno
import os
import shutil
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from importlib import import_module
from pathlib import Path
from typing import Any

from unite.building.experiment import Experiment, Overrides, load_experiment
from unite.building.unused import warn_of_unused
from unite.settings.layers import flatten
from unite.settings.loop import check_one_length
from unite.settings.schema import RUN_SECTION
from unite.storage.run_config import check_resume, describe, earlier_overrides, settings_to_keep
from unite.storage.run_folder import RunFolder
from unite.storage.selection import resume_point
from unite.training.callbacks.run_writer import RunWriter
from unite.training.callbacks.stopping import Judge, Stopping
from unite.training.earlier_run import inherited_settings
from unite.training.harness import LocalLoop, import_in, local_context
from unite.utils.devices import default_device
from unite.utils.errors import DISK_FULL, RunError, UserError
from unite.utils.logs import log
from unite.utils.memory import reuse_freed_memory
from unite.utils.processes import refuse_parts_of_this_process
from unite.utils.slots import Slot, run_on_slots
from unite.utils.stop_signal import catching_signals
from unite.utils.text import as_line
from unite.utils.trial_folders import INSTALLED, code_files, copy_files, is_built_in_trial


def train(
    path: Path,
    folder: Path,
    run: RunFolder,
    overrides: Overrides,
    slots: int = 1,
    judge: Judge | None = None,
) -> None:
    """Train into `run`, which the caller has claimed, from its newest checkpoint if it has one."""
    if run.config.exists() or run.has_saved() or run.saves():
        overrides = overrides.on_top_of(earlier_overrides(run))
    experiment = load_experiment(path, folder, overrides)
    warn_of_unused(experiment.cfg, experiment.layers)
    step, checkpoint, damaged = resume_point(run)
    if not (checkpoint or overrides.length):
        check_one_length(experiment.config, str(path))
    kept = settings_to_keep(run, experiment.cfg) if checkpoint else {}
    if kept := {key: value for key, value in kept.items() if key not in overrides.settings}:
        log.info("An earlier unite began this run, so it keeps its %s.", ", ".join(kept))
        overrides = overrides.on_top_of(Overrides(kept))
        experiment = load_experiment(path, folder, overrides)
    if experiment.cfg.TRAIN.START_FROM and not checkpoint:
        if taken := inherited_settings(experiment, overrides.settings):
            log.info("As in the earlier run: %s.", as_line(taken))
        overrides = overrides.on_top_of(Overrides(taken))
        try:
            experiment = load_experiment(path, folder, overrides)
        except UserError as cause:
            raise UserError(
                f"{path} does not suit the model of {experiment.cfg.TRAIN.START_FROM}. Give the "
                f"recipe that trained that one. ({cause})"
            ) from None
    if metric := experiment.lacking_metric:
        log.info("These tasks have no %s, so validation_loss ranks the checkpoints.", metric)
    config = describe(experiment, overrides)
    if checkpoint is not None:
        check_resume(run, config)
        for damaged_checkpoint in damaged:
            run.set_aside(damaged_checkpoint)
        log.info("Resuming from step %d.", step)
    elif run.config.exists():
        log.info("The run had reached no checkpoint, so it starts again.")
    batch_size = config[RUN_SECTION]["global_batch_size"]
    if batch_size % slots:
        raise UserError(
            f"A global batch of {batch_size} does not split evenly among {slots} slots. "
            "Change --slots or --batch-size."
        )
    if slots > 1:
        refuse_parts_of_this_process(flatten(experiment.cfg))
    try:
        stopped_at = run_on_slots(
            slots, partial(_train, experiment, folder, run, config, step, checkpoint, judge)
        )
    except (OSError, RunError) as raised:
        error = raised.__cause__ if isinstance(raised, RunError) else raised
        if not (isinstance(error, OSError) and _is_failed_write(error)):
            raise
        run.discard_incomplete()
        advice = (
            "Make room, and add --resume" if run.config.exists() else "Make room, and try again"
        )
        reassurance = "Earlier checkpoints are unharmed. " if run.saves() else ""
        raise RunError(
            f"Cannot write to {_place(error, run)}: {error.strerror or 'the write failed'}. "
            f"{reassurance}{advice}."
        ) from None
    if stopped_at is not None:
        raise RunError(
            f"Stopped by a signal, and saved at step {stopped_at}. Add --resume to go on."
        )


def _is_failed_write(error: OSError) -> bool:
    """Return whether a write failed. The text counts too, as `shutil.copytree` gives only text."""
    codes = (*DISK_FULL, errno.EIO)
    return error.errno in codes or any(f"[Errno {code}]" in str(error) for code in codes)


def _place(error: OSError, run: RunFolder) -> str:
    """Describe the folder where the write failed, and the free space on its disk."""
    path = Path(error.filename2 or error.filename or run.path)
    folder = run.path if path.is_relative_to(run.path) else next(filter(Path.exists, path.parents))
    return f"{folder}, whose disk has {shutil.disk_usage(folder).free // 2**20} MB free"


def _train(
    experiment: Experiment,
    folder: Path,
    run: RunFolder,
    config: dict[str, Any],
    step: int,
    checkpoint: Path | None,
    judge: Judge | None,
    slot: Slot,
) -> int | None:
    """Train on one slot. Return the step at which a signal stopped it, or None."""
    if not experiment.cfg.SPEED.RECOMPUTE:  # which asks for less memory, at a cost in time
        reuse_freed_memory(default_device().type)
    trial_class, trial_folder = _entrypoint(experiment.config.get("entrypoint"), folder)
    with (
        _standing_in_code(trial_folder),
        catching_signals() as stop,
        local_context(slot, experiment, run, step) as context,
    ):
        trial = trial_class(context)
        more: dict[str, Any] = {}
        if not slot.rank:
            more["run"] = RunWriter(trial.state, run, config)
        if judge:
            more["search"] = Stopping(trial.state, context, judge)
        resume_from = checkpoint.name if checkpoint else None
        loop = LocalLoop(trial, context, experiment.loop, resume_from, stop, more)
        loop.run()
        return loop.unfinished_at


def _entrypoint(entrypoint: object, folder: Path) -> tuple[Any, Path]:
    """Return the trial's class, and the folder that holds its code."""
    name, _, class_name = str(entrypoint).partition(":")
    is_builtin = is_built_in_trial(name, folder)
    try:
        module = import_module("unite.model_def") if is_builtin else import_in(folder, name)
        return getattr(module, class_name), INSTALLED if is_builtin else folder
    except (ModuleNotFoundError, AttributeError, ValueError) as error:
        raise UserError(
            f"entrypoint {entrypoint!r} names no class ({error}). Use model_def:UNITETrial."
        ) from None


@contextmanager
def _standing_in_code(folder: Path) -> Iterator[None]:
    """Work in a copy of the code alone, since Determined saves the whole working directory."""
    before = Path.cwd()
    with tempfile.TemporaryDirectory(prefix="unite-") as copy:
        copy_files(folder, list(code_files(folder)), Path(copy))
        os.chdir(copy)
        try:
            yield
        finally:
            os.chdir(before)
