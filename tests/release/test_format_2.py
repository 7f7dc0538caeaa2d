"""What users stored with release 0.2 opens, whole, and gives the same results."""

import json
import shutil

import numpy as np
import pytest
import torch
from PIL import Image

from tests.support.commands import CONST, assert_same_update, figures, history, unite

pytestmark = pytest.mark.skipif(torch.__version__ < "2.9", reason="exporting needs a recent torch")
each_run = pytest.mark.parametrize("name", ["named", "frozen"])


def read(path):
    return np.load(path) if path.suffix == ".npy" else np.asarray(Image.open(path))


@each_run
def test_it_evaluates_predicts_and_reports_alike(latest_release, tmp_path, name):
    old = latest_release / name
    scores = figures(unite("evaluate", old / "whole", "--json").stdout)
    assert scores == pytest.approx(figures((old / "scores.json").read_text()), abs=1e-4)
    unite("predict", old / "whole", latest_release / "set/val/images", "--out", tmp_path / "new")
    files = [path.relative_to(old / "predictions") for path in old.glob("predictions/*/*")]
    assert {path.relative_to(tmp_path / "new") for path in tmp_path.glob("new/*/*")} == set(files)
    for file in (file for file in files if file.parent.name != "preview"):
        new = read(tmp_path / "new" / file)
        np.testing.assert_allclose(new, read(old / "predictions" / file), atol=1e-4)
    unite("report", old / "whole", "--out", tmp_path / "report.html", "--best")
    assert 'alt="error"' in (tmp_path / "report.html").read_text()


@each_run
def test_a_half_finished_run_resumes_to_the_same_end(latest_release, tmp_path, name):
    old = latest_release / name
    unite("train", CONST, "--out", run := shutil.copytree(old / "run", tmp_path / "r"), "--resume")
    assert_same_update(run, old / "whole", old / "run", within=1e-4)
    assert history(run) == [pytest.approx(entry, abs=1e-4) for entry in history(old / "whole")]


@pytest.mark.parametrize("file", ["model.onnx", "model.pt2", "model.pth"])
def test_an_exported_file_scores_alike(latest_release, file):
    trust = ["--trust"] if file.endswith(".pt2") else []
    scores = figures(unite("evaluate", latest_release / file, "--json", *trust).stdout)
    expected = figures((latest_release / f"{file}.json").read_text())
    assert scores == pytest.approx(expected, abs=1e-4)


def test_a_half_finished_search_ends_with_the_same_table(latest_release, tmp_path):
    out = shutil.copytree(latest_release / "search/half", tmp_path / "search")
    result = unite("search", latest_release / "search.yaml", "--out", out, "--json")
    assert "1 of the 4 trials have ended already" in result.stderr
    summary = json.loads(result.stdout)
    expected = json.loads((latest_release / "search/whole/search.json").read_text())
    for row, old in zip(summary.pop("trials"), expected.pop("trials"), strict=True):
        assert row.pop("metrics") == pytest.approx(old.pop("metrics"), abs=1e-3)
        np.testing.assert_allclose(row.pop("curve"), old.pop("curve"), atol=1e-3)
        assert row == old
    assert summary == expected
    unite("train", latest_release / "search/whole/best.yaml", "--out", tmp_path / "best")
