"""The Determined trial. It only wires together what experiments/build.py makes."""

import logging
import math
from functools import partial
from pathlib import Path
from typing import Any

import determined as det
import numpy as np
import torch
from determined import pytorch

from data.sampler import TrainingBatches, validation_batches
from data.samples import Samples, collate, count_images, unpack
from experiments import build, sets
from experiments.hyperparameters import read_hyperparameters
from experiments.plan import read_plan
from experiments.run_config import forbidden_changes
from experiments.settings import plain, resolve
from utils import harness
from utils.callbacks.bars import Bars
from utils.callbacks.caching import Caching
from utils.callbacks.guard import Guard, TrainingLosses
from utils.callbacks.pending import PendingState
from utils.callbacks.portable import Portable
from utils.callbacks.previews import Previews
from utils.callbacks.record import Record
from utils.callbacks.start import Start
from utils.callbacks.validation import SharedStatistics, ValidationScores
from utils.devices import default_device
from utils.errors import UserError, unknown
from utils.evaluator import metric_names
from utils.losses import mean_losses
from utils.optimiser import current_rates

__all__ = ["UNITETrial"]

log = logging.getLogger("unite")


class UNITETrial(pytorch.PyTorchTrial):
    """Its public attributes are `cfg`, `net` and `predictor`.

    The constructor reads no images and no weights, since opening a checkpoint runs it too.
    """

    def __init__(self, context: pytorch.PyTorchTrialContext) -> None:
        self.context = context
        self._hparams = read_hyperparameters(context.get_hparams(), Path(__file__).resolve().parent)
        self._plan = read_plan(context.get_experiment_config())
        self.cfg = resolve(self._hparams.layers)
        self._tasks = build.tasks(self.cfg)
        if self._plan.metric not in metric_names(self._tasks):
            raise unknown(
                "For these tasks, searcher.metric", self._plan.metric, metric_names(self._tasks)
            )
        if self._hparams.debug:
            log.setLevel(logging.DEBUG)
        log.debug("Settings:\n%s", self.cfg)
        try:
            self._seed = context.get_trial_seed()
        except det.errors.InternalException:  # the local test mode has none
            self._seed = self._plan.seed
        self._rank, self._slots = context.distributed.rank, context.distributed.size

        if context.device.type == "cuda":  # Determined asked nvidia-smi, not torch
            context.device = default_device()
        harness.obey_the_searcher(context)
        context.experimental.disable_auto_to_device()
        torch.manual_seed(self._seed)
        self.net = build.network(self.cfg)
        if self.cfg.TRAIN.SYNC_BN and self._slots > 1:
            if context.device.type != "cuda":
                raise UserError("TRAIN.SYNC_BN needs GPUs. Set it to false on CPU slots.")
            torch.nn.SyncBatchNorm.convert_sync_batchnorm(self.net)
        build.speed(self.cfg).prepare(self.net, context.device, training=True)
        self._updates = build.updates(self.cfg, context.device)
        self.predictor = build.predictor(self.cfg, self.net)
        self._model = context.wrap_model(self.net)
        self._factors = torch.tensor(self.cfg.MTL.LOSS_FACTORS, device=context.device)
        self._weighting = build.weighting(self.cfg).to(context.device)
        self._optimiser = context.wrap_optimizer(
            build.optimiser(self.cfg, self.net, self._weighting)
        )

        self._losses = context.wrap_reducer(
            TrainingLosses(build.loss_factors(self.cfg), self.cfg.MTL.WEIGHTING != "fixed"),
            for_validation=False,
        )
        self._scores = context.wrap_reducer(
            ValidationScores(build.evaluator(self.cfg)), for_training=False
        )
        self._record = Record(plain(self.cfg), self._scores, forbidden_changes)
        self._previews = Previews(context, self.predictor, self._tasks, lambda: self._record.step)
        self._caching = Caching(self.predictor, build.cache_folder(self.cfg), context.device)
        self._bars = Bars(show=self._rank == 0)

    def build_callbacks(self) -> dict[str, pytorch.PyTorchCallback]:
        give_up = partial(harness.give_up, self.context)
        allgather = self.context.distributed.allgather
        return {
            "gpus": harness.UnusableGPUs(),
            "caching": self._caching,
            "statistics": SharedStatistics(self.net, self._slots),
            "guard": Guard(self.net, self._losses, lambda: self._record.step, allgather, give_up),
            "record": self._record,  # which refuses a checkpoint before `start` takes it
            "start": Start(
                self.context,
                partial(build.starting_weights(self.cfg).load_into, self.net),
                lambda: self._schedule,
            ),
            "pending": PendingState(self.net, self._weighting, self._updates.scaler),
            "portable": Portable(self.context.get_hparams(), self.cfg.CLASS_NAMES),
            "previews": self._previews,
            "bars": self._bars,
        }

    def build_training_data_loader(self) -> pytorch.DataLoader:
        """Also makes the schedule: its length needs the data, and no checkpoint is loaded yet."""
        samples = self._caching.training = sets.training_samples(self.cfg, self._seed)
        batch_size = self.context.get_global_batch_size()
        batches = TrainingBatches(len(samples), batch_size, self._seed, self._slots)
        steps = self._plan.length.batches(batches.steps_per_epoch, batch_size)
        self._record.steps_per_epoch, self._bars.total_steps = batches.steps_per_epoch, steps
        self._caching.epochs = math.ceil(steps / batches.steps_per_epoch)
        self._record.training_set = samples.frames.fingerprint()
        self._record.run = {"seed": self._seed, "global_batch_size": batch_size, "steps": steps}
        self._record.run["accumulation"] = self._plan.accumulation
        self._schedule = build.schedule(self.cfg, self._optimiser, self._plan.updates(steps))
        self.context.wrap_lr_scheduler(
            self._schedule,  # type: ignore[arg-type]
            pytorch.LRScheduler.StepMode.STEP_EVERY_OPTIMIZER_STEP,
        )
        log.info(
            "Training on %d images for %d steps, on %s.", len(samples), steps, self.context.device
        )
        return self._loader(samples, batches)

    def build_validation_data_loader(self) -> pytorch.DataLoader:
        samples = sets.validation_samples(self.cfg)
        self._previews.samples = self._caching.validation = samples
        self._record.validation_set = samples.frames.fingerprint(with_labels=False)
        batches = validation_batches(
            len(samples), self.context.get_per_slot_batch_size(), self._slots
        )
        self._bars.validation_images = sum(map(len, batches[self._rank :: self._slots]))
        return self._loader(samples, batches)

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
        # Only the chief's generator is saved, so dropout is seeded afresh to resume exactly.
        entropy = np.random.SeedSequence(self._seed, spawn_key=(batch_idx, self._rank))
        torch.manual_seed(int(entropy.generate_state(1)[0]))
        stack, *other_sizes = unpack(batch, self.context.device)
        if other_sizes:
            raise UserError("The training images differ in size. Set TRAIN.OUTPUT_SIZE to a crop.")
        torch.backends.cudnn.benchmark = True
        frozen = self._caching.features(batch[0]["image"])
        outputs = self._model(stack["image"], _coarse=True, _frozen=frozen)
        losses = mean_losses(self._tasks, outputs, stack, self._slots, self.cfg.LOSS.STRIDE)
        total, weights = self._weighting(self._factors * losses, epoch_idx)
        rates = current_rates(self._optimiser)
        self._updates.run(self.context, self._optimiser, total)

        self._record.step = batch_idx + 1
        self._losses.add(self._record.step, losses, weights, rates)
        self._bars.training.advance()
        return dict(rates)

    def evaluate_batch(self, batch: Any, batch_idx: int) -> dict[str, Any]:
        torch.backends.cudnn.benchmark = False  # it would tune again for every image size
        for stack in unpack(batch, self.context.device):
            self._scores.evaluator.update_from(self.predictor, stack)
        self._bars.validation.advance(count_images(batch))
        return {}
