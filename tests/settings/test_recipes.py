import json
import subprocess
import sys

import pytest
import torch
from determined import experimental, pytorch

from tests.support.commands import EXPERIMENTS, ROOT, TINY_SETTINGS
from tests.support.datasets import write_folder
from unite.building import build
from unite.building.experiment import Overrides, load_experiment
from unite.building.resolve import resolve
from unite.model_def import UNITETrial
from unite.settings.determined_keys import KEYS
from unite.settings.layers import Layer, flatten
from unite.storage.checkpoint import read_checkpoint
from unite.utils.yaml_files import read_yaml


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
    assert (joint.loop.length.count, joint.config["hyperparameters"]["global_batch_size"]) == (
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


@pytest.mark.parametrize("path", EXPERIMENTS, ids=lambda path: path.stem)
def test_every_experiment_builds_its_trial_as_the_local_test_mode_does(path, tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_DATA_HOME", str(tmp_path))
    # Nothing here reads the gigabytes of weights and momentum, so they are left unwritten.
    for slow in ("uniform_", "normal_", "copy_"):
        monkeypatch.setattr(torch.Tensor, slow, lambda tensor, *_, **__: tensor)
    monkeypatch.setattr(torch, "zeros_like", torch.empty_like)
    monkeypatch.setattr(torch, "eye", lambda size: torch.empty(0, size))
    config = read_yaml(path)
    if "folder" in (path.parent.name, path.stem):  # its classes are in the user's files
        config["hyperparameters"]["DATASET_DIR"] = str(write_folder(tmp_path))
    with pytorch.init(hparams=config["hyperparameters"], exp_conf=config) as context:
        trial = UNITETrial(context)
    assert list(trial.net.branches) == trial.cfg.MTL.TASKS
    chooses = path.parent.name == "search" or "compare" in path.name
    assert (trial.cfg.TRAIN.HOLDOUT > 0) == (chooses and trial.cfg.DATASET_NAME != "folder")


@pytest.mark.parametrize("path", EXPERIMENTS, ids=lambda path: path.stem)
def test_every_experiment_passes_the_local_test_mode_on_rooms(path, tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_DATA_HOME", str(tmp_path / "data"))
    (tmp_path / "code").mkdir()
    monkeypatch.chdir(tmp_path / "code")
    config = read_yaml(path)
    config["hyperparameters"] |= TINY_SETTINGS
    config["hyperparameters"] |= {
        "DATASET_NAME": "rooms",
        "MTL.WEIGHT_PER_TASK": "random",
        "n_workers": 0,
        "INPUT_SHORT_SIDE": 0,
        "CACHE.DIR": str(tmp_path / "cache"),
    }
    experimental.test_one_batch(UNITETrial, config)
    (saved,) = tmp_path.glob("data/determined/*/state_dict.pth")
    assert read_checkpoint(saved.parent).record["step"] == 1


@pytest.mark.parametrize("path", sorted(ROOT.glob("experiments/search/*")), ids=lambda p: p.stem)
def test_every_value_of_a_search_is_a_valid_setting(path):
    spaces = flatten(read_yaml(path)["hyperparameters"])
    choices = {key: v["vals"] for key, v in spaces.items() if isinstance(v, dict) and "vals" in v}
    assert choices
    for key, values in choices.items():
        resolved = [flatten(resolve([Layer({key: value}, path.name)]))[key] for value in values]
        assert resolved == values
