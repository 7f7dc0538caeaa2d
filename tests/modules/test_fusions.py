"""The contract that every fusion meets, and the formulas of those without attention."""

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st

from tests.support.models import network
from unite.modules import CrossStitch, NDDRLayer, UNITELayer, UNITENet
from unite.modules.fusion.table import FUSIONS

TASKS = ["depth", "seg", "normal"]


def fused(fusion, **settings):
    return network("Mini", **{"MODEL.FUSION": fusion, "MTL.TASKS": TASKS, **settings})


@pytest.mark.parametrize("residual", [False, True])
@pytest.mark.parametrize("fusion", FUSIONS)
@pytest.mark.slow("R101", "R50V1", "R50V3-", "DINOv2LReg")
def test_contract(fusion, residual):
    net = fused(fusion, **{"MODEL.RESIDUAL": residual})
    grouped = [id(p) for group in net.parameter_groups().values() for p in group]
    assert sorted(grouped) == sorted(map(id, net.parameters()))
    outputs = net(255 * torch.rand(1, 3, 33, 47))
    assert [(k, v.shape) for k, v in outputs.items()] == [
        (task, (1, n, 33, 47)) for task, n in zip(TASKS, (1, 40, 3), strict=True)
    ]
    sum(output.square().mean() for output in outputs.values()).backward()
    assert all(p.grad is not None and p.grad.isfinite().all() for p in net.parameters())

    copy, images = fused(fusion, **{"MODEL.RESIDUAL": residual}), 255 * torch.rand(2, 3, 32, 32)
    copy.load_state_dict(net.state_dict())
    torch.testing.assert_close(copy.eval()(images), net.eval()(images), rtol=0, atol=0)
    maps = list(torch.randn(3, 2, 8, 5, 5))
    if residual and net.fusions:
        assert all(map(torch.equal, net.fusions[0](maps), maps))


@pytest.mark.parametrize(("fusion", "trunks"), [("none", 3), ("shared", 1)])
def test_without_layers_each_task_is_its_branch_alone(fusion, trunks):
    net, image, passes = fused(fusion).eval(), 255 * torch.rand(1, 3, 40, 33), []
    for trunk in {net.branch(task).trunk for task in TASKS}:
        trunk.stages[0].register_forward_hook(lambda *_: passes.append(1))
    outputs = net(image)
    assert len(passes) == trunks
    for task in TASKS:
        assert torch.equal(outputs[task], UNITENet({task: net.branch(task)})(image)[task])


@given(n=st.integers(2, 4), norm_first=st.booleans(), residual=st.booleans())
@torch.no_grad()
def test_nddrs_formula(n, norm_first, residual):
    layer = NDDRLayer(3, n, norm_first=norm_first, residual=residual).double()
    for parameter in layer.parameters():
        parameter.normal_()
    maps = torch.randn(n, 2, 3, 4, 5, dtype=torch.float64)
    for i, (y, mix) in enumerate(zip(layer(list(maps)), layer.mixes, strict=True)):
        order = [i, *(j for j in range(n) if j != i)]
        z = torch.einsum("otc,tbchw->bohw", mix.conv.weight.view(3, n, 3), maps[order])
        norm = {"weight": mix.norm.weight, "bias": mix.norm.bias, "training": True, "eps": 1e-3}
        if norm_first and not residual:
            expected = F.batch_norm(z, None, None, **norm).relu()
        else:
            expected = F.batch_norm(z.relu(), None, None, **norm) + residual * maps[i]
        torch.testing.assert_close(y, expected)


@given(n=st.integers(2, 4))
@torch.no_grad()
def test_cross_stitchs_formula(n):
    layer, maps = CrossStitch(3, n).double(), torch.randn(n, 2, 3, 4, 5, dtype=torch.float64)
    start = 0.9 * maps + 0.1 * (maps.sum(0) - maps) / (n - 1)
    torch.testing.assert_close(torch.stack(layer(list(maps))), start)
    expected = torch.einsum("ijc,jbchw->ibchw", layer.weight.normal_(), maps)
    torch.testing.assert_close(torch.stack(layer(list(maps))), expected)


@pytest.mark.parametrize("kind", [CrossStitch, NDDRLayer, UNITELayer])
def test_mixing_weights_are_in_the_tasks_order(kind):
    weights = kind(4, 3, init_weights=[0.5, 0.3, 0.2]).mixing_weights()
    torch.testing.assert_close(weights, 2 * torch.tensor([[0.5, 0.3, 0.2]] * 3))


def test_attention_is_shown_where_it_goes():
    layer, maps = UNITELayer(1, 2, 2, similarity="bilinear"), torch.ones(2, 1, 1, 4, 4)
    maps[0, ..., :2, 2:] = 99  # every patch of task 1 finds this one of task 0 the most alike
    attended = layer.attended(list(maps))
    torch.testing.assert_close(attended[0, 1][0], 4.0 * (maps[0, 0, 0] == 99))
    torch.testing.assert_close(attended[1, 0][0], torch.ones(4, 4))
