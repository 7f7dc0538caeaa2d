import json
import subprocess
import sys

import pytest
import torch

from experiments import build
from experiments.determined_keys import KEYS
from experiments.experiment import Overrides, load_experiment
from tests.support.commands import ROOT

EXPERIMENTS = [
    *sorted(ROOT.glob("*.yaml")),
    *sorted(p for p in ROOT.glob("experiments/*/*.yaml") if p.parent.name != "configs"),
]


def test_a_master_would_accept_every_experiment(shared):
    checker = [shared / "tools" / "check_expconf.py", shared / "data" / "determined-schemas"]
    result = subprocess.run(
        [sys.executable, *checker, *EXPERIMENTS], capture_output=True, text=True
    )
    assert result.returncode == 0, result.stdout
    assert result.stdout.count("ok ") == len(EXPERIMENTS)


@pytest.mark.parametrize("name", ["vgg16v1", "r50v3p"])
def test_full_size_recipes_start_from_their_single_task_runs(name):
    def load(file):
        return load_experiment(ROOT / "experiments" / "nyud" / f"{file}.yaml", ROOT, Overrides())

    joint = load(name)
    assert (name.upper(), [321, 321]) == (joint.cfg.MTL.BACKBONE_TYPE, joint.cfg.TRAIN.OUTPUT_SIZE)
    assert (joint.plan.length.count, joint.config["hyperparameters"]["global_batch_size"]) == (
        200,
        8,
    )
    with torch.device("meta"):
        net = build.network(joint.cfg)
        for task, entry in zip(joint.cfg.MTL.TASKS, joint.cfg.MTL.WEIGHT_PER_TASK, strict=True):
            alone = build.network(load(entry).cfg)
            assert list(alone.branches) == [task]
            net.branch(task).load_state_dict(
                alone.branch(task).state_dict() | {"trunk._extra_state": 1e-5}
            )


def test_the_known_keys_are_those_of_determineds_schemas(shared):
    for section, keys in KEYS.items():
        name = section.replace("_", "-") or "experiment"
        schema = json.loads((shared / "data" / "determined-schemas" / f"{name}.json").read_text())
        assert set(keys.split()) == set(schema["properties"])
