"""Every use of Determined's private API, which is why its version is pinned.

`Trainer.fit` cannot resume without a master, since it restarts the step count, and it gives no
choice of folders. So local runs drive the same controller directly.
"""

import errno
import logging
import os
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NoReturn

import torch
from determined import core, pytorch

from utils.errors import RunError
from utils.slots import Slot
from utils.stop_signal import StopSignal, ignore_signals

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


class _SlotContext(core.DistributedContext):
    """Determined's own would listen on fixed ports of every interface, and hang on a dead slot."""

    def __init__(self, slot: Slot) -> None:
        rank, size, self._slot = slot.rank, slot.size, slot
        super().__init__(
            rank=rank, size=size, local_rank=rank, local_size=size, cross_rank=0, cross_size=1
        )

    def _init_ipc(self, force_tcp: bool) -> None:
        pass

    def close(self) -> None:
        pass

    def allgather(self, stuff: Any) -> list[Any]:
        return self._slot.allgather(stuff)

    def gather(self, stuff: Any) -> list[Any] | None:
        gathered = self.allgather(stuff)
        return gathered if self.rank == 0 else None

    def broadcast(self, stuff: Any) -> Any:
        return self.allgather(stuff if self.rank == 0 else None)[0]

    # All slots are on one machine.
    allgather_local, gather_local = allgather, gather

    def broadcast_local(self, stuff: Any = None) -> Any:
        return self.broadcast(stuff)


@contextmanager
def local_context(
    slot: Slot,
    config: dict[str, Any],
    checkpoints: Path,
    tensorboard: Path,
    seed: int,
    accumulation: int,
    step: int,
) -> Iterator[pytorch.PyTorchTrialContext]:
    storage = {"type": "directory", "container_path": str(checkpoints)}
    os.environ["USE_TORCH_DISTRIBUTED"] = "1" if slot.size > 1 else ""
    with core._dummy_init(
        distributed=_SlotContext(slot), checkpoint_storage=storage, tensorboard_path=tensorboard
    ) as core_context:
        context = pytorch.PyTorchTrialContext(
            core_context=core_context,
            trial_seed=seed,
            hparams=config["hyperparameters"],
            slots_per_trial=slot.size,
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


class _Reports:
    """The steps that end in a report: the regular ones, and the one at which to stop."""

    def __init__(self, every: int, stopping: Callable[[], bool]) -> None:
        self._every, self._stopping = every, stopping

    def __contains__(self, step: Any) -> bool:
        return self._stopping() or step % self._every == 0


class _ValidationExit(pytorch.PyTorchCallback):
    """Lets a slot leave a validation between batches, once all have agreed to."""

    def __init__(self, stopping: Callable[[], bool]) -> None:
        self._stopping = stopping

    def on_validation_epoch_end(self, outputs: list[Any]) -> None:
        if self._stopping():
            raise pytorch._ShouldExit()


class _UntilStopped(torch.utils.data.DataLoader[Any]):
    def __init__(self, loader: Iterable[Any], stop: StopSignal) -> None:
        self._loader, self._stop = loader, stop

    def __iter__(self) -> Any:
        for batch in self._loader:
            yield batch
            if self._stop.received:
                return


class LocalLoop(pytorch._PyTorchTrialController):
    """Determined's training loop. Every validation is saved, and a signal saves and stops."""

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
        stop: StopSignal,
        more_callbacks: Mapping[str, pytorch.PyTorchCallback],
    ) -> None:
        super().__init__(
            trial_inst=trial,
            context=context,
            checkpoint_period=checkpoint_period,
            validation_period=validation_period,
            reporting_period=pytorch.Batch(_Reports(report_every, self._stopping)),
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
        self._stop = stop
        self.callbacks |= {**more_callbacks, "exit": _ValidationExit(self._stopping)}

    @property
    def unfinished_at(self) -> int | None:
        """After `run`, the step at which a signal stopped it."""
        if self.state is None or (self._finished() and not self._validation_is_due()):
            return None
        return self.state.batches_trained

    def _finished(self) -> bool:
        return self._steps_until_complete(self.max_length) <= 0

    def _validation_is_due(self) -> bool:
        if not (self.state and self.state.batches_trained) or self._validation_is_current():
            return False
        count, within = self.state.batches_trained, 0
        if isinstance(self.validation_period, pytorch.Epoch):
            count, within = divmod(count, self.context._epoch_len or 1)
        return self._finished() or (not within and self.validation_period.should_stop(count))

    def _stopping(self) -> bool:
        """Every slot must call this at the same points, and all get the same answer."""
        if any(self.context.distributed.allgather(self._stop.received)):
            self._stop.received = self.context._stop_requested = True
        return self.context.get_stop_requested()

    def _set_data_loaders(self) -> None:
        super()._set_data_loaders()
        if self.validation_loader is not None:
            self.training_loader.worker_init_fn = ignore_signals
            self.validation_loader.worker_init_fn = ignore_signals
            self.validation_loader = _UntilStopped(self.validation_loader, self._stop)

    def _train(self, length: pytorch.TrainUnit, train_boundaries: list[Any]) -> None:
        """First make up for a validation that a signal cut short, and save again with it."""
        if self.state and self._validation_is_due():
            self.state.last_ckpt = 0
            self._validate()
        super()._train(length, train_boundaries)

    def _save(self, path: Path) -> None:
        try:
            super()._save(path)
        except RuntimeError as error:  # how torch reports a failed write
            raise OSError(errno.EIO, "the write failed", str(path)) from error

    def _checkpoint(self, already_exiting: bool) -> None:
        """At the end Determined would save first, and the last validation would be left out."""
        if not already_exiting and self._validation_is_due():
            self._validate()  # which saves
        else:
            super()._checkpoint(already_exiting)

    def _upload_tb_files(self) -> None:
        """There is nowhere to upload to, so one event file can stay open."""
        if self.context._tbd_writer is not None:
            self.context._tbd_writer.flush()
