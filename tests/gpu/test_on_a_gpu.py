"""What only a GPU can show. `make gpu-check` runs these."""

import copy
import json
import os
import subprocess

import pytest
import torch

from benchmarks.plain import PlainNet
from model_def import UNITETrial
from tests.support.commands import BIN, CONST, history, metrics, rewound, sets, unite, variant
from tests.support.models import as_if_trained, network
from utils.speed import Speed

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")


def test_the_fast_paths_equal_the_plain_formulation():
    net, device = as_if_trained(network("R50V3P").double()), torch.device("cuda")
    image, results = 255 * torch.rand(2, 3, 97, 129, dtype=torch.float64, device=device), []
    fast = Speed("float32", recompute=True).prepare(copy.deepcopy(net), device, training=True)
    for model in (fast, PlainNet(net).to(device)):
        outputs = model(image)
        sum(output.sin().mean() for output in outputs.values()).backward()
        results.append((outputs, {name: p.grad for name, p in model.named_parameters()}))
    torch.testing.assert_close(*results, rtol=1e-6, atol=1e-6)


@pytest.mark.parametrize("precision", ["auto", "float16"])
def test_a_real_trial_learns_resumes_and_opens_on_a_cpu(tmp_path, precision):
    experiment = variant(tmp_path, "n_workers: 0", "n_workers: 4")
    run = rewound(experiment, tmp_path, 80, "--epochs", 2, "--set", f"SPEED.PRECISION={precision}")
    assert "on cuda" in unite("train", experiment, "--out", run, "--resume").stderr
    assert [e["step"] for e in history(run)] == [e["step"] for e in history(tmp_path / "whole")]
    assert metrics(run)["mIoU"] > 40
    assert metrics(run)["mean"] == pytest.approx(metrics(tmp_path / "whole")["mean"], abs=3)
    command = [BIN / "unite", "evaluate", run, "--set", "SPEED.PRECISION=auto", "--json"]
    on_cpu = subprocess.check_output(command, env=os.environ | {"CUDA_VISIBLE_DEVICES": ""})
    assert json.loads(on_cpu)["mIoU"] == pytest.approx(metrics(run)["mIoU"], abs=1)


def test_no_step_waits_for_the_device(tmp_path, monkeypatch):
    train_batch = UNITETrial.train_batch

    def strict(self, batch, epoch_idx, batch_idx):
        torch.cuda.set_sync_debug_mode("error" if batch_idx > 2 else "default")
        try:
            return train_batch(self, batch, epoch_idx, batch_idx)
        finally:
            torch.cuda.set_sync_debug_mode("default")

    monkeypatch.setattr(UNITETrial, "train_batch", strict)
    more = {"MTL.WEIGHTING": "dwa", "MAX_GRAD_NORM": 1, "OPTIMIZER": "SGD"}
    unite("train", CONST, "--out", tmp_path, "--batches", 8, *sets(more))
    assert history(tmp_path)[-1]["step"] == 8


@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two GPUs")
def test_two_slots_with_synchronised_norms(tmp_path):
    unite(
        "train",
        CONST,
        "--out",
        tmp_path,
        "--epochs",
        2,
        "--slots",
        2,
        "--set",
        "TRAIN.SYNC_BN=true",
    )
    alone = json.loads(unite("evaluate", tmp_path, "--json").stdout)
    assert alone["mIoU"] == pytest.approx(metrics(tmp_path)["mIoU"], abs=1)
    assert alone["mIoU"] > 40
