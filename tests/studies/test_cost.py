import math

import pytest
import torch
from torch import nn

from unite.building import build
from unite.building.resolve import resolve
from unite.modules.fusion.mixing import NDDRLayer
from unite.settings.layers import Layer
from unite.studies.cost import count_flops, input_size


def settings(backbone, **changes):
    values = {key.replace("__", "."): value for key, value in changes.items()}
    values = {"MTL.BACKBONE_TYPE": backbone, "TRAIN.OUTPUT_SIZE": [56, 70]} | values
    return resolve([Layer(values, "test")])


def by_hooks(cfg):
    """Two operations for each weight that an output value reads, and attention's products."""
    counts = []

    def count(layer, inputs, output):
        if isinstance(layer, nn.Conv2d | nn.Linear):
            counts.append(2 * output.numel() * layer.weight[0].numel())
        elif type(layer).__name__ == "Attention":
            _, tokens, width = inputs[0].shape
            counts.append(2 * 2 * tokens**2 * width)

    net = build.network(cfg).eval()
    with nn.modules.module.register_module_forward_hook(count):
        net(torch.zeros(1, 3, 56, 70))
    return sum(counts)


@pytest.mark.parametrize(
    "changes",
    [
        {"MODEL__FUSION": "nddr", "MODEL__HEAD": "deeplab-v3"},  # mostly padding, at this size
        {"MODEL__FUSION": "shared", "MODEL__FROZEN_STAGES": 2},
    ],
)
def test_the_flops_are_those_that_hooks_count(changes):
    cfg = settings("Mini", **changes)
    assert count_flops(cfg) == by_hooks(cfg)


@pytest.mark.slow
def test_a_frozen_transformer_counts_with_its_attention():
    pytest.importorskip("timm")
    cfg = settings(
        "DINOv2S", MODEL__FUSION="shared", MODEL__FROZEN_STAGES=-1, MODEL__HEAD="large-fov"
    )
    with torch.device("meta"):
        expected = by_hooks(cfg)
    assert count_flops(cfg) == expected > 2 * 21 * 21e6  # 21 tokens, and 21 million weights


def test_without_a_crop_the_image_is_a_square():
    uncropped = {"TRAIN__OUTPUT_SIZE": [-1, -1]}
    assert input_size(settings("Mini", INPUT_SHORT_SIDE=224, **uncropped)) == [224, 224]
    assert input_size(settings("Mini", **uncropped)) == [512, 512]


def test_a_layer_that_needs_values_has_no_count(monkeypatch):
    monkeypatch.setattr(NDDRLayer, "forward", lambda _, maps: [x / float(x.max()) for x in maps])
    assert math.isnan(count_flops(settings("Mini", MODEL__FUSION="nddr")))
