"""Choose the samples of each batch. Determined deals the batches to the slots in turn."""

import math
from collections.abc import Iterator
from itertools import count

import numpy as np

# A key is (epoch, index). If samples differ in size, the batch's height and width follow.
Keys = list[tuple[int, ...]]

_SIZE_STEP = 1.12  # sides that differ by less than about this share a size
_LEAST_GROUP = 8


class TrainingBatches:
    """Yield shuffled batches without end. `len` gives the number in one epoch.

    A step's global batch depends on the seed and the step alone, not on the slot count or on where
    a run was resumed. An epoch's last batch is filled up with the epoch's first images, so every
    step has the full size.

    With `sizes` (N×2), a batch's images have one size. With `labelled` (N×tasks), each batch has a
    label for every task: up to half of it may be replaced by repeats of images with a rare label.
    """

    def __init__(
        self,
        n_images: int,
        global_batch_size: int,
        seed: int,
        slots: int = 1,
        sizes: np.ndarray | None = None,
        labelled: np.ndarray | None = None,
    ) -> None:
        self.n_images, self.seed, self.slots = n_images, seed, slots
        self.per_slot = global_batch_size // slots
        image_sizes = np.zeros((n_images, 0), int) if sizes is None else sizes
        self._sizes, self._groups = image_sizes[:1], np.zeros(n_images, int)
        if image_sizes.size:
            self._sizes, groups = np.unique(image_sizes, axis=0, return_inverse=True)
            self._groups = groups.ravel()
        self._steps = [math.ceil(n / global_batch_size) for n in np.bincount(self._groups)]
        self.steps_per_epoch = sum(self._steps)
        labelled = np.zeros((n_images, 0), bool) if labelled is None else labelled
        counts = labelled.sum(0)
        self._labelled = labelled[:, [t for t in counts.argsort() if 0 < counts[t] < n_images]]

    def __len__(self) -> int:
        return self.steps_per_epoch * self.slots

    def __iter__(self) -> Iterator[Keys]:
        for epoch in count():
            yield from self.of_epoch(epoch)

    def of_epoch(self, epoch: int) -> Iterator[Keys]:
        rng = np.random.default_rng(np.random.SeedSequence(self.seed, spawn_key=(epoch,)))
        order, batches = rng.permutation(self.n_images), []
        for group, steps in enumerate(self._steps):
            members = self._interleaved(order[self._groups[order] == group])
            batches += [(group, b) for b in np.resize(members, (steps, self.per_slot * self.slots))]
        if len(self._steps) > 1:
            batches = [batches[step] for step in rng.permutation(len(batches))]
        spare = [order[column[order]] for column in self._labelled.T]
        for step, (group, batch) in enumerate(batches):
            indices, size = self._with_every_task(batch, spare, step), self._sizes[group].tolist()
            # A repeat takes the augmentation of a far epoch, so that it is not an exact copy.
            epochs = np.where(indices == batch, epoch, epoch + 10_007 * (step + 1))
            keys = [(*key, *size) for key in zip(epochs.tolist(), indices.tolist(), strict=True)]
            for start in range(0, len(keys), self.per_slot):
                yield keys[start : start + self.per_slot]

    def _interleaved(self, order: np.ndarray) -> np.ndarray:
        """Reorder the images so that those with the same set of labels are spread evenly."""
        if not self._labelled.size:
            return order
        sets, places = self._labelled[order] @ 2 ** np.arange(self._labelled.shape[1]), order * 0.0
        for members in (sets == label_set for label_set in np.unique(sets)):
            places[members] = (np.arange(members.sum()) + 0.5) / members.sum()
        return order[places.argsort(kind="stable")]

    def _with_every_task(self, batch: np.ndarray, spare: list[np.ndarray], step: int) -> np.ndarray:
        indices = batch.copy()
        for task, images in enumerate(spare):
            held = self._labelled[indices]
            if not held[:, task].any() and (indices != batch).sum() < len(batch) // 2:
                only_holder = (held & (held.sum(0) == 1)).any(1)
                indices[np.flatnonzero(~only_holder)[-1:]] = images[step % len(images)]
        return indices


def common_sizes(sizes: np.ndarray) -> np.ndarray:
    """Group similar N×2 sizes, and return the size of each image's group.

    A small group joins the nearest one, so that it can fill batches.
    """
    cells = np.round(np.log(sizes) / np.log(_SIZE_STEP))
    centres, groups, counts = np.unique(cells, axis=0, return_inverse=True, return_counts=True)
    groups = groups.ravel()
    left = set(range(len(centres)))
    while len(left) > 1 and counts[least := min(left, key=lambda g: counts[g])] < _LEAST_GROUP:
        left.remove(least)
        nearest = min(left, key=lambda g: (np.abs(centres[g] - centres[least]).sum(), -counts[g]))
        groups[groups == least] = nearest
        counts[nearest] += counts[least]
    common = np.empty_like(sizes)
    for group in left:
        members = sizes[groups == group]
        common[groups == group] = members[np.lexsort(members.T)[len(members) // 2]]
    return common


def validation_batches(n_images: int, per_slot: int, slots: int = 1) -> list[Keys]:
    """Batch every image once, in order. Determined needs a batch per slot, so some may be empty."""
    keys: Keys = [(0, index) for index in range(n_images)]
    batches = [keys[start : start + per_slot] for start in range(0, n_images, per_slot)]
    return batches + [[] for _ in range(slots - len(batches))]
