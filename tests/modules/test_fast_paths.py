"""The fast paths against the plain formulation, in float64."""

import copy

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.utils.flop_counter import FlopCounterMode

from benchmarks.plain import PlainNet
from tests.support.models import as_if_trained, network
from unite.modules import atrous
from unite.modules.blocks import kaiming_conv
from unite.modules.folding import fold_batch_norms
from unite.modules.fusion.table import FUSIONS
from unite.modules.speed import Speed

CPU = torch.device("cpu")
layouts = st.sampled_from(["channels_first", "channels_last"])


def outputs_and_gradients(net, image):
    torch.manual_seed(1)
    outputs = net(image)
    sum(output.sin().mean() for output in outputs.values()).backward()
    return outputs, {name: p.grad for name, p in net.named_parameters()}, dict(net.named_buffers())


@given(
    size=st.tuples(st.integers(1, 14), st.integers(1, 14)),
    rate=st.integers(2, 12),
    layout=st.sampled_from([torch.contiguous_format, torch.channels_last]),
    bias=st.booleans(),
)
def test_taps_equal_a_dilated_conv(size, rate, layout, bias):
    conv = kaiming_conv(2, 3, 3, dilation=rate, bias=bias).double().to(memory_format=layout)
    x = torch.randn(2, 2, *size, dtype=torch.float64).to(memory_format=layout).requires_grad_()
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(atrous, "_MOST_REAL_TAPS", 1)
        ours, plain = conv(x), F.conv2d(x, conv.weight, conv.bias, padding=rate, dilation=rate)
    torch.testing.assert_close(ours, plain)
    inputs = [x, *conv.parameters()]
    torch.testing.assert_close(*(torch.autograd.grad(y.sin().sum(), inputs) for y in (ours, plain)))


@pytest.mark.parametrize("layout", [torch.contiguous_format, torch.channels_last])
def test_taps_in_bfloat16_are_near_float64s(layout):
    conv = kaiming_conv(32, 16, 3, dilation=6, bias=True).to(memory_format=layout)
    torch.nn.init.normal_(conv.bias)
    x = torch.randn(2, 32, 11, 9).bfloat16().to(memory_format=layout).requires_grad_()
    with torch.autocast("cpu", torch.bfloat16):
        ours = conv(x)
    plain = F.conv2d(x.double(), conv.weight.double(), conv.bias.double(), padding=6, dilation=6)
    inputs, dy = [x, *conv.parameters()], torch.randn_like(ours)
    assert ours.dtype == torch.bfloat16
    found, expected = ([y, *torch.autograd.grad(y, inputs, dy.to(y))] for y in (ours, plain))
    for a, b in zip(found, expected, strict=True):
        assert (a.double() - b.double()).norm() < 0.01 * b.double().norm()


@settings(max_examples=20)
@given(
    size=st.tuples(st.integers(32, 130), st.integers(32, 130)),
    layout=layouts,
    recompute=st.booleans(),
    tasks=st.sampled_from([["normal", "depth"], ["depth", "seg", "normal"]]),
    model=st.fixed_dictionaries(
        {
            "SIMILARITY": st.sampled_from(["additive", "additive", "bilinear", "scaled-dot"]),
            "RECONSTRUCT_SRC": st.sampled_from(["unpool", "unpool", "raw"]),
            "CONTEXT_FROM": st.sampled_from(["own", "other"]),
            "N_PATCHES": st.lists(st.integers(1, 6), min_size=5, max_size=5),
            **dict.fromkeys(["RESIDUAL", "SHORTCUT", "BN_BEFORE_ACTIVATION"], st.booleans()),
        }
    ),
)
def test_the_network_equals_the_plain_formulation(size, layout, recompute, tasks, model):
    net = network("Mini", MODEL=model | {"INIT_METHOD": "xavier"}, **{"MTL.TASKS": tasks})
    net = as_if_trained(net.double()).train()
    plain, image = PlainNet(net), 255 * torch.rand(2, 3, *size, dtype=torch.float64)
    for module in (*net.modules(), *plain.modules()):
        if isinstance(module, torch.nn.Dropout):
            module.p = 0  # its draws follow the memory format
    Speed(memory_format=layout, recompute=recompute).prepare(net, CPU, training=True)
    torch.testing.assert_close(*(outputs_and_gradients(n, image) for n in (net, plain)))


@pytest.mark.parametrize("backbone", ["VGG16V1", "R18V3", "R50V3P"])
@torch.no_grad()
def test_folded_norms_change_no_output(backbone):
    net = network(
        backbone, MODEL={"BN_BEFORE_ACTIVATION": backbone == "R18V3", "OUTPUT_STRIDE": 16}
    )
    net, image = as_if_trained(net).double(), 255 * torch.rand(1, 3, 37, 50, dtype=torch.float64)
    expected = PlainNet(net)(image)
    fold_batch_norms(net)
    torch.testing.assert_close(Speed().prepare(net, CPU, training=False)(image), expected)
    left = sum(isinstance(module, torch.nn.BatchNorm2d) for module in net.modules())
    assert left == (0 if backbone == "R18V3" else 2 * 6)  # those after a mix's ReLU


@pytest.mark.skipif(torch.__version__ < "2.4", reason="its FLOP counter fails on out=")
def test_r50v3p_needs_at_most_320_gflop():
    with torch.device("meta"), FlopCounterMode(display=False) as flops:
        network("R50V3P")(torch.zeros(1, 3, 321, 321))
    assert 300e9 < flops.get_total_flops() <= 320e9


@pytest.mark.parametrize("fusion", FUSIONS)
def test_recomputing_keeps_gradients_and_statistics_and_stores_far_less(fusion):
    net, image, results, stored = (
        network("Mini", **{"MODEL.FUSION": fusion}),
        255 * torch.rand(2, 3, 65, 65),
        [],
        [],
    )

    def note(tensor):
        stored[-1][tensor.untyped_storage().data_ptr()] = tensor.untyped_storage().nbytes()
        return tensor

    for recompute in (False, True):
        stored.append({})
        own = Speed(recompute=recompute).prepare(copy.deepcopy(net), CPU, training=True)
        with torch.autograd.graph.saved_tensors_hooks(note, lambda tensor: tensor):
            results.append(outputs_and_gradients(own, image))
    torch.testing.assert_close(*results, rtol=0, atol=0)
    without, recomputing = (sum(sizes.values()) for sizes in stored)
    assert recomputing < 0.6 * without


@pytest.mark.skipif(torch.__version__ < "2.9", reason="compiling is meant for a recent torch")
@pytest.mark.parametrize(
    ("speed", "settings"),
    [
        (Speed(recompute=True), {}),
        (Speed(), {"MODEL": {"FROZEN_STAGES": 2, "SHARED_STAGES": -1, "N_ADAPTERS": 2}}),
        (Speed("bfloat16"), {"MODEL.FUSION": "cross-stitch", "TRAIN.FREEZE_BN": True}),
    ],
)
@pytest.mark.slow("speed0", "speed1")
def test_it_compiles_to_one_graph(speed, settings):
    net, image = (
        network("Mini", **settings, **{"TRAIN.DROPOUT": False}),
        255 * torch.rand(2, 3, 33, 33),
    )
    eager, compiled = (speed.prepare(n, CPU, training=True) for n in (net, copy.deepcopy(net)))
    compiled.compile(fullgraph=True, backend="aot_eager")
    tolerance = 0.1 if speed.precision == "bfloat16" else 1e-3
    results = (outputs_and_gradients(n, image) for n in (eager, compiled))
    torch.testing.assert_close(*results, atol=tolerance, rtol=tolerance)
