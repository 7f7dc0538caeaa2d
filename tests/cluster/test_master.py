"""The cluster's path, from the real `det experiment create` to the launcher, on a stub master."""

import random
import re
import shutil
import subprocess
import sys

import pytest
import torch

from tests.support import old_driver
from tests.support.commands import ROOT, unite
from tests.support.datasets import settings, write_folder
from tests.support.oracles import one_cycle_rates
from tests.support.stub_master import DEFAULTS, merged
from tests.support.stub_searcher import Searcher
from tests.support.submitting import det, submit
from unite.inference.checkpoint import read_checkpoint
from unite.inference.choosing import find_checkpoint
from unite.settings.yaml_files import read_yaml

ASHA = "experiments/search/asha.yaml"
SHORT_SEARCH = {"max_length": {"epochs": 4}, "max_time": 4, "max_trials": 3}


def last_checkpoint(master, trial):
    return master.storage / trial.checkpoints[-1][1]


@pytest.mark.parametrize("experiment", ["const.yaml", "distributed.yaml"])
def test_a_trial_is_preempted_resumes_and_is_continued(master, experiment):
    trial = submit(master, experiment)
    if experiment == "distributed.yaml":  # where the slots must agree on it
        master.preempt.set()
        master.run(trial)
        assert [step for step, _ in trial.checkpoints] == [2], trial.log
        assert master.posted("/ack_preemption")
        master.preempt.clear()

    assert master.run(trial).state == "COMPLETED", trial.log
    before = read_checkpoint(last_checkpoint(master, trial))
    det(master, "experiment", "continue", 1, "--config", "searcher.max_length.epochs=4")
    assert (master.run(trial).state, trial.restarts) == ("COMPLETED", 0), trial.log
    rates = {step: report["lr_trunk"] for step, report in trial.reported("training").items()}
    first, longer = one_cycle_rates(0.003, 6), one_cycle_rates(0.003, 12)
    expected = {s: (first if s <= 6 else longer)[s - 1] for s in (2, 3, 4, 6, 8, 9, 10, 12)}
    assert rates == pytest.approx(expected)
    assert list(trial.reported("validation")) == [3, 6, 9, 12]

    last = read_checkpoint(last_checkpoint(master, trial))
    assert last.record["history"][:6] == before.record["history"]
    assert last.weights["branches.seg.trunk.stages.0.0.norm.num_batches_tracked"] == 12
    assert last.record["metrics"]["mIoU"] == trial.reported("validation")[12]["mIoU"]
    here = re.search(r"^mean +(\S+)", unite("evaluate", last.path).stdout, re.M)[1]
    assert float(here) == pytest.approx(last.record["metrics"]["mean"], rel=1e-3)


def test_a_continuation_that_cannot_work_is_refused_by_name(master, tiny_run):
    trial, source = submit(master, "const.yaml", max_restarts=0), find_checkpoint(tiny_run)
    shutil.copytree(source, master.storage / source.name)
    trial.checkpoints, trial.state = [(6, source.name)], "COMPLETED"
    changes = ["hyperparameters.global_batch_size=3", "hyperparameters.MODEL.SHORTCUT=false"]
    changes += ["optimizations.aggregation_frequency=2", "searcher.max_length.epochs=9"]
    det(master, "experiment", "continue", 1, *(f"--config={change}" for change in changes))
    assert master.run(trial).state == "ERROR"
    assert (
        "MODEL.SHORTCUT was True and is now False; global_batch_size was 2 and is now 3; "
        "optimizations.aggregation_frequency was 1 and is now 2"
    ) in trial.log
    assert not trial.reports


@pytest.mark.parametrize("slots", [1, 2])
def test_a_trial_that_the_searcher_stops_ends_at_that_validation(master, slots):
    resources = {"slots_per_trial": slots}
    trial = submit(
        master, ASHA, searcher=SHORT_SEARCH, resources=resources, checkpoint_policy="none"
    )
    master.searcher.rungs[1].append(-100)  # an earlier trial's, which none can beat
    assert (master.run(trial).state, trial.restarts) == ("COMPLETED", 0), trial.log
    assert [report[:2] for report in trial.reports] == [
        ("training", 2),
        ("training", 3),
        ("validation", 3),
    ]
    assert len(master.trials) == 2
    record = read_checkpoint(last_checkpoint(master, trial)).record
    assert (len(trial.checkpoints), record["step"]) == (1, 3)
    assert record["metrics"]["mIoU"] == trial.reported("validation")[3]["mIoU"]


def test_a_trial_whose_patience_is_spent_completes_with_a_checkpoint(master):
    own = {"BASE_LR": 0, "TRAIN.FREEZE_BN": True, "TRAIN.PATIENCE": 1}
    changes = {"hyperparameters": own, "searcher": {"max_length": {"epochs": 5}}}
    trial = master.run(submit(master, "distributed.yaml", **changes))
    assert (trial.state, trial.restarts) == ("COMPLETED", 0), trial.log
    assert (list(trial.reported("validation")), trial.checkpoints[-1][0]) == ([3, 6], 6)


def test_the_search_for_two_cores_runs_on_a_master_too(master):
    own = {"DATASET_NAME": "rooms", "CACHE.DIR": str(master.home / "cache")}
    trial = submit(master, "experiments/search/dinov2.yaml", hyperparameters=own)
    master.searcher.rungs[1].append(-1e9)  # an earlier trial's, which none can beat
    assert (master.run(trial).state, len(master.trials)) == ("COMPLETED", 2), trial.log
    assert master.searcher.rungs[1][1] == -trial.reported("validation")[3]["overall"]


@pytest.mark.parametrize("slots", [1, 2])
def test_a_diverged_trial_is_a_labelled_error_and_the_search_goes_on(master, slots):
    changes = {"hyperparameters": {"BASE_LR": 1e38}, "resources": {"slots_per_trial": slots}}
    trial = master.run(submit(master, ASHA, searcher=SHORT_SEARCH, **changes))
    assert (trial.state, trial.label, trial.restarts) == ("ERROR", "Diverged", 0), trial.log
    assert [other.state for other in master.trials[1:]] == ["ACTIVE"]
    assert not trial.checkpoints
    assert not trial.reported("validation")
    described = det(master, "trial", "describe", 1)
    assert "ERROR" in described
    assert "diverged_at_step" in described


def test_with_no_log_policy_a_diverged_trial_is_still_marked_and_not_restarted(master):
    trial = submit(master, "const.yaml", ["log_policies"], hyperparameters={"BASE_LR": 1e38})
    assert (master.run(trial).state, trial.restarts) == ("COMPLETED", 0), trial.log
    assert master.posted("/early_exit") == [{"reason": "EXITED_REASON_INVALID_HP"}]
    assert trial.reported("divergence") == {2: {"diverged_at_step": 2}}
    assert not trial.checkpoints


@pytest.mark.parametrize("path", sorted(ROOT.glob("experiments/search/*")), ids=lambda p: p.stem)
def test_a_search_gives_the_same_trials_for_the_same_seed(path):
    def trials(config, map_order):
        drawn = []
        config = merged(DEFAULTS | config, {"searcher": {"max_trials": 8}})
        searcher = Searcher(config, random.Random(map_order), lambda *trial: drawn.append(trial))
        for _ in range(8):
            searcher.start()
        return drawn

    config = read_yaml(path)
    assert "experiment_seed" in config["reproducibility"]
    assert trials(config, 0) == trials(config, 1)
    space = {"type": "double", "minval": 0, "maxval": 1}
    config["hyperparameters"]["NESTED"] = {"A": space, "B": space}
    assert trials(config, 0) != trials(config, 1)


def test_another_trials_checkpoint_gives_its_weights_and_a_fresh_schedule(master, tiny_run):
    source = find_checkpoint(tiny_run)
    shutil.copytree(source, master.storage / source.name)
    changes = {"searcher": {"source_checkpoint_uuid": source.name}}
    trial = master.run(submit(master, "const.yaml", hyperparameters={"BASE_FACTOR": 0}, **changes))
    assert list(trial.reported("training")) == [2, 3, 4, 6], trial.log
    assert trial.reported("training")[6]["lr_fusion"] == pytest.approx(0.003 / 250_000)
    last = read_checkpoint(last_checkpoint(master, trial))
    assert [entry["step"] for entry in last.record["history"]] == [2, 3, 3, 4, 6, 6]
    key = "branches.seg.trunk.stages.0.0.conv.weight"
    assert last.weights[key].equal(read_checkpoint(source).weights[key])


def test_a_checkpoint_of_the_users_data_opens_without_that_data(master):
    data = settings(write_folder(master.home / "set"))
    trial = master.run(submit(master, "const.yaml", hyperparameters=data))
    shutil.rmtree(master.home / "set")
    script = "import sys, determined.pytorch as p\n"
    script += "print(p.load_trial_from_checkpoint_path(sys.argv[1]).cfg.CLASS_NAMES[-1])"
    command = [sys.executable, "-c", script, last_checkpoint(master, trial)]
    assert subprocess.check_output(command, cwd=master.home).strip() == b"column"


@pytest.mark.skipif(not torch.version.cuda, reason="needs a torch that is built for CUDA")
def test_two_slots_whose_driver_is_too_old_train_on_the_cpu(master):
    variables = old_driver.variables(master.home, master.environment["PATH"])
    variables["STUB_PRELUDE"] = old_driver.PRELUDE
    trial = master.run(submit(master, "distributed.yaml"), gpus=True, variables=variables)
    assert (trial.state, trial.restarts) == ("COMPLETED", 0), trial.log
    assert trial.checkpoints[-1][0] == 6
    assert trial.log.count("NVIDIA driver 470.57.02") == 1
