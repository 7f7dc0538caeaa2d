"""Present frames as a torch data set, and collate its batches."""

import math
import os
from collections.abc import Callable, Mapping, Sequence
from functools import cached_property
from zlib import crc32

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import Dataset, get_worker_info

from unite.data.frames import Frame, Frames, spread
from unite.data.labels import ClassMap, LabelKind
from unite.data.points.masks import pixel_weights
from unite.data.sampling.augment import Augmentation, View
from unite.data.sampling.batches import common_sizes
from unite.data.sampling.decoded import DecodedOnce
from unite.data.sources import Size
from unite.data.sources.bands import BANDS
from unite.utils.errors import UserError
from unite.utils.logs import log
from unite.utils.progress import track

# This many near frames, and as many far ones, are tried in place of a bad frame. If all are bad,
# the fault is not in single frames.
_N_TRIED = 15
_KEPT_BYTES = 10**9  # the most memory for caching fixed views, which saves decoding them again

Sample = dict[str, Tensor]  # `image` and each task's label, channels first
# A batch has one stack per size. A bad file's error is returned, since torch would bury the
# message of an error in a worker under that worker's traceback.
Batch = list[Sample] | UserError


class Samples(Dataset[Sample | UserError]):
    """Load augmented samples by (epoch, index), which with the seed decide the augmentation.

    With `views`, each image takes that many fixed views in turn, every second one mirrored. They
    depend on its name and not on the seed, so that other runs see the same ones. The first of
    several gets no transforms, so that every image is also seen with its own pixels.

    With `skip_bad`, the next readable frame replaces one that cannot be read. In a `scored` set,
    the replacement has no labels, so it does not affect the metrics.
    """

    def __init__(
        self,
        frames: Frames,
        kinds: Mapping[str, LabelKind],
        augmentation: Augmentation,
        seed: int = 0,
        views: int = 0,
        skip_bad: bool = False,
        scored: bool = False,
    ) -> None:
        self.frames, self.kinds, self.augmentation, self.seed = frames, kinds, augmentation, seed
        self._maps = {**kinds, BANDS: frames.bands} if frames.bands else kinds
        self.views, self._skip_bad, self._scored = views, skip_bad, scored
        # Twice the resolution of the largest view loses nothing that a view would show.
        short_side = math.ceil(2 * augmentation.short_side * augmentation.scale_range[1])
        self._decoded = None if scored else DecodedOnce(frames, short_side=short_side)
        self._kept, self._room = dict[tuple[int, ...], tuple[View, int]](), _KEPT_BYTES

    def __len__(self) -> int:
        return len(self.frames)

    @cached_property
    def sizes(self) -> np.ndarray | None:
        """Return each frame's training size as N×2, or None if the settings fix one size."""
        if min(self.augmentation.size) > 0:
            return None
        sizes = [self.augmentation.own_size(*s) for s in image_sizes(self.frames, self._skip_bad)]
        return common_sizes(np.array(sizes))

    def labelled(self) -> np.ndarray:
        """Return an N×tasks array that says whether each frame has a label for each task."""
        names = map(self.frames.labelled, range(len(self)))
        flags = (task in labels for labels in names for task in self.kinds)
        return np.fromiter(flags, bool).reshape(len(self), -1)

    def load(self, index: int, epoch: int = 0, size: Sequence[int] = ()) -> Sample:
        """Return one sample. With `skip_bad`, its `skipped` says if the frame was replaced."""
        turn = epoch
        if self.views:
            first = int(np.random.default_rng([self.seed, 0, index]).integers(self.views))
            turn = (first + epoch) % self.views
        view, read = self._kept.get(key := (index, turn, *size)) or self._view(index, turn, size)
        lasting = self.views and not get_worker_info()  # a worker's memory ends with its epoch
        if lasting and key not in self._kept and view.nbytes <= self._room:
            self._kept[key] = (view, read)
            self._room -= view.nbytes
        arrays = view.decoded(self._maps)
        if self.frames.may_hold_points and not self._scored:
            for task, kind in self.kinds.items():
                if isinstance(kind, ClassMap):
                    arrays[weight_key(task)] = pixel_weights(arrays[task], kind.invalid)
        skipped = {"skipped": torch.tensor(read != index)} if self._skip_bad else {}
        return {key: channels_first(array) for key, array in arrays.items()} | skipped

    def _view(self, index: int, turn: int, size: Sequence[int]) -> tuple[View, int]:
        """Return a view and the index that was read. `turn` is the epoch or fixed view's number."""
        frame, read = self._sound_frame(index)
        if read != index and self._scored:
            frame = Frame(frame.image, {})
        rng, flip = np.random.default_rng([self.seed, turn, index]), None
        if self.views:
            name = os.fsencode(self.frames.name(read))
            rng, flip = np.random.default_rng([turn, crc32(name)]), turn % 2 == 1
        clean = self.views > 1 and not turn
        return self.augmentation.view(frame, rng, flip, size, clean), read

    def _sound_frame(self, index: int) -> tuple[Frame, int]:
        errors = []
        far = spread(self.frames, _N_TRIED)  # since bad frames often come in runs
        steps = (*range(_N_TRIED), *far) if self._skip_bad else (0,)
        for step in steps:
            read = (index + step) % len(self)
            try:
                return (self._decoded or self.frames).read(read, self._maps), read
            except UserError as error:
                errors.append(error)
        raise errors[0]

    def __getitem__(self, key: tuple[int, ...]) -> Sample | UserError:
        epoch, index, *size = key
        try:
            return self.load(index, epoch, size) | {"index": torch.tensor(index)}
        except UserError as error:
            return error


class Skipped:
    """Counts the frames that could not be read, and logs the count whenever it has grown."""

    def __init__(self, split: str) -> None:
        self._split, self._indices, self._logged = split, set[int](), 0

    def note(self, batch: Batch) -> None:
        if isinstance(batch, UserError):
            return
        for stack in batch:
            if "skipped" in stack:
                self._indices.update(stack["index"][stack["skipped"]].tolist())

    def log(self, frames: Frames, allgather: Callable[[set[int]], list[set[int]]]) -> None:
        indices = sorted(set[int]().union(*allgather(self._indices)))
        if len(indices) > self._logged:
            log.warning(
                "Skipped %d of %d %s frames as bad, such as %s. `unite check` gives the causes.",
                *(len(indices), len(frames), self._split, frames.name(indices[0])),
            )
        self._logged = len(indices)


def image_sizes(frames: Frames, skip_bad: bool) -> list[Size]:
    """Read each image's size from its header. With `skip_bad`, a bad one gets the previous size."""
    sizes = [(480, 640)]
    for index in track(range(len(frames)), "measuring", "image"):
        try:
            sizes.append(frames.source(index).size)
        except UserError:
            if not skip_bad:
                raise
            sizes.append(sizes[-1])
    return sizes[1:]


def weight_key(task: str) -> str:
    """Return the key under which a sample holds a task's per-pixel loss weights."""
    return f"{task} weight"


def target_key(task: str) -> str:
    """Return the key under which a cropped batch holds the targets from before the crop."""
    return f"{task} target"


def channels_first(array: np.ndarray) -> Tensor:
    """Convert an H×W×C array to a C×H×W tensor. An H×W array keeps its shape."""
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
    """Move the batch's stacks to `device`, or raise the error of a bad file in it."""
    if isinstance(batch, UserError):
        raise batch
    return [{k: v.to(device, non_blocking=True) for k, v in stack.items()} for stack in batch]


def count_images(batch: Batch) -> int:
    return 0 if isinstance(batch, UserError) else sum(len(stack["image"]) for stack in batch)
