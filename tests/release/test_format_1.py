"""What users stored with release 0.1 opens, whole, and gives the same results."""

import json
import re
import shutil
import subprocess

import numpy as np
import pytest
import torch
from PIL import Image

from tests.support.commands import (
    CONST,
    FORKED_PYTHON,
    ROOT,
    assert_same_update,
    figures,
    history,
    unite,
    variant,
)
from unite.building.experiment import Overrides, load_experiment
from unite.settings.layers import flatten

each_run = pytest.mark.parametrize("name", ["three", "half", "adapters"])
AS_GIVEN = ["--set", "INPUT_SHORT_SIDE=0"]  # which is quicker to trace, and the same for 102.png


def as_released(results):
    """Less the metric that came later."""
    if isinstance(results, list):
        return list(map(as_released, results))
    return {key: value for key, value in results.items() if key != "overall"}


def read(path):
    return np.load(path) if path.suffix == ".npy" else np.asarray(Image.open(path))


@each_run
def test_it_evaluates_predicts_and_reports_alike(release, tmp_path, name):
    old = release / name
    scores = figures(unite("evaluate", old / "stored", "--json").stdout)
    assert as_released(scores) == pytest.approx(
        json.loads((old / "scores.json").read_text()), abs=1e-4
    )

    unite("predict", old / "stored", release / "set/val/images", "--out", tmp_path / "new")
    files = [path.relative_to(old / "predictions") for path in old.glob("predictions/*/*")]
    assert {path.relative_to(tmp_path / "new") for path in tmp_path.glob("new/*/*")} == set(files)
    for file in (file for file in files if file.parent.name != "preview"):
        ours, theirs = read(tmp_path / "new" / file), read(old / "predictions" / file)
        assert ours.dtype == theirs.dtype
        np.testing.assert_allclose(ours, theirs, atol=1e-4)

    def cells(page):
        text = page.read_text(encoding="utf-8").partition("All settings")[0]
        text = re.sub("<h2>Predicted against true.*?<h2>", "", text, flags=re.S)  # which is newer
        text = re.sub(r'(<td class="bar".*?</td>).*?</tr>', r"\1", text, flags=re.S)  # only the IoU
        return re.findall(r">([-+\d.]+)</td>", text), len(
            re.findall(r"<img(?![^>]*other tasks)", text)
        )  # less two newer plots

    unite("report", old / "stored", "--out", tmp_path / "report.html")
    ours, theirs = cells(tmp_path / "report.html"), cells(old / "report.html")
    if name != "adapters":
        assert ours == theirs
    else:  # the release's page had scores from cached features, and today's has `evaluate`'s
        assert (len(ours[0]), ours[1]) == (len(theirs[0]), theirs[1])
        scores = json.loads((old / "scores.json").read_text())
        shown = [value for key, value in scores.items() if not key.endswith(("loss", "protocol"))]
        assert {float(f"{value:.4g}") for value in shown} <= set(map(float, ours[0]))


@each_run
def test_it_resumes_to_the_same_end(release, tmp_path, name):
    run = shutil.copytree(release / name / "run", tmp_path / "run")
    unite("train", CONST, "--out", run, "--resume")
    assert_same_update(run, release / name / "whole", release / name / "run", within=1e-4)
    theirs = history(release / name / "whole")
    assert as_released(history(run)) == [pytest.approx(entry, abs=1e-4) for entry in theirs]
    assert all("overall" in entry for entry in history(run) if entry["kind"] == "validation")


@pytest.mark.skipif(torch.__version__ < "2.9", reason="exporting needs a recent torch")
@each_run
@pytest.mark.slow("half", "adapters")
def test_its_export_predicts_as_the_release_did(release, tmp_path, name):
    size = ["--size", 33, 49] if name == "three" else []  # the slow cases trace every size
    unite("export", release / name / "stored", "--out", tmp_path / "model.pt2", *AS_GIVEN, *size)
    stored = {"class_names": "", "tasks": "", "normal_protocol": ""}
    model = torch.export.load(tmp_path / "model.pt2", extra_files=stored).module()
    image = torch.tensor(read(release / "set/val/images/102.png")).permute(2, 0, 1)
    outputs, old = model(image[None].float()), release / name / "predictions"
    assert list(outputs) == json.loads(stored["tasks"])
    assert json.loads(stored["class_names"])[-1] == "column"
    assert (outputs["seg"][0].argmax(0).numpy() == read(old / "seg/102.png")).mean() > 0.998
    normals = outputs["normal"][0].permute(1, 2, 0)
    np.testing.assert_allclose(normals, read(old / "normal/102.npy"), atol=1e-3)


def test_it_resumes_with_the_new_version_of_its_recipe(release, tmp_path):
    run, whole = shutil.copytree(release / "own/run", tmp_path / "run"), release / "own/whole"
    for _ in range(2):  # the second time, the run is of the new format
        unite("train", ROOT / "experiments/folder/cpu.yaml", "--out", run, "--resume")
    assert_same_update(run, whole, release / "own/run", within=1e-4)
    assert as_released(history(run)[:-1]) == [
        pytest.approx(entry, abs=1e-4) for entry in history(whole)[:-1]
    ]
    assert "depth_rmse" not in figures(unite("evaluate", run, "--json").stdout)


def test_its_config_still_serves_as_settings(release, tmp_path):
    config = release / "half/whole/config.yaml"
    experiment = variant(tmp_path, f"{CONST.parent}/experiments/configs/rooms.yaml", str(config))
    unite("train", experiment, "--out", tmp_path / "run", "--epochs", 2, "--batch-size", 2)
    theirs = history(release / "half/whole")
    assert as_released(history(tmp_path / "run")) == [
        pytest.approx(entry, abs=1e-4) for entry in theirs
    ]


def test_determined_still_opens_its_checkpoint(release):
    script = "import sys, unite, determined.pytorch as p\n"
    script += "print(p.load_trial_from_checkpoint_path(sys.argv[1]).cfg.MTL.TASKS)"
    checkpoint = next(release.glob("three/whole/checkpoints/*"))
    output = subprocess.check_output([*FORKED_PYTHON, "-c", script, checkpoint], cwd=release)
    assert output.strip() == b"['seg', 'normal', 'depth']"


@pytest.mark.parametrize("version", [1, 2])  # test_programs.py has the latest release's
def test_its_recipes_mean_the_same(made_by, version):
    release = made_by(version)
    code, data = release / "code", Overrides({"CLASS_NAMES": ["a", "b"]})
    for path, settings in json.loads((release / "recipes.json").read_text()).items():
        assert flatten(load_experiment(code / path, code, data).cfg).items() >= settings.items()
