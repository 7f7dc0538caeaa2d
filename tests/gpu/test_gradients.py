"""Outputs and every parameter's gradient on the device, against the CPU in float64.

In float64 the network is as it trains, and must agree closely, which finds a wrong kernel. In a
lower precision, rounding flips some ReLUs and maxima, and that alone moves a random network's
gradients by a third. So there, both sides get smooth functions in their place.
"""

import copy
from functools import lru_cache

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from tests.support.device import CHOSEN, DEVICE
from tests.support.models import network
from unite.modules import BACKBONES
from unite.modules.backbones import HEADS
from unite.modules.fusion.similarity import SIMILARITIES, Additive
from unite.modules.fusion.table import FUSIONS
from unite.modules.pooling import AveragePool
from unite.modules.speed import Speed

ADAPTERS = {"MODEL.SHARED_STAGES": -1, "MODEL.N_ADAPTERS": 3, "MODEL.RESIDUAL": True}
MODELS = {
    **{name: (name, ADAPTERS if name.startswith("DINO") else {}) for name in BACKBONES},
    "DINOv2S-fused": ("DINOv2S", {"MODEL.FROZEN_STAGES": 1}),
    **{f"Mini-{name}": ("Mini", {"MODEL.FUSION": name}) for name in FUSIONS if name != "unite"},
    **{f"Mini-{n}": ("Mini", {"MODEL.SIMILARITY": n}) for n in SIMILARITIES if n != "additive"},
    "Mini-raw": ("Mini", {"MODEL.RECONSTRUCT_SRC": "raw", "MODEL.BN_BEFORE_ACTIVATION": True}),
    "Mini-other": ("Mini", {"MODEL.CONTEXT_FROM": "other", "TRAIN.FREEZE_BN": True}),
}
# The largest error of any tensor, relative to its size. cuDNN rounds float32 to float16's digits.
LIMITS = {"float64": 1e-5, "float32": 0.12, "float16": 0.12, "bfloat16": 0.6}


@torch.no_grad()
def build(model, smooth):
    torch.manual_seed(0)
    backbone, settings = MODELS[model]
    net = network(backbone, **settings, **{"TRAIN.DROPOUT": False, "MTL.TASKS": ["seg", "normal"]})
    for module in list(net.modules()):
        if isinstance(module, nn.BatchNorm2d | nn.GroupNorm):
            module.bias.copy_(module.weight.uniform_(0.5, 1))
        if isinstance(module, Additive):  # else a wide one's softmax is all but a maximum
            module.v /= len(module.v) ** 0.5
        for name, child in module.named_children() if smooth else ():
            if isinstance(child, nn.ReLU):
                setattr(module, name, nn.SiLU())
            elif isinstance(child, nn.MaxPool2d):
                pool = nn.Sequential(nn.ZeroPad2d(child.padding), nn.AvgPool2d(3, child.stride))
                setattr(module, name, pool)
    for parameter in net.parameters():
        if not parameter.any():  # it would hide the gradients before it
            parameter.normal_(0, 0.02)
    return net


def outputs_and_gradients(net):
    draws, like = torch.Generator().manual_seed(1), next(net.parameters())

    def field(channels):
        coarse = torch.rand(2, channels, 6, 7, generator=draws)
        return F.interpolate(coarse, (49, 57), mode="bilinear").to(like)

    outputs = net(255 * field(3))
    loss = sum((output * (field(output.shape[1]) - 0.5)).mean() for output in outputs.values())
    (1024 * loss).backward()  # scaled, as float16's is in training
    gradients = {name: p.grad for name, p in net.named_parameters() if p.requires_grad}
    return {name: tensor.detach() for name, tensor in (outputs | gradients).items()}


@lru_cache(maxsize=1)
def oracle(model, smooth):
    net = build(model, smooth)
    exact = outputs_and_gradients(copy.deepcopy(net).double())
    return net.to(DEVICE), {name: tensor.to(DEVICE) for name, tensor in exact.items()}


def errors(net, exact, precision, layout="channels_last", recompute=False):
    """By name. A gradient whose terms all but cancel is measured against the typical one."""
    net = net.double() if precision == "float64" else net
    speed = Speed(precision.replace("64", "32"), layout, recompute=recompute)
    found = outputs_and_gradients(speed.prepare(net, DEVICE, training=True))
    sizes = torch.stack([tensor.square().mean() for tensor in exact.values()]).sqrt()
    misses = torch.stack([(found[name] - exact[name]).square().mean() for name in exact]).sqrt()
    least = sizes.median() * (0.001 if precision == "float64" else 1)
    return dict(zip(exact, (misses / sizes.clamp(min=least)).tolist(), strict=True))


@pytest.mark.parametrize("recompute", [False, True], ids=["stored", "recomputed"])
@pytest.mark.parametrize("layout", ["channels_first", "channels_last"])
@pytest.mark.parametrize("precision", LIMITS)
@pytest.mark.parametrize("model", MODELS if CHOSEN else ["Mini"])
def test_the_device_agrees_with_the_cpu_in_float64(model, precision, layout, recompute):
    if "16" in precision and DEVICE.type == "cpu" and torch.__version__ < "2.9":
        pytest.skip("half precision on a CPU is meant for a recent torch")
    if precision == "bfloat16" and Speed().precision_on(DEVICE).dtype == torch.float16:
        pytest.skip("this GPU has no bfloat16")
    net, exact = oracle(model, smooth=precision != "float64")
    found = errors(copy.deepcopy(net), exact, precision, layout, recompute)
    print(f"The largest error is {max(found.values()):.2g}, in {max(found, key=found.get)}.")
    assert not {name: error for name, error in found.items() if not error < LIMITS[precision]}


def test_the_comparison_finds_a_pool_whose_gradient_is_shifted():
    """As that of CUDA's padded kernel is. Of the faults that it causes, this is the mildest."""

    def shift(module, inputs):
        inputs[0].register_hook(lambda gradient: gradient.roll((1, 1), (2, 3)))

    net, exact = oracle("DINOv2S", smooth=False)
    net = copy.deepcopy(net)
    for module in net.modules():
        if isinstance(module, AveragePool):
            module.register_forward_pre_hook(lambda _, inputs: inputs[0].clone())
            module.register_forward_pre_hook(shift)
    assert max(errors(net, exact, "float64").values()) > 100 * LIMITS["float64"]


@pytest.mark.parametrize("head", HEADS)
@torch.no_grad()
def test_depth_is_not_rounded_to_the_steps_of_half_precision(head):
    net = network("Mini", **{"MODEL.HEAD": head, "MTL.TASKS": ["depth"]}).eval()
    net.branch("depth").head.start_at(5.0)
    image = 255 * torch.rand(1, 3, 33, 41)
    exact = net.head_outputs(image)["depth"]
    net = Speed("bfloat16").prepare(net, DEVICE, training=False)
    depth = net.head_outputs(image.to(DEVICE))["depth"].cpu()
    assert (depth - exact).abs().max() < 0.002  # bfloat16 has a value every 0.03 m there
    assert len(depth.unique()) > depth.numel() / 4
    if torch.__version__ >= "2.9":  # as in a float16 export, whose weights are halved too
        net = Speed("float32").prepare(net, DEVICE, training=False).half()
        depth = net.head_outputs(image.to(DEVICE).half())["depth"].cpu()
        assert (depth - exact).abs().max() < 0.02
