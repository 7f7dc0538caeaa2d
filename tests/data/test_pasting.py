"""Copies of objects in training views."""

import numpy as np
import pytest
from PIL import Image

from unite.building import splits
from unite.building.resolve import resolve
from unite.data.frames import Frame
from unite.data.labels import ClassMap, NormalMap, ObjectMap
from unite.data.sampling.augment import Augmentation
from unite.data.sampling.pasting import with_pasted_objects
from unite.settings.layers import Layer

KINDS = {"instances": ObjectMap(), "seg": ClassMap(9), "normal": NormalMap()}


@pytest.mark.parametrize(
    ("parity", "expected"),
    [(1, [1, 1, 6, 2, 0, 3, 4, 4]), (0, [1, 1, 2, 2, 5, 5, 0, 0])],
)
def test_a_copy_is_a_new_object_on_top(parity, expected):
    ids = np.array([[1, 1, 2, 2, 0, 3, 0, 0]], np.int32)
    sample = {"image": ids[..., None].repeat(3, 2), "instances": ids}
    pasted = with_pasted_objects(sample, {"instances": ObjectMap()}, parity)
    np.testing.assert_array_equal(pasted["instances"], [expected])
    assert ids.tolist() == [[1, 1, 2, 2, 0, 3, 0, 0]]


def test_a_copy_brings_its_pixels_and_labels_and_covers_no_padding():
    ids = np.random.default_rng(0).integers(9, size=(6, 5), dtype=np.int32).repeat(2, 1)
    normals = np.full((*ids.shape, 3), [0.6, -0.8, 0], np.float32)
    labels = {"instances": ids, "seg": ids.astype("B"), "normal": normals}
    frame, n_pasted = Frame(Image.fromarray(labels["seg"]).convert("RGB"), labels), 0
    for seed in range(40):
        plain, sample = (
            Augmentation((6, 14), random_crop=True, paste=paste)(
                frame, KINDS, np.random.default_rng(seed)
            )
            for paste in (False, True)
        )
        is_valid, is_copy = sample["instances"] >= 0, sample["instances"] > 8
        np.testing.assert_array_equal(is_valid, plain["instances"] >= 0)
        for key in sample:
            np.testing.assert_array_equal(sample[key][~is_copy], plain[key][~is_copy])
        originals = (sample["instances"] - 8 * is_copy)[is_valid]
        np.testing.assert_array_equal(sample["seg"][is_valid], originals)
        np.testing.assert_array_equal(sample["image"][is_valid, 0], originals)
        assert (sample["normal"][is_copy, 0] < 0).all()
        n_pasted += is_copy.any()
    assert 12 < n_pasted < 28


def test_the_setting_changes_some_fixed_views_and_the_same_ones_in_every_run():
    def images(paste, seed):
        settings = {"DATASET_NAME": "rooms", "ROOMS.SIZE": [40, 48], "ROOMS.N_TRAIN": 8}
        settings |= {"MTL.TASKS": ["instances"], "TRAIN.OUTPUT_SIZE": [40, 48], "TRAIN.VIEWS": 2}
        cfg = resolve([Layer(settings | {"TRAIN.RANDOM_PASTE": paste}, "test")])
        samples = splits.training_samples(cfg, seed)
        return {samples.load(*place)["image"].numpy().tobytes() for place in np.ndindex(8, 2)}

    pasted = images(True, 0)
    assert pasted == images(True, 1)
    assert 0 < len(pasted - images(False, 0)) <= 8  # since each image's first view is clean
