"""Muon, against a singular value decomposition and against torch's optimisers."""

import pytest
import torch
from torch import nn

from unite.building import build
from unite.building.resolve import resolve
from unite.settings.layers import Layer
from unite.training.muon import Muon, orthogonalised
from unite.training.optimiser import make_optimiser


def random(*shape, seed=0):
    return torch.randn(shape, generator=torch.Generator().manual_seed(seed))


@pytest.mark.parametrize("shape", [(8, 40), (40, 8)])
@pytest.mark.parametrize("scale", [1e-6, 1e3])
def test_an_update_keeps_the_singular_vectors_and_evens_out_their_values(shape, scale):
    left, _, right = torch.linalg.svd(random(*shape).double(), full_matrices=False)
    matrix = left @ torch.logspace(0, -2, 8).double().diag() @ right
    values = left.T @ orthogonalised(scale * matrix.float()).double() @ right.T
    torch.testing.assert_close(values, values.diag().diag(), atol=1e-3, rtol=0)
    assert 0.65 < values.diag().min() <= values.diag().max() < 1.25


def moved_by(make, shape, flat=False):
    """Return how far four steps move a weight."""
    start = random(*shape)
    weight = nn.Parameter((start.flatten(1) if flat else start).clone())
    optimiser = make(weight)
    for step in range(1, 5):
        weight.grad = random(*shape, seed=step).reshape(weight.shape)
        optimiser.step()
    return weight.detach().reshape(shape) - start


def ours(weight, matrices, decay):
    return Muon([{"params": [weight], "lr": 0.1, "weight_decay": decay, "matrices": matrices}], 0.9)


def test_what_is_no_matrix_takes_adamws_steps():
    torch.testing.assert_close(
        moved_by(lambda weight: ours(weight, False, 0.3), (5, 3)),
        moved_by(lambda weight: torch.optim.AdamW([weight], 0.1, weight_decay=0.3), (5, 3)),
    )


@pytest.mark.skipif(not hasattr(torch.optim, "Muon"), reason="needs torch's Muon")
def test_a_conv_takes_the_steps_of_torchs_muon():
    def theirs(weight):  # whose updates have a root mean square of 0.2, and are in bfloat16
        options = {"momentum": 0.9, "nesterov": False, "adjust_lr_fn": "match_rms_adamw"}
        return torch.optim.Muon([weight], 0.15, weight_decay=0.2, **options)

    expected = moved_by(theirs, (8, 4, 3, 3), flat=True)
    actual = moved_by(lambda weight: ours(weight, True, 0.3), (8, 4, 3, 3))
    assert (actual - expected).norm() < 0.03 * expected.norm()


def test_a_matrix_whose_gradient_is_zero_stays():
    weight = nn.Parameter(random(4, 6))
    weight.grad = torch.zeros(4, 6)
    ours(weight, True, 0).step()
    assert torch.equal(weight, random(4, 6))


def test_only_the_hidden_convs_that_mix_channels_are_matrices():
    settings = {"MTL.BACKBONE_TYPE": "Mini", "MODEL.HEAD": "detail", "MODEL.FROZEN_STAGES": -1}
    cfg = resolve([Layer(settings | {"OPTIMIZER": "Muon", "MTL.TASKS": "seg"}, "test")])
    net = build.network(cfg)
    groups = make_optimiser(cfg, net).param_groups
    assert sum(len(g["params"]) for g in groups) == sum(p.requires_grad for p in net.parameters())
    hidden = {
        conv.weight
        for conv in net.modules()
        if isinstance(conv, nn.Conv2d) and conv.groups == 1 and conv.weight.requires_grad
    } - {net.branch("seg").head.output.weight}
    assert {p for group in groups if group["matrices"] for p in group["params"]} == hidden
