"""Signals, kills and full disks."""

import os
import resource
import shutil
import signal
import subprocess
import sys
import time
from unittest.mock import Mock

import psutil
import pytest
import torch
from PIL import Image

from tests.support.commands import (
    CONST,
    FORKED_PYTHON,
    ROOT,
    TINY,
    assert_same_weights,
    history,
    metrics,
    offline_environment,
    refusal,
    unite,
    variant,
)
from tests.support.startup import forking
from unite.data.sources import source_at
from unite.data.sources.photos import read_rgb
from unite.storage.checkpoint import read_checkpoint
from unite.storage.run_folder import RunFolder
from unite.storage.selection import find_checkpoint
from unite.tasks.evaluator import Evaluator
from unite.tasks.seg import Seg
from unite.utils.yaml_files import read_yaml


@pytest.fixture
def start(tmp_path):
    forking.leave_out(environment := offline_environment(tmp_path))  # its family is under test
    started = []

    def start(*arguments):
        started.append(
            subprocess.Popen(
                [sys.executable, "-m", "unite", "train", *map(str, arguments)],
                cwd=ROOT,
                env=environment,
                stderr=subprocess.PIPE,
                text=True,
                start_new_session=True,
            )
        )
        return started[-1]

    yield start
    for process in started:
        process.kill()
        process.communicate()


def wait_for(condition, seconds=120):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.005)


def trained(run):
    return (run / "history.jsonl").exists() and history(run)


def gone(processes):
    return not [p for p in psutil.wait_procs(processes, 0.1)[1] if p.status() != "zombie"]


def with_workers(folder):
    """Reports at every step, two workers, and updates that span the ends of epochs."""
    path = variant(folder, "n_workers: 0", "n_workers: 2")
    extra = "scheduling_unit: 1\noptimizations: {aggregation_frequency: 2}"
    path.write_text(path.read_text().replace("scheduling_unit: 20", extra))
    assert read_yaml(path)["scheduling_unit"] == 1
    return path


@pytest.mark.parametrize(("slots", "number"), [(1, signal.SIGINT), (2, signal.SIGTERM)])
@pytest.mark.slow("2")
def test_a_signal_saves_mid_epoch_and_the_resume_is_exact(tmp_path, start, slots, number):
    experiment, run = with_workers(tmp_path), tmp_path / "run"
    options = ["--epochs", 2, *TINY, "--set", "ROOMS.N_TRAIN=30", "--slots", slots]
    options += ["--set", f"OPTIMIZER={'SGD' if slots == 1 else 'AdamW'}"]
    process = start(experiment, "--out", run, *options)
    wait_for(lambda: trained(run))
    family = psutil.Process(process.pid).children(recursive=True)
    os.killpg(process.pid, number)  # the loader workers too, as a terminal does
    errors = process.communicate(timeout=60)[1]
    assert (process.returncode, "Traceback" in errors) == (1, False), errors
    (step,) = RunFolder(run).complete_checkpoints()
    assert step < 15
    assert f"saved at step {step}" in errors
    wait_for(lambda: gone(family), 10)

    unite("train", experiment, "--out", run, "--resume", "--slots", slots)
    unite("train", experiment, "--out", tmp_path / "whole", *options)
    assert_same_weights(run, tmp_path / "whole")
    assert history(run) == history(tmp_path / "whole")


@pytest.mark.parametrize("batch", [1, 4])
def test_a_validation_that_a_signal_cut_short_is_made_up(tiny_run, tmp_path, monkeypatch, batch):
    calls, update = [], Evaluator.update_from

    def signalling(*arguments):
        calls.append(update(*arguments))
        if len(calls) == batch:
            signal.raise_signal(signal.SIGTERM)

    with monkeypatch.context() as patch:
        patch.setattr(Evaluator, "update_from", signalling)
        unite("train", CONST, "--out", tmp_path, "--epochs", 2, *TINY, status=1)
    assert len(calls) == batch
    assert history(tmp_path)[-1]["kind"] == "training"
    unite("train", CONST, "--out", tmp_path, "--resume")
    assert_same_weights(tmp_path, tiny_run)
    assert history(tmp_path) == history(tiny_run)
    assert read_checkpoint(find_checkpoint(tmp_path)).record["metrics"] == metrics(tiny_run)
    assert len(list((tmp_path / "checkpoints").iterdir())) == 2


def test_the_slot_count_may_change_on_resume(tmp_path, monkeypatch):
    losses = Seg.pixel_losses

    def signalling(*arguments):
        signal.raise_signal(signal.SIGTERM)
        return losses(*arguments)

    with monkeypatch.context() as patch:
        patch.setattr(Seg, "pixel_losses", signalling)
        unite("train", CONST, "--out", tmp_path, "--epochs", 1, *TINY, status=1)
    unite("train", CONST, "--out", tmp_path, "--resume", "--slots", 2)
    assert [entry["step"] for entry in history(tmp_path)] == [1, 3, 3]
    assert history(tmp_path)[1]["lr_trunk"] == pytest.approx(0.003 / 250_000)


FREEZE_IN_THE_SECOND_SAVE = """
import os, time, torch
from unite.cli.main import main
save, saves = torch.save, []
def half(state, path):
    save(state, path)
    saves.append(path)
    if len(saves) == 2:
        os.truncate(path, os.path.getsize(path) // 2)
        print("frozen", flush=True)
        time.sleep(600)
torch.save = half
main()
"""


def test_a_running_run_is_refused_and_a_kill_in_a_save_loses_nothing(tiny_run, tmp_path):
    run = tmp_path / "run"
    command = [*FORKED_PYTHON, "-c", FREEZE_IN_THE_SECOND_SAVE, "train", CONST, "--out", run]
    process = subprocess.Popen(
        [*command, "--epochs", "2", *TINY],
        cwd=ROOT,
        env=offline_environment(tmp_path),
        stdout=subprocess.PIPE,
    )
    try:
        assert process.stdout.readline() == b"frozen\n"
        assert "still being trained" in refusal("train", CONST, "--out", run, "--resume")
    finally:
        process.kill()
        process.communicate()
    assert list(RunFolder(run).complete_checkpoints()) == [3]
    unite("train", CONST, "--out", run, "--resume")
    assert_same_weights(run, tiny_run)
    assert history(run) == history(tiny_run)
    assert len(list((run / "checkpoints").iterdir())) == 2


def test_a_failed_write_harms_no_earlier_checkpoint(tiny_run, tmp_path):
    run = shutil.copytree(tiny_run, tmp_path / "run")
    shutil.rmtree(find_checkpoint(run))
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (500_000, limits[1]))
    try:
        result = unite("train", CONST, "--out", run, "--resume", status=1)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert "Make room, and add --resume" in result.stderr
    assert len(list((run / "checkpoints").iterdir())) == 1
    unite("train", CONST, "--out", run, "--resume")
    assert_same_weights(run, tiny_run)


@pytest.mark.parametrize("error", [RuntimeError("CUDA error: busy"), OSError(24, "Too many files")])
def test_the_disk_is_not_blamed_for_other_faults_in_a_save(tmp_path, monkeypatch, error):
    monkeypatch.setattr(torch, "save", Mock(side_effect=error))
    with pytest.raises(type(error)) as raised:
        unite("train", CONST, "--out", tmp_path, "--batches", 1, *TINY)
    assert raised.value is error


def test_a_full_disk_elsewhere_is_the_one_that_is_named(tmp_path, monkeypatch):
    full = OSError(28, "No space left on device", str(tmp_path / "temporary"))
    monkeypatch.setattr(shutil, "copyfile", Mock(side_effect=full))
    result = unite("train", CONST, "--out", tmp_path / "run", *TINY, status=1)
    assert f"Cannot write to {tmp_path}, whose" in result.stderr


def test_a_file_is_not_blamed_for_a_lack_of_memory(tiny_run, monkeypatch):
    monkeypatch.setattr(torch, "load", Mock(side_effect=MemoryError))
    monkeypatch.setattr(Image, "open", Mock(side_effect=MemoryError))
    with pytest.raises(MemoryError):
        unite("evaluate", tiny_run)
    with pytest.raises(MemoryError):
        read_rgb(source_at(tiny_run / "samples.png"))


@pytest.mark.parametrize("rank", [0, 1])
@pytest.mark.slow("1")
def test_a_dead_rank_ends_the_run_and_leaves_no_process(tmp_path, start, rank):
    run = tmp_path / "run"
    process = start(with_workers(tmp_path), "--out", run, "--epochs", 99, *TINY, "--slots", 2)
    wait_for(lambda: trained(run))
    chief = psutil.Process(process.pid)
    family = chief.children(recursive=True)
    other = next(p for p in chief.children() if "--multiprocessing-fork" in p.cmdline())
    (chief, other)[rank].kill()
    errors = process.communicate(timeout=45)[1]
    assert process.returncode == (-9, 1)[rank]
    assert rank == 0 or "Slot 1 died" in errors
    wait_for(lambda: gone(family), 15)
