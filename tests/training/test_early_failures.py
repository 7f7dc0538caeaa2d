"""What would cost a run its model, or leave a part untrained, stops it at once."""

import itertools

import numpy as np
import pytest
import torch
from torch import nn

from tests.support.commands import CONST, TINY, figures, metrics, refusal, sets, unite, variant
from tests.support.datasets import save, settings, write_folder
from tests.support.models import network
from unite.modules.backbones import HEADS
from unite.modules.fusion.table import FUSIONS
from unite.plugins import FusionLayer, Option, Task, register
from unite.training.updates import refuse_missing_gradients

pytestmark = pytest.mark.usefixtures("no_plugins")


class Flawed(FusionLayer):
    options = (Option("FLAW", ""),)

    def __init__(self, channels, n_tasks, flaw):
        super().__init__()
        self.flaw, self.gain = flaw, nn.Parameter(torch.ones(1))
        self.noise = torch.rand(channels, 1, 1) if flaw == "unsaved" else 1

    def get_extra_state(self):
        return np.ones(1) if self.flaw == "numpy" else 1

    def set_extra_state(self, state):
        pass

    def forward(self, maps):
        return [x * self.noise * (1 if self.flaw == "unused" else self.gain) for x in maps]


@pytest.mark.parametrize(
    "model", [{"MTL.BACKBONE_TYPE": "timm:test_resnet"}, {"MODEL.FUSION": "flawed"}]
)
def test_a_model_with_foreign_code_and_more_inputs_saves_and_opens(tmp_path, model):
    register("flawed")(Flawed)
    chosen = settings(write_folder(tmp_path / "data"), tasks=["seg", "normal"]) | model
    chosen |= {"INPUT_BANDS": "[depth]", "MODEL.HEAD": "detail"}
    unite("train", CONST, "--out", run := tmp_path / "run", "--batches", 1, *TINY, *sets(chosen))
    assert figures(unite("evaluate", run, "--json").stdout) == pytest.approx(metrics(run), abs=0.05)


@pytest.mark.parametrize(
    ("flaw", "message"),
    [
        ("unused", "fusions.0.gain and 4 more parameters got no gradient in the first step"),
        ("unsaved", "checkpoints would not open: the reloaded model's seg differs"),
        ("numpy", "checkpoints would not open: the state or the scores of flawed hold more"),
    ],
)
def test_a_flawed_layer_is_refused_before_any_update(tmp_path, monkeypatch, flaw, message):
    register("flawed")(Flawed)
    monkeypatch.setattr(torch.optim.SGD, "step", lambda *_: pytest.fail("it has trained"))
    chosen = sets({"MODEL.FUSION": "flawed", "OPTIONS.flawed.FLAW": flaw})
    assert message in refusal("train", CONST, "--out", tmp_path / "run", *TINY, *chosen)


def test_a_task_that_cannot_be_scored_fails_before_any_update(tmp_path, monkeypatch):
    @register("glow")
    class Glow(Task):
        n_outputs = 1

        def pixel_losses(self, output, label):
            return (output[:, 0] - label).abs()

        def predict(self, output):
            raise NotImplementedError("to do")

    for mask in (data := write_folder(tmp_path / "data")).glob("*/seg/*"):
        save(mask.parents[1] / "glow" / mask.name, np.zeros((40, 48), "B"))
    monkeypatch.setattr(torch.optim.SGD, "step", lambda *_: pytest.fail("it has trained"))
    chosen = sets(settings(data, tasks=["glow"]))
    with pytest.raises(NotImplementedError, match="to do"):
        unite("train", CONST, "--out", tmp_path / "run", *TINY, *chosen)


def test_low_rank_updates_with_no_linear_layer_are_refused(tmp_path):
    chosen = {
        "MTL.BACKBONE_TYPE": "timm:efficientvit_b0",
        "MODEL.LORA_RANK": 2,
        "MTL.TASKS": "[seg]",
    }
    train = ["train", CONST, "--out", tmp_path / "run", *TINY, *sets(chosen)]
    assert "no linear layer to update" in refusal(*train)


def test_a_first_batch_with_no_labels_for_a_task_trains_with_accumulation(tmp_path):
    for mask in (data := write_folder(tmp_path / "data")).glob("train/normal/*"):
        save(mask, np.full((40, 48, 3), 255, "B"))
    accumulating = "optimizations: {aggregation_frequency: 2}\nsearcher:"
    chosen = settings(data) | {"MTL.WEIGHTING": "geometric", "MTL.LOSS_FACTORS": "[1, 1, 0]"}
    experiment, run = variant(tmp_path, "searcher:", accumulating), tmp_path / "run"
    unite("train", experiment, "--out", run, "--batches", 2, *TINY, *sets(chosen))
    assert metrics(run)["mIoU"] > 0


@pytest.mark.parametrize(
    ("fusion", "head", "sharing"),
    list(
        zip(
            itertools.cycle(FUSIONS),
            itertools.cycle([*HEADS, ""]),
            5
            * [
                {},
                {"SHARED_STAGES": 2},
                {"FROZEN_STAGES": 3},
                {"FROZEN_STAGES": -1, "N_ADAPTERS": 2},
            ],
        )
    ),
)
def test_every_parameter_of_the_shipped_parts_gets_a_gradient(fusion, head, sharing):
    net = network("Mini", MODEL={"FUSION": fusion} | ({"HEAD": head} if head else {}) | sharing)
    sum(y.sum() for y in net(255 * torch.rand(2, 3, 33, 33), coarse=True).values()).backward()
    refuse_missing_gradients(net)
