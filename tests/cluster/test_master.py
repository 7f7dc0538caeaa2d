"""The cluster's path, from the real `det experiment create` to the launcher, on a stub master."""

import errno
import json
import random
import re
import shutil
import subprocess

import pytest
import requests
import torch

from tests.support import old_driver
from tests.support.commands import EXPERIMENTS, FORKED_PYTHON, ROOT, unite
from tests.support.datasets import settings, write_folder
from tests.support.loopback import TOKEN
from tests.support.oracles import one_cycle_rates
from tests.support.photos import add, photo, sides
from tests.support.stub_experiment import DEFAULTS, merged
from tests.support.stub_searcher import Searcher
from tests.support.submitting import det, submit
from unite import UserError
from unite.building.experiment import Overrides, experiment_from
from unite.storage.checkpoint import read_checkpoint
from unite.storage.selection import find_checkpoint
from unite.training import failures
from unite.utils.yaml_files import read_yaml

ASHA = "experiments/search/asha.yaml"
LONGER = ("name=single", "max_length.epochs=4")
SHORT_SEARCH = {"max_length": {"epochs": 4}, "max_time": 4, "max_trials": 3}


def last_checkpoint(master, trial):
    return master.storage / trial.checkpoints[-1][1]


@pytest.mark.parametrize("experiment", ["const.yaml", "distributed.yaml"])
@pytest.mark.slow("const.yaml")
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
    det(master, "experiment", "continue", 1, *(f"--config=searcher.{c}" for c in LONGER))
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


@pytest.mark.parametrize("slots", [1, 2])
@pytest.mark.slow("1")
def test_a_trial_that_the_searcher_stops_ends_at_that_validation(master, slots):
    resources = {"slots_per_trial": slots}
    trial = submit(
        master, ASHA, searcher=SHORT_SEARCH, resources=resources, checkpoint_policy="none"
    )
    trial.experiment.searcher.rungs[0][1].append(-100)  # an earlier trial's, which none can beat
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


@pytest.mark.slow
def test_a_trial_whose_patience_is_spent_completes_with_a_checkpoint(master):
    own = {"BASE_LR": 0, "TRAIN.FREEZE_BN": True, "TRAIN.PATIENCE": 1}
    changes = {"hyperparameters": own, "searcher": {"max_length": {"epochs": 5}}}
    trial = master.run(submit(master, "distributed.yaml", **changes))
    assert (trial.state, trial.restarts) == ("COMPLETED", 0), trial.log
    assert (list(trial.reported("validation")), trial.checkpoints[-1][0]) == ([3, 6], 6)


@pytest.mark.slow
def test_the_search_for_two_cores_runs_on_a_master_too(master):
    rooms = {"DATASET_NAME": "rooms", "CACHE.DIR": str(master.home / "cache")}
    search = read_yaml(ROOT / "experiments/search/dinov2.yaml")["searcher"]
    trial = submit(master, "experiments/search/dinov2.yaml", hyperparameters=rooms, searcher=search)
    trial.experiment.searcher.rungs[0][1].append(-1e9)  # an earlier trial's, which none can beat
    assert (master.run(trial).state, len(master.trials)) == ("COMPLETED", 2), trial.log
    assert trial.experiment.searcher.rungs[0][1][1] == -trial.reported("validation")[3]["overall"]


@pytest.mark.parametrize("slots", [1, 2])
@pytest.mark.slow("2")
def test_a_diverged_trial_is_a_labelled_error_and_the_search_goes_on(master, slots):
    changes = {"hyperparameters": {"BASE_LR": 1e38}, "resources": {"slots_per_trial": slots}}
    trial = master.run(submit(master, ASHA, searcher=SHORT_SEARCH, **changes))
    assert (trial.state, trial.label, trial.restarts) == ("ERROR", "Diverged", 0), trial.log
    assert [other.state for other in master.trials[1:]] == ["ACTIVE"]
    assert not trial.checkpoints
    assert not trial.reported("validation")
    assert 1 <= trial.log.count("Training diverged. The") <= slots
    assert "in give_up" not in trial.log  # the only traceback is the launcher's
    described = det(master, "trial", "describe", 1)
    assert "ERROR" in described
    assert "diverged_at_step" in described


@pytest.mark.slow
def test_with_no_log_policy_a_diverged_trial_is_still_marked_and_not_restarted(master):
    trial = submit(master, "const.yaml", ["log_policies"], hyperparameters={"BASE_LR": 1e38})
    assert (master.run(trial).state, trial.restarts) == ("COMPLETED", 0), trial.log
    assert master.posted("/early_exit") == [{"reason": "EXITED_REASON_INVALID_HP"}]
    assert trial.reported("divergence") == {2: {"diverged_at_step": 2}}
    assert not trial.checkpoints


@pytest.mark.slow
def test_a_trial_that_loses_the_hub_is_restarted(master):
    weights = {"MTL.WEIGHT_PER_TASK": "hf:timm/resnet18.tv_in1k"}
    trial = master.run(submit(master, "const.yaml", hyperparameters=weights))
    assert (trial.state, trial.label, trial.restarts) == ("ERROR", None, 1), trial.log
    assert trial.log.count("Error: MTL.WEIGHT_PER_TASK: cannot fetch") == 2


@pytest.mark.parametrize(
    ("cause", "restarted"),
    [
        (FileNotFoundError(errno.ENOENT, ""), False),
        (OSError(errno.ESTALE, ""), True),
        (OSError(errno.EIO, ""), True),
        (ConnectionResetError(), True),
    ],
)
def test_only_a_lost_drive_or_connection_is_worth_a_restart(cause, restarted):
    config, error = read_yaml(ROOT / "const.yaml"), UserError("a.png cannot be read.")
    error.__context__ = cause
    assert failures.is_final(config, failures.describe(error, config)) != restarted
    assert ("Add to log_policies" in failures.describe(error, {})) != restarted


def test_the_stub_answers_a_continuation_as_the_real_master_did(master, shared):
    submit(master, "const.yaml").state = "COMPLETED"
    for line in (shared / "data/master/continue.jsonl").read_text().splitlines():
        real = json.loads(line)
        reply = requests.post(
            master.url + real["path"],
            json=real["request"] | {"id": 1},
            headers={"Authorization": f"Bearer {TOKEN}"},
        )
        assert reply.status_code == real["status"]
        assert reply.json().get("error") == real["reply"].get("error")


@pytest.mark.parametrize("path", EXPERIMENTS, ids=lambda path: path.stem)
def test_every_recipe_takes_the_searcher_of_the_test_mode(path, shared):
    real = json.loads((shared / "data/master/test-mode-trial.json").read_text())["config"]
    config = read_yaml(path) | {"description": real["description"]}
    config["searcher"] = real["searcher"] | {"metric": config["searcher"]["metric"]}
    config["optimizations"] = {"aggregation_frequency": 4}
    loop = experiment_from(config, "", ROOT, Overrides({"DATASET_NAME": "rooms"})).loop
    assert loop.updates(1) == 1
    assert failures.is_final(read_yaml(path), f"{failures.MISTAKE} A setting is unknown.")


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
    config["searcher"]["name"] = "random"  # a grid draws nothing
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


@pytest.mark.slow
def test_a_continued_trial_keeps_its_hold_out_when_a_held_out_mask_gains_a_class(master):
    root, names = master.home / "set", ("dark", "light", "rare")
    for index in range(7):
        add(root, f"{index}.png", photo(index), names=names)
    trial = master.run(submit(master, "const.yaml", hyperparameters=settings(root, tasks=["seg"])))
    before = read_checkpoint(last_checkpoint(master, trial)).record
    (held,) = sides(root)[1]
    add(root, held, photo(int(held[0])), classes=[0, 2], names=names)
    assert held in sides(root)[0]
    det(master, "experiment", "continue", 1, *(f"--config=searcher.{c}" for c in LONGER))
    assert master.run(trial).state == "COMPLETED", trial.log
    after = read_checkpoint(last_checkpoint(master, trial)).record
    assert (after["step"], after["validation_set"]) == (12, before["validation_set"])


def test_a_checkpoint_of_the_users_data_opens_without_that_data(master):
    data = settings(write_folder(master.home / "set"))
    trial = master.run(submit(master, "const.yaml", hyperparameters=data))
    shutil.rmtree(master.home / "set")
    script = "import sys, determined.pytorch as p\n"
    script += "print(p.load_trial_from_checkpoint_path(sys.argv[1]).cfg.CLASS_NAMES[-1])"
    command = [*FORKED_PYTHON, "-c", script, last_checkpoint(master, trial)]
    assert subprocess.check_output(command, cwd=master.home).strip() == b"column"


@pytest.mark.skipif(not torch.version.cuda, reason="needs a torch that is built for CUDA")
@pytest.mark.slow
def test_two_slots_whose_driver_is_too_old_train_on_the_cpu(master):
    variables = old_driver.variables(master.home, master.environment["PATH"])
    variables["STUB_PRELUDE"] = old_driver.PRELUDE
    trial = master.run(submit(master, "distributed.yaml"), gpus=True, variables=variables)
    assert (trial.state, trial.restarts) == ("COMPLETED", 0), trial.log
    assert trial.checkpoints[-1][0] == 6
    assert trial.log.count("NVIDIA driver 470.57.02") == 1
