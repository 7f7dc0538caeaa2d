"""`unite pull`, on a real master's recorded replies and on the stub. No trial is trained here."""

import json
import shutil
from pathlib import Path

import pytest
import torch
from determined.common import storage

from tests.support.commands import (
    assert_same_weights,
    history,
    metrics,
    offline_environment,
    refusal,
    unite,
)
from tests.support.loopback import RecordedMaster
from tests.support.submitting import submit
from unite.building.experiment import Overrides, load_experiment
from unite.pulling.trial import _last_message
from unite.settings.mounts import in_a_container, on_the_host
from unite.storage.run_folder import RunFolder
from unite.utils.yaml_files import read_yaml


def log_in(master, monkeypatch):
    for name, value in master.login.items():
        monkeypatch.setenv(name, value)


@pytest.fixture
def recorded(request, shared, tmp_path, monkeypatch):
    with RecordedMaster(tmp_path, shared / f"data/master/{request.param}.jsonl") as master:
        log_in(master, monkeypatch)
        yield master


def reports(master, query):
    (exchange,) = [exchange for exchange in master.exchanges if exchange["path"].endswith(query)]
    lines = exchange.get("reply_lines") or [exchange["reply"]]
    return [report for line in lines for report in line["result"]["metrics"]]


@pytest.mark.parametrize("recorded", ["restarted"], indirect=True)
def test_the_history_is_the_real_masters_though_its_storage_is_out_of_reach(recorded, tmp_path):
    result = unite("pull", 5, "--out", run := tmp_path / "run", status=2)
    assert "2 checkpoints could not be fetched from /srv/checkpoints" in result.stderr
    assert "Trial 5: finished, at step 160." in result.stdout
    pulled = history(run)
    assert [entry["step"] for entry in pulled] == sorted(entry["step"] for entry in pulled)
    for kind, key, count in (("training", "avg", 24), ("validation", "validation", 20)):
        expected = [
            report["metrics"][f"{key}_metrics"]
            for report in reports(recorded, f"{kind}&trialIds=5")
        ]
        expected.sort(key=lambda values: values["batches"])
        assert len(expected) == count
        for values in expected:
            step, _ = values.pop("batches"), values.pop("epochs")
            values |= {"kind": kind, "step": step, "epoch": step / 8}
        assert [entry for entry in pulled if entry["kind"] == kind] == expected
    assert metrics(run)["mIoU"] == pulled[-1]["mIoU"]


@pytest.mark.parametrize("recorded", ["asha"], indirect=True)
def test_each_trial_of_the_real_search_has_its_true_fate(recorded, tmp_path):
    result = unite("pull", 15, "--out", out := tmp_path / "search", "--json", status=2)
    summary = json.loads((out / "search.json").read_text())
    assert json.loads(result.stdout)["search"] == summary
    assert [(row["trial"], row["state"], row["epochs"]) for row in summary["trials"]] == [
        *((24, "finished", 9), (27, "stopped", 3), (26, "stopped", 1)),
        *((22, "diverged", 1), (23, "diverged", 1), (25, "diverged", 1)),
    ]
    best = summary["trials"][0]
    assert best["metrics"] == pytest.approx({"overall": 63.1545, "mIoU": 34.8454, "mean": 34.94596})
    assert history(out / "trial-022")[0]["loss"] is None
    recipe = load_experiment(out / "best.yaml", out, Overrides())
    assert (recipe.cfg.BASE_LR, recipe.cfg.ROOMS.N_TRAIN, recipe.loop.length.count) == (0.02, 32, 9)
    assert "/srv" not in (out / "best.yaml").read_text()


@pytest.mark.parametrize("recorded", ["asha"], indirect=True)
def test_a_search_that_is_under_way_has_a_table_but_no_winner_yet(recorded, tmp_path):
    experiment, listing = (exchange["reply"] for exchange in recorded.exchanges[:2])
    experiment["experiment"] |= {"state": "STATE_RUNNING", "progress": 0.4}
    for number, state in ((2, "RUNNING"), (3, "QUEUED"), (4, "CANCELED"), (5, "PAUSED")):
        listing["trials"][number]["state"] = f"STATE_{state}"
    printed = unite("pull", 15, "--out", out := tmp_path / "search", status=2).stdout
    assert "Experiment 15: running, at 40%." in printed
    states = [row["state"] for row in json.loads((out / "search.json").read_text())["trials"]]
    assert states == [*["running"] * 3, "diverged", "diverged", "cancelled"]
    assert not (out / "best.yaml").exists()


@pytest.mark.parametrize("recorded", ["restarted"], indirect=True)
def test_each_way_to_miss_the_experiment_has_its_remedy(recorded, tmp_path, monkeypatch):
    out = tmp_path / "run"
    assert "det experiment list" in refusal("pull", 6, "--out", out)
    monkeypatch.delenv("DET_USER_TOKEN")
    assert "user login" in refusal("pull", 5, "--out", out)
    nowhere = offline_environment(tmp_path)["DET_MASTER"]
    assert f"No Determined master answers at {nowhere}" in refusal(
        "pull", 5, "--out", out, "--master", nowhere
    )
    assert not out.exists()
    log_in(recorded, monkeypatch)
    out.mkdir()
    (out / "thesis.txt").write_text("mine")
    assert "is not empty" in refusal("pull", 5, "--out", out)
    assert [path.name for path in out.iterdir()] == ["thesis.txt"]


def test_a_running_trial_is_pulled_bit_by_bit_and_an_interruption_loses_nothing(
    master, tiny_run, tmp_path, monkeypatch
):
    log_in(master, monkeypatch)
    trial, run = submit(master, "const.yaml"), tmp_path / "run"
    shutil.copytree(tiny_run / "checkpoints", master.storage)
    saves = [(step, folder.name) for step, folder in RunFolder(tiny_run).saves()]

    def train_to(last):
        trial.checkpoints = [save for save in saves if save[0] <= last]
        trial.reports = []
        for entry in (entry for entry in history(tiny_run) if entry["step"] <= last):
            values = {name: value for name, value in entry.items() if isinstance(value, float)}
            values["epochs"] = int(values.pop("epoch"))
            trial.reports.append((entry["kind"], entry["step"], values))

    assert "running, at step 0" in unite("pull", 1, "--out", run).stdout
    train_to(3)
    assert "running, at step 3" in unite("pull", 1, "--out", run).stdout
    earlier = history(run)
    train_to(6)
    with monkeypatch.context() as patch:
        patch.setattr(torch, "load", lambda *_, **__: (_ for _ in ()).throw(KeyboardInterrupt))
        unite("pull", 1, "--out", run, status=1)
    (run / ".unite-left-by-a-kill/half").mkdir(parents=True)
    assert (history(run), len(list(run.glob("checkpoints/*")))) == (earlier, 1)

    trial.state, trial.deleted = "COMPLETED", {saves[0][1]}
    shutil.rmtree(master.storage / saves[0][1])
    assert "New checkpoints: 1." in unite("pull", 1, "--out", run).stdout
    for name in ("history.jsonl", "metrics.json", "details.json", "checkpoints.txt"):
        assert (run / name).read_text() == (tiny_run / name).read_text()
    here, there = (read_yaml(folder / "config.yaml")["RUN"] for folder in (tiny_run, run))
    assert there["versions"] == here["versions"]
    assert there["versions"]["torch"].partition("+")[0] == torch.__version__.partition("+")[0]
    assert not list(run.glob(".unite-*"))
    master.experiments.append(master.experiments[0])
    assert "holds experiment 1 of" in refusal("pull", 2, "--out", run)


@pytest.mark.parametrize("fault", [ConnectionError, None])
def test_whatever_fails_in_the_storage_the_master_is_tried(
    master, tiny_run, tmp_path, monkeypatch, fault
):
    log_in(master, monkeypatch)
    trial, run, tries = submit(master, "const.yaml"), tmp_path / "run", []
    trial.checkpoints = [(step, folder.name) for step, folder in RunFolder(tiny_run).saves()]
    trial.experiment.config["checkpoint_storage"] = {"type": "s3", "bucket": "models"}

    class Bucket(storage.S3StorageManager):
        def __init__(self, *_, **__):  # so that boto3 is never asked for anything
            pass

        def download(self, name, folder):
            tries.append(name)
            for file in ("metadata.json", "state_dict.pth", "half-written"):
                Path(folder, file).write_text("{")
            if fault:
                raise fault

    monkeypatch.setattr(storage, "build", Bucket)
    message = refusal("pull", 1, "--out", run)
    assert f"directly: {fault.__name__ if fault else ''}" in message
    assert "through the master: NotFoundException" in message

    def answer(method, address, body, usual=master.answer):
        if not address.startswith("/checkpoints/"):
            return usual(method, address, body)
        archive = shutil.make_archive(tmp_path / "sent", "gztar", tiny_run / address[1:])
        return Path(archive).read_bytes()

    monkeypatch.setattr(master, "answer", answer)
    tries.clear()
    assert "New checkpoints: 2." in unite("pull", 1, "--out", run).stdout
    assert len(tries) == 1
    assert not list(run.rglob("half-written"))
    assert_same_weights(run, tiny_run)


def test_paths_are_mapped_through_the_innermost_mount_that_holds_them(tmp_path):
    mounts = {"/no/data": "/srv/all", "/no/data/new": "/srv/new", "weights": "/srv/w"}
    mounts[str(tmp_path)] = "/no/such/host"
    inside = {
        "DATASET_DIR": "/no/data/new/a",
        "CACHE": {"DIR": "/no/database"},
        "TRAIN": {"START_FROM": str(tmp_path)},
        "MTL": {"WEIGHT_PER_TASK": ["random", "/run/determined/workdir/weights/a.pth", "/no/data"]},
        "CLASS_NAMES": ["/no/data"],
    }
    listed = [{"container_path": inner, "host_path": outer} for inner, outer in mounts.items()]
    assert on_the_host(inside, listed) == inside | {
        "DATASET_DIR": "/srv/new/a",
        "MTL": {"WEIGHT_PER_TASK": ["random", "/srv/w/a.pth", "/srv/all"]},
    }


def test_a_container_gets_every_path_through_the_given_mounts_or_one_of_its_own():
    given = [{"host_path": "/no/srv", "container_path": "/no/mnt", "read_only": True}]
    here = {
        "DATASET_DIR": "/no/srv/data",
        "CAMERA": "/no/mnt/camera.json",
        "CACHE.DIR": "/no/cache",
        "TRAIN.START_FROM": "trial:3",
        "MTL.WEIGHT_PER_TASK": ["/no/w.pth", "/no/run", "/no/w.pth", "hf:a/b", "under/dir.pth"],
        "PLUGINS": ["/no/mine.py"],
    }
    inside, mounts = in_a_container(here, given)
    assert inside == here | {"DATASET_DIR": "/no/mnt/data"}
    assert mounts == given + [
        {"host_path": path, "container_path": path, "read_only": path != "/no/cache"}
        for path in ("/no/cache", "/no/w.pth", "/no/run")
    ]
    for entry, n_mounts in (("under/dir.pth", 1), ("DeepLab", 1), ("imagenet", 0), ("trial:3", 0)):
        settings = {"MTL.WEIGHT_DIR": "/no/weights", "MTL.WEIGHT_PER_TASK": [entry]}
        assert len(in_a_container(settings)[1]) == n_mounts


def test_a_failures_reason_is_the_trials_line_and_not_the_launchers():
    launchers = "torch.distributed.elastic.multiprocessing.errors.ChildFailedError: "
    log = ["[rank0]: Error: The disk is full.", "Traceback (most recent call last):", launchers]
    assert _last_message(log, "Error: ") == "Error: The disk is full."
