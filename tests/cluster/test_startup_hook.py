"""The start-up hook, in an image that lacks packages and has no network."""

import re
import zipfile
from importlib import metadata

import pytest
from packaging.requirements import Requirement

from tests.support.commands import ROOT, TINY_SETTINGS, sets
from tests.support.container import image, launch, run_command
from tests.support.submitting import submit
from unite.utils import packages

LACKING = ("yacs", "timm", "safetensors", "huggingface_hub", "__editable__", "unite")


def repack(name, folder):
    installed = metadata.distribution(name)
    folder.mkdir()
    with zipfile.ZipFile(folder / f"{name}-{installed.version}-py3-none-any.whl", "w") as wheel:
        for file in installed.files:
            if file.suffix != ".pyc":
                wheel.write(file.locate(), file)


@pytest.mark.slow
def test_it_installs_what_is_missing_or_else_names_it(master, tmp_path):
    trial, python = submit(master, "const.yaml"), image(tmp_path / "image", LACKING)
    (installed,) = tmp_path.glob("image/lib/*/site-packages")
    offline = {"PIP_NO_INDEX": "1", "PIP_FIND_LINKS": "", "UNITE_WHEELS": str(tmp_path / "wheels")}
    container = {"python": python, "hook": True, "variables": offline}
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


@pytest.mark.slow
def test_two_slots_install_an_optional_package_once(master, tmp_path):
    trunk = {"MTL.BACKBONE_TYPE": "timm:resnet10t", "MTL.WEIGHT_PER_TASK": "random"}
    trial = submit(master, "distributed.yaml", hyperparameters=trunk)
    offline = {"PIP_NO_INDEX": "1", "PIP_FIND_LINKS": "", "UNITE_WHEELS": str(tmp_path / "wheels")}
    python = image(tmp_path / "image", ("timm", "__editable__", "unite"))
    repack("timm", tmp_path / "wheels")
    master.run(trial, python=python, hook=True, variables=offline)
    assert (trial.state, trial.restarts) == ("COMPLETED", 0), trial.log


@pytest.mark.slow
def test_a_command_installs_an_optional_package_when_it_needs_it(master, tmp_path):
    upload = submit(master, "const.yaml").experiment.upload
    offline = {"PIP_NO_INDEX": "1", "PIP_FIND_LINKS": "", "UNITE_WHEELS": str(tmp_path / "wheels")}
    python = image(tmp_path / "image", ("timm", "pycocotools", "__editable__", "unite"))
    repack("timm", tmp_path / "wheels")
    settings = TINY_SETTINGS | {"MTL.BACKBONE_TYPE": "DINOv2S", "MTL.WEIGHT_PER_TASK": "random"}
    command = ["unite", "train", "const.yaml", f"--out={tmp_path}/run", "--batches=1"]
    config = {"entrypoint": [*command, *sets(settings)]}
    status, log = run_command(master, config, upload, python=python, variables=offline)
    assert status == 0, log
    assert "Some settings and commands will not work. This container lacks pycocotools" in log
    assert list(tmp_path.glob("image/lib/*/site-packages/timm"))


def test_a_version_that_is_too_old_counts_as_missing():
    assert packages.missing(["pillow>=1", "pillow>=999", "no-such"]) == ["pillow>=999", "no-such"]


def test_the_dockerfile_installs_every_dependency_that_the_image_lacks(monkeypatch):
    project = (ROOT / "pyproject.toml").read_text()
    lists = re.findall(r"^(?:dependencies|all) = \[(.*?)\]$", project, re.S | re.M)
    needed = re.findall(r'"(.+?)"', "".join(lists))
    arguments = re.search(r"packages.py (install.*?) &&", (ROOT / "Dockerfile").read_text())[1]
    installed = []
    monkeypatch.setattr(packages, "install", installed.extend)
    monkeypatch.setattr("sys.argv", ["packages.py", *arguments.split()])
    with pytest.raises(SystemExit, match="0"):
        packages.main()
    in_the_image = ("determined", "torch", "torchvision", "numpy")
    assert set(installed) == {t for t in needed if Requirement(t).name not in in_the_image}
    assert next(text for text in needed if text.startswith("determined")) in packages.BUNDLED
