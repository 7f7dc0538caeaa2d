"""The cluster's path, from the real `det experiment create` to the launcher, on a stub master."""

import re
import shutil
import subprocess
import sys

import pytest

from experiments.yaml_files import read_yaml
from tests.support.commands import BIN, ROOT, TINY_SETTINGS, unite
from tests.support.datasets import settings, write_folder
from tests.support.stub_master import StubMaster
from utils.checkpoint import read_checkpoint
from utils.run_folder import find_checkpoint


@pytest.fixture
def master(tmp_path):
    with StubMaster(tmp_path) as stub:
        yield stub
        stub.shutdown()


def submit(master, experiment):
    """Submit from a clone full of other things, and unpack the upload."""
    clone, upload = master.home / "clone", master.home / "upload"
    shutil.copytree(ROOT, clone, ignore=shutil.ignore_patterns(".venv*", ".git", "runs"))
    for name in (".venv/lib/a.py", "runs/a/state_dict.pth", "nyuv2/img/0.png", "data/nyu/0.png"):
        (clone / name).parent.mkdir(parents=True)
        (clone / name).write_bytes(bytes(3_000_000))
    command = [BIN / "det", "experiment", "create", experiment, "."]
    result = subprocess.run(
        command, cwd=clone, env=master.environment, capture_output=True, text=True
    )
    assert "Created experiment 1" in result.stdout, result.stderr
    assert master.posted("/experiments")[-1]["config"] == (ROOT / experiment).read_text()
    master.unpack(upload)
    assert sum(path.stat().st_size for path in upload.rglob("*")) < 2_000_000
    assert (upload / "startup-hook.sh").is_file()
    return upload


def tiny(experiment):
    config = read_yaml(ROOT / experiment)
    config["hyperparameters"] |= {**TINY_SETTINGS, "global_batch_size": 2}
    config["searcher"]["max_length"] = {"epochs": 2}
    return config | {"scheduling_unit": 2}


def reported(master, group):
    posts = [post["metrics"] for post in master.posted("/metrics") if post["group"] == group]
    return {post["stepsCompleted"]: post["metrics"]["avgMetrics"] for post in posts}


@pytest.mark.parametrize(("experiment", "slots"), [("const.yaml", 1), ("distributed.yaml", 2)])
def test_a_trial_trains_is_preempted_and_resumes(master, experiment, slots):
    upload, config = submit(master, experiment), tiny(experiment)
    master.preempt.set()
    master.launch(upload, config, slots)
    (saved,) = master.posted("/checkpoints")
    assert saved["metadata"]["steps_completed"] == 2
    assert master.posted("/ack_preemption")

    master.preempt.clear()
    master.launch(upload, config, slots, saved["uuid"], step=2)
    assert list(reported(master, "training")) == [2, 3, 4, 6]
    assert list(reported(master, "validation")) == [3, 6]
    last = master.home / "storage" / master.posted("/checkpoints")[-1]["uuid"]
    checkpoint = read_checkpoint(last)
    assert [entry["step"] for entry in checkpoint.record["history"]] == [2, 3, 3, 4, 6, 6]
    assert checkpoint.record["metrics"]["mIoU"] == reported(master, "validation")[6]["mIoU"]
    here = re.search(r"^mean +(\S+)", unite("evaluate", last).stdout, re.M)[1]
    assert float(here) == pytest.approx(checkpoint.record["metrics"]["mean"], rel=1e-3)


def test_another_trials_checkpoint_gives_its_weights_and_a_fresh_schedule(master, tiny_run):
    source = find_checkpoint(tiny_run)
    shutil.copytree(source, master.home / "storage" / source.name)
    config = tiny("const.yaml")
    config["hyperparameters"]["BASE_FACTOR"] = 0
    master.launch(submit(master, "const.yaml"), config, checkpoint=source.name)
    assert list(reported(master, "training")) == [2, 3, 4, 6]
    assert reported(master, "training")[6]["lr_fusion"] == pytest.approx(0.003 / 250_000)
    last = read_checkpoint(master.home / "storage" / master.posted("/checkpoints")[-1]["uuid"])
    assert [entry["step"] for entry in last.record["history"]] == [2, 3, 3, 4, 6, 6]
    key = "branches.seg.trunk.stages.0.0.conv.weight"
    assert last.weights[key].equal(read_checkpoint(source).weights[key])


def test_a_checkpoint_of_the_users_data_opens_without_that_data(master):
    config = tiny("const.yaml")
    config["hyperparameters"] |= settings(write_folder(master.home / "set"))
    master.launch(submit(master, "const.yaml"), config)
    shutil.rmtree(master.home / "set")
    script = "import sys, determined.pytorch as p\n"
    script += "print(p.load_trial_from_checkpoint_path(sys.argv[1]).cfg.CLASS_NAMES[-1])"
    last = master.home / "storage" / master.posted("/checkpoints")[-1]["uuid"]
    output = subprocess.check_output([sys.executable, "-c", script, last], cwd=master.home)
    assert output.strip() == b"column"


def test_a_searchs_diverged_trial_ends_as_invalid_without_a_checkpoint(master):
    upload, config = submit(master, "experiments/search/asha.yaml"), tiny("const.yaml")
    config["searcher"] = read_yaml(ROOT / "experiments/search/asha.yaml")["searcher"]
    config["hyperparameters"]["BASE_LR"] = 1e38
    assert "is not finite" in master.launch(upload, config)
    assert master.posted("/early_exit") == [{"reason": "EXITED_REASON_INVALID_HP"}]
    assert not master.posted("/checkpoints")
    assert not reported(master, "validation")


def test_the_startup_hook_asks_for_what_the_trial_needs():
    needed = re.search(
        r"^dependencies = \[(.*?)^\]", (ROOT / "pyproject.toml").read_text(), re.S | re.M
    )
    elsewhere = (
        "determined",
        "torch",
        "numpy",
        "click",
        "jinja2",
    )  # in the image, or for the command
    expected = [r for r in re.findall(r'"(.+?)"', needed[1]) if not r.startswith(elsewhere)]
    expected += re.findall(r'^dinov2 = \["(.+)"\]', (ROOT / "pyproject.toml").read_text(), re.M)
    assert re.findall(r"'([\w.]+>=[\d.]+)'", (ROOT / "startup-hook.sh").read_text()) == expected
