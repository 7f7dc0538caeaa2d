"""A program that was written against the latest release keeps working."""

import inspect
import json
import re
import shutil
import subprocess
from functools import partial

import pytest

import unite
from tests.release.public_names import describe_public_names
from tests.support.commands import BIN, ROOT, SMALL_OWN_DATA, TINY, offline_environment
from unite.building.experiment import Overrides, load_experiment
from unite.building.resolve import resolve
from unite.cli.main import main
from unite.settings.layers import Layer, flatten
from unite.studies.definition import N_SEEDS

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
def facts(latest_release):
    return json.loads((latest_release / "facts.json").read_text())


def test_the_public_names_take_the_same_arguments_and_compute_the_same(latest_release, facts):
    before, now = facts["public names"], describe_public_names(latest_release / "code")
    assert now.pop("outputs") == pytest.approx(before.pop("outputs"), abs=1e-4)
    assert {key: now[key][: len(value)] for key, value in before.items()} == before


def test_the_manuals_first_program_runs(latest_release, tmp_path, monkeypatch):
    """Its plug-ins are trained in `test_formats_2_and_3.py`."""
    monkeypatch.chdir(tmp_path)
    shutil.copytree(latest_release / "set", "mydata")
    shutil.copy(latest_release / "photos/images/p0.jpg", "photo.jpg")
    train = partial(unite.train, settings=SMALL_OWN_DATA, batches=2, batch_size=2)
    monkeypatch.setattr(unite, "train", train)
    page = (latest_release / "code/docs/python.md").read_text()
    exec(re.findall(r"```python\n(.*?)```", page, re.S)[0], names := {})
    assert names["result"]["normal"].shape == (48, 64, 3)


def test_every_function_flag_and_setting_remains(facts):
    for name, parameters in facts["functions"].items():
        now = inspect.signature(getattr(unite, name)).parameters.values()
        for parameter, (old_name, kind, default) in zip(
            list(now)[: len(parameters)], parameters, strict=True
        ):
            assert (parameter.name, parameter.kind.name) == (old_name, kind)
            if (name, old_name) == (
                "compare",
                "seeds",
            ):  # None is 3, or a study file's
                assert (parameter.default, default) == (None, repr(N_SEEDS))
                continue
            assert default in (repr(parameter.default), repr(parameter.empty))  # or gains one
    for name, flags in facts["flags"].items():
        now = {word for parameter in main.commands[name].params for word in parameter.opts}
        assert set(flags) <= now
    defaults = facts["defaults"]
    assert flatten(resolve([])).items() >= defaults.items()
    assert flatten(resolve([Layer(defaults, "the release")])).items() >= defaults.items()


def test_every_recipe_is_at_its_path_and_its_released_file_means_the_same(latest_release, facts):
    code, data = latest_release / "code", Overrides({"CLASS_NAMES": ["a", "b"]})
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


def test_a_subclass_of_the_trial_in_a_folder_of_its_own_trains(tmp_path):
    unite.init(tmp_path)
    (tmp_path / "mine.py").write_text(SUBCLASS)
    text = (tmp_path / "const.yaml").read_text()
    (tmp_path / "const.yaml").write_text(text.replace("model_def:UNITETrial", "mine:Mine"))
    output = command(tmp_path, "train", "const.yaml", "--out", "run", "--batches", 1, *TINY)
    assert "mine has ['seg', 'normal']" in output
