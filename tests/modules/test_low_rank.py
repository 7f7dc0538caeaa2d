import copy

import pytest
import timm
import torch

import unite
from tests.support.commands import CONST, TINY_SETTINGS
from tests.support.models import network
from unite.modules.trunks.low_rank import LowRankLinear, merge_low_rank, train_low_rank_only
from unite.modules.weights import load_trunk
from unite.storage.checkpoint import read_checkpoint
from unite.storage.selection import find_checkpoint

A_BLOCK = 4 * 384 * ((1 + 3) + (1 + 1) + (1 + 4) + (4 + 1))  # parameters, at a rank of 4


@pytest.mark.parametrize(("shared", "n_blocks"), [(0, 2 * 6), (3, 3 + 2 * 3), (-1, 6)])
def test_only_the_updates_train_for_each_task_or_shared(shared, n_blocks):
    own = {"MODEL.LORA_RANK": 4, "MODEL.FROZEN_STAGES": 2, "MODEL.SHARED_STAGES": shared}
    with torch.device("meta"):
        trunks = network("DINOv2S", **own).parameter_groups()["trunk"]
    assert sum(p.numel() for p in trunks if p.requires_grad) == n_blocks * A_BLOCK


@torch.no_grad()
def test_it_starts_as_the_pretrained_trunk_and_merges_into_one():
    alone, image = (
        {"MTL.TASKS": ["depth"], "MODEL.FROZEN_STAGES": 3},
        torch.rand(1, 3, 42, 56) * 255,
    )
    plain = network("DINOv2S", **alone).eval()
    net = network("DINOv2S", **alone, **{"MODEL.LORA_RANK": 4}).eval()
    load_trunk(net.first_trunk(), plain.first_trunk().state_dict(), "plain")
    net.branch("depth").head.load_state_dict(plain.branch("depth").head.state_dict())
    assert torch.equal(net(image)["depth"], start := plain(image)["depth"])

    for layer in (m for m in net.modules() if isinstance(m, LowRankLinear)):
        layer.lora_up.normal_(0, 0.1)
    merge_low_rank(merged := copy.deepcopy(net))
    load_trunk(plain.first_trunk(), net.first_trunk().state_dict(), "net")
    torch.testing.assert_close(plain.state_dict(), merged.state_dict())
    assert not torch.allclose(net(image)["depth"], start, atol=1e-3)
    torch.testing.assert_close(plain(image)["depth"], net(image)["depth"], atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("reads_weights", [True, False])
def test_swinv2_trains_qkv_whether_it_calls_that_layer_or_reads_its_weight(reads_weights):
    attention = timm.models.swin_transformer_v2.WindowAttention(
        8, (2, 2), num_heads=2, qkv_bias_separate=not reads_weights
    ).double()
    plain, x = copy.deepcopy(attention), torch.randn(3, 4, 8).double()
    train_low_rank_only(attention, 2)
    qkv = attention.double().qkv
    qkv.lora_up.data.normal_()
    plain.qkv.weight.data += (qkv.lora_up @ qkv.lora_down).detach()
    torch.testing.assert_close(attention(x), plain(x))
    for module in (attention, plain):
        module(x).square().sum().backward()
    torch.testing.assert_close(qkv.lora_up.grad, plain.qkv.weight.grad @ qkv.lora_down.T)


def test_a_run_learns_them_and_scores_alike_once_they_are_merged(tmp_path):
    own = TINY_SETTINGS | {"MTL.TASKS": ["seg"], "MODEL.LORA_RANK": 2, "MODEL.FROZEN_STAGES": 3}
    own |= {"MTL.BACKBONE_TYPE": "DINOv2SReg", "MTL.WEIGHT_PER_TASK": "random", "BASE_LR": 0.1}
    run = unite.train(CONST, tmp_path / "run", settings=own, batches=3, batch_size=2)
    weights = read_checkpoint(find_checkpoint(run.path)).weights
    assert [bool(w.any()) for key, w in weights.items() if key.endswith("lora_up")] == [True] * 12
    assert unite.evaluate(run)["seg_loss"] == pytest.approx(run.metrics["seg_loss"], rel=1e-4)
