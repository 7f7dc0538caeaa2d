"""The detail head, and the crops that it trains on."""

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st

from unite.building import build
from unite.building.resolve import resolve
from unite.modules.heads.detail import DetailHead, _sampling
from unite.modules.trunks.base import Stages
from unite.plugins import check_part
from unite.settings.layers import Layer
from unite.tasks import Instances
from unite.training.head_crops import _cut, _middle, _Span, cropped_batch
from unite.utils.errors import UserError

FROZEN = {"DATASET_NAME": "rooms", "MTL.BACKBONE_TYPE": "Mini", "MODEL.HEAD": "detail"}
FROZEN |= {"MODEL.FROZEN_STAGES": -1, "MODEL.N_ADAPTERS": 4, "TRAIN.HEAD_CROP": 32}


def test_it_keeps_the_contract():
    assert check_part("detail")[-1] == "export"


@given(cells=st.integers(2, 40), length=st.integers(32, 500))
def test_the_context_is_sampled_where_the_pixels_are(cells, length):
    """Each cell holds the place of its middle, so each sample must hold the place of its own."""
    middles, count = (torch.arange(cells) + 0.5) * length / cells, -(-length // 8)
    sampled = _sampling(torch.empty(cells), 0, length, count) @ middles
    expected = (8 * torch.arange(count) + 4.0).clamp(middles[0], middles[-1])
    torch.testing.assert_close(sampled, expected, atol=1e-3, rtol=0)


def test_a_crop_gives_what_the_whole_image_gives_away_from_its_borders():
    head = DetailHead(Stages([], [8], 16), 3).eval()
    features, image = torch.randn(1, 8, 12, 13), 255 * torch.rand(1, 3, 192, 208)
    whole = head(features, {}, image)[..., 32:192, 16:176]
    part = head(features[..., 2:12, 1:11], {}, image[..., 32:192, 16:176])
    torch.testing.assert_close(part[..., 56:-56, 56:-56], whole[..., 56:-56, 56:-56])


def test_it_learns_lines_one_pixel_wide_that_the_features_do_not_show():
    def lines(size):
        mask = (torch.rand(4, size[0], 1) < 0.1) | (torch.rand(4, 1, size[1]) < 0.1)
        return (60 + 120 * mask[:, None] + 10 * torch.randn(4, 3, *size)), mask.long()

    head, features = DetailHead(Stages([], [4], 14), 2), torch.zeros(4, 4, 3, 3)
    optimiser = torch.optim.Adam(head.parameters(), 0.02)
    for _ in range(80):
        image, mask = lines((32, 32))
        optimiser.zero_grad()
        F.cross_entropy(head(features, {}, image), mask).backward()
        optimiser.step()
    image, mask = lines((37, 43))  # which needs padding
    assert (head.eval()(features, {}, image).argmax(1) == mask).float().mean() > 0.99


@given(
    cells=st.integers(2, 30),
    pixels=st.integers(40, 420),
    tiles=st.booleans(),
    at=st.floats(-0.5, 1.5),
)
def test_a_crop_holds_the_same_part_of_the_image_and_of_every_map(cells, pixels, tiles, at):
    def places(side):
        return (torch.arange(side) + 0.5) / side if tiles else torch.linspace(0, 1, side)

    span = _Span(pixels, cells + (not tiles), 64, tiles, at)
    sides = (pixels, cells + (not tiles), 4 * cells + (not tiles))
    image, *maps = (_cut(places(side).expand(side, -1), span, span)[0] for side in sides)
    for x in maps:
        assert abs(x.mean() - image.mean()) * pixels < 1


def test_half_of_the_crops_lie_around_an_object_whatever_its_size():
    ids = torch.zeros(1, 400, 600, dtype=torch.int32)
    ids[0, 40:44, 60:64], ids[0, 300:340, 500:540] = 1, 2
    task = Instances("instances")
    odds = task.crop_odds(task.training_target(ids))[0]
    torch.manual_seed(0)
    middles = torch.tensor([_middle([odds], 20) for _ in range(400)]) * torch.tensor([400, 600])
    for centre, reach in (((42, 62), 12), ((320, 520), 30)):
        near = ((middles - torch.tensor(centre)).abs() < reach).all(1)
        assert 0.19 < near.float().mean() < 0.32


def test_crops_of_labels_and_features_belong_together_and_reach_every_corner():
    net = build.network(resolve([Layer(FROZEN, "test")]))
    rows, columns = torch.meshgrid(torch.arange(97), torch.arange(129), indexing="ij")
    stack = {
        "image": torch.randint(256, (1, 3, 97, 129)).byte(),
        "seg": (1000 * rows + columns)[None],
    }
    whole, corners = net.frozen_features(stack["image"]), set()
    for _ in range(100):
        crop, frozen = cropped_batch(net, [stack], torch.device("cpu"), 32, lambda _: whole)
        top, left = divmod(int(crop["seg"][0, 0, 0]), 1000)
        assert torch.equal(crop["image"], stack["image"][..., top : top + 33, left : left + 33])
        for part, x in zip(frozen, whole, strict=True):
            step = 96 // (x.shape[2] - 1)
            expected = x[..., top // step :, left // step :][
                ..., : 32 // step + 1, : 32 // step + 1
            ]
            assert torch.equal(part, expected)
        corners.add((top, left))
    assert {(0, 0), (0, 96), (64, 0), (64, 96)} <= corners


def test_crops_need_a_frozen_trunk():
    with pytest.raises(UserError, match="HEAD_CROP crops the features"):
        resolve([Layer(FROZEN | {"MODEL.FROZEN_STAGES": 2}, "test")])
