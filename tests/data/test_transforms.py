"""Quarter turns, and the changes to pixels that TRAIN.AUGMENT names."""

import random

import numpy as np
import pytest
import torch
from PIL import Image

from tests.support.datasets import settings, write_folder
from unite.building import splits
from unite.building.resolve import resolve
from unite.data.frames import Frame
from unite.data.labels import ClassMap, NormalMap
from unite.data.sampling.augment import Augmentation
from unite.plugins import Option, Transform, check_part, register
from unite.settings.layers import Layer
from unite.utils.errors import UserError
from unite.utils.parts import PARTS, TRANSFORM

PLAIN = {"DATASET_NAME": "rooms", "ROOMS.SIZE": [40, 48], "ROOMS.N_TRAIN": 16}
PLAIN |= {"TRAIN.OUTPUT_SIZE": [40, 48], "TRAIN.RANDOM_SCALE": False, "TRAIN.VIEWS": 2}


def training_set(values, seed=0):
    return splits.training_samples(resolve([Layer(PLAIN | values, "test")]), seed)


def views(values, seed=0):
    samples = training_set(values, seed)
    return [samples.load(index, epoch) for index in range(len(samples)) for epoch in (0, 1)]


def test_a_balls_normals_are_the_same_however_it_is_turned():
    up, right = np.mgrid[1:-1:41j, -1:1:41j] / 2
    normals = np.dstack([right, -np.sqrt(1 - right**2 - up**2), up]).astype(np.float32)
    marks = np.random.default_rng(0).integers(6, size=(41, 41), dtype=np.uint8)
    frame = Frame(Image.fromarray(marks).convert("RGB"), {"seg": marks, "normal": normals})
    kinds, seen = {"seg": ClassMap(6), "normal": NormalMap()}, set()
    for seed in range(40):
        sample = Augmentation(mirror=True, turn=True)(frame, kinds, np.random.default_rng(seed))
        np.testing.assert_allclose(sample["normal"], normals, atol=1e-6)
        np.testing.assert_array_equal(sample["seg"], sample["image"][..., 0])
        seen.add(sample["seg"].tobytes())
    assert len(seen) == 8


@pytest.mark.parametrize("size", [[40, 48], [-1, -1]])
def test_turned_views_keep_the_batchs_size(size):
    turned = views({"TRAIN.RANDOM_TURN": True, "TRAIN.OUTPUT_SIZE": size})
    assert {(*view["image"].shape, *view["normal"].shape) for view in turned} == {(3, 40, 48) * 2}


def test_normals_in_unknown_axes_are_not_turned(tmp_path):
    with pytest.raises(UserError, match="cannot turn the vectors of normal"):
        training_set(settings(write_folder(tmp_path), TRAIN__RANDOM_TURN=True))


@pytest.mark.parametrize("name", PARTS[TRANSFORM])
def test_a_transform_changes_the_pixels_of_some_later_views_and_is_the_same_in_every_run(name):
    state = torch.get_rng_state()
    plain, changed = views({}), views({"TRAIN.AUGMENT": [name]})
    assert torch.equal(state, torch.get_rng_state())
    pairs = list(zip(plain, changed, strict=True))
    assert all(torch.equal(a["normal"], b["normal"]) for a, b in pairs)
    assert 3 <= sum(not torch.equal(a["image"], b["image"]) for a, b in pairs) <= 13
    other_seed = views({"TRAIN.AUGMENT": [name]}, seed=5)
    cached = [{view["image"].numpy().tobytes() for view in run} for run in (changed, other_seed)]
    assert cached[0] == cached[1]


@pytest.mark.usefixtures("no_plugins")
def test_a_plug_ins_transform():
    @register("fill")
    class Fill(Transform):
        options = (Option("LEVEL", 0),)

        def __call__(self, image):
            return torch.full_like(image, self.level)

    @register("unseeded")
    class Unseeded(Transform):
        def __call__(self, image):
            return (image * random.random()).byte()

    @register("floats")
    class Floats(Transform):
        def __call__(self, image):
            return image / 255

    filled = views({"TRAIN.AUGMENT": ["fill"], "OPTIONS.fill.LEVEL": 7})
    assert any((view["image"] == 7).all() for view in filled)
    assert check_part("fill") == ["repeatable images"]
    with pytest.raises(UserError, match="one seed gives two results"):
        check_part("unseeded")
    with pytest.raises(UserError, match="Floats must return a tensor of 3×H×W bytes"):
        views({"TRAIN.AUGMENT": ["floats"]})
    with pytest.raises(UserError, match=r"TRAIN\.AUGMENT.*blur"):
        views({"TRAIN.AUGMENT": ["blurr"]})
