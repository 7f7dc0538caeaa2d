"""Which samples make each batch. Determined deals these batches to the slots in turn."""

import math
from collections.abc import Iterator
from itertools import count

import numpy as np

Keys = list[tuple[int, int]]  # (epoch, index)


class TrainingBatches:
    """Endless shuffled batches, whose length is that of one epoch.

    A step's global batch depends on the seed and the step alone, not on the slot count or on
    where a run was resumed. An epoch's last batch is filled up with the epoch's first images, so
    every step has the full size.
    """

    def __init__(self, n_images: int, global_batch_size: int, seed: int, slots: int = 1) -> None:
        self.n_images, self.seed, self.slots = n_images, seed, slots
        self.per_slot = global_batch_size // slots
        self.steps_per_epoch = math.ceil(n_images / global_batch_size)

    def __len__(self) -> int:
        return self.steps_per_epoch * self.slots

    def __iter__(self) -> Iterator[Keys]:
        for epoch in count():
            stream = np.random.SeedSequence(self.seed, spawn_key=(epoch,))
            order = np.random.default_rng(stream).permutation(self.n_images)
            for batch in np.resize(order, (len(self), self.per_slot)):
                yield [(epoch, index) for index in batch.tolist()]


def validation_batches(n_images: int, per_slot: int, slots: int = 1) -> list[Keys]:
    """Every image once, in order. Determined needs a batch for each slot, so some may be empty."""
    keys = [(0, index) for index in range(n_images)]
    batches = [keys[start : start + per_slot] for start in range(0, n_images, per_slot)]
    return batches + [[] for _ in range(slots - len(batches))]
