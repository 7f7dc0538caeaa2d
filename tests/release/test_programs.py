"""A program that was written against a release keeps working."""

import json
import re
import shutil
import subprocess
import sys

import pytest

import unite
from tests.support.commands import BIN, ROOT, TINY, metrics, offline_environment
from unite.building.experiment import Overrides, load_experiment
from unite.cli.main import main
from unite.settings.layers import Layer, flatten, resolve

# It prints each public class's public parameters, and what the released example computes.
PROGRAM = """
import inspect, json, sys, torch, modules, model_def
torch.manual_seed(0)
exec(sys.argv[1])
found = {"outputs": outputs["seg"].flatten()[::997].tolist(), "backbones": list(modules.BACKBONES)}
for name in sys.argv[2:]:
    public = eval(name)
    for call in (public, vars(public).get("forward")) if callable(public) else ():
        if call:
            own = inspect.signature(call).parameters.values()
            found[call.__qualname__] = [
                (p.name, p.kind.name, repr(p.default)) for p in own if not p.name.startswith("_")
            ]
print(json.dumps(found))
"""

SUBCLASS = """
from model_def import UNITETrial
from modules import Predictor, UNITENet

class Mine(UNITETrial):
    def __init__(self, context):
        super().__init__(context)
        assert isinstance(self.net, UNITENet) and isinstance(self.predictor, Predictor)
        print("mine has", self.cfg.MTL.TASKS)
"""


@pytest.fixture
def facts(release):
    return json.loads((release / "facts.json").read_text())


def test_the_public_names_take_the_same_arguments_and_compute_the_same(release):
    page = (release / "code/docs/python.md").read_text()
    example = re.search(r"```python\n(.*?)```", page, re.S)[1]
    names = re.findall(r"`((?:model_def|modules)\.[A-Za-z_]+)`(?<!\.py`)", page)
    assert len(names) == 9
    theirs, ours = (
        json.loads(
            subprocess.check_output([sys.executable, "-c", PROGRAM, example, *names], cwd=at)
        )
        for at in (release / "code", ROOT)
    )
    assert ours.pop("outputs") == pytest.approx(theirs.pop("outputs"), abs=1e-4)
    assert {key: ours[key][: len(value)] for key, value in theirs.items()} == theirs


def test_every_flag_setting_and_metric_name_remains(release, facts):
    for name, flags in facts["flags"].items():
        assert set(flags) <= {word for own in main.commands[name].params for word in own.opts}
    defaults = facts["defaults"]
    assert flatten(resolve([])).items() >= defaults.items()
    assert flatten(resolve([Layer(defaults, "the release")])).items() >= defaults.items()
    assert set(facts["metrics"]) <= set(metrics(release / "three/whole"))  # which resumes alike


def test_lists_and_predictions_for_its_two_tasks_still_serve_the_own_data_recipe(release):
    recipe, own = ROOT / "experiments/folder/cpu.yaml", {"DATASET_DIR": str(release / "set")}
    cfg = load_experiment(recipe, ROOT, Overrides(own | {"MTL.LOSS_FACTORS": [2, 7]})).cfg
    assert (cfg.MTL.TASKS, cfg.MTL.LOSS_FACTORS) == (["seg", "normal", "depth"], [2, 7, 1])
    assert {"mIoU", "mean"} < set(unite.score(recipe, release / "half/predictions", settings=own))


def test_every_recipe_is_at_its_path_and_its_released_file_means_the_same(release, facts):
    code, data = release / "code", Overrides({"CLASS_NAMES": ["a", "b"]})
    assert all((ROOT / path).is_file() for path in facts["configs"])
    for path, settings in facts["recipes"].items():
        load_experiment(ROOT / path, ROOT, data)
        assert flatten(load_experiment(code / path, code, data).cfg).items() >= settings.items()


def command(folder, *arguments):
    result = subprocess.run(
        [BIN / "unite", *map(str, arguments)],
        cwd=folder,
        env=offline_environment(folder),
        capture_output=True,
        text=True,
    )
    assert result.returncode == 0, result.stderr
    return result.stdout


def test_its_trial_folder_still_runs_its_own_code(release, tmp_path):
    trial = shutil.copytree(release / "trial", tmp_path / "trial")
    with (trial / "modules/backbones.py").open("a") as file:
        file.write('BACKBONES["Mine"] = BACKBONES["Mini"]\n')
    mine = ["--batches", 1, *TINY, "--set", "MTL.BACKBONE_TYPE=Mine"]
    command(tmp_path, "train", trial / "const.yaml", "--out", "run", *mine)
    scores = json.loads(command(tmp_path, "evaluate", "run", "--code", trial, "--json"))
    assert scores == pytest.approx(metrics(tmp_path / "run"), abs=0.02)


def test_a_subclass_of_the_trial_in_a_folder_of_its_own_trains(tmp_path):
    (tmp_path / "mine.py").write_text(SUBCLASS)
    (tmp_path / "model_def.py").write_text((ROOT / "model_def.py").read_text())
    text = (ROOT / "const.yaml").read_text().replace("config: ", f"config: {ROOT}/")
    (tmp_path / "const.yaml").write_text(text.replace("model_def:UNITETrial", "mine:Mine"))
    output = command(tmp_path, "train", "const.yaml", "--out", "run", "--batches", 1, *TINY)
    assert "mine has ['seg', 'normal']" in output
