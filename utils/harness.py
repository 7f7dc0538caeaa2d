"""Every use of Determined's private API, which is why its version is pinned.

`Trainer.fit` cannot resume without a master, since it restarts the step count, and it gives no
choice of folders. So local runs drive the same controller directly.
"""

import logging
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NoReturn

import torch
from determined import core, pytorch

from utils.errors import RunError

log = logging.getLogger("unite")


def give_up(context: pytorch.PyTorchTrialContext, reason: str) -> NoReturn:
    """End the trial on every slot, without a checkpoint.

    On a cluster it ends as invalid, so it is not restarted and its search goes on. Raising
    `det.InvalidHP` would do that too, but would first save the model.
    """
    if isinstance(context._core.train, core.DummyTrainContext):
        raise RunError(reason)
    if context.distributed.rank == 0:
        log.error(reason)
        context._core.train.report_early_exit(core.EarlyExitReason.INVALID_HP)
    raise pytorch._ShouldExit(skip_exit_checkpoint=True)


@contextmanager
def local_context(
    config: dict[str, Any],
    checkpoints: Path,
    tensorboard: Path,
    seed: int,
    accumulation: int,
    step: int,
) -> Iterator[pytorch.PyTorchTrialContext]:
    storage = {"type": "directory", "container_path": str(checkpoints)}
    with core._dummy_init(checkpoint_storage=storage, tensorboard_path=tensorboard) as core_context:
        context = pytorch.PyTorchTrialContext(
            core_context=core_context,
            trial_seed=seed,
            hparams=config["hyperparameters"],
            slots_per_trial=1,
            num_gpus=torch.cuda.device_count(),
            exp_conf=config,
            aggregation_frequency=accumulation,
            steps_completed=step,
            managed_training=True,
            debug_enabled=False,
        )
        try:
            yield context
        finally:
            if context._tbd_writer is not None:
                context._tbd_writer.close()


class LocalLoop(pytorch._PyTorchTrialController):
    """Determined's training loop. Every validation is saved."""

    def __init__(
        self,
        trial: pytorch.PyTorchTrial,
        context: pytorch.PyTorchTrialContext,
        *,
        length: pytorch.TrainUnit,
        validation_period: pytorch.TrainUnit,
        checkpoint_period: pytorch.TrainUnit,
        report_every: int,
        initial_validation: bool,
        resume_from: str | None,
        more_callbacks: Mapping[str, pytorch.PyTorchCallback],
    ) -> None:
        super().__init__(
            trial_inst=trial,
            context=context,
            checkpoint_period=checkpoint_period,
            validation_period=validation_period,
            reporting_period=pytorch.Batch(report_every),
            smaller_is_better=True,
            steps_completed=context.get_initial_batch(),
            latest_checkpoint=resume_from,
            local_training=True,
            test_mode=False,
            searcher_metric_name=None,
            checkpoint_policy="all",
            step_zero_validation=initial_validation,
            max_length=length,
            global_batch_size=context.get_global_batch_size(),
            profiling_enabled=False,
        )
        self.callbacks |= more_callbacks

    def _checkpoint(self, already_exiting: bool) -> None:
        """At the end Determined would save first, and the last validation would be left out."""
        finished = self._steps_until_complete(self.max_length) <= 0
        if finished and not already_exiting and not self._validation_is_current():
            self._validate()  # which saves
        else:
            super()._checkpoint(already_exiting)

    def _upload_tb_files(self) -> None:
        """There is nowhere to upload to, so one event file can stay open."""
        if self.context._tbd_writer is not None:
            self.context._tbd_writer.flush()
