"""Flows from objects and objects from flows, against exact geometry and a float64 oracle."""

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image

from tests.support.fields import wedges
from unite.building import build
from unite.building.resolve import resolve
from unite.settings.layers import Layer
from unite.tasks import Instances
from unite.tasks.losses import mean_losses
from unite.tasks.objects.decoding import decode, field_of, groups_of
from unite.tasks.objects.flows import flow_targets
from unite.tasks.objects.matching import Matching
from unite.tasks.objects.scores import counts_of, figures_of
from unite.training.head_crops import cropped_batch

TASK = Instances("instances")
Y, X = np.mgrid[:96, :112]
seeds = st.integers(0, 10_000)


def targets(ids):
    return flow_targets(torch.from_numpy(ids.astype(np.int32))[None])


def perfect_output(ids):
    output = targets(ids)[:, :3].clone()
    output[:, 0] = 20 * output[:, 0] - 10
    return output


def decoded(output):
    return decode(field_of(output)[0].numpy())


def assert_same_objects(actual, expected):
    np.testing.assert_array_equal(actual > 0, expected > 0)
    pairs = np.unique(np.stack([actual[actual > 0], expected[actual > 0]]), axis=1)
    assert pairs.shape[1] == len(set(pairs[0])) == len(set(pairs[1]))


def cells(seed):
    """Return convex objects that touch each other and the image's edges, with ids in no order."""
    rng = np.random.default_rng(seed)
    centres = np.mgrid[6:96:17, 6:112:17].reshape(2, -1) + rng.uniform(-3, 3, (2, 42))
    gaps = np.hypot(Y[..., None] - centres[0], X[..., None] - centres[1])
    numbers = 5 * rng.permutation(42) * (rng.random(42) < 0.8)
    return numbers[gaps.argmin(2)] * (gaps.min(2) < rng.uniform(6, 14))


def test_a_discs_flows_point_at_its_centre():
    inside = (gap := np.hypot(X - 50, Y - 40)) < 17
    flows = np.stack([50 - X, 40 - Y]) / gap.clip(min=1)
    expected = inside * np.stack([inside, *flows, inside / np.sqrt(inside.sum())])
    np.testing.assert_allclose(targets(7 * inside)[0], expected, atol=1e-6)


@given(seeds)
def test_targets_agree_with_a_float64_oracle_for_any_shapes_and_in_a_batch(seed):
    batch = np.random.default_rng(seed).integers(-1, 5, (3, 4, 5)).repeat(3, 1).repeat(4, 2)
    batch[1] = 0
    for ids, target in zip(batch, flow_targets(torch.from_numpy(batch)).numpy(), strict=True):
        assert not target[:, ids <= 0].any()
        for number in np.unique(ids[ids > 0]):
            points = np.argwhere(ids == number)[:, ::-1].astype(float)
            inside, *flows, weights = target[:, ids == number]
            (middle,) = np.flatnonzero(np.hypot(*flows) == 0)
            outside = np.argwhere(np.pad(ids, 1) != number)[:, ::-1] - 1
            masses = abs(points[:, None] - outside).max(2).min(1) ** 2
            gaps = np.square(points - np.average(points, 0, masses)).sum(1)
            assert gaps[middle] <= gaps.min() + 1 / 16
            toward = (points[middle] - points).T
            np.testing.assert_allclose(flows, toward / np.hypot(*toward).clip(min=1), atol=1e-6)
            np.testing.assert_allclose(weights, inside / np.sqrt(len(points)), rtol=1e-6)


@pytest.mark.parametrize("size", [(1, 1), (5, 7)])
def test_an_object_that_fills_the_image_has_the_images_middle(size):
    flows = targets(np.ones(size))[0, 1:3]
    assert (flows.norm(dim=0) == 0).nonzero().tolist() == [[size[0] // 2, size[1] // 2]]


@given(seeds, st.integers(0, 3), st.booleans())
def test_decoding_the_targets_gives_back_the_objects_however_they_are_turned(seed, turns, mirror):
    ids = np.rot90(cells(seed)[:, :: -1 if mirror else 1], turns)
    objects = decoded(perfect_output(ids))
    assert_same_objects(objects.ids, ids)
    assert np.unique(objects.ids[ids > 0]).tolist() == list(range(1, len(objects.scores) + 1))
    assert 0.5 < objects.scores.min() <= objects.scores.max() <= 1


@pytest.mark.parametrize(("radius", "is_kept"), [(3, True), (30, False)])
def test_weak_flows_are_enough_for_a_small_object_but_not_for_a_large_one(radius, is_kept):
    output = perfect_output(np.hypot(Y - 48, X - 56) < radius)
    assert len(decoded(output).scores) == 1
    output[:, 1:] *= 0.32
    assert len(decoded(output).scores) == is_kept


def test_the_mirror_signs_turn_a_mirrored_images_flows_back():
    ids = (np.hypot(X - 30, Y - 40) < 12) + 2 * ((abs(X - 70) < 9) & (abs(Y - 20) < 4))
    back = perfect_output(ids[:, ::-1]).flip(3) * torch.tensor(TASK.mirror_signs)[:, None, None]
    torch.testing.assert_close(back, perfect_output(ids))


@given(seeds)
def test_noise_in_the_flows_changes_no_count(seed):
    output, ids = perfect_output(cells(seed)), cells(seed)
    output[:, 1:] += 0.1 * torch.randn(2, 96, 112, generator=torch.Generator().manual_seed(seed))
    metrics = TASK.metrics(TASK.metric_state(TASK.predict(output), torch.from_numpy(ids)[None]))
    assert metrics["F1"] == 100
    assert metrics["PQ"] > 99


@pytest.mark.parametrize("n", [2, 3, 4, 5, 6])
def test_a_disc_whose_flows_end_at_several_points_is_one_object(n):
    disc = np.hypot(X - 56, Y - 48) < 45
    output = wedges(disc, (56, 48), 7, n)
    assert groups_of(field_of(output)[0].numpy())[1] == n
    np.testing.assert_array_equal(decoded(output).ids, disc)


def test_two_halves_whose_flows_end_in_their_own_middles_stay_two_objects():
    disc = np.hypot(X - 56.5, Y - 48) < 45
    output = wedges(disc, (56.5, 48), 18.5, 2)
    assert_same_objects(decoded(output).ids, disc * (1 + (X > 56)))


RADIUS, ANGLE = np.hypot(X - 56, Y - 48), np.degrees(np.arctan2(Y - 48, X - 56))
BAND = (RADIUS > 24) & (RADIUS < 34)
SHAPES = {
    "quarter of a ring": BAND & (abs(ANGLE) < 45),
    "half of a ring": BAND & (abs(ANGLE) < 90),
    "T": ((abs(X - 50) < 6) & (Y > 10) & (Y < 80)) | ((abs(X - 50) < 35) & (abs(Y - 15) < 6)),
    "cross": ((abs(X - 56) < 5) | (abs(Y - 48) < 5)) & (RADIUS < 40),
    "crescent": (RADIUS < 30) & (np.hypot(X - 72, Y - 48) > 26),
    "C": BAND & (abs(ANGLE) < 140),
    "rod": (abs(X - Y - 8) < 3) & (RADIUS < 45),
    "line": (Y == 40) & (abs(X - 50) < 30),
    "whole image": X >= 0,
    "small square": (abs(X - 50) < 2) & (abs(Y - 40) < 2),
}


@pytest.mark.parametrize("name", SHAPES)
def test_bent_and_thin_shapes_stay_whole(name):
    for turns in range(4):
        ids = np.rot90(SHAPES[name], turns).astype(int)
        assert_same_objects(decoded(perfect_output(ids)).ids, ids)


@pytest.mark.parametrize(
    "shape", [BAND, (X > 10) & (Y > 10) & (X < 70) & (Y < 70) & ((X < 22) | (Y < 22))]
)
def test_a_ring_or_a_thin_l_may_lose_its_far_part_but_counts_once(shape):
    for turns in range(4):
        objects = decoded(perfect_output(ids := np.rot90(shape, turns).astype(int)))
        assert len(objects.scores) == 1
        assert objects.ids.sum() > ids.sum() / 2


@pytest.mark.parametrize("subject", ["nuclei", "particles", "balloons"])
def test_the_targets_of_real_labels_give_back_nearly_all_objects(shared, subject):
    counts = 0
    for path in sorted((shared / "data/objects" / subject / "train/instances").iterdir())[::12]:
        ids = np.array(Image.open(path), np.int32)
        counts += counts_of(Matching(decoded(perfect_output(ids)).ids, ids))[0]
    assert figures_of(counts.tolist())["PQ"] > 95


def test_a_head_crop_keeps_flows_toward_a_middle_that_lies_outside_it():
    frozen = {"MTL.BACKBONE_TYPE": "Mini", "MODEL.FROZEN_STAGES": -1, "MODEL.HEAD": "detail"}
    net = build.network(resolve([Layer(frozen, "test")]))
    rows, columns = torch.meshgrid(torch.arange(97), torch.arange(129), indexing="ij")
    stack = {"image": torch.stack([rows, columns, rows]).byte()[None]}
    stack["instances"] = torch.ones(1, 97, 129, dtype=torch.int32)
    whole = net.frozen_features(stack["image"])
    for _ in range(8):
        crop, _ = cropped_batch(net, [stack], torch.device("cpu"), 32, lambda _: whole, [TASK])
        y, x, _ = crop["image"][0].float()
        flows = torch.stack([64 - x, 48 - y]) / torch.hypot(64 - x, 48 - y).clamp(min=1)
        output = torch.cat([torch.full((1, 33, 33), 30.0), flows])[None]
        assert mean_losses({"instances": TASK}, {"instances": output}, crop) < 1e-6


def test_an_image_with_no_objects_has_no_flows_and_a_finite_loss():
    label = torch.zeros(2, 6, 7, dtype=torch.int32)
    label[1] = -1
    assert not flow_targets(label).any()
    assert not decoded(perfect_output(label[0].numpy())).scores.size
    output = torch.zeros(2, 3, 6, 7, requires_grad=True)
    (
        loss := mean_losses({"instances": TASK}, {"instances": output}, {"instances": label})
    ).backward()
    assert loss.item() == pytest.approx(np.log(2))
    assert not output.grad[1].any()
