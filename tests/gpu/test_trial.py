"""Whole trials on the device."""

import json
import os
import subprocess
import sys

import pytest
import torch

from tests.support.commands import CONST, ROOT, history, metrics, rewound, sets, unite, variant
from tests.support.device import CHOSEN, DEVICE, ON_GPU
from unite.model_def import UNITETrial

pytestmark = pytest.mark.skipif(not CHOSEN, reason="make gpu-check runs these")

# A CPU is slow in float16, so as a stand-in it gets a small model and small images.
STAND_IN = {"MTL.BACKBONE_TYPE": "Mini", "INPUT_SHORT_SIDE": 33, "TRAIN.OUTPUT_SIZE": [33, 41]}
SMALL = [] if ON_GPU else sets(STAND_IN | {"ROOMS.SIZE": [49, 65], "ROOMS.N_VAL": 16})


def scored_on_the_cpu(run):
    command = [sys.executable, "-m", "unite", "evaluate", run, "--json"]
    command.append("--set=SPEED.PRECISION=auto")
    hidden = os.environ | {"CUDA_VISIBLE_DEVICES": ""}
    return json.loads(subprocess.check_output(command, cwd=ROOT, env=hidden))


@pytest.mark.parametrize(
    "settings",
    [{}, {"SPEED.PRECISION": "float16", "OPTIMIZER": "SGD", "BASE_LR": 0.02}],
    ids=["auto-AdamW", "float16-SGD"],
)
def test_a_trial_learns_resumes_and_opens_on_a_cpu(tmp_path, settings):
    experiment = variant(tmp_path, "n_workers: 0", f"n_workers: {min(os.cpu_count(), 4)}")
    run = rewound(experiment, tmp_path, 80, "--epochs", 2, *SMALL, *sets(settings))
    assert f"on {DEVICE.type}" in unite("train", experiment, "--out", run, "--resume").stderr
    assert [e["step"] for e in history(run)] == [e["step"] for e in history(tmp_path / "whole")]
    assert metrics(run)["mIoU"] > 20  # one class for all pixels scores under 10
    assert metrics(run)["mean"] == pytest.approx(metrics(tmp_path / "whole")["mean"], abs=3)
    assert scored_on_the_cpu(run)["mIoU"] == pytest.approx(metrics(run)["mIoU"], abs=1)


def test_adapters_train_from_the_cache_and_predict(tmp_path):
    settings = {"MTL.BACKBONE_TYPE": "DINOv2S", "MODEL.FROZEN_STAGES": -1, "TRAIN.VIEWS": 1}
    settings |= {"CACHE.ENABLED": True, "CACHE.DIR": tmp_path / "cache", "ADAPTER_FACTOR": 1}
    settings |= {"ROOMS.N_TRAIN": 16, "ROOMS.N_VAL": 8}
    run = tmp_path / "run"
    unite("train", CONST, "--out", run, "--epochs", 4, *sets(settings))
    losses = [entry["loss"] for entry in history(run) if entry["kind"] == "training"]
    assert losses[-1] < 0.8 * losses[0]
    alone = scored_on_the_cpu(run)["validation_loss"]
    assert alone == pytest.approx(metrics(run)["validation_loss"], rel=0.05)
    unite("predict", run, run / "samples.png", "--out", tmp_path / "out")
    assert (tmp_path / "out/normal/samples.npy").is_file()


@pytest.mark.skipif(not ON_GPU, reason="needs a GPU")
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
    options = ["--epochs", 2, "--slots", 2, "--set", "TRAIN.SYNC_BN=true"]
    unite("train", CONST, "--out", tmp_path, *options)
    alone = json.loads(unite("evaluate", tmp_path, "--json").stdout)
    assert alone["mIoU"] == pytest.approx(metrics(tmp_path)["mIoU"], abs=1)
    assert alone["mIoU"] > 30
