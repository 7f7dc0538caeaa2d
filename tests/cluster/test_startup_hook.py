"""The start-up hook, in an image that lacks packages and has no network."""

import re
import sysconfig
import venv
import zipfile
from importlib import metadata
from pathlib import Path

import pytest

from tests.support.commands import ROOT
from tests.support.container import launch
from tests.support.submitting import submit
from unite.settings.layers import Layer, resolve
from unite.training.needs import needed_packages
from unite.utils import packages

LACKING = ("yacs", "timm", "scipy", "safetensors", "huggingface_hub", "__editable__", "unite")


def image(folder):
    """An environment with this one's packages, less a few. Returns its site-packages."""
    venv.create(folder, symlinks=True)
    (own,) = folder.glob("lib/*/site-packages")
    for entry in Path(sysconfig.get_path("purelib")).iterdir():
        if not entry.name.startswith(LACKING) and entry.name != "__pycache__":
            (own / entry.name).symlink_to(entry)
    return own


def repack(name, folder):
    installed = metadata.distribution(name)
    folder.mkdir()
    with zipfile.ZipFile(folder / f"{name}-{installed.version}-py3-none-any.whl", "w") as wheel:
        for file in installed.files:
            if file.suffix != ".pyc":
                wheel.write(file.locate(), file)


def test_it_installs_only_what_is_missing_and_needed_or_else_names_it(master, tmp_path):
    trial, installed = submit(master, "const.yaml"), image(tmp_path / "image")
    offline = {"PIP_NO_INDEX": "1", "PIP_FIND_LINKS": "", "UNITE_WHEELS": str(tmp_path / "wheels")}
    container = {"python": tmp_path / "image/bin/python3", "hook": True, "variables": offline}
    status, log = launch(master, trial, **container)
    assert (status, "This container lacks yacs>=0.1.8, and" in log) == (1, True), log

    repack("yacs", tmp_path / "wheels")
    assert (master.run(trial, **container).state, trial.restarts) == ("COMPLETED", 0), trial.log
    assert trial.checkpoints[-1][0] == 6
    added = {
        entry.name.partition("-")[0] for entry in installed.iterdir() if not entry.is_symlink()
    }
    assert added - {"__pycache__"} == {"yacs"}

    trial.hparams["MTL.BACKBONE_TYPE"] = "DINOv2S"
    status, log = launch(master, trial, **container)
    assert (status, "This container lacks timm>=1.0, and" in log) == (1, True), log


@pytest.mark.parametrize(
    ("settings", "needed"),
    [
        ({"MTL.WEIGHT_PER_TASK": "weights.pth"}, []),
        ({"MTL.WEIGHT_PER_TASK": "model.safetensors"}, ["safetensors"]),
        ({"CACHE.ENABLED": True, "TRAIN.VIEWS": 1, "MODEL.FROZEN_STAGES": 1}, ["safetensors"]),
        ({"MTL.WEIGHT_PER_TASK": "imagenet"}, ["huggingface_hub", "safetensors"]),
        ({"DATASET_NAME": "pascal_context"}, ["scipy"]),
    ],
)
def test_what_an_experiment_needs(settings, needed):
    cfg = resolve([Layer({"MTL.WEIGHT_PER_TASK": "random"} | settings, "test")])
    assert [text.partition(">=")[0] for text in needed_packages(cfg)] == needed


def test_a_version_that_is_too_old_counts_as_missing():
    assert packages.missing(["pillow>=1", "pillow>=999", "no-such"]) == ["pillow>=999", "no-such"]


def test_the_hook_knows_every_dependency():
    project = (ROOT / "pyproject.toml").read_text()
    needed = re.findall(
        r'"(.+?)"', re.search(r"^dependencies = \[(.*?)^\]", project, re.S | re.M)[1]
    )
    needed += re.findall(r'^dinov2 = \["(.+)"\]', project, re.M)
    elsewhere = ("determined", "torch", "numpy", "click", "jinja2", "contourpy", "optuna")
    assert {*packages.ALWAYS, *packages.SOMETIMES} == {
        text for text in needed if not text.startswith(elsewhere)
    }
    assert next(text for text in needed if text.startswith("determined")) in packages.BUNDLED
