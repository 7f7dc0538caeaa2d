"""A marker comes out where it went in, through every resize, pad, crop and mirror.

Each trunk is cut down to what moves pixels: its strides, pads and pools, with means in place of
weights and maxima. Two channels of the image hold each pixel's own column and row, so every pixel
is a marker, and an output's value says which place of the image it was computed around.
"""

from functools import cache

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image
from torch import nn

from unite.data.frames import Frame
from unite.data.labels import NormalMap
from unite.data.sampling.augment import Augmentation
from unite.inference.export import writer as export
from unite.modules import BACKBONES, Branch, Predictor, UNITENet
from unite.modules.heads.base import Head
from unite.modules.heads.guided import GuidedUpsampling
from unite.tasks import Normal
from unite.tasks.losses import mean_losses

TRUNKS = [(name, stride) for name in ("VGG16V1", "R18V3", "R50V3", "Mini") for stride in (8, 16)]
every_trunk = pytest.mark.parametrize(("name", "stride"), [*TRUNKS, ("DINOv2S", 14)])


class Centre(nn.Module):
    """What a conv or a pool would give on a ramp, were there no border: its window's centre."""

    def __init__(self, layer):
        super().__init__()
        own = (layer.kernel_size, layer.stride, layer.padding, layer.dilation)
        self.kernel, self.stride, self.padding, self.dilation = (np.ravel(v)[0].item() for v in own)

    def forward(self, x):
        span = self.dilation * (self.kernel - 1)
        x = nn.functional.pad(x, [self.padding - span // 2] * 4, mode="replicate")
        return nn.functional.avg_pool2d(x, 1 + span % 2, self.stride)


class Through(Head):
    def __init__(self, guided):
        super().__init__()
        self.upsamples_tiles = guided
        self.upsample = GuidedUpsampling(3) if guided else None
        for parameter in self.upsample.guide.parameters() if guided else ():
            nn.init.zeros_(parameter)

    def forward(self, x, stages, image):
        return self.upsample(x, x, image) if self.upsample else x


@cache
def skeleton(name, stride, other_head=False):
    with torch.device("meta"):
        trunk = BACKBONES[name].trunk(stride)
    trunk.mean, trunk.std = torch.zeros(3), torch.ones(3)
    for index, stage in enumerate(trunk.stages):
        if name == "DINOv2S":
            stage.blocks = stage.norm = nn.Identity()
            if own := stage.embedding:
                own.patches, own.token = Centre(own.patches), nn.Parameter(torch.zeros(1, 1, 3))
                own.positions = nn.Parameter(torch.zeros(*own.positions.shape[:2], 3))
        else:
            layers = [m for path, m in stage.named_modules() if "downsample" not in path]
            kinds = (nn.Conv2d, nn.MaxPool2d, nn.ZeroPad2d)
            kept = [
                m if isinstance(m, kinds[2]) else Centre(m) for m in layers if isinstance(m, kinds)
            ]
            trunk.stages[index] = nn.Sequential(*kept)
    return UNITENet({"at": Branch(trunk, Through((name == "DINOv2S") != other_head))}).eval()


def places(height, width):
    rows, columns = torch.meshgrid(torch.arange(height), torch.arange(width), indexing="ij")
    return torch.stack([columns, rows, 0 * rows])[None].float()


def greatest_shift(outputs, image, scale, margin):
    """In the network's pixels. Near a border, a window is cut short and has no true centre."""
    inner = slice(round(margin / scale), -round(margin / scale))
    return scale * (outputs - image)[:, :2, inner, inner].abs().max()


@every_trunk
@settings(max_examples=12)
@given(
    size=st.tuples(st.integers(150, 900), st.integers(150, 900)),
    short_side=st.sampled_from([0, 100, 145, 150]),
    window=st.sampled_from([(-1, -1), (640, 1024), (97, 130)]),
    mirror=st.booleans(),
    scales=st.sampled_from([(1,), (1, 1.25)]),
)
@torch.no_grad()
def test_in_validation_and_prediction(name, stride, size, short_side, window, mirror, scales):
    net, image = skeleton(name, stride), places(*size)
    predictor = Predictor(net, short_side, window=window, mirror=mirror, scales=scales)
    scale = short_side / min(size) if short_side else 1
    assert greatest_shift(predictor(image)["at"], image, scale, 21) < 1


@every_trunk
@torch.no_grad()
def test_with_the_head_of_the_other_family(name, stride):
    image = places(200, 283)
    outputs = Predictor(skeleton(name, stride, other_head=True))(image)["at"]
    assert greatest_shift(outputs, image, 1, 32) < 1


@every_trunk
@torch.no_grad()
def test_the_own_data_recipes_photo_of_1500_by_1000(name, stride):
    image = places(1000, 1500)
    outputs = Predictor(skeleton(name, stride), 145, window=(640, 1024))(image)["at"]
    assert greatest_shift(outputs, image, 0.145, 21) < 1


class Places(NormalMap):
    def decode(self, stored):
        return stored

    def mirrored(self, decoded):
        return decoded[:, ::-1]


class Shift(Normal):
    def training_losses(self, output, label, valid):
        self.shifts = (output - label)[:, :2].abs().amax(1)
        return self.shifts


@every_trunk
@settings(max_examples=12)
@given(
    size=st.tuples(st.integers(200, 255), st.integers(200, 255)),
    crop=st.sampled_from([(-1, -1), (100, 111), (97, 129), (170, 180)]),
    loss_stride=st.sampled_from([1, 4]),
    seed=st.integers(0, 99),
)
@torch.no_grad()
def test_in_training(name, stride, size, crop, loss_stride, seed):
    """Labels are the nearest pixel's, and the image is in bytes: each adds half of its pixel."""
    label = places(*size)[0].permute(1, 2, 0).numpy() + np.float32([0, 0, 1])
    frame = Frame(Image.fromarray(label.astype("B")), {"at": label})
    augment = Augmentation(crop, 100, (1, 1.2), mirror=True, random_crop=True)
    sample = augment(frame, {"at": Places()}, np.random.default_rng(seed))
    image, label = (torch.tensor(own.copy()).permute(2, 0, 1)[None] for own in sample.values())
    inner = -nn.functional.max_pool2d(-nn.functional.pad(label[:, 2:], [21] * 4), 43, 1)
    task, outputs = Shift("at"), skeleton(name, stride)(image, coarse=True)
    mean_losses(
        {"at": task}, outputs, {"at": torch.where(inner > 0, label, torch.nan)}, 1, loss_stride
    )
    scale = 120 / min(size)
    assert task.shifts.isfinite().any()
    assert scale * task.shifts.nan_to_num().max() < 1 + scale + 0.5 * (loss_stride > 1)


@pytest.mark.skipif(torch.__version__ < "2.9", reason="exporting needs torch 2.9")
@pytest.mark.parametrize(("name", "stride"), [("VGG16V1", 8), ("R18V3", 16), ("DINOv2S", 14)])
@pytest.mark.slow("DINOv2S", "VGG16V1")
def test_in_an_export(tmp_path, name, stride):
    onnxruntime, task = pytest.importorskip("onnxruntime"), Normal("at")
    task.postprocess = lambda output: output  # the places, as they are
    export.export_model(
        Predictor(skeleton(name, stride), 145), {"at": task}, {}, tmp_path / "m.onnx"
    )
    session = onnxruntime.InferenceSession(tmp_path / "m.onnx")
    for size in ((1000, 1500), (333, 200), (160, 700), (145, 193)):
        (outputs,) = session.run(None, {"image": (image := places(*size)).numpy()})
        assert greatest_shift(torch.tensor(outputs), image, 145 / min(size), 21) < 1
