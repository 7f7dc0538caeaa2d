"""Every fusion and weighting, through the commands."""

import numpy as np
import pytest
import torch

from tests.support.commands import (
    CONST,
    TINY,
    assert_same_weights,
    figures,
    history,
    metrics,
    refusal,
    rewound,
    sets,
    unite,
    variant,
    weights,
)
from unite.data.synthetic.rooms import Rooms, render
from unite.modules.fusion.table import FUSIONS
from unite.tasks import WEIGHTINGS

ALTERNATIVES = [("MODEL.FUSION", name) for name in FUSIONS]
ALTERNATIVES += [("MTL.WEIGHTING", name) for name in WEIGHTINGS if name != "fixed"]


def learn(folder, batches, settings):
    small = {"INPUT_SHORT_SIDE": 33, "TRAIN.OUTPUT_SIZE": [33, 44], "ROOMS.SIZE": [33, 44]}
    small |= {"MTL.BACKBONE_TYPE": "Mini", "ROOMS.N_VAL": 32, "ROOMS.N_TRAIN": 80, "BASE_LR": 0.01}
    experiment = variant(folder, "{epochs: 1}", "{epochs: 99}")
    unite(
        "train", experiment, "--out", folder / "run", "--batches", batches, *sets(small | settings)
    )
    return metrics(folder / "run")


@pytest.mark.parametrize(("key", "name"), ALTERNATIVES)
@pytest.mark.slow(
    "MTL.WEIGHTING",
    "MODEL.FUSION-none",
    "MODEL.FUSION-cross-stitch",
    "MODEL.FUSION-nddr",
    "MODEL.FUSION-shared",
)
def test_it_learns_rooms(tmp_path, key, name):
    """The best constants on these labels score below 10 mIoU and above 50°."""
    scores = learn(tmp_path, 80, {key: name})
    assert scores["mIoU"] > 30
    assert scores["mean"] < 40
    again = figures(unite("evaluate", tmp_path / "run", "--json").stdout)
    assert again == pytest.approx(scores, abs=0.02)


def test_it_learns_depth(tmp_path):
    depths = [render(Rooms("val", 32, (33, 44)).scene(i), (33, 44))["depth"] for i in range(32)]
    scores = learn(tmp_path, 250, {"MTL.TASKS": "depth", "ROOMS.N_TRAIN": 500})
    assert scores["depth_rmse"] < 0.9 * np.std(depths)  # the best constant's


@pytest.mark.parametrize("name", ["uncertainty", "dwa"])
@pytest.mark.slow("dwa")
def test_a_weightings_state_resumes_exactly(tmp_path, name):
    """From the middle of an epoch and of an update."""
    extra = "min_checkpoint_period: {batches: 7}\noptimizations: {aggregation_frequency: 2}"
    experiment = variant(tmp_path, "min_checkpoint_period: {epochs: 1}", extra)
    options = ["--epochs", 4, *TINY, "--set", f"MTL.WEIGHTING={name}"]
    run = rewound(experiment, tmp_path, 7, *options)
    assert "from step 7" in unite("train", experiment, "--out", run, "--resume").stderr
    assert_same_weights(run, tmp_path / "whole")
    assert history(run) == history(tmp_path / "whole")
    assert abs(history(run)[-2]["seg_weight"] - 1) > 1e-4


def test_clipping_bounds_the_update(tmp_path):
    plain = {"SCHEDULER": "Step", "WEIGHT_DECAY": 0, "MAX_GRAD_NORM": 0.01}
    for rate in (0, 1):
        options = ["--batches", 1, *TINY, *sets(plain | {"BASE_LR": rate})]
        unite("train", CONST, "--out", tmp_path / str(rate), *options)
    before, after = weights(tmp_path / "0"), weights(tmp_path / "1")
    change = [(after[k] - v).flatten() for k, v in before.items() if k.endswith(("weight", "bias"))]
    assert torch.cat(change).norm().item() == pytest.approx(0.01, rel=0.01)


def test_one_trunk_cannot_start_from_two(tmp_path):
    two = sets({"MODEL.FUSION": "shared", "MTL.WEIGHT_PER_TASK": "[random, imagenet]"})
    assert "Give one entry for all" in refusal("train", CONST, "--out", tmp_path, *two)
