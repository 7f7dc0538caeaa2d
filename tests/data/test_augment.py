from dataclasses import replace

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image

from unite.data.frames import Frame, Subset
from unite.data.labels import ClassMap, DepthMap, NormalMap
from unite.data.sampling.augment import Augmentation
from unite.data.sampling.samples import Samples
from unite.data.synthetic.raycast import Box, Cylinder, Plane, Sphere
from unite.data.synthetic.rooms import Rooms, render

KINDS = {"seg": ClassMap(6), "normal": NormalMap()}
ROOMS = Rooms("train", 8, (48, 64))
FLIP = np.array([-1.0, 1, 1])


def frame_of(maps):
    return Frame(Image.fromarray(maps["image"]), maps)


def mirrored_view(frame, kinds):
    seed = next(s for s in range(99) if np.random.default_rng(s).random(2)[1] < 0.5)
    return Augmentation(mirror=True)(frame, kinds, np.random.default_rng(seed))


def mirror_scene(scene):
    """The world itself reflected in x = 0, seen by an ordinary right-handed camera."""
    reflect = {
        Plane: lambda s: replace(s, facing=s.facing * FLIP),
        Box: lambda s: replace(s, centre=s.centre * FLIP, yaw=-s.yaw),
        Sphere: lambda s: replace(s, centre=s.centre * FLIP),
        Cylinder: lambda s: replace(s, foot=s.foot * FLIP),
    }
    shapes = [reflect[type(shape)](shape) for shape in scene.shapes]
    axes = FLIP[:, None] * scene.axes * FLIP
    assert np.linalg.det(axes) == pytest.approx(1)
    return replace(scene, shapes=shapes, camera=scene.camera * FLIP, axes=axes)


@pytest.mark.parametrize("index", range(4))
def test_a_mirrored_samples_normals_are_those_of_the_mirrored_scene(index):
    maps = render(ROOMS.scene(index), ROOMS.size)
    expected = render(mirror_scene(ROOMS.scene(index)), ROOMS.size)
    sample = mirrored_view(frame_of(maps), KINDS)
    assert np.array_equal(sample["image"], maps["image"][:, ::-1])
    assert np.array_equal(sample["seg"], expected["seg"])
    np.testing.assert_allclose(sample["normal"], expected["normal"], atol=1e-5)


def test_the_nddr_protocol_keeps_the_bytes_and_their_x():
    stored = np.array([[[200, 30, 100], [255, 255, 255], [127, 127, 127]]], np.uint8)
    frame = Frame(Image.new("RGB", (3, 1)), {"normal": stored})
    sample = mirrored_view(frame, {"normal": NormalMap("nddr")})
    assert sample["normal"].tolist() == [[[127, 127, 127], [0, 0, 0], [200, 30, 100]]]


def test_shrunken_labels_are_those_of_the_scene_rendered_small():
    """A third of the size has its pixel centres exactly on the large render's."""
    large, small = (render(ROOMS.scene(1), size) for size in ((144, 192), (48, 64)))
    kinds = KINDS | {"depth": DepthMap()}
    sample = Augmentation(short_side=48)(frame_of(large), kinds, np.random.default_rng(0))
    np.testing.assert_allclose(sample["depth"], small["depth"], rtol=1e-6)
    assert np.array_equal(sample["seg"], small["seg"])
    np.testing.assert_allclose(sample["normal"], small["normal"], atol=1e-5)


@given(seed=st.integers(0, 9999), size=st.tuples(st.integers(8, 90), st.integers(8, 90)))
def test_image_and_labels_stay_aligned_and_padding_is_invalid(seed, size):
    rows, columns = np.mgrid[:50, :60].astype(np.uint8)
    image = Image.fromarray(np.stack([4 * rows, 4 * columns, 0 * rows], -1))
    frame = Frame(image, {"row": rows, "column": columns, "normal": np.ones((50, 60, 3))})
    kinds = {"row": ClassMap(50), "column": ClassMap(60), "normal": NormalMap()}
    augment = Augmentation(size, scale_range=(0.5, 1.5), mirror=True, random_crop=True)
    sample = augment(frame, kinds, np.random.default_rng(seed))

    assert {value.shape[:2] for value in sample.values()} == {size}
    real = sample["image"][..., 2] == 0
    assert np.array_equal(sample["row"] != 255, real)
    assert np.array_equal(sample["normal"].any(-1), real)
    for channel, name in enumerate(("row", "column")):
        offsets = sample["image"][real, channel] / 4 - sample[name][real]
        assert np.abs(offsets).max() <= 0.75  # half a pixel, and the bytes' rounding


@pytest.mark.parametrize("scale", [0.5, 2])
def test_a_scaled_samples_depth_is_that_of_a_camera_that_moved(scale):
    """A board that faces the camera looks `scale` times as large from 1/`scale` as far."""

    def board(distance):
        shapes = [
            Plane(np.array([0, -1, 0]), -99),
            Box(np.array([0, distance, 0]), np.array([1, 1e-9, 1]), 0),
        ]
        scene = replace(
            ROOMS.scene(0), shapes=shapes, classes=[0, 1], camera=np.zeros(3), axes=np.eye(3)
        )
        return render(scene, (80, 80))

    kinds = {"seg": ClassMap(2), "depth": DepthMap()}
    augment = Augmentation(scale_range=(scale, scale))
    sample, moved = augment(frame_of(board(8)), kinds, np.random.default_rng(0)), board(8 / scale)
    assert np.array_equal(sample["seg"] == 1, moved["seg"] == 1)
    np.testing.assert_allclose(
        sample["depth"][moved["seg"] == 1], moved["depth"][moved["seg"] == 1]
    )
    assert np.array_equal(sample["depth"] == 0, sample["seg"] == 255)


def test_scales_and_mirrors_cover_their_range():
    frame = Frame(
        Image.new("RGB", (40, 40)), {"seg": np.tile(np.arange(40, dtype=np.uint8), (40, 1))}
    )
    augment = Augmentation((60, 60), scale_range=(0.5, 1.5), mirror=True)
    views = [augment(frame, {"seg": ClassMap(40)}, np.random.default_rng(s)) for s in range(300)]
    lines = [view["seg"][30][view["seg"][30] != 255] for view in views]
    assert (min(map(len, lines)), max(map(len, lines))) == (20, 60)
    assert 120 < sum(line[0] > line[-1] for line in lines) < 180


def test_jitter_moves_only_the_images_hue_and_saturation_a_little():
    frame = Frame(Image.new("RGB", (4, 4), (60, 180, 120)), {})
    views = [Augmentation(jitter=True)(frame, {}, np.random.default_rng(s)) for s in range(50)]
    hues = [Image.fromarray(v["image"]).convert("HSV").getpixel((0, 0))[0] / 255 for v in views]
    assert 0.07 < max(hues) - min(hues) < 0.11


def test_a_sample_depends_on_seed_epoch_and_index_alone():
    augment = Augmentation((32, 32), 0, (0.5, 1.5), True, True, True)

    def image(seed, epoch):
        return Samples(ROOMS, KINDS, augment, seed)[epoch, 3]["image"]

    assert torch.equal(image(0, 1), image(0, 1))
    assert not torch.equal(image(0, 1), image(0, 2))
    assert not torch.equal(image(0, 1), image(1, 1))


@given(views=st.integers(1, 5), index=st.integers(0, 7), seed=st.integers(0, 99))
def test_fixed_views_come_in_turn_and_are_the_same_for_every_seed_and_subset(views, index, seed):
    def seen(frames, index, seed, epochs):
        random = Augmentation((32, 32), scale_range=(0.7, 1.5), mirror=True, random_crop=True)
        samples = Samples(frames, KINDS, random, seed, views)
        return [samples.load(index, epoch)["image"].numpy().tobytes() for epoch in range(epochs)]

    twice = seen(ROOMS, index, seed, 2 * views)
    assert twice[:views] == twice[views:]
    assert len(set(twice)) == views
    assert set(seen(Subset(ROOMS, [index]), 0, seed + 1, views)) == set(twice)


def test_two_fixed_views_are_the_image_and_its_mirror():
    samples = Samples(ROOMS, KINDS, Augmentation(mirror=True), views=2)
    first, second = samples.load(3, epoch=0), samples.load(3, epoch=1)
    assert torch.equal(first["image"], second["image"].flip(2))
    assert torch.equal(first["normal"][0], -second["normal"][0].flip(1))
