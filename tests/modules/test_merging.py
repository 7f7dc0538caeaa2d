"""Merged patches: against timm on repeated tokens, exact groups, and continuity."""

import copy
from itertools import pairwise

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from unite.modules.trunks.dinov2 import DINOv2
from unite.modules.trunks.frozen_blocks import FrozenBlocks
from unite.modules.trunks.merging import biased_blocks, group_shares, run_merged


def blocks():
    torch.manual_seed(0)
    made = DINOv2(128, 8, 8).stages[1].blocks
    for block in made:
        torch.nn.init.uniform_(block.ls1.gamma, 0.5, 2)
        torch.nn.init.normal_(block.attn.qkv.weight, std=0.15)
    return made


@given(st.integers(1, 9), st.integers(1, 9), st.integers(0, 99))
def test_each_patch_is_shared_out_whole_whatever_the_batch(height, width, seed):
    x = torch.randn(2, 8, height, width, generator=torch.Generator().manual_seed(seed)).double()
    shares = group_shares(x)
    assert shares.shape == (2, height * width, height * width // 2 + 1)
    torch.testing.assert_close(shares.sum(2), torch.ones(2, height * width).double())
    torch.testing.assert_close(group_shares(x[1:]), shares[1:])


def test_a_wall_shares_groups_and_each_thing_before_it_keeps_its_own():
    torch.manual_seed(0)
    x = 0.05 * torch.randn(1, 64, 6, 8) + torch.randn(64, 1, 1)
    things = torch.randperm(48)[:15]
    x.flatten(2)[0, :, things] = torch.randn(64, 15)
    shares = group_shares(x)[0]
    assert (shares[things].amax(1) > 0.999).all()
    assert (shares.sum(0)[shares[things].argmax(1)] < 1.001).all()


def test_a_flat_map_gives_finite_tokens():
    tokens = torch.ones(1, 13, 4)
    shares = group_shares(tokens[:, 1:].mT.unflatten(2, (3, 4)))
    found = run_merged(lambda x, bias: x + 1 + 0 * bias[..., None], tokens, shares)
    torch.testing.assert_close(found, tokens + 1)


def test_nothing_jumps_where_a_patch_changes_its_group():
    torch.manual_seed(0)
    start, end = torch.randn(2, 1, 4, 3, 4).double()

    def at(way):
        x = start.lerp(end, way[:, None, None, None])
        tokens = x.flatten(2).mT

        def attending(means, bias):
            return (means @ means.mT + bias[:, None]).softmax(2) @ means

        return run_merged(attending, tokens, shares := group_shares(x)), shares.argmax(2)

    outputs, groups = at(ways := torch.linspace(0, 1, 201).double())
    changing = [i for i, (a, b) in enumerate(pairwise(groups)) if not torch.equal(a, b)]
    assert len(changing) > 10
    for index in changing:  # close in on the steepest place: a jump would keep its height
        near = ways[index : index + 2]
        for _ in range(6):
            outputs, _ = at(near := torch.linspace(*near.tolist(), 21, dtype=torch.float64))
            step, place = outputs.diff(dim=0).abs().amax((1, 2)).max(0)
            near = near[place : place + 2]
        assert step < 1e-4


@torch.no_grad()
def test_a_bias_of_log_n_is_a_token_that_is_there_n_times():
    made, x, counts = blocks(), torch.randn(2, 5, 128), torch.tensor([1, 3, 1, 7, 2])
    repeated = copy.deepcopy(made).double()(x.double().repeat_interleave(counts, 1))
    expected, bias = repeated[:, counts.cumsum(0) - 1].float(), counts.log().expand(2, -1)
    assert (made(x) - expected).norm() > 0.1 * expected.norm()
    torch.testing.assert_close(biased_blocks(made, x, bias), expected, rtol=0, atol=1e-4)
    for attention, within in ((torch.float32, 1e-5), (torch.bfloat16, 0.03)):
        found = FrozenBlocks(made, torch.float32, attention)(x, bias)
        assert (found - expected).norm() < within * expected.norm()


@torch.no_grad()
def test_a_patch_keeps_what_sets_it_apart_from_its_group():
    tokens = torch.tensor([[9.0], [1], [3], [10]])[None]
    shares = torch.tensor([[1.0, 0], [1, 0], [0, 1]])[None]
    found = run_merged(lambda means, bias: 2 * means, tokens, shares)
    assert found.flatten().tolist() == pytest.approx([18, 3, 5, 20], abs=2e-3)


def test_every_weight_of_a_merging_trunk_learns():
    trunk, flow = DINOv2(64, 8, 8, merges=True), (torch.randn(2, 3, 42, 56),)
    for index in range(4):
        flow = trunk.run_stage(index, *flow)
    (flow[0] * torch.randn(2, 64, 3, 4)).sum().backward()
    assert all(0 < weight.grad.norm() < torch.inf for weight in trunk.parameters())
