"""What users stored in formats 2 and 3 opens, whole, and gives the same results."""

import json
import shutil

import numpy as np
import pytest
import torch
from PIL import Image

from tests.release.making import WorkerThread
from tests.support.commands import (
    CONST,
    TINY_SETTINGS,
    assert_same_update,
    figures,
    history,
    sets,
    unite,
)
from tests.support.datasets import save
from tests.support.exports import labelme_json, photo, write_json
from tests.support.studies import in_this_process
from unite.storage.run_folder import RunFolder
from unite.utils.yaml_files import read_yaml

pytestmark = pytest.mark.skipif(torch.__version__ < "2.9", reason="exporting needs a recent torch")


@pytest.fixture(
    params=["2-named", "2-frozen", "3-planned", "3-timm", "3-plugins", "3-names", "3-kind"]
)
def old(request, made_by, no_plugins):
    """The folder of one stored run, as `making.store_run` leaves it."""
    version, name = request.param.split("-")
    return made_by(int(version)) / name


def its_plugins(old):
    file = {"plugins": "my_parts.py", "kind": "my_kind.py"}.get(old.name)
    return ["--set", f"PLUGINS={old.parent / file}"] if file else []


def read(path):
    return np.load(path) if path.suffix == ".npy" else np.asarray(Image.open(path))


def assert_scores_alike(model, stored, *options):
    """The same images are scored, which for a run with a hold-out are the ones that it held out."""
    scores = json.loads(unite("evaluate", model, "--json", "--per-frame", *options).stdout)
    expected = json.loads(stored.read_text())
    assert list(scores["frames"]) == list(expected["frames"])
    assert figures(scores) == pytest.approx(figures(expected), abs=1e-4, nan_ok=True)


def test_it_evaluates_predicts_and_reports_alike(old, tmp_path):
    assert_scores_alike(old / "whole", old / "scores.json", *its_plugins(old))
    unite("predict", old / "whole", (old / "images").resolve(), "--out", tmp_path / "new")
    files = [path.relative_to(old / "predictions") for path in old.glob("predictions/*/*")]
    assert {path.relative_to(tmp_path / "new") for path in tmp_path.glob("new/*/*")} == set(files)
    for file in (file for file in files if file.parent.name != "preview"):
        new = read(tmp_path / "new" / file)
        np.testing.assert_allclose(new, read(old / "predictions" / file), atol=1e-4)
    unite("report", old / "whole", "--out", tmp_path / "report.html", "--best")
    assert 'alt="error"' in (tmp_path / "report.html").read_text()


def test_the_predictions_of_release_3_count_as_done(made_by, tmp_path):
    old = made_by(3) / "planned"
    out = shutil.copytree(old / "predictions", tmp_path / "out")
    result = unite("predict", old / "whole", (old / "images").resolve(), "--out", out)
    assert "predictions already" in result.stderr


def test_a_half_finished_run_resumes_to_the_same_end(old, tmp_path):
    run = shutil.copytree(old / "run", tmp_path / "run")
    experiment = old.parent / "photos" if old.name == "planned" else CONST
    result = unite("train", experiment, "--out", run, "--resume", *its_plugins(old))
    assert "Resuming" in result.stderr
    assert_same_update(run, old / "whole", old / "run", within=1e-4)
    ours, theirs = history(run), history(old / "whole")
    if old.name == "planned":  # the release matched areas only for the last validation
        ours, theirs = (
            [e for e in h if e["kind"] == "training" or e is h[-1]] for h in (ours, theirs)
        )
    assert ours == [pytest.approx(entry, abs=1e-4) for entry in theirs]
    if old.name in ("planned", "timm"):  # the new checkpoint has to carry the hold-out on
        assert_scores_alike(run, old / "scores.json")


def test_a_planned_run_keeps_its_tasks_though_its_data_has_objects(made_by, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    data, old = shutil.copytree(made_by(3) / "photos", tmp_path / "data"), made_by(3) / "planned"
    for mask in (data / "seg").iterdir():
        ids = np.zeros((48, 64), np.uint16)
        ids[2:10, 2:6], ids[2:10, 6:10] = 1, 2
        save(data / "instances" / mask.name, ids)
    photo(data / "corrections/new.png", 5)  # which only the later run takes, with its classes
    write_json(data / "corrections/new.json", labelme_json(5))
    run = shutil.copytree(old / "run", tmp_path / "run")
    resumed = unite("train", run, "--resume", "--set", f"DATASET_DIR={data}")
    later = unite("train", data, "--from", old / "whole", "--out", "later", "--batches", 1)
    assert "Resuming" in resumed.stderr
    assert ["LabelMe JSON for 1 image" in one.stderr for one in (resumed, later)] == [False, True]
    assert "Not learned, since the earlier run has none" in later.stderr
    for folder in (run, tmp_path / "later"):
        assert read_yaml(folder / "config.yaml")["MTL"]["TASKS"] == ["seg"]


@pytest.mark.parametrize("name", ["names", "kind"])
def test_a_plan_takes_no_task_of_the_user_s_for_objects(made_by, tmp_path, no_plugins, name):
    old = made_by(3) / name
    small = {"MTL.BACKBONE_TYPE": "Mini", "MTL.WEIGHT_PER_TASK": "random", "CACHE.ENABLED": False}
    options = [*sets(small), *(its_plugins(old) or ["--from", old / "whole"])]
    unite("train", old.parent / "set", "--out", tmp_path / "run", "--batches", 1, *options)
    assert "instances" not in read_yaml(tmp_path / "run/config.yaml")["MTL"]["TASKS"]


@pytest.mark.parametrize(
    ("version", "suffix"), [(2, "onnx"), (2, "pt2"), (2, "pth"), (3, "onnx"), (3, "pth")]
)
def test_an_exported_file_scores_alike(made_by, version, suffix):
    file, trust = made_by(version) / f"model.{suffix}", ["--trust"] if suffix == "pt2" else []
    data = ["--set", f"DATASET_DIR={file.parent}/photos"] if version == 3 else []
    assert_scores_alike(file, file.with_name(f"{file.name}.json"), *trust, *data)


@pytest.mark.parametrize(("version", "n_trials"), [(2, 4), (3, 3)])
def test_a_half_finished_search_ends_with_the_same_table(
    made_by, tmp_path, monkeypatch, version, n_trials
):
    release = made_by(version)
    monkeypatch.setattr("unite.training.jobs.Worker", WorkerThread)
    out = shutil.copytree(release / "search/half", tmp_path / "search")
    result = unite("search", release / "search.yaml", "--out", out, "--json")
    assert f"1 of the {n_trials} trials have ended already" in result.stderr
    summary = json.loads(result.stdout)
    expected = json.loads((release / "search/whole/search.json").read_text())
    for row, old in zip(summary.pop("trials"), expected.pop("trials"), strict=True):
        assert row.pop("metrics") == pytest.approx(old.pop("metrics"), abs=1e-3)
        np.testing.assert_allclose(row.pop("curve"), old.pop("curve"), atol=1e-3)
        assert row == old
    assert summary == expected
    unite("train", release / "search/whole/best.yaml", "--out", tmp_path / "best")


def test_a_comparison_goes_on_from_its_runs_and_as_it_began(made_by, tmp_path, monkeypatch):
    out = shutil.copytree(made_by(3) / "comparison", tmp_path / "out")
    before, started = (
        json.loads((out / "comparison.json").read_bytes()),
        in_this_process(monkeypatch),
    )
    command = ["compare", CONST, "--out", out, "--seeds", 1, "--epochs", 1, *sets(TINY_SETTINGS)]
    now = json.loads(unite(*command, "--rows", "nddr", "--json").stdout)
    for name, model in before["models"].items():
        for metric, spread in model["metrics"].items():
            assert now["models"][name]["metrics"][metric]["values"] == pytest.approx(
                spread["values"]
            )
    now = json.loads(unite(*command, "--rows", "nddr,shared", "--json").stdout)
    assert "delta_m" in now["models"]["shared"]["paired"]  # against the release's single tasks
    assert started == ["shared-0"]
    assert RunFolder(out / "shared-0").read_config()["LOSS"]["GAPS"] == 0
