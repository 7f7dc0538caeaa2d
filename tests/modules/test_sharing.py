"""Shared and frozen stages, and adapters."""

import copy

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from tests.support.commands import CONST, TINY, sets, unite, weights
from tests.support.models import as_if_trained, network
from unite.modules import UNITENet, build_branch
from unite.modules.fusion.table import FUSIONS, NoFusion
from unite.training.starting_weights import StartingWeights
from unite.utils.errors import UserError


def counting_calls(stages):
    calls = []
    for stage in set(stages):
        stage.register_forward_hook(lambda *_: calls.append(1))
    return calls


@given(
    shared=st.integers(-1, 5),
    frozen=st.integers(-1, 5),
    fusion=st.sampled_from(list(FUSIONS)),
    tasks=st.sampled_from([["seg"], ["seg", "normal"], ["depth", "seg", "normal"]]),
    n_adapters=st.sampled_from([0, 2, 3]),
)
def test_any_split_runs_each_stage_once_and_trains_all_that_is_not_frozen(
    shared, frozen, fusion, tasks, n_adapters
):
    model = {"SHARED_STAGES": shared, "FROZEN_STAGES": frozen, "FUSION": fusion}
    net = network("Mini", MODEL=model | {"N_ADAPTERS": n_adapters}, **{"MTL.TASKS": tasks})
    frozen, common = frozen % 6, max(shared % 6, frozen % 6)
    columns = 1 if fusion == "shared" else len(tasks)
    calls = counting_calls(s for branch in net.branches.values() for s in branch.trunk.stages)
    before = copy.deepcopy(net.first_trunk().stages[:frozen].state_dict())

    outputs = net.train()(255 * torch.rand(2, 3, 40, 33))
    sum(output.square().mean() for output in outputs.values()).backward()

    assert len(calls) == common + columns * (5 - common)
    own = 5 - common if common < 5 else n_adapters or 5
    assert len(net.fusions) == (own if len(tasks) > 1 and FUSIONS[fusion] != NoFusion else 0)
    adapters = {branch.adapters for branch in net.branches.values()} - {None}
    assert len(adapters) == (columns if common == 5 else 0)
    fixed = set(net.first_trunk().stages[:frozen].parameters())
    assert all((p.grad is None) == (p in fixed) for p in net.parameters())
    after = net.first_trunk().stages[:frozen].state_dict()
    torch.testing.assert_close(after, before, rtol=0, atol=0)  # the norms' statistics too
    grouped = [p for group in net.parameter_groups().values() for p in group]
    assert sorted(map(id, grouped)) == sorted(map(id, net.parameters()))


@pytest.mark.parametrize("backbone", ["Mini", "R18V3P", "DINOv2S"])
@torch.no_grad()
def test_sharing_stages_equals_giving_each_task_a_copy_of_them(backbone):
    apart = network(backbone, **{"MODEL.FUSION": "none"}).eval()
    image = 255 * torch.rand(2, 3, 45, 61)
    for key, count in (("SHARED_STAGES", 1), ("FROZEN_STAGES", 3)):
        net = as_if_trained(network(backbone, MODEL={"FUSION": "none", key: count}))
        apart.load_state_dict(net.state_dict())
        torch.testing.assert_close(net(image), apart(image))


@torch.no_grad()
def test_adapters_follow_their_formula():
    model = {"FROZEN_STAGES": -1, "N_ADAPTERS": 3, "FUSION": "nddr", "SHORTCUT": False}
    net = as_if_trained(
        network("Mini", MODEL=model | {"OUTPUT_STRIDE": 16, "FIT_INPUT": False}).double()
    )
    image = 255 * torch.rand(2, 3, 64, 48, dtype=torch.float64)
    branches, x = list(net.branches.values()), net.first_trunk().scale_input(image)
    maps, unfused = None, []
    for index, stage in enumerate(net.first_trunk().stages, start=-2):
        x = stage(x)
        if index >= 0:
            z = (x - x.mean(1, True)) / (x.var(1, correction=0, keepdim=True) + 1e-6).sqrt()
            adapters = [branch.adapters.stages[-1 - index] for branch in branches]
            own = [adapter.reduce(z) for adapter in adapters]
            for y, before in zip(own, maps or (), strict=False):
                y += before if before.shape == y.shape else torch.nn.AvgPool2d(2)(before)
            unfused.append([y + a.mix(a.spread(y)) for a, y in zip(adapters, own, strict=True)])
            maps = net.fusions[index](unfused[-1])
    expected = [b.head(maps[i], {1: unfused[1][i]}, image) for i, b in enumerate(branches)]
    torch.testing.assert_close(list(net.head_outputs(image).values()), expected)


def test_only_what_the_rest_reads_is_kept():
    def shapes(backbone, **model):
        features = network(backbone, MODEL=model | {"FIT_INPUT": False}).frozen_features(
            torch.rand(1, 3, 56, 56)
        )
        return [tuple(part.shape[1:]) for part in features]

    assert shapes("R18V3", FROZEN_STAGES=4) == [(256, 7, 7)]
    assert shapes("R18V3P", FROZEN_STAGES=4) == [(64, 14, 14), (256, 7, 7)]
    assert shapes("R18V3P", FROZEN_STAGES=5, N_ADAPTERS=2) == [(256, 7, 7), (512, 7, 7)]
    assert shapes("DINOv2S", FROZEN_STAGES=3) == [(384, 4, 4), (1, 384)]


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"MODEL.FROZEN_STAGES": 6}, "FROZEN_STAGES is 6, but Mini has 5 stages"),
        ({"MODEL.SHARED_STAGES": 6}, "SHARED_STAGES is 6"),
        ({"MODEL.N_ADAPTERS": 1}, "Give 2 to 5"),
        ({"MODEL.SHARED_STAGES": 1, "MTL.WEIGHT_PER_TASK": ["a", "b"]}, "one entry for all"),
        ({"CACHE.ENABLED": True, "TRAIN.VIEWS": 2}, "MODEL.FROZEN_STAGES is 0"),
        ({"CACHE.ENABLED": True, "MODEL.FROZEN_STAGES": 2}, "TRAIN.VIEWS is 0"),
    ],
)
def test_mistakes(settings, message):
    with pytest.raises(UserError, match=message):
        network("Mini", **settings)


def test_stages_that_are_a_tasks_own_cannot_be_frozen():
    with pytest.raises(ValueError, match="up to 0 frozen stages"):
        UNITENet({task: build_branch("Mini", 2) for task in "ab"}, frozen_stages=1)


def test_shared_stages_cannot_start_from_a_run_whose_tasks_had_their_own(tiny_run):
    net = network("Mini", DATASET_NAME="rooms", **{"MODEL.FROZEN_STAGES": 2})
    with pytest.raises(UserError, match="each task's own"):
        StartingWeights(dict.fromkeys(net.branches, str(tiny_run)), "Mini").load_into(net)


def test_a_runs_adapters_keep_their_stages_and_their_tasks(tmp_path):
    frozen = {"MODEL.FROZEN_STAGES": -1, "MODEL.ADAPTER_WIDTH": 16}
    unite("train", CONST, "--out", tmp_path, "--batches", 1, *TINY, *sets(frozen))
    start = StartingWeights(dict.fromkeys(["seg", "normal"], str(tmp_path)), "Mini")
    net = network("Mini", DATASET_NAME="rooms", **frozen, **{"MODEL.N_ADAPTERS": 2})
    start.load_into(net)
    saved = weights(tmp_path)
    assert all(torch.equal(v, saved[k]) for k, v in net.state_dict().items() if "adapters" in k)
    with pytest.raises(UserError, match="each task's own"):
        start.load_into(
            network("Mini", DATASET_NAME="rooms", **frozen, **{"MODEL.FUSION": "shared"})
        )
