"""Training an experiment here, through Determined's own loop, with no master."""

import logging
import sys
from importlib import import_module
from pathlib import Path
from typing import Any

from determined import pytorch

from experiments.experiment import Experiment, Overrides, load_experiment
from experiments.plan import Length
from experiments.run_config import check_resume, describe, earlier_overrides
from utils.callbacks.run_writer import RunWriter
from utils.checkpoint import read_checkpoint
from utils.devices import reuse_freed_memory
from utils.errors import UserError
from utils.harness import LocalLoop, local_context
from utils.run_folder import RunFolder
from utils.trial_code import standing_in_code

log = logging.getLogger("unite")

_NEVER = Length("batches", sys.maxsize)


def train(path: Path, folder: Path, run: RunFolder, overrides: Overrides) -> None:
    """Train into `run`, which the caller has claimed, from its newest checkpoint if it has one."""
    if run.config.exists():
        overrides = overrides.on_top_of(earlier_overrides(run))
    experiment = load_experiment(path, folder, overrides)
    config = describe(experiment, overrides)
    step, checkpoint = max(run.complete_checkpoints().items(), default=(0, None))
    if checkpoint is not None:
        check_resume(run, config)
        read_checkpoint(checkpoint)  # a clear error for a damaged one
        log.info("Resuming from step %d.", step)
    elif run.config.exists():
        log.info("The run had reached no checkpoint, so it starts again.")
    _train(experiment, run, config, step, checkpoint)


def _train(
    experiment: Experiment,
    run: RunFolder,
    config: dict[str, Any],
    step: int,
    checkpoint: Path | None,
) -> None:
    reuse_freed_memory()
    plan = experiment.plan
    trial_class, trial_folder = _entrypoint(experiment.config.get("entrypoint"))
    with (
        standing_in_code(trial_folder),
        local_context(
            experiment.config, run.checkpoints, run.tensorboard, plan.seed, plan.accumulation, step
        ) as context,
    ):
        trial = trial_class(context)
        batch_size = context.get_global_batch_size()
        LocalLoop(
            trial,
            context,
            length=_unit(plan.length, batch_size),
            validation_period=_unit(plan.validation_period or _NEVER, batch_size),
            checkpoint_period=_unit(plan.checkpoint_period or Length("epochs", 1), batch_size),
            report_every=plan.report_every,
            initial_validation=plan.initial_validation,
            resume_from=checkpoint.name if checkpoint else None,
            more_callbacks={
                "run": RunWriter(run, config, trial._record, trial._previews, plan.keep_best)
            },
        ).run()


def _unit(length: Length, batch_size: int) -> pytorch.TrainUnit:
    if length.unit == "epochs":
        return pytorch.Epoch(length.count)
    return pytorch.Batch(length.batches(1, batch_size))


def _entrypoint(entrypoint: object) -> tuple[Any, Path]:
    """The trial's class, and the folder that holds its code."""
    module_name, _, class_name = str(entrypoint).partition(":")
    model_def = import_module("model_def")
    try:
        trial_class = getattr(import_module(module_name), class_name)
    except (ModuleNotFoundError, AttributeError, ValueError) as error:
        raise UserError(
            f"entrypoint {entrypoint!r} names no class ({error}). Use model_def:UNITETrial."
        ) from None
    return trial_class, Path(str(model_def.__file__)).parent
