"""Starting from a trial or a checkpoint on a master. The stub's trial is `tiny_run`."""

import json
import shutil

import pytest
import torch

from tests.support.commands import (
    CONST,
    TINY,
    assert_same_weights,
    offline_environment,
    refusal,
    rewound,
    sets,
    unite,
    weights,
)
from tests.support.stub_experiment import Experiment
from tests.support.submitting import small
from unite import UserError
from unite.storage.run_folder import RunFolder
from unite.training import failures
from unite.training.master_weights import fetch_model
from unite.utils.isolation import isolated

NO_SUCH = "00000000-0000-0000-0000-000000000000"


@pytest.fixture
def trial(master, tiny_run, tmp_path, monkeypatch):
    for name, value in (master.login | {"XDG_CACHE_HOME": str(tmp_path / "cache")}).items():
        monkeypatch.setenv(name, value)
    request = {"modelDefinition": [], "config": CONST.read_text()}
    master.experiments.append(experiment := Experiment(master, request))
    experiment.searcher.start()
    shutil.copytree(tiny_run / "checkpoints", master.storage)
    (trial,) = master.trials
    trial.checkpoints = [(step, folder.name) for step, folder in RunFolder(tiny_run).saves()]
    trial.state = "COMPLETED"
    return trial


def test_a_run_starts_from_a_trial_as_from_its_folder_and_resumes_without_the_master(
    trial, tiny_run, tmp_path, monkeypatch
):
    options = [*TINY, "--epochs", 2, *sets({"ROOMS.N_TRAIN": 2, "ROOMS.N_VAL": 1})]
    run = rewound(CONST, tmp_path, 1, "--from", "trial:1", *options)
    unite("train", CONST, "--out", tmp_path / "local", "--from", tiny_run, *options)
    assert_same_weights(tmp_path / "whole", tmp_path / "local")
    shutil.rmtree(tmp_path / "cache")
    monkeypatch.setenv("DET_MASTER", offline_environment(tmp_path)["DET_MASTER"])
    assert "Resuming from step 1" in unite("train", CONST, "--out", run, "--resume").stderr
    assert_same_weights(run, tmp_path / "local")


def test_each_task_takes_its_branch_from_one_download(trial, tiny_run, tmp_path):
    (_, first), (_, last) = trial.checkpoints
    entries = f"[checkpoint:{last}, trial:1]"
    still = sets({"MTL.WEIGHT_PER_TASK": entries, "BASE_LR": 0, "ROOMS.N_VAL": 1})
    said = unite("train", CONST, "--out", tmp_path / "run", "--batches", 1, *TINY, *still).stderr
    assert (said.count("Fetching checkpoint"), first in said) == (1, False)
    taken, source = weights(tmp_path / "run"), weights(tiny_run)
    for task in ("seg", "normal"):
        key = f"branches.{task}.trunk.stages.0.0.conv.weight"
        torch.testing.assert_close(taken[key], source[key], rtol=0, atol=0)


@pytest.mark.slow
def test_two_slots_share_one_download(trial, master, tiny_run):
    start = {"TRAIN.START_FROM": "trial:1", "BASE_FACTOR": 0}
    config = small("distributed.yaml", hyperparameters=start)
    request = {"modelDefinition": [], "config": json.dumps(config)}
    master.experiments.append(experiment := Experiment(master, request))
    unite("init", experiment.upload)
    experiment.searcher.start()
    later = master.run(master.trials[1])
    assert (later.state, later.log.count("Fetching checkpoint")) == ("COMPLETED", 1), later.log
    key = "branches.seg.trunk.stages.0.0.conv.weight"
    assert weights(master.storage / later.checkpoints[-1][1])[key].equal(weights(tiny_run)[key])


def test_each_way_to_miss_the_weights_has_its_remedy(trial, master, tmp_path, monkeypatch):
    def failure(name):
        """The line of a trial's log, which starts with `Error` if the master is to try again."""
        with isolated(), pytest.raises(UserError) as raised:
            fetch_model(name)
        return failures.describe(raised.value, {"max_restarts": 0})

    (_, first), (_, last) = trial.checkpoints
    assert "neither trial:NUMBER nor" in failure("checkpoint:../../elsewhere")
    assert "has no trial 2" in failure("trial:2")
    assert f"has no checkpoint {NO_SUCH}" in failure(f"checkpoint:{NO_SUCH}")
    shutil.rmtree(master.storage / first)
    assert failure(f"checkpoint:{first}").startswith(f"Error: Checkpoint {first} cannot be fetched")
    trial.deleted.add(last)
    assert failure("trial:1").startswith(f"{failures.MISTAKE} The master has deleted")
    trial.checkpoints = []
    assert "saved no checkpoint" in failure("trial:1")
    trial.state = "ACTIVE"
    assert "has not ended" in refusal("train", CONST, "--out", tmp_path / "a", "--from", "trial:1")
    monkeypatch.setenv("DET_MASTER", offline_environment(tmp_path)["DET_MASTER"])
    monkeypatch.delenv("DET_USER_TOKEN")
    assert failure("trial:1").startswith("Error: No Determined master answers")
    assert not list(tmp_path.glob("cache/**/*.pth"))
