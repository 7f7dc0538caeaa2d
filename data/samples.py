"""Frames as a torch data set, and its batches."""

import os
from collections.abc import Mapping, Sequence
from zlib import crc32

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import Dataset

from unite.data.augment import Augmentation
from unite.data.frames import Frames
from unite.data.labels import LabelKind
from unite.utils.errors import UserError

Sample = dict[str, Tensor]  # `image` and each task's label, channels first
# The stacked samples of each size. A bad file travels as a value, since torch would bury the
# message of an error in a worker under that worker's traceback.
Batch = list[Sample] | UserError


class Samples(Dataset[Sample | UserError]):
    """Indexed by (epoch, index). With the seed, these alone decide a sample's augmentation.

    With `views`, each image takes that many fixed views in turn, every second one mirrored. They
    depend on its name and not on the seed, so that other runs see the same ones.
    """

    def __init__(
        self,
        frames: Frames,
        kinds: Mapping[str, LabelKind],
        augmentation: Augmentation,
        seed: int = 0,
        views: int = 0,
    ) -> None:
        self.frames, self.kinds, self.augmentation, self.seed = frames, kinds, augmentation, seed
        self.views = views

    def __len__(self) -> int:
        return len(self.frames)

    def load(self, index: int, epoch: int = 0) -> Sample:
        rng, flip = np.random.default_rng([self.seed, epoch, index]), None
        if self.views:
            first = int(np.random.default_rng([self.seed, 0, index]).integers(self.views))
            view, name = (first + epoch) % self.views, os.fsencode(self.frames.name(index))
            rng, flip = np.random.default_rng([view, crc32(name)]), view % 2 == 1
        arrays = self.augmentation(self.frames.read(index, self.kinds), self.kinds, rng, flip)
        return {key: channels_first(array) for key, array in arrays.items()}

    def __getitem__(self, key: tuple[int, int]) -> Sample | UserError:
        epoch, index = key
        try:
            return self.load(index, epoch) | {"index": torch.tensor(index)}
        except UserError as error:
            return error


def channels_first(array: np.ndarray) -> Tensor:
    """H×W×C to a C×H×W tensor; H×W stays as it is."""
    return torch.from_numpy((array.transpose(2, 0, 1) if array.ndim == 3 else array).copy())


def collate(samples: Sequence[Sample | UserError]) -> Batch:
    """Stack the samples of each size apart, so that mixed sizes need no padding."""
    by_size: dict[torch.Size, list[Sample]] = {}
    for sample in samples:
        if isinstance(sample, UserError):
            return sample
        by_size.setdefault(sample["image"].shape, []).append(sample)
    return [
        {key: torch.stack([s[key] for s in same]) for key in same[0]} for same in by_size.values()
    ]


def unpack(batch: Batch, device: torch.device) -> list[Sample]:
    """The batch's stacks on `device`. Raises the error of a bad file in it."""
    if isinstance(batch, UserError):
        raise batch
    return [{k: v.to(device, non_blocking=True) for k, v in stack.items()} for stack in batch]


def count_images(batch: Batch) -> int:
    return 0 if isinstance(batch, UserError) else sum(len(stack["image"]) for stack in batch)
