"""The contract that every backbone meets, and the published sizes."""

import pytest
import torch
import torchvision
from torch import nn
from torch.utils.flop_counter import FlopCounterMode

from benchmarks.plain import PlainNet
from tests.support.models import network
from unite.modules import BACKBONES, UNITENet, build_branch
from unite.modules.weights import load_trunk

PUBLISHED = {
    "VGG16V1": (29_437_824, 5_178_560, 11_586_603, 210.5),
    "R50V1": (47_016_064, 49_466_432, 39_898_155, 429.3),
    "R50V3": (47_016_064, 49_466_432, 32_261_931, 400.1),
    "R50V3P": (47_016_064, 49_466_432, 32_507_883, 415.0),
    "R101V1": (85_000_320, 49_466_432, 39_898_155, 556.7),
    "R101V3": (85_000_320, 49_466_432, 32_261_931, 527.5),
    "R101V3P": (85_000_320, 49_466_432, 32_507_883, 542.3),
}


def count(*modules):
    return sum(p.numel() for module in modules for p in module.parameters())


@pytest.mark.parametrize("backbone", PUBLISHED)
def test_published_parameter_counts_and_flops(backbone):
    with torch.device("meta"):
        net = network(backbone, **{"MODEL.FIT_INPUT": False})
        with FlopCounterMode(display=False) as flops:
            PlainNet(net)(torch.zeros(1, 3, 321, 321))
    branches = net.branches.values()
    assert (
        count(*(branch.trunk for branch in branches)),
        count(net.fusions, net.shortcuts),
        count(*(branch.head for branch in branches)),
        round(flops.get_total_flops() / 1e9, 1),
    ) == PUBLISHED[backbone]


TOO_LARGE = ("DINOv2B", "DINOv2L", "R101V1", "R101V3")


# A ResNet-101 differs from a ResNet-50 only in depth, so one stride and head will do. DINOv2 has
# one stride, and its larger sizes would take gigabytes.
@pytest.mark.parametrize(
    ("backbone", "stride"),
    [
        (b, s)
        for b in BACKBONES
        for s in (8, 16)
        if (s == 16 or not ("101" in b or "DINO" in b)) and b not in TOO_LARGE
    ],
)
@pytest.mark.slow("R101", "R50V1", "R50V3-", "R50V3P-8", "DINOv2BReg", "DINOv2LReg")
def test_contract(backbone, stride):
    net = network(backbone, MODEL={"OUTPUT_STRIDE": stride})

    grouped = [id(p) for group in net.parameter_groups().values() for p in group]
    assert sorted(grouped) == sorted(map(id, net.parameters()))

    trunk = net.branch("seg").trunk
    assert len(trunk.stages) == BACKBONES[backbone].n_stages
    assert trunk.stride == (14 if "DINO" in backbone else stride)
    flow = (torch.rand(1, 3, 4 * trunk.stride, 6 * trunk.stride),)
    for index, channels in enumerate(trunk.channels):
        flow = trunk.run_stage(index, *flow)
        assert flow[0].shape[1] == channels
    assert flow[0].shape[2:] == (4, 6)

    outputs = net(255 * torch.rand(1, 3, 33, 47))  # one image of an odd size, in training
    assert {k: v.shape for k, v in outputs.items()} == {
        "seg": (1, 40, 33, 47),
        "normal": (1, 3, 33, 47),
    }
    sum(output.square().mean() for output in outputs.values()).backward()
    assert all(p.grad is not None and p.grad.isfinite().all() for p in net.parameters())

    with torch.device("meta"):
        copy = network(backbone, MODEL={"OUTPUT_STRIDE": stride})
    copy.load_state_dict(net.state_dict(), assign=True)
    images = torch.randint(256, (2, 3, 32, 32), dtype=torch.uint8)
    with torch.no_grad():
        torch.testing.assert_close(copy.eval()(images), net.eval()(images.float()), rtol=0, atol=0)


@pytest.mark.parametrize("stride", [8, 16])
@pytest.mark.parametrize("depth", [18, 50])
@torch.no_grad()
def test_a_dilated_resnet_computes_torchvisions_features_more_densely(depth, stride):
    theirs = torchvision.models.get_model(f"resnet{depth}").double().eval()
    trunk = build_branch(f"R{depth}V1", 1, stride).trunk.double().eval()
    load_trunk(trunk, theirs.state_dict(), "torchvision")
    x, step = torch.randn(1, 3, 65, 97, dtype=torch.float64), 32 // stride
    expected = nn.Sequential(*list(theirs.children())[:-2])(x)
    torch.testing.assert_close(nn.Sequential(*trunk.stages)(x)[..., ::step, ::step], expected)


def test_one_task_is_its_branch_alone():
    net = network("R18V3", **{"MTL.TASKS": ["normal"]})
    assert count(net) == count(net.branch("normal"))
    assert list(net(torch.rand(1, 3, 32, 32))) == ["normal"]


def test_tasks_come_in_any_order_and_inform_each_other():
    net = network("R18V1", **{"MTL.TASKS": ["normal", "seg"], "MODEL.SHORTCUT": False})
    outputs = net(255 * torch.rand(2, 3, 64, 64))
    assert [(k, v.shape[1]) for k, v in outputs.items()] == [("normal", 3), ("seg", 40)]
    assert count(net.shortcuts) == 0
    outputs["seg"].square().mean().backward()
    assert next(net.branch("normal").trunk.parameters()).grad.abs().sum() > 0


def test_v3_plus_reads_the_first_residual_layer_before_fusion():
    net, seen = network("R18V3P"), {}
    branch = net.branch("seg")
    branch.trunk.stages[1].register_forward_hook(lambda _, __, y: seen.update(stage=y))
    branch.head.detail.register_forward_pre_hook(lambda _, x: seen.update(head=x[0]))
    net(torch.rand(1, 3, 32, 32))
    assert seen["head"] is seen["stage"]


@pytest.mark.parametrize("name", ["Mini", "R18V1", "R18V3P"])
def test_a_branch_called_alone_is_a_network_of_one_task(name):
    branch, image = build_branch(name, 5).eval(), 255 * torch.rand(1, 3, 41, 57)
    torch.testing.assert_close(branch(image), UNITENet({"a": branch}).eval()(image)["a"])
