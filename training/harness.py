"""This module holds every use of Determined's private API, which is why its version is pinned.

`Trainer.fit` cannot resume without a master, since it restarts the step count, and it gives no
choice of folders. So local runs drive the same controller directly.
"""

import errno
import os
import re
import sys
import warnings
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from importlib import import_module
from pathlib import Path
from types import ModuleType
from typing import Any, NoReturn

import determined as det
import torch
from determined import core

from unite.building.experiment import Experiment
from unite.building.splits import seen_by
from unite.settings.loop import Length, LoopConfig
from unite.storage.checkpoint import read_without_weights
from unite.storage.run_folder import RunFolder
from unite.training import failures
from unite.utils.devices import default_device, usable_gpus
from unite.utils.errors import Diverged
from unite.utils.logs import log
from unite.utils.slots import Slot
from unite.utils.stop_signal import StopSignal, ignore_signals

with warnings.catch_warnings():  # `usable_gpus` says this, and more
    warnings.filterwarnings("ignore", "CUDA initialization")
    from determined import pytorch


_FAILED_WRITE = re.compile("PytorchStreamWriter|unexpected pos|iostream error|cannot be opened")


class UnusableGPUs(pytorch.PyTorchCallback):
    """This hides GPUs that torch counts but cannot use, whose generators Determined would save."""

    def __init__(self) -> None:
        self._hiding = ExitStack()

    def hide(self) -> None:
        for name, answer in (("is_available", lambda: False), ("device_count", lambda: 0)):
            self._hiding.callback(setattr, torch.cuda, name, getattr(torch.cuda, name))
            setattr(torch.cuda, name, answer)

    def on_trial_startup(self, first_batch_idx: int, checkpoint_uuid: str | None) -> None:
        if not usable_gpus():
            self.hide()

    def on_trial_shutdown(self) -> None:
        self._hiding.close()


if (_task := det.get_cluster_info()) and _task.task_type == "TRIAL":
    failures.report_plainly(_task.trial._config)
    # A container chooses its device and its process group's backend before it makes the trial.
    if not usable_gpus():
        _task.gpu_uuids.clear()
        UnusableGPUs().hide()


def _has_master(context: pytorch.PyTorchTrialContext) -> bool:
    return not isinstance(context._core.train, core.DummyTrainContext)


def adapted(context: pytorch.PyTorchTrialContext) -> pytorch.PyTorchTrialContext:
    """Adapt Determined's context in place: its device and, with a master, its loop."""
    if context.device.type == "cuda":  # Determined asked nvidia-smi, not torch
        context.device = default_device()
    context.experimental.disable_auto_to_device()
    if _has_master(context):
        pytorch._PyTorchTrialController = _Loop  # type: ignore[misc]  # which `fit` then makes
        _obey_the_searcher(context)
    return context


def is_local_run(context: pytorch.PyTorchTrialContext) -> bool:
    """Return whether unite's own runner made this context, and not Determined's launcher."""
    return isinstance(context.distributed, _SlotContext)


def rename_curves(context: pytorch.PyTorchTrialContext, names: Mapping[str, str]) -> None:
    """Make Determined write its TensorBoard curves under `names`, and the rates in one group."""
    get_writer = context.get_tensorboard_writer

    def renaming_writer() -> Any:
        writer = get_writer()

        def add_scalar(tag: str, *values: Any, **options: Any) -> None:
            name = names.get(tag, tag.replace("Determined/lr_", "learning rate/"))
            name = name.replace("Determined/cosine/", "cosine/")
            type(writer).add_scalar(writer, name, *values, **options)

        writer.add_scalar = add_scalar
        return writer

    context.get_tensorboard_writer = renaming_writer  # type: ignore[method-assign]


def seed_of(context: pytorch.PyTorchTrialContext, otherwise: int) -> int:
    """Return the trial's seed, or `otherwise` if Determined has none."""
    try:
        return context.get_trial_seed()
    except det.errors.InternalException:  # the local test mode has none
        return otherwise


def import_in(folder: Path, module: str) -> ModuleType:
    """Import `module` from `folder`, as Determined imports an entrypoint."""
    with det._local_execution_manager(folder):
        return import_module(module)


def _obey_the_searcher(context: pytorch.PyTorchTrialContext) -> None:
    """End the trial, with a checkpoint, at the validation on which the searcher stops it.

    The master only changes such a trial's state, and sends it no signal. It does so before it
    answers the report, so reports are made at once instead of by Determined's thread.
    """
    train: Any = context._core.train
    report, requested = train.report_validation_metrics, context.get_stop_requested
    shipper = train._metrics._shipper
    shipper.publish_metrics = shipper._post_metrics

    def report_and_ask(steps_completed: int, metrics: dict[str, Any]) -> None:  # chief only
        report(steps_completed, metrics)
        state = train._session.get(f"/api/v1/trials/{train._trial_id}").json()["trial"]["state"]
        if state == "STATE_STOPPING_COMPLETED":
            log.info("The searcher ends this trial at step %d.", steps_completed)
            context._stop_requested = True

    train.report_validation_metrics = report_and_ask
    context.get_stop_requested = lambda: any(context.distributed.allgather(requested()))  # type: ignore[method-assign]


def give_up(context: pytorch.PyTorchTrialContext, step: int, reason: str) -> NoReturn:
    """End a diverged trial on every slot, without a checkpoint and without a restart.

    Only a failure reaches the searcher, which then starts another trial. But a failed trial is
    restarted, unless a log policy forbids that. So with no such policy the trial ends as invalid.
    Raising `det.InvalidHP` would do that too, but would first save the model.
    """
    if not _has_master(context):
        raise Diverged(reason)
    fails = failures.is_final(context.get_experiment_config(), reason)
    if context.distributed.rank == 0:
        context._core.train.report_metrics("divergence", step, {"diverged_at_step": step})
        if not fails:
            log.error(reason)
            context._core.train.report_early_exit(core.EarlyExitReason.INVALID_HP)
    context.distributed.allgather(None)  # every slot is killed once one has failed
    raise Diverged(reason) if fails else pytorch._ShouldExit(skip_exit_checkpoint=True)


class _SlotContext(core.DistributedContext):
    """This replaces Determined's context, which opens fixed ports and hangs on a dead slot.

    Determined's would listen on every network interface.
    """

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
    slot: Slot, experiment: Experiment, run: RunFolder, step: int
) -> Iterator[pytorch.PyTorchTrialContext]:
    """Yield a Determined trial context for one slot of a run with no master."""
    storage = {"type": "directory", "container_path": str(run.checkpoints)}
    os.environ["USE_TORCH_DISTRIBUTED"] = "1" if slot.size > 1 else ""
    with core._dummy_init(
        distributed=_SlotContext(slot), checkpoint_storage=storage, tensorboard_path=run.tensorboard
    ) as core_context:
        context = pytorch.PyTorchTrialContext(
            core_context=core_context,
            trial_seed=experiment.seed,
            hparams=experiment.config["hyperparameters"],
            slots_per_trial=slot.size,
            num_gpus=usable_gpus(),
            exp_conf=experiment.config,
            aggregation_frequency=experiment.loop.accumulation,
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
    """This contains the steps that end in a report: the regular ones, and the one to stop at."""

    def __init__(self, every: int, stopping: Callable[[], bool]) -> None:
        self._every, self._stopping = every, stopping

    def __contains__(self, step: Any) -> bool:
        return self._stopping() or step % self._every == 0


class _ValidationExit(pytorch.PyTorchCallback):
    """This lets a slot leave a validation between batches, once all slots have agreed to."""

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


class _Loop(pytorch._PyTorchTrialController):
    """This is Determined's loop, changed so that the last checkpoint holds the last validation."""

    def run(self) -> None:
        """Let the checkpoint fix the hold-out. Determined loads it only once it has the data.

        So a resume does not need the run that this one started from.
        """
        cfg = (state := self.trial.state).cfg  # type: ignore[attr-defined]
        if self.latest_checkpoint and (cfg.DATASET_NAME == "folder" or cfg.TRAIN.START_FROM):
            with self.core_context.checkpoint.restore_path(self.latest_checkpoint) as folder:
                state.seen_before = seen_by(read_without_weights(folder).record, may_grow=True)
        super().run()

    def _load(self, load_path: Path) -> None:
        read_without_weights(load_path)  # which refuses a damaged file. Determined would load it
        super()._load(load_path)

    def _finished(self) -> bool:
        return self._steps_until_complete(self.max_length) <= 0

    def _validation_is_due(self) -> bool:
        if not (self.state and self.state.batches_trained) or self._validation_is_current():
            return False
        count, within = self.state.batches_trained, 0
        if isinstance(self.validation_period, pytorch.Epoch):
            count, within = divmod(count, self.context._epoch_len or 1)
        return self._finished() or (not within and self.validation_period.should_stop(count))

    def _train(self, length: pytorch.TrainUnit, train_boundaries: list[Any]) -> None:
        """Train, after repeating and saving any validation that a stop interrupted."""
        if self.state and self._validation_is_due():
            self.state.last_ckpt = 0
            self._validate()
        if self.context.get_stop_requested():  # a run that was stopped early stays so
            raise pytorch._ShouldExit()
        super()._train(length, train_boundaries)

    def _checkpoint(self, already_exiting: bool) -> None:
        """Validate if due, then save. Determined would save first, and omit the last validation."""
        if not already_exiting and self._validation_is_due():
            self._validate()
            if self._checkpoint_is_current():  # the checkpoint policy had the validation save it
                return
        super()._checkpoint(already_exiting)


class LocalLoop(_Loop):
    """This loop trains with no master. Every validation is saved, and a signal saves and stops."""

    def __init__(
        self,
        trial: pytorch.PyTorchTrial,
        context: pytorch.PyTorchTrialContext,
        loop: LoopConfig,
        resume_from: str | None,
        stop: StopSignal,
        more_callbacks: Mapping[str, pytorch.PyTorchCallback],
    ) -> None:
        def in_units(length: Length) -> pytorch.TrainUnit:
            if length.unit == "epochs":
                return pytorch.Epoch(length.count)
            return pytorch.Batch(length.batches(1, context.get_global_batch_size()))

        super().__init__(
            trial_inst=trial,
            context=context,
            checkpoint_period=in_units(loop.checkpoint_period or Length("epochs", 1)),
            validation_period=in_units(loop.validation_period or Length("batches", sys.maxsize)),
            reporting_period=pytorch.Batch(_Reports(loop.report_every, self._stopping)),
            smaller_is_better=True,
            steps_completed=context.get_initial_batch(),
            latest_checkpoint=resume_from,
            local_training=True,
            test_mode=False,
            searcher_metric_name=None,
            checkpoint_policy="all",
            step_zero_validation=loop.initial_validation,
            max_length=in_units(loop.length),
            global_batch_size=context.get_global_batch_size(),
            profiling_enabled=False,
        )
        self._stop = stop
        self.callbacks |= {**more_callbacks, "exit": _ValidationExit(self._stopping)}

    @property
    def unfinished_at(self) -> int | None:
        """Return, after `run`, the step at which a signal stopped the unfinished run, or None."""
        if self.state is None or not self._stop.received:
            return None
        if self._finished() and not self._validation_is_due():
            return None
        return self.state.batches_trained

    def _stopping(self) -> bool:
        """Return whether any slot wants to stop. Every slot must call this at the same points."""
        if any(self.context.distributed.allgather(self._stop.received)):
            self._stop.received = self.context._stop_requested = True
        return self.context.get_stop_requested()

    def _set_data_loaders(self) -> None:
        super()._set_data_loaders()
        if self.validation_loader is not None:
            self.training_loader.worker_init_fn = ignore_signals
            self.validation_loader.worker_init_fn = ignore_signals
            self.validation_loader = _UntilStopped(self.validation_loader, self._stop)

    def _save(self, path: Path) -> None:
        try:
            super()._save(path)
        except RuntimeError as error:
            if not _FAILED_WRITE.search(str(error)):
                raise
            raise OSError(errno.EIO, "the write failed", str(path)) from error

    def _upload_tb_files(self) -> None:
        """Only flush: there is nowhere to upload to, so one event file can stay open."""
        if self.context._tbd_writer is not None:
            self.context._tbd_writer.flush()
