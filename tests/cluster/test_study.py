"""What a study submits to the stub master, and how it takes the answers. No trial is trained here.

test_any_master.py has a study that is trained.
"""

import json
import shutil
import subprocess
import sys
from importlib import import_module

import pytest

from tests.support.commands import ROOT, TINY_SETTINGS, offline_environment, refusal, unite
from tests.support.datasets import write_list_layout
from tests.support.submitting import assert_only_code, det, small
from unite import api
from unite.storage.run_folder import RunFolder
from unite.studies import on_master
from unite.training.failures import MISTAKE
from unite.utils.errors import RunError, UserError

SINGLE_AND_JOINT = {"single": {"alone": True}, "joint": {"start_from": "single"}}


class Killed(BaseException):
    pass


class Study:
    """A study whose command is killed when it first waits for the master."""

    def __init__(self, master, folder):
        self.master, self.folder = master, folder

    def write(self, rows, **changes):
        (self.folder / "base.yaml").write_text(json.dumps(small("const.yaml", **changes)))
        content = {"experiment": "base.yaml", "rows": rows}
        (self.folder / "study.yaml").write_text(json.dumps(content))

    def run(self, out, seeds=1, ending=Killed):
        """Return each run's state, and keep the reasons."""
        out = self.folder / out
        with pytest.raises(ending):
            api.compare(self.folder / "study.yaml", out, seeds=seeds, master=self.master.url)
        runs = json.loads((out / "study.json").read_text())["runs"]
        self.reasons = {name: run["reason"] for name, run in runs.items()}
        return {name: run["state"] for name, run in runs.items()}

    def submitted(self):
        """Each trial's tasks and seed, by experiment."""
        return [
            [(*t.hparams.get("MTL.TASKS", ["all"]), t.hparams["SEED"]) for t in experiment.trials]
            for experiment in self.master.experiments
        ]


@pytest.fixture
def study(master, tmp_path, monkeypatch):
    def kill(_):
        raise Killed

    for name, value in (master.login | {"DET_MASTER": "no address"}).items():
        monkeypatch.setenv(name, value)
    monkeypatch.setattr(on_master, "sleep", kill)
    (tmp_path / "study").mkdir()
    (tmp_path / "study/experiments").symlink_to(ROOT / "experiments")
    return Study(master, tmp_path / "study")


def complete(master, trial, run):
    """Give a trial the checkpoints and the reports of `run`, under new names."""
    for step, folder in RunFolder(run).saves():
        name = f"{trial.id:08}{folder.name[8:]}"
        shutil.copytree(folder, master.storage / name, ignore=shutil.ignore_patterns("code"))
        trial.checkpoints.append((step, name))
        trial.reports.append(("validation", step, {"epochs": step // 3, "overall": 1.0}))
    trial.state = "COMPLETED"


def test_no_run_is_submitted_twice_and_one_that_fails_stops_only_its_own(study, master, tiny_run):
    study.write(SINGLE_AND_JOINT)
    assert study.run("a", seeds=2) == {
        **dict.fromkeys(["seg-0", "normal-0", "seg-1", "normal-1"], "running"),
        **dict.fromkeys(["joint-0", "joint-1"], "waiting"),
    }
    first = [[("seg", 1), ("seg", 0)], [("normal", 1), ("normal", 0)]]
    assert study.submitted() == first
    seg_1, seg_0, normal_1, normal_0 = master.trials
    seg_1.state, seg_1.log = "ERROR", f"{MISTAKE} A file is missing."
    normal_1.state, normal_1.log = "ERROR", "Training diverged. The loss is nan."
    normal_1.reports.append(("divergence", 2, {"diverged_at_step": 2}))
    complete(master, seg_0, tiny_run)
    complete(master, normal_0, tiny_run)
    shutil.rmtree(master.storage / normal_0.checkpoints[-1][1])  # out of this machine's reach

    states = study.run("on another machine", seeds=3)
    assert states == {
        **{"seg-0": "finished", "normal-0": "failed", "joint-0": "running"},
        **{"seg-1": "failed", "normal-1": "diverged", "joint-1": "cancelled"},
        **{"seg-2": "running", "normal-2": "running", "joint-2": "waiting"},
    }
    assert study.submitted() == [*first, [("seg", 2)], [("normal", 2)], [("all", 0)]]
    assert master.trials[-1].hparams["MTL.WEIGHT_PER_TASK"] == ["trial:2", "trial:4"]
    assert "could not be fetched" in study.reasons["normal-0"]
    assert study.reasons["seg-1"] == f"Trial 1 of experiment 1. {MISTAKE} A file is missing."
    assert study.reasons["joint-1"] == "It starts from seg-1, which failed."


def test_a_failed_run_is_tried_again_only_when_the_user_says_so(study, master, tiny_run):
    study.write({"only": {}})
    study.run("a")
    master.trials[0].state = "CANCELED"
    assert study.run("a", ending=RunError) == {"only-0": "cancelled"}
    det(master, "experiment", "continue", 1)
    assert study.run("a") == {"only-0": "running"}
    master.trials[0].state, master.trials[0].log = "ERROR", f"{MISTAKE} No such mount."
    assert study.run("a", ending=UserError) == {"only-0": "failed"}
    assert len(master.experiments) == 1

    det(master, "experiment", "archive", 1)
    assert study.run("a") == {"only-0": "running"}
    complete(master, trial := master.trials[1], tiny_run)
    master.experiments[1].archived = True  # which withdraws no finished run
    trial.deleted.add(trial.checkpoints[-1][1])
    assert study.run("a", ending=RunError) == {"only-0": "failed"}
    assert "deleted its last checkpoint" in study.reasons["only-0"]
    assert "No such mount" in (study.folder / "a/only-0.earlier-1/train.log").read_text()
    assert len(master.experiments) == 2


def test_the_experiment_keeps_the_bases_keys_and_a_master_would_take_it(study, master, shared):
    (weights := study.folder / "trunk.pth").write_bytes(b"weights")
    write_list_layout(data := study.folder / "srv/nyu", sizes=[(40, 48)] * 2)
    mount = {"host_path": str(data.parent), "container_path": "/no/mnt"}
    kept = {"environment": {"image": "lab/image:1"}, "resources": {"slots_per_trial": 2}}
    settings = {"DATASET_NAME": "nyud", "DATASET_DIR": "/no/mnt/nyu"}
    study.write(
        {"only": {"MTL.WEIGHT_PER_TASK": "trunk.pth"}},
        **kept,
        hyperparameters=settings,
        bind_mounts=[mount],
        labels=["paper"],
        searcher={"source_trial_id": 9},
    )
    study.run("a")
    (experiment,) = master.experiments
    config = experiment.config
    assert {key: config[key] for key in kept} == kept
    assert (config["labels"][0], "source_trial_id" in config["searcher"]) == ("paper", False)
    added = {"host_path": str(weights), "container_path": str(weights), "read_only": True}
    assert config["bind_mounts"] == [mount, added]
    assert (settings | TINY_SETTINGS).items() <= experiment.trials[0].hparams.items()
    assert_only_code(experiment.upload, package="unite")
    (sent := study.folder / "sent.yaml").write_text(master.posted("/experiments")[0]["config"])
    checker = [sys.executable, shared / "tools/check_expconf.py"]
    subprocess.run([*checker, shared / "data/determined-schemas", sent], check=True)

    shutil.rmtree(data.parent)
    assert study.run("on a laptop") == {"only-0": "running"}
    assert len(master.experiments) == 1
    study.run("on a laptop", seeds=2)
    write_list_layout(data, sizes=[(40, 48)] * 2)
    study.run("a", seeds=2)
    assert study.submitted() == [[("all", 0)], [("all", 1)]]
    shutil.rmtree(data)
    write_list_layout(data, sizes=[(40, 48)] * 3)
    study.run("a")
    assert study.submitted()[2:] == [[("all", 0)]]


@pytest.mark.usefixtures("no_plugins")
def test_the_upload_has_a_package_of_parts_a_trial_and_a_hook_of_the_users(
    study, master, tmp_path, monkeypatch
):
    files = {
        "lib/lab_parts/__init__.py": "",
        "lib/lab_parts/needed_later.py": "",
        "lib/lab_parts/notes.txt": "",
        "lib/lab_parts/watch.py": "from unite.plugins import Callback, register\n"
        "register('watch')(type('Watch', (Callback,), {'__module__': __name__}))",
        "study/model_def.py": "from unite.model_def import UNITETrial",
        "study/startup-hook.sh": "pip install einops",
    }
    for name, text in files.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    monkeypatch.syspath_prepend(tmp_path / "lib")
    import_module("lab_parts.watch")  # as a script would, with no PLUGINS
    study.write({"only": {}})
    study.run("a")
    upload, config = master.experiments[0].upload, master.experiments[0].config
    sent = {str(path.relative_to(upload)) for path in upload.rglob("*.*")}
    assert {name for name in sent if not name.startswith("unite/")} == {
        name.partition("/")[2] for name in files if not name.endswith(".txt")
    }
    assert config["entrypoint"] == "model_def:UNITETrial"
    assert config["hyperparameters"]["PLUGINS"] == ["lab_parts.watch"]
    hook = (ROOT / "startup-hook.sh").read_text()
    assert (upload / "startup-hook.sh").read_text() == f"{hook}\npip install einops"


def test_nothing_is_submitted_without_a_master_or_with_jobs(study, master, monkeypatch):
    study.write({"only": {}})
    command = ["compare", study.folder / "study.yaml", "--out", study.folder / "a", "--seeds", 1]
    assert "leave out --jobs" in refusal(*command, "--master", master.url, "--jobs", 2)
    monkeypatch.delenv("DET_USER_TOKEN")
    nowhere = offline_environment(study.folder)["DET_MASTER"]
    assert "No Determined master answers" in refusal(*command, "--master", nowhere)
    assert "user login" in unite(*command, "--master", master.url, status=2).stderr
    assert not master.experiments
