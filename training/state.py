"""This module defines the state that a trial and its callbacks share."""

from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import torch
from PIL import Image
from torch.optim.lr_scheduler import LRScheduler
from yacs.config import CfgNode

from unite.building import splits
from unite.data.frames import Frames
from unite.data.sampling.batches import Keys, TrainingBatches, validation_batches
from unite.data.sampling.samples import Samples
from unite.data.splits.inventory import Inventory
from unite.data.splits.seen import Seen
from unite.settings.loop import Length, LoopConfig
from unite.tasks import Task
from unite.training import earlier_run
from unite.training.optimiser import make_schedule


@dataclass
class TrialState:
    """This is a trial's shared state. It loads data lazily, as opening a checkpoint has no data."""

    cfg: CfgNode
    tasks: dict[str, Task]
    loop: LoopConfig
    seed: int
    stated_batch_size: int  # the global one, as the experiment states it
    rank: int
    slots: int
    device: torch.device
    optimiser: torch.optim.Optimizer

    step: int = 0  # batches trained
    history: list[dict[str, Any]] = field(default_factory=list)
    metrics: dict[str, Any] = field(default_factory=dict)  # of the last validation
    details: dict[str, Any] = field(default_factory=dict)  # of the last validation
    preview: Image.Image | None = None  # of the last validation

    @property
    def batch_size(self) -> int:
        """Return the global batch size in use: a cluster rounds it down to a multiple of slots."""
        return self.stated_batch_size // self.slots * self.slots

    @cached_property
    def seen_before(self) -> Seen:
        """The images that the model had seen when this process began. A resume sets it."""
        if not self.cfg.TRAIN.START_FROM:
            return Seen()
        return splits.seen_by(earlier_run.record_of(self.cfg), may_grow=True)

    @cached_property
    def _frames(self) -> tuple[Frames, Frames | None]:
        return splits.training_frames(self.cfg, self.seen_before)

    @property
    def training_frames(self) -> Frames:
        """The frames that are trained on, before they are cut into tiles."""
        return self._frames[0]

    @property
    def n_training_images(self) -> int:
        return len(self._frames[0])

    @cached_property
    def listed(self) -> dict[str, Frames]:
        """The frames of `training` and of `validation` that a checkpoint lists."""
        training, held_out = self._frames
        parts = {"training": training, "validation": held_out or self.validation.frames}
        return {name: splits.listed(self.cfg, frames) for name, frames in parts.items()}

    @cached_property
    def seen(self) -> Seen:
        """The images that the model trains on, or has trained on before, and is validated on."""
        parts = (Inventory.of(frames, with_labels=True) for frames in self.listed.values())
        return self.seen_before.followed_by(*parts)

    @cached_property
    def scored_set(self) -> dict[str, Any]:
        return splits.summary(self.cfg, self.validation.frames)

    @cached_property
    def training(self) -> Samples:
        return splits.training_samples(self.cfg, self.seed, self._frames[0])

    @cached_property
    def validation(self) -> Samples:
        return splits.validation_samples(self.cfg, seen=self.seen_before)

    @cached_property
    def training_batches(self) -> TrainingBatches:
        samples = self.training
        return TrainingBatches(
            len(samples), self.batch_size, self.seed, self.slots, samples.sizes, samples.labelled()
        )

    @cached_property
    def validation_batches(self) -> list[Keys]:
        return validation_batches(len(self.validation), self.batch_size // self.slots, self.slots)

    @cached_property
    def steps(self) -> int:
        return self.in_steps(self.loop.length)

    def in_steps(self, length: Length) -> int:
        """Convert a length to steps, as Determined's training loop does."""
        return length.batches(self.training_batches.steps_per_epoch, self.stated_batch_size)

    @cached_property
    def schedule(self) -> LRScheduler:
        return make_schedule(self.cfg, self.optimiser, self.loop.updates(self.steps))

    def recent_batches(self) -> list[Keys]:
        """Return the batches of this slot's last steps, up to an epoch of them."""
        per_epoch = self.training_batches.steps_per_epoch
        first = max((self.step - 1) // per_epoch - 1, 0)
        both = [*self.training_batches.of_epoch(first), *self.training_batches.of_epoch(first + 1)]
        return both[self.rank :: self.slots][: self.step - first * per_epoch][-per_epoch:]

    def epochs_at(self, step: int) -> float:
        return step / self.training_batches.steps_per_epoch
