import json
import subprocess
import sys

import pytest
import torch
from PIL import Image
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from tests.support.commands import (
    BIN,
    CONST,
    ROOT,
    TINY,
    history,
    metrics,
    offline_environment,
    refusal,
    sets,
    unite,
    variant,
    weights,
)
from tests.support.datasets import write_list_layout
from unite.cli.main import main
from unite.storage.checkpoint import read_checkpoint
from unite.storage.run_folder import RunFolder
from unite.storage.selection import find_checkpoint
from unite.tasks.normal import Normal
from unite.utils.yaml_files import read_yaml


def snapshot(folder):
    return {p: p.stat().st_mtime_ns for p in folder.rglob("*")}


MIOU_CURVE = "seg/validation mIoU (%, the mean of the classes' IoU)"


def test_the_run_folder(tiny_run):
    entries = history(tiny_run)
    assert [(e["kind"], e["step"], e["epoch"]) for e in entries] == [
        (kind, 3 * epoch, epoch) for epoch in (1, 2) for kind in ("training", "validation")
    ]
    assert metrics(tiny_run).items() <= entries[-1].items()
    assert metrics(tiny_run)["normal_protocol"] == "geometric"
    # The schedule ends exactly with the run, for every group.
    for group in ("trunk", "fusion", "classifier"):
        assert entries[-2][f"lr_{group}"] == pytest.approx(0.003 / 250_000)

    iou = json.loads((tiny_run / "details.json").read_text())["seg"]["class_iou"]
    present = [value for value in iou.values() if value is not None]
    assert "ceiling" in iou
    assert sum(present) / len(present) == pytest.approx(metrics(tiny_run)["mIoU"])

    config = read_yaml(tiny_run / "config.yaml")
    assert (config["BASE_LR"], config["RUN"]["seed"]) == (0.003, 0)
    assert config["RUN"]["versions"]["determined"] == "0.38.1"
    assert "mIoU=" in (tiny_run / "train.log").read_text()
    assert Image.open(tiny_run / "samples.png").height > 4 * 192

    events = EventAccumulator(str(tiny_run / "tensorboard")).Reload()
    assert [e.step for e in events.Scalars(MIOU_CURVE)] == [3, 6]
    assert [e.step for e in events.Scalars("seg/training loss")] == [3, 6]
    assert len(events.Scalars("learning rate/fusion")) == 6
    assert [e.step for e in events.Images("samples")] == [3, 6]


def test_the_seed_is_a_setting_which_the_option_replaces(tmp_path):
    short = [*TINY, "--batches", 1, "--set", "ROOMS.N_VAL=1"]
    recipe = variant(tmp_path, "n_workers: 0", "SEED: 5")
    for name, experiment, options in (
        ("setting", recipe, []),
        ("option", CONST, ["--seed", 5]),
        ("both", recipe, ["--seed", 6]),
    ):
        unite("train", experiment, "--out", tmp_path / name, *short, *options)
    assert (
        metrics(tmp_path / "setting") == metrics(tmp_path / "option") != metrics(tmp_path / "both")
    )
    configs = [read_yaml(tmp_path / name / "config.yaml") for name in ("setting", "option", "both")]
    assert [(c["SEED"], c["RUN"]["seed"]) for c in configs] == [(5, 5), (-1, 5), (6, 6)]
    twice = ["--seed", 1, "--set", "SEED=2"]
    assert "Give only one" in refusal("train", CONST, "--out", tmp_path / "twice", *twice)


@pytest.mark.parametrize("protocol", ["geometric", "nddr"])
@pytest.mark.usefixtures("runs_in_full")
def test_files_of_mixed_sizes_fewer_than_a_batch(tmp_path, monkeypatch, protocol):
    write_list_layout(tmp_path / "my nyu", sizes=[(40, 48), (51, 37), (40, 48)])
    monkeypatch.chdir(tmp_path)
    settings = {"DATASET_NAME": "nyud", "DATASET_DIR": "my nyu", "NORMAL_PROTOCOL": protocol}
    unite("train", CONST, "--out", "run", "--epochs", 1, *TINY, "--batch-size", 4, *sets(settings))
    run = tmp_path / "run"
    details = json.loads((run / "details.json").read_text())
    assert sum(map(sum, details["seg"]["confusion"])) == 2 * 37 * 48 + 48 * 37
    assert sum(details["normal"]["pixels_per_degree"]) == 2 * 40 * 46 + 51 * 35
    assert metrics(run)["normal_protocol"] == protocol
    code = [path for path in run.glob("checkpoints/*/code/**/*") if path.is_file()]
    assert {path.suffix for path in code} == {".py", ".html"}


def test_single_task_runs_start_a_joint_one(tmp_path):
    for task in ("seg", "normal"):
        only = ("--set", f"MTL.TASKS=[{task}]")
        unite("train", CONST, "--out", tmp_path / task, "--batches", 2, *TINY, *only)
    assert "mIoU" not in metrics(tmp_path / "normal")
    start = {"MTL.WEIGHT_DIR": tmp_path, "MTL.WEIGHT_PER_TASK": "[seg, normal]", "BASE_LR": 0}
    unite("train", CONST, "--out", tmp_path / "joint", "--batches", 1, *TINY, *sets(start))
    joint = weights(tmp_path / "joint")
    for task in ("seg", "normal"):
        for key, tensor in weights(tmp_path / task).items():
            assert not key.endswith("weight") or torch.equal(joint[key], tensor)


def test_a_hold_out_replaces_the_validation_set(tmp_path):
    root = write_list_layout(tmp_path / "nyu", sizes=[(40, 48)] * 4)
    for path in root.glob("list/testing_*"):
        path.unlink()
    settings = {"DATASET_NAME": "nyud", "DATASET_DIR": root, "TRAIN.HOLDOUT": 0.25}
    result = unite(
        "train", CONST, "--out", tmp_path / "run", "--batches", 1, *TINY, *sets(settings)
    )
    assert "Training on 3 images" in result.stderr


def test_a_non_finite_loss_stops_the_run_and_reaches_no_checkpoint(tmp_path, monkeypatch):
    calls, losses = [], Normal.training_losses

    def poisoned(self, output, target, valid):
        calls.extend([1] * output.requires_grad)
        return losses(self, output, target, valid) * (torch.nan if len(calls) == 5 else 1)

    monkeypatch.setattr(Normal, "training_losses", poisoned)
    once_a_step = ("--set", "LOSS.GAPS=0")
    result = unite("train", CONST, "--out", tmp_path / "run", *TINY, *once_a_step, status=1)
    assert "Training diverged. The normal loss is not finite at step 5" in result.stderr
    assert list(RunFolder(tmp_path / "run").complete_checkpoints()) == [3]


def test_an_update_that_breaks_the_weights_reaches_no_checkpoint(tmp_path):
    explode = sets({"SCHEDULER": "Step", "BASE_LR": 1e38, "MTL.LOSS_FACTORS": [1e9, 1e9]})
    result = unite("train", CONST, "--out", tmp_path, "--batches", 1, *TINY, *explode, status=1)
    assert "is not finite after step 1" in result.stderr
    assert not list((tmp_path / "checkpoints").iterdir())


@pytest.mark.parametrize(
    ("settings", "named"),
    [
        ({"BASE_RL": 1}, "BASE_RL"),
        ({"SCHEDULER": "Linear"}, "SCHEDULER"),
        ({"MTL.LOSS_FACTORS": [1, 2, 3]}, "MTL.LOSS_FACTORS"),
        ({"DATASET_NAME": "nyud"}, "DATASET_DIR is not set"),
        ({"DATASET_NAME": "nyud", "DATASET_DIR": "/no/such"}, "/no/such"),
        ({"DATASET_NAME": "nyud", "DATASET_DIR": ROOT}, "training_seg.txt"),
        ({"MTL.WEIGHT_PER_TASK": "absent.pth"}, "absent.pth"),
        ({"MTL.WEIGHT_PER_TASK": ROOT / "LICENSE"}, "LICENSE"),
    ],
)
def test_a_mistake_stops_before_training_and_leaves_nothing(tmp_path, settings, named):
    assert named in refusal("train", CONST, "--out", tmp_path / "run", *TINY, *sets(settings))
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize(
    ("old", "new", "named"),
    [
        ("{epochs: 3}", "3", "searcher.max_length"),
        ("metric: overall", "metric: miou", "Did you mean mIoU"),
        ("smaller_is_better", "smaller_is_beter", "Did you mean smaller_is_better"),
        ("smaller_is_better: false", "", "a larger overall is better"),
        ("min_validation", "min_validaton", "Did you mean min_validation_period"),
        ("scheduling_unit", "BASE_LR", "Put it under hyperparameters"),
        ("unite-rooms", "2025-02-30", "not valid YAML"),
        ("UNITETrial", "Absent", "entrypoint"),
        ("global_batch_size: 4", "global_batch_size: 0.5", "global_batch_size"),
        ("searcher:", "search:", "not a Determined experiment"),
    ],
)
def test_a_mistake_in_the_experiment_file(tmp_path, old, new, named):
    assert named in refusal("train", variant(tmp_path, old, new), "--out", tmp_path / "run")


def test_a_bad_file_met_by_a_loader_worker_is_named_plainly(tmp_path):
    root = write_list_layout(tmp_path / "nyu", [(40, 48)] * 9)
    (root / "img" / "8.png").write_bytes(b"")  # the checks before training do not read this one
    experiment = variant(tmp_path, "n_workers: 0", "n_workers: 1")
    data = sets({"DATASET_NAME": "nyud", "DATASET_DIR": root})
    message = refusal("train", experiment, "--out", tmp_path / "run", *TINY, *data)
    assert "8.png" in message.partition("Training on")[2]
    assert (tmp_path / "run" / "config.yaml").exists()


def test_nothing_is_overwritten(tiny_run, tmp_path):
    before = snapshot(tiny_run)
    assert "--resume" in refusal("train", CONST, "--out", tiny_run, *TINY)
    assert snapshot(tiny_run) == before
    for name in ("config.yaml", "train.log"):
        folder = tmp_path / name[0]
        folder.mkdir()
        (folder / name).write_text("mine")
        (folder / "checkpoints").mkdir()
        for resume in ([], ["--resume"]):
            assert "not empty" in refusal("train", CONST, "--out", folder, *resume)
        assert [path.read_text() for path in folder.iterdir() if path.is_file()] == ["mine"]


def test_the_last_checkpoint_carries_the_only_validation(tmp_path):
    experiment = variant(tmp_path, "min_validation_period: {epochs: 1}", "")
    unite("train", experiment, "--out", tmp_path / "run", "--epochs", 1, *TINY)
    record = read_checkpoint(find_checkpoint(tmp_path / "run")).record
    assert record["metrics"] == metrics(tmp_path / "run")
    assert record["history"] == history(tmp_path / "run")


def test_another_projects_trial_folder_is_refused(tmp_path):
    (tmp_path / "utils").mkdir()
    (tmp_path / "model_def.py").touch()
    assert "names no class" in refusal("train", variant(tmp_path), "--out", tmp_path / "run")


def test_a_trial_folders_edited_code_runs_only_when_asked_for(tmp_path):
    unite("init", folder := tmp_path / "trial")
    rooms = folder / "data/synthetic/rooms.py"
    rooms.write_text(rooms.read_text().replace('"ball"', '"orb"'))
    result = unite("train", folder / "const.yaml", "--out", tmp_path / "run", "--batches", 1, *TINY)
    assert "python -m unite" in result.stderr
    assert "ball" in (tmp_path / "run/details.json").read_text()
    command = [BIN / "python", "-m", "unite", "train", "const.yaml", "--out", "run", "--batches=1"]
    subprocess.run([*command, *TINY], cwd=folder, env=offline_environment(tmp_path), check=True)
    assert "orb" in (folder / "run/details.json").read_text()


@pytest.mark.parametrize("command", [[], *([name] for name in main.commands)])
def test_help_does_not_import_torch(command):
    line = [sys.executable, "-X", "importtime", BIN / "unite", *command, "--help"]
    result = subprocess.run(line, capture_output=True, text=True, check=True)
    assert "Usage: unite" in result.stdout
    assert "click" in result.stderr
    assert "torch" not in result.stderr
