"""A large photo is decoded once, however many views are taken of it."""

import pickle
from types import SimpleNamespace

import numpy as np
import pytest
from PIL import Image

from unite.data.frames import Frames
from unite.data.labels import ClassMap
from unite.data.sampling.augment import Augmentation
from unite.data.sampling.samples import Samples
from unite.data.sources.source import ComputedSource

KINDS = {"seg": ClassMap(2)}
SIZE = (1800, 2400)


class OnePhoto(Frames):
    """A checkerboard of 200-pixel squares, whose mask is its white."""

    def __init__(self):
        self.n_decoded = 0

    def __len__(self):
        return 1

    def name(self, index):
        return "photo.jpg"

    def labelled(self, index):
        return {"seg": "photo.png"}

    def source(self, index):
        return ComputedSource("photo.jpg", SIZE, lambda: self._decode(index))

    def _decode(self, index):
        self.n_decoded += 1
        return Image.fromarray(255 * self.label(index, "seg", None, None)).convert("RGB")

    def label(self, index, task, kind, size):
        return np.kron(np.indices((9, 12)).sum(0) % 2, np.ones((200, 200))).astype("B")


@pytest.mark.parametrize("short_side", [0, 180])
def test_views_of_a_kept_photo_are_those_of_the_photo(short_side):
    augmentation = Augmentation((96, 96), short_side, (0.8, 1.2), mirror=True, random_crop=True)
    samples, frame = Samples(OnePhoto(), KINDS, augmentation), OnePhoto().read(0, KINDS)
    for epoch in range(4):
        sample = samples.load(0, epoch)
        direct = augmentation(frame, KINDS, np.random.default_rng([0, epoch, 0]))
        off = np.abs(sample["image"].permute(1, 2, 0).numpy() - direct["image"].astype(int))
        assert off.mean() <= (2 if short_side else 0)  # a shrunken one is resampled twice
        assert (sample["seg"].numpy() != direct["seg"]).mean() <= (0.02 if short_side else 0)
    assert samples.frames.n_decoded == 1
    worker = pickle.loads(pickle.dumps(samples))
    worker.load(0, 9)
    assert worker.frames.n_decoded == 1


def test_a_full_disk_only_costs_time(monkeypatch):
    samples = Samples(OnePhoto(), KINDS, Augmentation((96, 96), random_crop=True))
    monkeypatch.setattr("shutil.disk_usage", lambda _: SimpleNamespace(free=10**6))
    assert all(samples.load(0, epoch)["image"].shape == (3, 96, 96) for epoch in range(2))
    assert samples.frames.n_decoded == 2
