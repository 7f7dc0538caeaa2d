"""This is the Determined trial. It only wires together what the other folders make."""

# First, so that a GPU which torch cannot use is dealt with before Determined looks at it.
from unite.training import harness  # isort: skip

import logging
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
from determined import pytorch

from unite.building import build
from unite.building.experiment import check_metric
from unite.building.resolve import resolve
from unite.building.unused import warn_of_unused
from unite.data.sampling.samples import Samples, collate, count_images, unpack
from unite.data.sources.bands import network_input
from unite.modules.blocks import sync_batch_norms
from unite.settings.hyperparameters import read_hyperparameters
from unite.settings.loop import check_one_length, read_loop_config
from unite.training.callbacks.areas import MatchAreas
from unite.training.callbacks.caching import Caching
from unite.training.callbacks.data_watch import DataWatch
from unite.training.callbacks.guard import Guard, TrainingLosses
from unite.training.callbacks.pending import PendingState
from unite.training.callbacks.plugged_in import PluggedIn
from unite.training.callbacks.portable import Portable
from unite.training.callbacks.precise_bn import PreciseBN
from unite.training.callbacks.previews import Previews
from unite.training.callbacks.progress import ShowProgress
from unite.training.callbacks.record import Record
from unite.training.callbacks.start import Start
from unite.training.callbacks.stopping import Patience
from unite.training.callbacks.validation import ValidationScores
from unite.training.head_crops import cropped_batch
from unite.training.objective import Objective
from unite.training.optimiser import current_rates, make_optimiser
from unite.training.state import TrialState
from unite.training.tensorboard_names import tensorboard_names
from unite.training.updates import Updates
from unite.utils.errors import UserError
from unite.utils.logs import log

__all__ = ["UNITETrial"]


class UNITETrial(pytorch.PyTorchTrial):
    """This trial trains a UNITE network. Its public attributes are `cfg`, `net` and `predictor`.

    The constructor reads no images and no weights, since opening a checkpoint runs it too.
    """

    # A checkpoint is opened through this name, so the trial and its imports are of one version.
    __module__ = "unite.model_def"

    def __init__(self, context: pytorch.PyTorchTrialContext) -> None:
        self.context = harness.adapted(context)
        slots = context.distributed.size
        self._hparams = read_hyperparameters(context.get_hparams(), Path(__file__).resolve().parent)
        self.cfg = cfg = resolve(self._hparams.layers)
        loop = read_loop_config(context.get_experiment_config())
        self._tasks = build.tasks(cfg)
        check_metric(loop, self._tasks)
        harness.rename_curves(context, tensorboard_names(self._tasks))
        if not harness.is_local_run(context):  # a local run has made these checks already
            check_one_length(context.get_experiment_config())
            if context.distributed.rank == 0:
                warn_of_unused(cfg, self._hparams.layers)
        if self._hparams.debug:
            log.setLevel(logging.DEBUG)
        log.debug("Settings:\n%s", cfg)

        seed = cfg.SEED if cfg.SEED >= 0 else harness.seed_of(context, loop.seed)
        torch.manual_seed(seed)
        self.net = build.network(cfg)
        device = context.device
        if cfg.TRAIN.SYNC_BN and slots > 1:
            if device.type != "cuda":
                raise UserError("TRAIN.SYNC_BN needs GPUs. Set it to false on CPU slots.")
            sync_batch_norms(self.net)
        build.speed(cfg).prepare(self.net, device, training=True)
        self._model = context.wrap_model(self.net)
        dtype = build.speed(cfg).precision_on(device).dtype
        self._updates = Updates(dtype, device, cfg.MAX_GRAD_NORM)
        self._objective = objective = Objective(cfg, self.net, device, seed, slots)
        optimiser = context.wrap_optimizer(make_optimiser(cfg, self.net, objective.weighting))

        batch_size, rank = self._hparams.global_batch_size, context.distributed.rank
        self.state = TrialState(
            cfg, self._tasks, loop, seed, batch_size, rank, slots, device, optimiser
        )
        self._caching = Caching(self.state, self.net)
        allgather = context.distributed.allgather
        self._areas = MatchAreas(self.state, self.net, self._caching.features, allgather)
        self._progress = ShowProgress(self.state, self._caching.filling, allgather)
        self.predictor = build.predictor(cfg, self.net, frozen_source=self._caching.features)
        with_weights = cfg.MTL.WEIGHTING != "fixed"
        losses = TrainingLosses(build.loss_factors(cfg), objective.across_tasks, with_weights)
        self._losses = context.wrap_reducer(losses, for_validation=False)
        self._scores = context.wrap_reducer(ValidationScores(self.state), for_training=False)

    def build_callbacks(self) -> dict[str, pytorch.PyTorchCallback]:
        """Return the callbacks, by the names under which a checkpoint holds their states."""
        state, context = self.state, self.context
        give_up = partial(harness.give_up, context)
        return {
            "gpus": harness.UnusableGPUs(),
            "caching": self._caching,
            "norms": PreciseBN(state, self.net, self._caching.features),
            "areas": self._areas,  # before "portable", which copies the weights
            "guard": Guard(state, self.net, self._losses, context.distributed.allgather, give_up),
            # Before "start", so that it can refuse a checkpoint.
            "record": Record(state, self.net, self._caching.features),
            "data": DataWatch(state),
            "start": Start(state, self.net),
            "pending": PendingState(self.net, self._objective.weighting, self._updates.scaler),
            "portable": Portable(state, context.get_hparams()),
            "previews": Previews(state, self.predictor, context),
            "progress": self._progress,
            "plugins": PluggedIn(state),
            "patience": Patience(state, context),
        }

    def build_training_data_loader(self) -> pytorch.DataLoader:
        """Return the training loader, and wrap the learning-rate schedule.

        The schedule is wrapped here since its length needs the data, and no checkpoint is loaded
        yet.
        """
        state = self.state
        mode = pytorch.LRScheduler.StepMode.STEP_EVERY_OPTIMIZER_STEP
        self.context.wrap_lr_scheduler(state.schedule, mode)  # type: ignore[arg-type]
        what = f"{len(state.training)} {'tiles' if self.cfg.TRAIN.TILES else 'images'}"
        log.info("Training on %s for %d steps, on %s.", what, state.steps, state.device)
        log.info("The precision is %s.", self.net.execution.precision)
        return self._loader(state.training, state.training_batches)

    def build_validation_data_loader(self) -> pytorch.DataLoader:
        return self._loader(self.state.validation, self.state.validation_batches)

    def _loader(self, samples: Samples, batches: Any) -> pytorch.DataLoader:
        return pytorch.DataLoader(
            samples,
            batch_sampler=batches,
            collate_fn=collate,
            num_workers=self._hparams.n_workers,
            pin_memory=self.context.device.type == "cuda",
        )

    def get_batch_length(self, batch: Any) -> int:
        return count_images(batch)

    def train_batch(self, batch: Any, epoch_idx: int, batch_idx: int) -> dict[str, Any]:
        state = self.state
        # Only the chief's generator is saved, so dropout is seeded afresh to resume exactly.
        entropy = np.random.SeedSequence(state.seed, spawn_key=(batch_idx, state.rank))
        torch.manual_seed(int(entropy.generate_state(1)[0]))
        self._areas.undo()
        torch.backends.cudnn.benchmark = True
        side, features = self.cfg.TRAIN.HEAD_CROP, self._caching.features
        tasks = self._tasks.values()
        stack, frozen = cropped_batch(self.net, batch, state.device, side, features, tasks)
        outputs = self._model(network_input(stack), coarse=True, frozen=frozen)
        scale = self._updates.scaler.scale(torch.ones((), device=state.device))
        step = self._objective(outputs, stack, epoch_idx, batch_idx, scale)
        rates = current_rates(state.optimiser)
        self._updates.run(self.context, state.optimiser, step.total)

        state.step = batch_idx + 1
        self._losses.add(state.step, step, rates)
        self._progress.trained(batch)
        return dict(rates)

    def evaluate_batch(self, batch: Any, batch_idx: int) -> dict[str, Any]:
        torch.backends.cudnn.benchmark = False  # it would tune again for every image size
        for stack in unpack(batch, self.state.device):
            self._scores.evaluator.update_from(self.predictor, stack)
        self._progress.validated(batch)
        return {}
