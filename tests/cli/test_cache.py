"""Training on frozen stages, with the feature cache."""

import re
import shutil
import subprocess
import time

import numpy as np
import pytest
from PIL import Image

from tests.support.commands import (
    BIN,
    CONST,
    ROOT,
    TINY,
    assert_same_update,
    assert_same_weights,
    figures,
    history,
    metrics,
    refusal,
    rewound,
    sets,
    unite,
)
from tests.support.datasets import write_folder
from unite.modules import UNITENet
from unite.training import feature_cache

FROZEN = [*TINY, *sets({"MODEL.FROZEN_STAGES": -1, "TRAIN.VIEWS": 2, "MODEL.ADAPTER_WIDTH": 16})]


def cached(folder):
    return [*FROZEN, *sets({"CACHE.ENABLED": True, "CACHE.DIR": folder / "cache"})]


def entries(folder):
    return set(folder.glob("cache/*/??/*.safetensors"))


def test_cached_and_uncached_runs_agree_and_the_size_is_stated(tmp_path, monkeypatch):
    def train(name, *options):
        more = sets({"INFERENCE.MIRROR": True, "ADAPTER_FACTOR": 1})
        return unite("train", CONST, "--out", tmp_path / name, "--epochs", 3, *more, *options)

    log = train("cached", *cached(tmp_path)).stderr
    train("plain", *FROZEN)
    train("start", *FROZEN, "--set", "BASE_LR=0")
    monkeypatch.setattr(feature_cache, "_compact", lambda x: x)  # rounding is all that differs
    train("unrounded", *cached(tmp_path / "float32"))
    assert_same_update(tmp_path / "unrounded", tmp_path / "plain", tmp_path / "start")
    losses = [metrics(tmp_path / name)["validation_loss"] for name in ("cached", "plain")]
    assert losses[0] == pytest.approx(losses[1], rel=2e-3)

    assert len(entries(tmp_path)) == 2 * (6 + 5)
    stated = float(re.search(r"take about ([\d.]+) MB", log)[1])
    assert stated == pytest.approx(sum(p.stat().st_size for p in entries(tmp_path)) / 1e6, rel=0.2)
    assert log.index("take about") < log.index("step 3")


def test_a_run_resumes_exactly_and_predicts_without_its_cache(tmp_path):
    run = rewound(CONST, tmp_path, 3, "--epochs", 3, *cached(tmp_path))
    shutil.rmtree(tmp_path / "cache")
    scores = figures(unite("evaluate", tmp_path / "whole", "--json").stdout)
    assert scores == pytest.approx(metrics(tmp_path / "whole"), abs=0.05)
    assert not (tmp_path / "cache").exists()

    unite("train", CONST, "--out", run, "--resume", "--set", f"CACHE.DIR={tmp_path / 'other'}")
    assert_same_weights(run, tmp_path / "whole")
    assert history(run) == history(tmp_path / "whole")


def test_two_slots_fill_one_cache_that_a_single_slot_then_finds_whole(tmp_path, monkeypatch, capfd):
    settings = sets({"TRAIN.FREEZE_BN": True, "SPEED.MEMORY_FORMAT": "channels_last"})
    options = ["--epochs", 2, *cached(tmp_path), *settings]
    unite("train", CONST, "--out", tmp_path / "two", "--slots", 2, *options)
    assert "UserWarning" not in capfd.readouterr().err
    assert len(filled := entries(tmp_path)) == 2 * 6 + 5

    calls, compute = [], UNITENet.frozen_features
    monkeypatch.setattr(UNITENet, "frozen_features", lambda *a: calls.append(1) or compute(*a))
    unite("train", CONST, "--out", tmp_path / "one", *options)
    assert (entries(tmp_path), len(calls)) == (filled, 2)  # the test pattern, and the size


@pytest.mark.slow
def test_a_killed_run_leaves_a_sound_cache_to_two_runs_at_once(tmp_path):
    options = ["--epochs", "1", "--set", "ROOMS.N_TRAIN=60"]

    def start(name):
        command = [BIN / "unite", "train", CONST, "--out", tmp_path / name, *cached(tmp_path)]
        return subprocess.Popen([*command, *options], stderr=subprocess.DEVNULL)

    killed = start("killed")
    while len(entries(tmp_path)) < 5 and killed.poll() is None:
        time.sleep(0.005)
    killed.kill()
    killed.wait()
    assert 5 <= len(entries(tmp_path)) < 60
    assert [process.wait() for process in [start("a"), start("b")]] == [0, 0]
    unite("train", CONST, "--out", tmp_path / "alone", *cached(tmp_path / "new"), *options)
    for name in "ab":
        assert_same_weights(tmp_path / name, tmp_path / "alone")


def test_a_cache_that_cannot_fit_or_be_made_is_refused_before_the_first_step(tmp_path, monkeypatch):
    (tmp_path / "cache").write_text("")
    command = ["train", CONST, "--out", tmp_path / "run", *cached(tmp_path)]
    assert "CACHE.DIR: Cannot write" in refusal(*command)
    (tmp_path / "cache").unlink()
    usage = shutil.disk_usage(tmp_path)._replace(free=1000)
    monkeypatch.setattr(shutil, "disk_usage", lambda _: usage)
    assert "Set CACHE.DIR to a larger disk" in refusal(*command)
    assert not (tmp_path / "run").exists()


def test_the_folder_recipe_trains_reports_and_predicts_with_dinov2(tmp_path):
    settings = {"DATASET_DIR": write_folder(tmp_path / "data"), "CACHE.DIR": tmp_path / "cache"}
    settings |= {"MTL.BACKBONE_TYPE": "DINOv2S", "MTL.WEIGHT_PER_TASK": "random"}
    settings |= {"INPUT_SHORT_SIDE": 42, "TRAIN.OUTPUT_SIZE": [42, 56], "MODEL.FUSION": "unite"}
    recipe, run = ROOT / "experiments/folder/dinov2.yaml", tmp_path / "run"
    unite("train", recipe, "--out", run, "--epochs", 2, *sets(settings))
    (saved,) = run.glob("checkpoints/*/state_dict.pth")
    assert saved.stat().st_size < 1.4 * 4 * 22.1e6  # the trunk once, and no optimiser state for it

    unite("report", run, "--out", tmp_path / "r.html")
    page = (tmp_path / "r.html").read_text(encoding="utf-8")
    assert "Stage 4, peak" in page
    assert "lr_adapter" in page
    Image.new("RGB", (75, 101), "grey").save(tmp_path / "photo.png")
    unite("predict", run, tmp_path / "photo.png", "--out", tmp_path / "out")
    assert np.load(tmp_path / "out/normal/photo.npy").shape == (101, 75, 3)
